"""Matrix products, normalisation and attention."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.backend.pytorch.errors import TranslationError
from uapjax.backend.pytorch.layout import (
    Tensor,
    get_kernel_order,
    wrap_elementwise,
    wrap_in_torch_order,
)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = x.to_array() @ weight.to_array(get_kernel_order(2))
    return Tensor.from_array(y if bias is None else y + bias.to_array())


def _scale_and_shift(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    x = x if scale is None else wrap_elementwise(jnp.multiply)(x, scale)
    return x if shift is None else wrap_elementwise(jnp.add)(x, shift)


def _align_with_channels(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    """Reshape each (C,) vector that is not None to broadcast along dim 1 of `x`."""
    return [vector and vector.reshape((-1,) + (1,) * (x.ndim - 2)) for vector in vectors]


def _standardize(
    x: Tensor, dims: Sequence[int], epsilon: float, subtract_mean: bool = True
) -> Tensor:
    axes = tuple(map(x.get_axis, dims))
    array = x.array - x.array.mean(axes, keepdims=True) if subtract_mean else x.array
    return x.replace_array(array * lax.rsqrt(jnp.square(array).mean(axes, keepdims=True) + epsilon))


def _batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    epsilon: float,
    *_: Any,
) -> Tensor:
    """Compute (x - mean) · scale + bias, which the rewrite folds into a preceding convolution."""
    if training:  # used in inference mode too, by layers with weight standardisation
        standardized = _standardize(x, (0, *range(2, x.ndim)), epsilon)
        return _scale_and_shift(standardized, *_align_with_channels(x, weight, bias))
    scale = _scale_and_shift(Tensor.from_array(lax.rsqrt(variance.array + epsilon)), weight, None)
    mean, scale, bias = _align_with_channels(x, mean, scale, bias)
    return _scale_and_shift(wrap_elementwise(jnp.subtract)(x, mean), scale, bias)


def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, epsilon: float = 1e-5, *_: Any
) -> Tensor:
    grouped = x.reshape((x.shape[0], groups, -1, *x.shape[2:]))
    standardized = _standardize(grouped, range(2, grouped.ndim), epsilon).reshape(x.shape)
    return _scale_and_shift(standardized, *_align_with_channels(x, weight, bias))


def _instance_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    use_input_stats: bool,
    momentum: float,
    epsilon: float,
    *_: Any,
) -> Tensor:
    if use_input_stats:
        return _group_norm(x, x.shape[1], weight, bias, epsilon)
    return _batch_norm(x, weight, bias, mean, variance, False, momentum, epsilon)


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    epsilon: float = 1e-5,
    *_: Any,
) -> Tensor:
    return _scale_and_shift(_standardize(x, range(-len(shape), 0), epsilon), weight, bias)


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any = None, epsilon: Any = None) -> Tensor:
    epsilon = float(jnp.finfo(jnp.float32).eps) if epsilon is None else epsilon
    return _scale_and_shift(
        _standardize(x, range(-len(shape), 0), epsilon, subtract_mean=False), weight, None
    )


def _compute_attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    if dropout_p:
        raise TranslationError(f"its attention uses dropout_p={dropout_p} in inference mode")
    if enable_gqa:
        key = key.repeat(query.shape[-3] // key.shape[-3], axis=-3)
        value = value.repeat(query.shape[-3] // value.shape[-3], axis=-3)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = jnp.einsum("...qc,...kc->...qk", query * scale, key)
    mask = jnp.tri(query.shape[-2], key.shape[-2], dtype=bool) if is_causal else mask
    if mask is None:
        return jax.nn.softmax(scores) @ value
    # A row that is masked in full gives zeros.
    is_visible = mask if mask.dtype == bool else mask > -jnp.inf
    scores = scores if mask.dtype == bool else scores + jnp.where(is_visible, mask, 0)
    return jax.nn.softmax(scores, where=is_visible) @ value


def _add_product(x: Array, left: Array, right: Array, beta: float = 1, alpha: float = 1) -> Array:
    return alpha * (left @ right) + (beta * x if beta else 0)


OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("addmm", "baddbmm"), wrap_in_torch_order(_add_product)),
    **dict.fromkeys(("bmm", "matmul", "mm"), wrap_in_torch_order(jnp.matmul)),
    "batch_norm": _batch_norm,
    "einsum": wrap_in_torch_order(
        lambda equation, arrays, path=None: jnp.einsum(equation, *arrays)
    ),
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": wrap_in_torch_order(_compute_attention),
    # Decomposition converts `batch_norm` to these operators, which return a tuple.
    "_native_batch_norm_legit_no_training": lambda *args: [
        _batch_norm(*args[:5], False, *args[5:])
    ],
    "_native_batch_norm_legit": lambda *args: [_batch_norm(*args[:3], None, None, *args[3:])],
}
