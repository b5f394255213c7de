"""Elementwise operators. At a non-differentiable point, each has PyTorch's subgradient."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.backend.pytorch.errors import TranslationError
from uapjax.backend.pytorch.layout import Tensor, wrap_elementwise


def _scale(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else x * alpha


def _divide(x: Array, y: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "trunc":
        return jnp.trunc(x / y).astype(jnp.result_type(x, y))
    return x // y if rounding_mode else x / y


def _power(x: Any, y: Any) -> Array:
    is_integer_power = (
        isinstance(y, float) and y.is_integer() and jnp.issubdtype(x.dtype, jnp.floating)
    )
    return x ** (int(y) if is_integer_power else y)


def _clamp(x: Array, min_value: Any = None, max_value: Any = None) -> Array:
    """At a bound, the gradient is 0 if the bound is a scalar, and 0.5 if it is a tensor."""
    for bound, is_inside, clip_to_bound in (
        (min_value, operator.gt, jnp.maximum),
        (max_value, operator.lt, jnp.minimum),
    ):
        if isinstance(bound, Array):
            x = clip_to_bound(x, bound)
        elif bound is not None:
            x = jnp.where(is_inside(x, bound), x, clip_to_bound(lax.stop_gradient(x), bound))
    return x


def _hardsigmoid(x: Array) -> Array:
    return _clamp(x / 6 + 0.5, 0, 1)


def _gelu(x: Array) -> Array:
    return x * (0.5 + 0.5 * lax.erf(x * math.sqrt(0.5)))


def _leaky_relu(x: Array, slope: Any = 0.01) -> Array:
    return jnp.where(x > 0, x, x * slope)


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return wrap_elementwise(_leaky_relu)(x, slope.reshape((-1,) + (1,) * (x.ndim - 2)))


def _elu(x: Array, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


def _softplus(x: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _dropout(x: Array, rate: float, train: bool) -> Array:
    if train and rate:
        raise TranslationError(f"it uses dropout with p={rate} in inference mode")
    return x


def _cast(x: Array, dtype: Any = None, *_: Any, **__: Any) -> Array:
    if dtype in ("uint8", "int8", "int16"):  # PyTorch wraps around, where XLA would saturate
        x = x.astype(jnp.int32)
    return x if dtype is None else x.astype(dtype)


def _atan2(y: Array, x: Array) -> Array:
    """At the origin, the gradient is 0."""
    is_origin = (x == 0) & (y == 0)
    angle = jnp.atan2(y, jnp.where(is_origin, 1, x))
    return jnp.where(is_origin, jnp.atan2(*lax.stop_gradient((y, x))), angle)


def _copy(x: Array, source: Array, *_: Any) -> Array:
    return _cast(jnp.broadcast_to(source, x.shape), x.dtype)


# `jax.checkpoint` makes the backward pass store only the activation's input.
_GELU_VARIANTS = {"none": jax.checkpoint(_gelu), "tanh": jax.checkpoint(jax.nn.gelu)}
_NUMPY_FUNCTIONS = """
    acos asin atan bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos cosh exp exp2 expm1
    floor floor_divide fmod isinf isnan log log10 log1p log2 logical_and logical_not logical_or
    maximum minimum reciprocal remainder round sign sin sinh sqrt square tan tanh trunc where
"""
_PYTHON_OPERATORS = "__and__ __or__ eq ge gt le lt mul ne neg"
_IDENTITY_OPERATORS = "alias clone contiguous lift_fresh_copy"
_DROPOUT_OPERATORS = "alpha_dropout dropout feature_alpha_dropout feature_dropout"

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _NUMPY_FUNCTIONS.split()},
    **{name: getattr(operator, name) for name in _PYTHON_OPERATORS.split()},
    **dict.fromkeys(_IDENTITY_OPERATORS.split(), lambda x: x),
    **dict.fromkeys(_DROPOUT_OPERATORS.split(), _dropout),
    "_to_copy": _cast,
    "abs": lambda x: x * jnp.sign(x),
    "add": lambda x, y, alpha=1: x + _scale(y, alpha),
    "addcmul": lambda x, y, z, value=1: x + _scale(y * z, value),
    "atan2": _atan2,
    "clamp": _clamp,
    "clamp_max": lambda x, max_value: _clamp(x, None, max_value),
    "clamp_min": _clamp,
    "clip": _clamp,
    "copy": _copy,
    "detach": lax.stop_gradient,
    "div": _divide,
    "elu": _elu,
    "empty_like": jnp.zeros_like,
    "erf": lax.erf,
    "fill": jnp.full_like,
    "full_like": jnp.full_like,
    "gelu": lambda x, approximate="none": _GELU_VARIANTS[approximate](x),
    "hardsigmoid": _hardsigmoid,
    "hardswish": jax.checkpoint(lambda x: x * _hardsigmoid(x)),
    "hardtanh": lambda x, min_value=-1.0, max_value=1.0: _clamp(x, min_value, max_value),
    "leaky_relu": _leaky_relu,
    "masked_fill": lambda x, mask, value: jnp.where(mask, jnp.asarray(value, x.dtype), x),
    "mish": jax.nn.mish,
    "ones_like": jnp.ones_like,
    "pow": _power,
    "relu": jax.nn.relu,
    "relu6": lambda x: _clamp(x, 0, 6),
    "rsqrt": lax.rsqrt,
    "rsub": lambda x, y, alpha=1: y - _scale(x, alpha),
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.checkpoint(jax.nn.silu),
    "softplus": _softplus,
    "sub": lambda x, y, alpha=1: x - _scale(y, alpha),
    "to": _cast,
    "zeros_like": jnp.zeros_like,
}
OPERATORS = {name: wrap_elementwise(function) for name, function in _FUNCTIONS.items()} | {
    "prelu": _prelu,
    "type_as": lambda x, other: x.replace_array(_cast(x.array, other.array.dtype)),
}
