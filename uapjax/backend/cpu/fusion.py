"""Prevent XLA's CPU backend from fusing loops that run faster separately."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.backend.graph import Equation, bind, is_call_to
from uapjax.backend.layers import is_rewritable
from uapjax.backend.primitive import LinearOperation, prevent_cpu_fusion

_MIN_ARRAY_SIZE = 2**14  # equations on fewer elements do not benefit from a barrier


class _FusionBarrier(LinearOperation):
    """An identity that materialises its value or, if `is_transposed`, its cotangent."""

    def run_portable(self, *args: Array) -> Array:
        return args[0]

    def run_on_cpu(self, *args: Array) -> Array:
        return args[0] if self.is_transposed else prevent_cpu_fusion(args[0])


_materialize_value = _FusionBarrier()
_materialize_cotangent = _FusionBarrier(is_transposed=True)


@jax.custom_jvp
def _relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@_relu.defjvp
def _differentiate_relu(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Save a boolean mask for the backward pass. XLA would save floats, four times the memory."""
    y = _materialize_value(_relu(*primals))
    return y, lax.select(_materialize_value(y > 0), tangents[0], jnp.zeros_like(y))


def bind_with_barriers(eqn: Equation, args: list[Any]) -> list[Any]:
    """Evaluate `eqn`, with fusion barriers around a large ReLU or last-axis reduction.

    Layer norm and softmax reduce the last axis. XLA passes such a reduction to a library routine
    together with the adjacent operations, which can then take ten times as long.
    """
    name = eqn.primitive.name
    if is_call_to(eqn, jax.nn.relu) and _is_large(eqn):
        return [_relu(*args)]
    is_reduction = name in ("reduce_sum", "reduce_max")
    if is_reduction and _is_large(eqn) and eqn.params["axes"] == (args[0].ndim - 1,):
        return [_materialize_value(*bind(eqn, [_materialize_value(*args)]))]
    if name in ("add", "sub", "mul", "div") and _is_large(eqn):
        args = [_broadcast_last_axis(arg, eqn.outvars[0].aval.shape) for arg in args]
    return bind(eqn, args)


def _is_large(eqn: Equation) -> bool:
    avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    return all(map(is_rewritable, avals)) and max(aval.size for aval in avals) >= _MIN_ARRAY_SIZE


def _broadcast_last_axis(operand: Any, shape: tuple[int, ...]) -> Any:
    """Broadcast a (..., 1) `operand` to `shape`, with barriers around the cotangent's reduction."""
    if shape[-1] == 1 or jnp.shape(operand) != (*shape[:-1], 1):
        return operand
    return _materialize_cotangent(jnp.broadcast_to(_materialize_cotangent(operand), shape))
