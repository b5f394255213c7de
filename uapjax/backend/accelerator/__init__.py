"""Implementations of layers for GPUs and TPUs, and model evaluation in bfloat16."""
