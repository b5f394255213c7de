"""ReLU and softmax, with derivatives that need only the output, in the output's own dtype."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.backend.graph import Equation, is_call_to
from uapjax.backend.primitive import Operation, Shape


@dataclasses.dataclass(frozen=True)
class _FusionBarrier(Operation):
    """An identity that ends a fusion."""

    is_row_wise = True

    def run_portable(self, *args: Array) -> Array:
        return lax.optimization_barrier(args[0])

    def compute_jvp(self, argnum: int, tangent: Array, *args: Array) -> Array:
        return tangent


@jax.custom_jvp
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@relu.defjvp
def _differentiate_relu(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Without the barrier, the mask keeps XLA from fusing the ReLU into a convolution."""
    y = _FusionBarrier()(relu(*primals))
    return y, lax.select(y > 0, tangents[0], jnp.zeros_like(y))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def softmax(x: Array, axes: tuple[int, ...]) -> Array:
    """Compute softmax in float32, and return it in the dtype of `x`."""
    return jax.nn.softmax(x.astype(jnp.float32), axes).astype(x.dtype)


@softmax.defjvp
def _differentiate_softmax(
    axes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    y = softmax(*primals, axes)
    weights = y.astype(jnp.float32)
    tangent = tangents[0].astype(jnp.float32)
    centered = tangent - (weights * tangent).sum(axes, keepdims=True)
    return y, (weights * centered).astype(y.dtype)


def get_softmax_axes(eqn: Equation) -> tuple[int, ...] | None:
    """Return the normalised axes of an unmasked `jax.nn.softmax`; None for any other equation.

    Under the model's own `vmap` the result may be transposed. Then only axes of size 1 may move.
    """
    if not is_call_to(eqn, jax.nn.softmax) or any(atom.aval.dtype == bool for atom in eqn.invars):
        return None
    reduction, *later_equations = eqn.params["call_jaxpr"].eqns
    for inner in later_equations:
        permutation = inner.params.get("permutation", ())
        if not _keeps_element_order(permutation, inner.invars[0].aval.shape):
            return None
    return tuple(map(int, reduction.params["axes"]))


def _keeps_element_order(permutation: Any, shape: Shape) -> bool:
    """Return whether transposing an array of `shape` moves only axes of size 1."""
    nontrivial_axes = [axis for axis in permutation if shape[axis] != 1]
    return nontrivial_axes == sorted(nontrivial_axes)
