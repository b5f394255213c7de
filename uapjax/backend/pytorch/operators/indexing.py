"""Operators that create tensors, or gather and scatter by index. All use PyTorch's axis order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from uapjax.backend.pytorch.layout import wrap_in_torch_order


def _convert_indices(indices: Sequence[Any]) -> tuple[Any, ...]:
    """Convert ATen's indices, in which None selects a whole dim, to NumPy's."""
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    if len(indices) == 1 and indices[0].dtype == bool and values.ndim == 0:
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim))
        return jnp.where(mask, x + values if accumulate else values, x)
    selection = x.at[_convert_indices(indices)]
    return selection.add(values) if accumulate else selection.set(values)


def _scatter_at_index(x: Array, values: Array, dim: int, index: int | slice) -> Array:
    return x.at[(slice(None),) * (dim % x.ndim) + (index,)].set(values)


def _scatter_slice(
    x: Array, values: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    return _scatter_at_index(x, values, dim, slice(*slice(start, end, step).indices(x.shape[dim])))


def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    """In PyTorch, `index` may be smaller than `x` along the other dims."""
    crop = (slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(index.shape))
    return jnp.take_along_axis(x[tuple(crop)], index, dim)


def _unfold(x: Array, dim: int, size: int, step: int) -> Array:
    window_indices = np.arange(0, x.shape[dim] - size + 1, step)[:, None] + np.arange(size)
    return jnp.moveaxis(jnp.take(x, window_indices, dim), dim % x.ndim + 1, -1)


def _make_constant(value: Any, shape: Sequence[int] = (), dtype: Any = None) -> Array:
    return jnp.full(shape, value, dtype or jnp.float32)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "arange": jnp.arange,
    "embedding": lambda table, index, *_: table[index],
    "empty": partial(_make_constant, 0),
    "full": jnp.full,
    "gather": _gather,
    "index": lambda x, indices: x[_convert_indices(indices)],
    "index_put": _index_put,
    "index_select": lambda x, dim, index: jnp.take(x, jnp.atleast_1d(index), dim),
    "new_zeros": lambda x, shape, dtype=None: jnp.zeros(shape, dtype or x.dtype),
    "ones": partial(_make_constant, 1),
    "repeat": jnp.tile,
    "scalar_tensor": _make_constant,
    "select_scatter": _scatter_at_index,
    "slice_scatter": _scatter_slice,
    "tril": jnp.tril,
    "triu": jnp.triu,
    "unfold": _unfold,
    "zeros": partial(_make_constant, 0),
}
OPERATORS = {name: wrap_in_torch_order(function) for name, function in _FUNCTIONS.items()}
