"""Depthwise convolution as a sum of shifted images, which XLA compiles to one vectorised loop.

XLA's own routine computes each channel as a matrix product with one column, which is slower.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from uapjax.backend.layers import Geometry
from uapjax.backend.pooling import Padding, pad_images
from uapjax.backend.primitive import prevent_cpu_fusion

_MAX_KERNEL_AREA = 169  # the program is unrolled over the kernel's taps


def is_supported(geometry: Geometry) -> bool:
    """Return whether `geometry` has one group per channel and a kernel small enough to unroll."""
    height, width, in_channels, out_channels = geometry.kernel_shape
    is_depthwise = in_channels == 1 and 1 < out_channels == geometry.groups
    return is_depthwise and height * width <= _MAX_KERNEL_AREA


def convolve(geometry: Geometry, images: Array, kernel: Array) -> Array:
    """Convolve NHWC `images` with an (H, W, 1, C) `kernel`."""
    taps = kernel.reshape(-1, 1, 1, 1, geometry.groups)
    terms = [pixels * taps[index] for index, pixels in enumerate(_slice_taps(geometry, images))]
    return prevent_cpu_fusion(_sum_pairwise(terms))


def compute_kernel_gradient(geometry: Geometry, images: Array, cotangent: Array) -> Array:
    """Return the (H, W, 1, C) gradient of the kernel."""
    sums = [(pixels * cotangent).sum(axis=(0, 1, 2)) for pixels in _slice_taps(geometry, images)]
    return jnp.stack(sums).reshape(geometry.kernel_shape)


def compute_gradient_blocks(
    cotangent: Array, kernel: Array, padding: Padding, block_counts: Sequence[int]
) -> Array:
    """Return the input gradient, split into blocks of pixels.

    Args:
        cotangent: the NHWC cotangent of the outputs.
        kernel: (window height, window width, block height, block width, C).
        padding: the padding of `cotangent`.
        block_counts: the number of blocks along the rows and along the columns.

    Returns:
        (N, block_counts[0], block height, block_counts[1], block width, C).
    """
    padded = prevent_cpu_fusion(pad_images(cotangent, padding))
    terms = [
        padded[:, i : i + block_counts[0], None, j : j + block_counts[1], None]
        * kernel[i, j, :, None]
        for i, j in np.ndindex(kernel.shape[:2])
    ]
    return prevent_cpu_fusion(_sum_pairwise(terms))


def _sum_pairwise(terms: Sequence[Array]) -> Array:
    """Add `terms` as a balanced tree, so that the CPU can run the additions in parallel."""
    middle = len(terms) // 2
    return _sum_pairwise(terms[:middle]) + _sum_pairwise(terms[middle:]) if middle else terms[0]


def _slice_taps(geometry: Geometry, images: Array) -> list[Array]:
    """Return, for each tap of the kernel in row-major order, the pixels that it multiplies."""
    padded = prevent_cpu_fusion(pad_images(images, geometry.padding))
    span = (np.array(geometry.output_size) - 1) * geometry.strides + 1
    starts = np.array(list(np.ndindex(geometry.kernel_shape[:2]))) * geometry.dilation
    return [
        lax.slice(
            padded,
            start_indices=(0, *start, 0),
            limit_indices=(len(images), *(start + span), images.shape[3]),
            strides=(1, *geometry.strides, 1),
        )
        for start in starts
    ]
