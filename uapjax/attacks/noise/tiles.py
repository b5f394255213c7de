"""A perturbation as one repeated tile. Convolutions see the same pattern at every position."""

import math

import jax.numpy as jnp
from jax import Array

from uapjax.attacks.noise.parameterization import Parameterization
from uapjax.core.threats import Threat


def repeat(tile: Array, shape: tuple[int, ...]) -> Array:
    """Repeat a tile over an image, and crop it at the image's edges.

    Args:
        tile: (h, w, C).
        shape: the image's (H, W, C).

    Returns:
        An array of `shape`.

    Example:
        >>> repeat(jnp.array([[[1], [2]]]), (1, 5, 1)).ravel().tolist()
        [1, 2, 1, 2, 1]
    """
    counts = [-(-size // tile_size) for size, tile_size in zip(shape, tile.shape, strict=True)]
    return jnp.tile(tile, counts)[: shape[0], : shape[1]]


def fold(gradient: Array, tile: Array) -> Array:
    """Return the gradient for a tile, which is the transpose of `repeat`.

    Args:
        gradient: (H, W, C), for the repeated tile.
        tile: (h, w, C).

    Returns:
        (h, w, C), the sum of `gradient` over the tile's copies.

    Example:
        >>> fold(jnp.ones((1, 5, 1)), jnp.zeros((1, 2, 1))).ravel().tolist()
        [3.0, 2.0]
    """
    return Tile().pull_back(tile, gradient)


def project(tile: Array, ball: Threat, shape: tuple[int, ...]) -> Array:
    """Project a tile onto its fraction of a ball.

    Args:
        tile: (h, w, C).
        ball: the threat for the whole perturbation.
        shape: the perturbation's (H, W, C).

    Returns:
        (h, w, C). If the tile divides `shape`, its repetition is in `ball`.

    Example:
        >>> from uapjax import Ball
        >>> project(jnp.ones((1, 1, 1)), Ball("l2", 1.0), (2, 2, 1)).item()
        0.5
    """
    return ball.restrict(tile.size / math.prod(shape)).project(tile)


class Tile(Parameterization):
    """The parameters are one square, which the perturbation repeats."""

    size: int = 0
    """The side in pixels. With 0, the tile is the whole perturbation."""

    def encode(self, delta: Array) -> Array:
        return delta[: self.size or None, : self.size or None]

    def decode(self, params: Array, shape: tuple[int, ...]) -> Array:
        return repeat(params, shape)

    def project(self, params: Array, ball: Threat, shape: tuple[int, ...]) -> Array:
        return project(params, ball, shape)


class Blocks(Parameterization):
    """The perturbation is constant within each square block."""

    size: int = 2
    """The side of a block in pixels."""

    def encode(self, delta: Array) -> Array:
        return delta[:: self.size, :: self.size]

    def decode(self, params: Array, shape: tuple[int, ...]) -> Array:
        return params.repeat(self.size, axis=0).repeat(self.size, axis=1)[: shape[0], : shape[1]]


class ScaledTile(Parameterization):
    """One tile that repeats `count` times along each side, whatever the size of the image."""

    count: int = 2

    def encode(self, delta: Array) -> Array:
        return delta[: -(-delta.shape[0] // self.count), : -(-delta.shape[1] // self.count)]

    def decode(self, params: Array, shape: tuple[int, ...]) -> Array:
        return repeat(params, shape)
