"""3×3 convolution by Winograd's minimal filtering algorithm.

A 4×4 tile of outputs takes 36 multiplications instead of 144, and a 2×2 tile 16 instead of 36.

References:
    Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR 2016.
"""

import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from uapjax.backend.cpu.direct import LANE_COUNT, multiply_by_kernel
from uapjax.backend.layers import Geometry
from uapjax.backend.primitive import prevent_cpu_fusion

# By tile size, the interpolation points with the lowest rounding error.
_INTERPOLATION_POINTS = {4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2), 2: (0, 1, -1)}
_CACHE_BYTES = 4 * 2**20  # the working set of one chunk of images
_SMALL_TILE_CHANNELS_PER_PIXEL = 4  # from this ratio on, reading the kernel dominates the time


def is_supported(geometry: Geometry) -> bool:
    """Return whether `geometry` is 3×3 with stride 1 and padding 1, and large enough to benefit."""
    channels = geometry.kernel_shape[2:]
    supported = Geometry(geometry.input_size, (3, 3, *channels), padding=((1, 1), (1, 1)))
    is_wide = min(channels) >= 2 * LANE_COUNT and math.prod(channels) >= (4 * LANE_COUNT) ** 2
    return geometry == supported and is_wide and min(geometry.input_size) >= 4


def transform_kernel(kernel: Array, pixel_count: int) -> Array:
    """Transform a (3, 3, in, out) `kernel` for feature maps of `pixel_count` pixels.

    The result is (36, in, out), or (16, in, out) for many channels on a small feature map.
    """
    chex.assert_shape(kernel, (3, 3, None, None))
    tile_size = 2 if min(kernel.shape[2:]) >= _SMALL_TILE_CHANNELS_PER_PIXEL * pixel_count else 4
    kernel_transform = _build_transforms(tile_size)[0]
    return jnp.matmul(kernel_transform, kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])


@jax.custom_batching.custom_vmap
def convolve(images: Array, kernel: Array) -> Array:
    """Convolve NHWC `images` with a `kernel` from `transform_kernel`."""
    return _convolve_in_chunks(images, kernel)


@convolve.def_vmap
def _convolve_batched(
    axis_size: int, is_mapped: list[bool], images: Array, kernel: Array
) -> tuple[Array, bool]:
    """If `kernel` is unmapped, merge the mapped axis into the batch axis."""
    if is_mapped[1]:
        return jax.vmap(_convolve_in_chunks, (0 if is_mapped[0] else None, 0))(images, kernel), True
    outputs = convolve(images.reshape(-1, *images.shape[2:]), kernel)
    return outputs.reshape(axis_size, -1, *outputs.shape[1:]), True


@functools.cache
def _build_transforms(tile_size: int) -> list[np.ndarray]:
    """Return the matrices that transform a flattened kernel, input tile and output tile."""

    def build_vandermonde(term_count: int) -> np.ndarray:
        """Return the matrix that evaluates a polynomial at each point and at infinity."""
        finite_rows = np.vander(_INTERPOLATION_POINTS[tile_size], term_count, increasing=True)
        return np.vstack([finite_rows, np.eye(term_count)[-1]])

    transforms_1d = (
        build_vandermonde(3),
        np.linalg.inv(build_vandermonde(tile_size + 2)).T,
        build_vandermonde(tile_size).T,
    )
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in transforms_1d]


def _convolve_in_chunks(images: Array, kernel: Array) -> Array:
    """Convolve the batch in equal chunks whose transformed tiles fit in the CPU cache."""
    image_count = len(images)
    tile_size = math.isqrt(len(kernel)) - 2
    image_bytes = 4 * math.prod(images.shape[1:]) * len(kernel) // tile_size**2
    max_size = max(1, max(_CACHE_BYTES, 4 * kernel.size) // image_bytes)
    chunk_size = max(n for n in range(1, min(max_size, image_count) + 1) if image_count % n == 0)
    if chunk_size == image_count:
        return _convolve_chunk(images, kernel, tile_size)
    chunks = images.reshape(-1, chunk_size, *images.shape[1:])
    outputs = lax.map(lambda chunk: _convolve_chunk(chunk, kernel, tile_size), chunks)
    return outputs.reshape(image_count, *outputs.shape[2:])


def _convolve_chunk(images: Array, kernel: Array, tile_size: int) -> Array:
    image_count, height, width, channels = images.shape
    _, input_transform, output_transform = _build_transforms(tile_size)
    padding = ((0, 0), (1, -height % tile_size + 1), (1, -width % tile_size + 1), (0, 0))
    padded = prevent_cpu_fusion(jnp.pad(images, padding))  # a fused gather is not vectorised
    grid_shape = (image_count, math.ceil(height / tile_size), math.ceil(width / tile_size))

    # Axes: row and column within the input tile, image, tile row, tile column.
    i, j, image, row, column = np.indices((tile_size + 2, tile_size + 2, *grid_shape), sparse=True)
    coordinates = (image, row * tile_size + i, column * tile_size + j)
    input_tiles = _gather_pixels(padded, np.ravel_multi_index(coordinates, padded.shape[:3]))
    transformed = jnp.matmul(input_transform, input_tiles.reshape(len(kernel), -1))
    products = multiply_by_kernel(transformed.reshape(len(kernel), -1, channels), kernel)
    output_tiles = jnp.matmul(output_transform, products.reshape(len(kernel), -1))

    image, y, x = np.indices((image_count, height, width), sparse=True)
    coordinates_in_tiles = (y % tile_size, x % tile_size, image, y // tile_size, x // tile_size)
    indices = np.ravel_multi_index(coordinates_in_tiles, (tile_size, tile_size, *grid_shape))
    pixels = _gather_pixels(output_tiles.reshape(-1, kernel.shape[-1]), indices)
    return pixels.reshape(image_count, height, width, -1)


def _gather_pixels(array: Array, flat_indices: np.ndarray) -> Array:
    """Return (flat_indices.size, C) rows of a (..., C) `array` with its leading axes flattened."""
    pixels = array.reshape(-1, array.shape[-1])
    return prevent_cpu_fusion(pixels.at[flat_indices.ravel()].get(mode="promise_in_bounds"))
