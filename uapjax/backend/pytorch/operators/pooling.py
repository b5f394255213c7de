"""Pooling and resizing, computed with the channels last."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from uapjax.backend.pytorch.errors import TranslationError
from uapjax.backend.pytorch.layout import NHWC, Tensor
from uapjax.backend.pytorch.operators.convolution import broadcast_to_axes


def _get_window_kwargs(
    x: Tensor, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool, dilation: Any = 1
) -> dict[str, Any]:
    """Return the window arguments of `lax.reduce_window` for NHWC images."""
    sizes, strides, paddings, dilations = map(
        broadcast_to_axes, (kernel_size, stride or kernel_size, padding, dilation)
    )
    padding_pairs = []
    for axis, length in enumerate(x.shape[2:]):
        last_start = length + 2 * paddings[axis] - (sizes[axis] - 1) * dilations[axis] - 1
        overhang = -last_start % strides[axis]
        # `ceil_mode` adds a partial window, unless that window starts in the trailing padding.
        has_partial_window = ceil_mode and last_start + overhang < length + paddings[axis]
        padding_pairs.append(
            (paddings[axis], paddings[axis] + (overhang if has_partial_window else 0))
        )
    return {
        "window_dimensions": (1, *sizes, 1),
        "window_strides": (1, *strides, 1),
        "padding": ((0, 0), *padding_pairs, (0, 0)),
        "window_dilation": (1, *dilations, 1),
    }


def _max_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    window = _get_window_kwargs(x, kernel_size, stride, padding, ceil_mode, dilation)
    return Tensor(lax.reduce_window(x.to_array(NHWC), -np.inf, lax.max, **window), NHWC)


def _average_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    window = _get_window_kwargs(x, kernel_size, stride, padding, ceil_mode)
    sums = lax.reduce_window(x.to_array(NHWC), 0.0, lax.add, **window)

    def count_elements(axis: int) -> np.ndarray:
        """Return the length of each window along an NHWC `axis`, after clipping."""
        padding_before = window["padding"][axis][0]
        margin = padding_before if count_include_pad else 0
        starts = np.arange(sums.shape[axis]) * window["window_strides"][axis] - padding_before
        ends = np.minimum(starts + window["window_dimensions"][axis], x.shape[axis + 1] + margin)
        return ends - np.maximum(starts, -margin)

    areas = np.outer(count_elements(1), count_elements(2))[..., None].astype(np.float32)
    divisor = areas if np.ptp(areas) else areas.item(0)  # a scalar if all windows have one area
    return Tensor(sums / (divisor_override or divisor), NHWC)


def _resample(name: str, x: Tensor, *args: Any) -> Tensor:
    """Apply the separable linear ATen operator `name` as one matrix product per spatial axis."""

    def build_matrix(axis: int) -> np.ndarray:
        """Let PyTorch resample an identity matrix, as channels × rows, with 2 dummy columns."""
        identity = torch.eye(x.shape[2 + axis], dtype=torch.float32, device="cpu")
        # A tuple is an output size or a pair of scale factors. The dummy columns keep their size.
        axis_args = (
            (arg[axis], 2 if isinstance(arg[axis], int) else 1.0) if isinstance(arg, tuple) else arg
            for arg in args
        )
        images = identity[None, :, :, None].repeat(1, 1, 1, 2)
        return getattr(torch.ops.aten, name)(images, *axis_args)[0, :, :, 0].numpy()

    y = jnp.einsum("nhwc,hy,wx->nyxc", x.to_array(NHWC), build_matrix(0), build_matrix(1))
    return Tensor(y, NHWC)


def _adaptive_average_pool(x: Tensor, output_size: Sequence[int]) -> Tensor:
    if output_size == (1, 1):
        return x.replace_array(x.array.mean((x.get_axis(-2), x.get_axis(-1)), keepdims=True))
    return x if output_size == x.shape[2:] else _resample("adaptive_avg_pool2d", x, output_size)


def _adaptive_max_pool(x: Tensor, output_size: Sequence[int]) -> list[Tensor]:
    kernel_size, remainder = np.divmod(x.shape[2:], output_size)
    if remainder.any():
        raise TranslationError(
            f"the output size {output_size} of its adaptive max pool does not divide {x.shape[2:]}"
        )
    return [_max_pool(x, kernel_size.tolist())]


def _run_pool_1d(
    pool_2d: Callable[..., Tensor], row_args: tuple[int, ...], x: Tensor, *args: Any
) -> Tensor:
    """Pool (N, C, L) as (N, C, 1, L). `row_args` has the leading arguments for the new dim."""
    # An empty tuple selects the default stride, and stays empty.
    pairs = [arg and (row_arg, *arg) for row_arg, arg in zip(row_args, args, strict=False)]
    y = pool_2d(x.reshape((*x.shape[:2], 1, -1)), *pairs, *args[len(row_args) :])
    return y.reshape((*x.shape[:2], -1))


_RESIZE_OPERATORS = (
    "_upsample_bicubic2d_aa",
    "_upsample_bilinear2d_aa",
    "_upsample_nearest_exact2d",
    "upsample_bicubic2d",
    "upsample_bilinear2d",
    "upsample_nearest2d",
)
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_resample, name) for name in _RESIZE_OPERATORS},
    "adaptive_avg_pool1d": partial(_run_pool_1d, _adaptive_average_pool, (1,)),
    "adaptive_avg_pool2d": _adaptive_average_pool,
    "adaptive_max_pool2d": _adaptive_max_pool,
    "avg_pool1d": partial(_run_pool_1d, _average_pool, (1, 1, 0)),
    "avg_pool2d": _average_pool,
    "max_pool1d": partial(_run_pool_1d, _max_pool, (1, 1, 0, 1)),
    "max_pool2d": _max_pool,
}
