"""Operators that reduce or scan along dims, including softmax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from uapjax.backend.pytorch.layout import Tensor, wrap_elementwise, wrap_in_torch_order


def _reduce(
    function: Callable[..., Array],
    x: Tensor,
    dims: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    dims = (dims,) if isinstance(dims, int) else dims or range(x.ndim)
    axes = tuple(sorted(map(x.get_axis, dims)))
    result = function(x.array.astype(dtype) if dtype else x.array, axis=axes, keepdims=keepdim)
    return x.replace_array(result, dropped_axes=() if keepdim else axes)


def _apply_along_dim(
    function: Callable[..., Array], x: Tensor, dim: int, dtype: Any = None
) -> Tensor:
    array = x.array.astype(dtype) if dtype else x.array
    return x.replace_array(function(array, axis=x.get_axis(dim)))


def _compute_root(x: Array, degree: float = 2) -> Array:
    """Return `x ** (1 / degree)`, with a gradient of 0 at 0."""
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** (1 / degree))


def _compute_variance(
    x: Tensor,
    dims: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Any = None,
) -> Tensor:
    if isinstance(dims, bool):  # the overload `var(x, unbiased)`
        return _compute_variance(x, None, dims, keepdim, correction)
    ddof = int(unbiased) if correction is None else correction
    return _reduce(partial(jnp.var, ddof=ddof), x, dims, keepdim)


def _compute_std(*args: Any, **kwargs: Any) -> Tensor:
    return wrap_elementwise(_compute_root)(_compute_variance(*args, **kwargs))


def _compute_norm(x: Tensor, order: float = 2, *args: Any, **kwargs: Any) -> Tensor:
    def reduce_array(array: Array, **reduce_kwargs: Any) -> Array:
        magnitudes = array * jnp.sign(array)  # its gradient at 0 is 0
        if order == 0:
            return (array != 0).sum(dtype=array.dtype, **reduce_kwargs)
        if abs(order) == jnp.inf:  # ties share the gradient
            return (jnp.max if order > 0 else jnp.min)(magnitudes, **reduce_kwargs)
        terms = jnp.square(array) if order == 2 else _compute_root(magnitudes, 1 / order)
        terms = terms if order > 0 else jnp.where(array == 0, jnp.inf, terms)
        return _compute_root(terms.sum(**reduce_kwargs), order)

    return _reduce(reduce_array, x, *args, **kwargs)


def _compute_extremum(is_max: bool, x: Tensor, other: Any = None, keepdim: bool = False) -> Any:
    """Compute `max` or `min`: with a tensor `other`, over all of `x`, or along the dim `other`."""
    if isinstance(other, Tensor):
        return wrap_elementwise(jnp.maximum if is_max else jnp.minimum)(x, other)
    if other is None:
        return _reduce(jnp.max if is_max else jnp.min, x)
    axis = x.get_axis(other)
    indices = (jnp.argmax if is_max else jnp.argmin)(x.array, axis, keepdims=True)
    values = jnp.take_along_axis(x.array, indices, axis)  # in a tie, the first gets the gradient
    return [
        x.replace_array(array) if keepdim else x.replace_array(array.squeeze(axis), [axis])
        for array in (values, indices)
    ]


OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: partial(_reduce, getattr(jnp, name))
        for name in ("all", "amax", "amin", "any", "mean", "prod", "sum")
    },
    **dict.fromkeys(("log_softmax", "_log_softmax"), partial(_apply_along_dim, jax.nn.log_softmax)),
    **dict.fromkeys(("softmax", "_softmax"), partial(_apply_along_dim, jax.nn.softmax)),
    "argmax": wrap_in_torch_order(lambda x, dim=None, keepdim=False: x.argmax(dim, None, keepdim)),
    "argmin": wrap_in_torch_order(lambda x, dim=None, keepdim=False: x.argmin(dim, None, keepdim)),
    "cumsum": partial(_apply_along_dim, jnp.cumsum),
    "linalg_vector_norm": _compute_norm,
    "logsumexp": partial(_reduce, jax.nn.logsumexp),
    "max": partial(_compute_extremum, True),
    "min": partial(_compute_extremum, False),
    "std": _compute_std,
    "var": _compute_variance,
}
