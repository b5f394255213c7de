"""Convolutions and transposed convolutions, computed with the channels last."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax

from uapjax.backend.pooling import convert_space_to_depth
from uapjax.backend.pytorch.layout import NHWC, Tensor, get_kernel_order

_MIN_PATCH_SIZE = 4  # a non-overlapping kernel of at least this size is a patch embedding


def broadcast_to_axes(value: Any, axis_count: int = 2) -> tuple[int, ...]:
    """Return one integer per spatial axis, from an integer or a sequence."""
    return tuple(np.broadcast_to(value, axis_count).tolist())


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    kernel = weight.to_array(get_kernel_order(x.ndim))
    stride = broadcast_to_axes(stride, x.ndim - 2)
    dilation = broadcast_to_axes(dilation, x.ndim - 2)
    if isinstance(padding, str):
        padding = padding.upper()
    else:
        padding = [(size, size) for size in broadcast_to_axes(padding, x.ndim - 2)]
    has_defaults = padding == [(0, 0), (0, 0)] and dilation == (1, 1) and groups == 1
    if has_defaults and stride == weight.shape[2:] and min(stride) >= _MIN_PATCH_SIZE:
        return _embed_patches(x, kernel, bias)
    return _convolve_channels_last(
        x,
        kernel,
        bias,
        window_strides=stride,
        padding=padding,
        rhs_dilation=dilation,
        feature_group_count=groups,
    )


def _convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    _, group_out_channels, *kernel_size = weight.shape
    kernel = weight.to_array()[..., ::-1, ::-1].reshape(
        groups, -1, group_out_channels, *kernel_size
    )
    padding_before = (np.array(kernel_size) - 1) * dilation - padding
    return _convolve_channels_last(
        x,
        kernel.transpose(3, 4, 1, 0, 2).reshape(*kernel_size, -1, groups * group_out_channels),
        bias,
        window_strides=(1, 1),
        padding=np.stack([padding_before, padding_before + output_padding], axis=1).tolist(),
        lhs_dilation=broadcast_to_axes(stride),
        rhs_dilation=broadcast_to_axes(dilation),
        feature_group_count=groups,
    )


def _convolve_channels_last(x: Tensor, kernel: Array, bias: Tensor | None, **kwargs: Any) -> Tensor:
    order = (0, *range(2, x.ndim), 1)  # NWC, NHWC or NDHWC
    spatial_axes = "DHW"[5 - x.ndim :]
    layouts = (f"N{spatial_axes}C", f"{spatial_axes}IO", f"N{spatial_axes}C")
    y = lax.conv_general_dilated(x.to_array(order), kernel, dimension_numbers=layouts, **kwargs)
    return Tensor(y if bias is None else y + bias.array, order)


def _embed_patches(x: Tensor, kernel: Array, bias: Tensor | None) -> Tensor:
    """Use one matrix product, since the gradient of the convolution mostly multiplies zeros."""
    patches = convert_space_to_depth(x.to_array(NHWC), kernel.shape[:2])
    y = patches @ kernel.reshape(-1, kernel.shape[3])
    return Tensor(y if bias is None else y + bias.array, NHWC)


OPERATORS: dict[str, Callable[..., Any]] = {
    "conv1d": _convolve,
    "conv2d": _convolve,
    "conv3d": _convolve,
    "conv_transpose2d": _convolve_transposed,
}
