"""NHWC convolutions in the layouts that matrix units run fastest.

A strided first layer has too few channels to fill them, so each stride-sized block of pixels
becomes one pixel with more channels ("space to depth"), and the stride becomes 1.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from uapjax.backend.cpu.convolution import Convolution
from uapjax.backend.layers import Geometry
from uapjax.backend.pooling import convert_space_to_depth, pad_images

_MAX_STEM_CHANNELS = 4
_CHANNEL_MULTIPLE = 8  # of the operands of a tensor core, in bfloat16


def _is_strided_stem(geometry: Geometry) -> bool:
    is_ungrouped_and_undilated = geometry.groups == 1 and geometry.dilation == (1, 1)
    has_few_channels = geometry.kernel_shape[2] <= _MAX_STEM_CHANNELS
    return is_ungrouped_and_undilated and has_few_channels and min(geometry.strides) > 1


def _pack_blocks(images: Array, block: tuple[int, ...]) -> Array:
    """Convert space to depth, with zero channels added to reach a `_CHANNEL_MULTIPLE`."""
    multiple = _CHANNEL_MULTIPLE // math.gcd(math.prod(block), _CHANNEL_MULTIPLE)
    padded = jnp.pad(images, ((0, 0), (0, 0), (0, 0), (0, -images.shape[3] % multiple)))
    return convert_space_to_depth(padded, block)


def _is_matrix_product(geometry: Geometry, kernel_size: tuple[int, ...]) -> bool:
    """Return whether the convolution is a patch embedding or a dense layer on tokens."""
    if _is_strided_stem(geometry):
        return kernel_size == (1, 1)
    return geometry.is_pointwise and geometry.input_size[1] == 1


def arrange_kernel(geometry: Geometry, kernel: Array) -> Array:
    """Convert an HWIO kernel for `convolve`: to OHWI, or to (in, out) for a matrix product."""
    if _is_matrix_product(geometry, ()):
        return kernel[0, 0]
    kernel = kernel.transpose(3, 0, 1, 2)
    if _is_strided_stem(geometry):
        sizes = zip(geometry.kernel_shape, geometry.strides, strict=False)
        kernel = pad_images(kernel, [(0, -size % stride) for size, stride in sizes])
        kernel = _pack_blocks(kernel, geometry.strides)
    return kernel[:, 0, 0].T if _is_matrix_product(geometry, kernel.shape[1:3]) else kernel


def convolve(
    geometry: Geometry, images: Array, kernel: Array, bias: Array | None, precision: Any
) -> Array:
    """Convolve NHWC images with a kernel from `arrange_kernel`."""
    if _is_strided_stem(geometry):
        padding = []
        for axis, stride in enumerate(geometry.strides):
            padding_before = geometry.padding[axis][0]
            kernel_blocks = math.ceil(geometry.kernel_shape[axis] / stride)
            padded_size = (geometry.output_size[axis] + kernel_blocks - 1) * stride
            padding.append(
                (padding_before, padded_size - geometry.input_size[axis] - padding_before)
            )
        images = _pack_blocks(pad_images(images, padding), geometry.strides)
        geometry = Geometry(images.shape[1:3], (*kernel.shape[1:], len(kernel)))
    if kernel.ndim == 2:
        outputs = lax.dot_general(images, kernel, (((3,), (0,)), ((), ())), precision)
    else:  # XLA folds the transposition into the convolution
        convolution = Convolution(geometry, precision)
        outputs = convolution.bind_operands(images=images, kernel=kernel.transpose(1, 2, 3, 0))
    return outputs if bias is None else outputs + bias
