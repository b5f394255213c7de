"""Operators that reshape, permute, slice, concatenate and pad tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from uapjax.backend.pytorch.layout import Tensor, select_common_order

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _transpose(x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    dims = list(range(x.ndim))
    dims[dim0] = dim1
    dims[dim1] = dim0
    return x.permute(dims)


def _flatten(x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    stop = end % x.ndim + 1
    return x.reshape((*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


def _unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    return x.reshape((*x.shape[:dim], *sizes, *x.shape[dim % x.ndim + 1 :]))


def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim %= x.ndim + 1
    return x.reshape((*x.shape[:dim], 1, *x.shape[dim:]))


def _squeeze(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.reshape([size for dim, size in enumerate(x.shape) if dim not in dims])


def _expand(x: Tensor, shape: Sequence[int], implicit: bool = False) -> Tensor:
    x = x.expand_rank(len(shape))
    sizes = [x.shape[dim] if shape[dim] == -1 else shape[dim] for dim in x.order]
    return x.replace_array(jnp.broadcast_to(x.array, sizes))


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return x.replace_array(lax.slice_in_dim(x.array, start, max(start, end), step, x.get_axis(dim)))


def _select(x: Tensor, dim: int, index: int) -> Tensor:
    axis = x.get_axis(dim)
    return x.replace_array(
        lax.index_in_dim(x.array, index, axis, keepdims=False), dropped_axes=[axis]
    )


def _split(x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    if isinstance(sizes, int):
        sizes = np.diff([*range(0, x.shape[dim], sizes), x.shape[dim]])
    return [x.replace_array(part) for part in lax.split(x.array, sizes, x.get_axis(dim))]


def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [_squeeze(part, [dim % x.ndim]) for part in _split(x, 1, dim)]


def _concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    tensors = [tensor for tensor in tensors if tensor.shape != (0,)]  # PyTorch skips these
    order = select_common_order(tensors)
    arrays = [tensor.to_array(order) for tensor in tensors]
    return Tensor(jnp.concatenate(arrays, order.index(dim % len(order))), order)


def _pad(x: Tensor, pad_sizes: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    """`pad_sizes` has (before, after) for each dim, starting with the last. Negative sizes crop."""
    widths_by_dim = dict(
        zip(reversed(range(x.ndim)), np.reshape(pad_sizes, (-1, 2)).tolist(), strict=False)
    )
    widths = [widths_by_dim.get(dim, (0, 0)) for dim in x.order]
    if mode != "constant":
        return x.replace_array(jnp.pad(x.array, widths, _PAD_MODES[mode]))
    fill_value = jnp.asarray(value or 0, x.array.dtype)
    return x.replace_array(
        lax.pad(x.array, fill_value, [(before, after, 0) for before, after in widths])
    )


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return Tensor.from_array(jnp.roll(x.to_array(), shifts[0]))
    return x.replace_array(jnp.roll(x.array, shifts, [x.get_axis(dim) for dim in dims]))


OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_unsafe_view", "reshape", "view"), Tensor.reshape),
    **dict.fromkeys(("cat", "concat"), _concatenate),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("t", "transpose"), _transpose),
    "chunk": lambda x, chunks, dim=0: _split(x, (x.shape[dim] + chunks - 1) // chunks, dim),
    "constant_pad_nd": lambda x, pad_sizes, value=0: _pad(x, pad_sizes, value=value),
    "expand": _expand,
    "expand_as": lambda x, other: _expand(x, other.shape),
    "flatten": _flatten,
    "flip": lambda x, dims: x.replace_array(jnp.flip(x.array, [x.get_axis(dim) for dim in dims])),
    "pad": _pad,
    "permute": Tensor.permute,
    "reshape_as": lambda x, other: x.reshape(other.shape),
    "roll": _roll,
    "select": _select,
    "slice": _slice,
    "squeeze": _squeeze,
    "stack": lambda tensors, dim=0: _concatenate(
        [_unsqueeze(tensor, dim) for tensor in tensors], dim
    ),
    "sym_numel": lambda x: x.array.size,
    "sym_size": lambda x, dim: x.shape[dim],
    "unbind": _unbind,
    "unflatten": _unflatten,
    "unsqueeze": _unsqueeze,
    "view_as": lambda x, other: x.reshape(other.shape),
}
