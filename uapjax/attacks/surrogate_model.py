"""A small convolutional network for inputs of any size, which learns to imitate another model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_WIDTH = 16  # of the first layer, for each √channel
_MAX_WIDTH = 64
_HIDDEN_SIZE = 128
_MAX_DENSE_SIDE = 8  # convolutions halve the input until it is this small


def init_weights(key: Array, input_shape: tuple[int, ...], class_count: int) -> Any:
    """Return the (kernel, bias) pairs of the convolutions, and those of the two dense layers."""
    height, width, channels = input_shape
    shapes: list[tuple[int, ...]] = []
    features = _WIDTH * round(channels**0.5)
    while max(height, width) > _MAX_DENSE_SIDE:
        shapes.append((16 * channels, features))
        height, width = -(-height // 2), -(-width // 2)
        channels = features
        features = min(2 * features, _MAX_WIDTH)
    shapes += [(height * width * channels, _HIDDEN_SIZE), (_HIDDEN_SIZE, class_count)]
    initialize = jax.nn.initializers.lecun_normal()
    layers = [
        (initialize(layer_key, shape, jnp.float32), jnp.zeros(shape[-1], jnp.float32))
        for layer_key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]
    return layers[:-2], layers[-2:]


def _extract_windows(images: Array) -> Array:
    """Return the 4×4 windows at a stride of 2. Inside a loop, XLA's own are slow on a CPU."""
    count, height, width, channels = images.shape
    padded = jnp.pad(images, ((0, 0), (1, 1 + height % 2), (1, 1 + width % 2), (0, 0)))
    rows = padded.reshape(count, padded.shape[1] // 2, 2, padded.shape[2] // 2, 2 * channels)
    blocks = jnp.concatenate([rows[:, :-1, 0], rows[:, :-1, 1], rows[:, 1:, 0], rows[:, 1:, 1]], -1)
    return jnp.concatenate([blocks[:, :, :-1], blocks[:, :, 1:]], -1)


def apply_weights(weights: Any, images: Array) -> Array:
    """Map (N, H, W, C) pixels in [0, 1] to (N, classes) logits."""
    convolutions, ((hidden_kernel, hidden_bias), (kernel, bias)) = weights
    x = 4 * (images - 0.5)
    for convolution_kernel, convolution_bias in convolutions:
        x = jax.nn.relu(_extract_windows(x) @ convolution_kernel + convolution_bias)
    return jax.nn.relu(x.reshape(len(x), -1) @ hidden_kernel + hidden_bias) @ kernel + bias
