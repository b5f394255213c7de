"""Implementations of convolution, pooling and ReLU that are faster on XLA's CPU backend."""
