"""An NHWC convolution with an HWIO kernel, by the fastest of five methods on XLA's CPU backend.

The methods are mathematically equal. `convolve` selects one from the shapes.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from uapjax.backend.pooling import Padding, pad_images, slice_windows
from uapjax.backend.primitive import prevent_cpu_fusion

LANE_COUNT = 16  # SIMD width: the number of output channels that cost as much as one
DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")
Pair = Sequence[int]  # (rows, columns)


def convolve(
    images: Array,
    kernel: Array,
    strides: Pair,
    padding: Padding,
    dilation: Pair = (1, 1),
    groups: int = 1,
) -> Array:
    """Return the float32 convolution of `images` with a float32 or bfloat16 `kernel`."""
    height, width, in_channels, out_channels = kernel.shape
    tap_count = height * width
    if groups != 1 or tuple(dilation) != (1, 1):
        return _convolve_with_xla(images, kernel, strides, padding, dilation, groups)
    has_short_rows = images.shape[2] // strides[1] <= LANE_COUNT and in_channels >= 8 * LANE_COUNT
    if tap_count == 1 or (tap_count <= 9 and has_short_rows):
        return _convolve_as_matmul(images, kernel, strides, padding)
    if (
        out_channels < LANE_COUNT
        and tap_count <= 2 * LANE_COUNT <= in_channels
        and max(strides) == 1
    ):
        return _convolve_per_tap(images, kernel, padding)
    kernel = kernel.astype(jnp.float32)
    has_few_channels = LANE_COUNT // 2 < out_channels <= LANE_COUNT and in_channels <= LANE_COUNT
    if has_few_channels and images.shape[2] >= LANE_COUNT:
        return _convolve_adjacent_pixels(images, kernel, strides, padding)
    has_few_outputs = LANE_COUNT <= out_channels < min(3 * LANE_COUNT, in_channels)
    if has_few_outputs and strides[0] == 1 and height <= 7 and min(padding[0]) >= 0:
        return _convolve_per_kernel_row(images, kernel, strides, padding)
    return _convolve_with_xla(images, kernel, strides, padding)


def multiply_by_kernel(inputs: Array, kernel: Array) -> Array:
    """Return `inputs @ kernel`, with operands in `kernel.dtype` and accumulation in float32."""
    return jnp.matmul(inputs.astype(kernel.dtype), kernel, preferred_element_type=jnp.float32)


def _convolve_with_xla(
    images: Array,
    kernel: Array,
    strides: Pair,
    padding: Padding,
    dilation: Pair = (1, 1),
    groups: int = 1,
) -> Array:
    """Call XLA's convolution routine, which is no faster in bfloat16 than in float32."""
    return lax.conv_general_dilated(
        images,
        kernel.astype(jnp.float32),
        strides,
        padding,
        None,
        dilation,
        DIMENSION_NUMBERS,
        groups,
    )


def _convolve_as_matmul(images: Array, kernel: Array, strides: Pair, padding: Padding) -> Array:
    """For short rows (im2col): XLA's routine computes one row at a time, and is slow on these."""
    patches = jnp.concatenate(slice_windows(images, kernel.shape[:2], strides, padding), axis=-1)
    outputs = multiply_by_kernel(
        patches.reshape(-1, patches.shape[-1]), kernel.reshape(-1, kernel.shape[-1])
    )
    return outputs.reshape(*patches.shape[:3], -1)


def _convolve_per_kernel_row(
    images: Array, kernel: Array, strides: Pair, padding: Padding
) -> Array:
    """For few output channels: give each kernel row its own output channels, then shift and add."""
    height = len(kernel)
    top, bottom = padding[0]
    row_kernel = lax.optimization_barrier(jnp.concatenate(list(kernel), axis=-1)[None])
    outputs = _convolve_with_xla(images, row_kernel, strides, ((0, 0), padding[1]))
    terms = [
        pad_images(row_outputs, ((top - row, bottom - (height - 1 - row)), (0, 0)))
        for row, row_outputs in enumerate(jnp.split(outputs, height, axis=-1))
    ]
    return sum(terms[1:], terms[0])


def _convolve_adjacent_pixels(
    images: Array, kernel: Array, strides: Pair, padding: Padding
) -> Array:
    """For at most 16 channels: compute several adjacent pixels as the channels of one pixel."""
    _, width, in_channels, out_channels = kernel.shape
    stride = strides[1]
    left, right = padding[1]
    pixel_count = 4 if in_channels <= 4 else 2
    output_width = (images.shape[2] + left + right - width) // stride + 1
    shifted_kernels = [
        jnp.pad(kernel, ((0, 0), (i * stride, (pixel_count - 1 - i) * stride), (0, 0), (0, 0)))
        for i in range(pixel_count)
    ]
    outputs = _convolve_with_xla(
        images,
        prevent_cpu_fusion(jnp.concatenate(shifted_kernels, axis=-1)),
        strides=(strides[0], pixel_count * stride),
        padding=(padding[0], (left, right + -output_width % pixel_count * stride)),
    )
    return outputs.reshape(*outputs.shape[:2], -1, out_channels)[:, :, :output_width]


def _convolve_per_tap(images: Array, kernel: Array, padding: Padding) -> Array:
    """For many input and few output channels: compute one plane per tap, then shift and add."""
    height, width, in_channels, out_channels = kernel.shape
    (top, bottom), (left, right) = padding

    @jax.custom_batching.sequential_vmap  # so that the planes of one image stay in the CPU cache
    def convolve_image(image: Array, taps: Array) -> Array:
        pixels = image.reshape(-1, in_channels).astype(taps.dtype)
        planes = lax.dot_general(taps, pixels, (((1,), (1,)), ((), ())), None, jnp.float32)
        planes = prevent_cpu_fusion(planes).reshape(height, width, out_channels, *image.shape[:2])
        terms = [
            pad_images(
                planes[i, j, ..., None],
                ((top - i, bottom + i + 1 - height), (left - j, right + j + 1 - width)),
            )
            for i, j in np.ndindex(height, width)
        ]
        return prevent_cpu_fusion(sum(terms[1:], terms[0]))[..., 0].transpose(1, 2, 0)

    taps = prevent_cpu_fusion(kernel.swapaxes(2, 3).reshape(-1, in_channels))
    return jax.vmap(convolve_image, (0, None))(images, taps)
