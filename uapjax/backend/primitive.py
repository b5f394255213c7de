"""One JAX primitive for all operations whose implementation depends on the platform.

The implementation is selected when a program is lowered, so CPU-specific code is never part of a
GPU or TPU program. Each operation defines its own JVP and transpose rules, so forward and reverse
differentiation work to any order.
"""

import abc
import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Shape = tuple[int, ...]
_call_barrier = jax.jit(lax.optimization_barrier)


class Operation(abc.ABC):
    """The parameter of the primitive. Subclasses are frozen dataclasses."""

    dtype: Any = None  # the result's dtype; None selects the dtype of the first argument
    is_row_wise = False  # whether row i of the result depends only on row i of each argument

    def __call__(self, *args: Array) -> Array:
        """Bind the primitive to `args`."""
        return _layer_p.bind(*args, operation=self)

    def get_output_shape(self, *shapes: Shape) -> Shape:
        """Return the result's shape, given the shapes of the arguments."""
        return shapes[0]

    @abc.abstractmethod
    def run_portable(self, *args: Array) -> Array:
        """Compute the result with an implementation that runs on any platform."""

    def run_on_cpu(self, *args: Array) -> Array:
        """Compute the result with the implementation for XLA's CPU backend."""
        return self.run_portable(*args)

    @abc.abstractmethod
    def compute_jvp(self, argnum: int, tangent: Array, *args: Array) -> Array | None:
        """Return the result's tangent, given the tangent of `args[argnum]`. None means zero."""

    def compute_transpose(self, argnum: int, cotangent: Array, *args: Any) -> Array:
        """Return the cotangent of `args[argnum]`, a linear argument that is passed as None."""
        raise NotImplementedError(f"{self} is not linear in argument {argnum}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearOperation(Operation):
    """An operation that is linear in its first argument, and has no derivative for the others."""

    is_transposed: bool = False

    def compute_jvp(self, argnum: int, tangent: Array, *args: Array) -> Array | None:
        return self(tangent, *args[1:]) if argnum == 0 else None

    def compute_transpose(self, argnum: int, cotangent: Array, *args: Any) -> Array:
        return dataclasses.replace(self, is_transposed=not self.is_transposed)(cotangent, *args[1:])


@dataclasses.dataclass(frozen=True)
class _BatchedOperation(Operation):
    """`operation` under `vmap`. Each entry of `in_axes` is 0 or None."""

    operation: Operation
    in_axes: tuple[int | None, ...]

    @property
    def dtype(self) -> Any:
        return self.operation.dtype

    def get_output_shape(self, *shapes: Shape) -> Shape:
        row_shapes = (
            shape if axis is None else shape[1:]
            for shape, axis in zip(shapes, self.in_axes, strict=True)
        )
        return (shapes[self.in_axes.index(0)][0], *self.operation.get_output_shape(*row_shapes))

    def run_portable(self, *args: Array) -> Array:
        return jax.vmap(self.operation.run_portable, self.in_axes)(*args)

    def run_on_cpu(self, *args: Array) -> Array:
        return jax.vmap(self.operation.run_on_cpu, self.in_axes)(*args)

    def compute_jvp(self, argnum: int, tangent: Array, *args: Array) -> Array | None:
        rule = partial(self.operation.compute_jvp, argnum)
        return jax.vmap(rule, (self.in_axes[argnum], *self.in_axes))(tangent, *args)

    def compute_transpose(self, argnum: int, cotangent: Array, *args: Any) -> Array:
        rule = partial(self.operation.compute_transpose, argnum)
        rows = jax.vmap(rule, (0, *self.in_axes))(cotangent, *args)
        return rows if self.in_axes[argnum] == 0 else rows.sum(axis=0)


def is_static_and_unsharded(aval: Any) -> bool:
    """Return whether an `Operation` supports `aval`: no symbolic size, no explicit sharding."""
    return all(isinstance(size, int) for size in aval.shape) and not any(aval.sharding.spec)


def prevent_cpu_fusion(array: Array) -> Array:
    """Return `array`, materialised in full before any consumer reads it.

    Some XLA versions remove an `optimization_barrier` before fusion, but none fuses across a call.
    """
    return set_xla_metadata(_call_barrier(array), inlineable="false")


def _run_portable(*args: Array, operation: Operation) -> Array:
    return operation.run_portable(*args)


def _run_on_cpu(*args: Array, operation: Operation) -> Array:
    return operation.run_on_cpu(*args)


def _get_output_aval(*avals: Any, operation: Operation) -> Any:
    return avals[0].update(
        shape=operation.get_output_shape(*(aval.shape for aval in avals)),
        dtype=jnp.dtype(operation.dtype or avals[0].dtype),
        weak_type=False,
    )


def _compute_jvp(
    args: Sequence[Array], tangents: Sequence[Any], operation: Operation
) -> tuple[Array, Any]:
    result = operation(*args)
    terms = [
        operation.compute_jvp(argnum, tangent, *args)
        for argnum, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero
    ]
    nonzero_terms = [term for term in terms if term is not None]
    if not nonzero_terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, sum(nonzero_terms[1:], nonzero_terms[0])


def _compute_transpose(cotangent: Any, *args: Any, operation: Operation) -> list[Any]:
    primals = [None if ad.is_undefined_primal(arg) else arg for arg in args]
    return [
        operation.compute_transpose(argnum, cotangent, *primals)
        if primal is None and type(cotangent) is not ad.Zero
        else None
        for argnum, primal in enumerate(primals)
    ]


def _run_batched(
    args: Sequence[Array], axes: Sequence[Any], operation: Operation
) -> tuple[Array, int]:
    batched = _BatchedOperation(operation, tuple(None if axis is None else 0 for axis in axes))
    args = [
        arg if axis is None else jnp.moveaxis(arg, axis, 0)
        for arg, axis in zip(args, axes, strict=True)
    ]
    if not all(is_static_and_unsharded(jax.typeof(arg)) for arg in args):
        return batched.run_portable(*args), 0
    if operation.is_row_wise and None not in axes and args[0].ndim > 1:
        # Merge the mapped axis into the batch axis, as a convolution does, so XLA can fuse the two.
        rows = operation(*(lax.collapse(arg, 0, 2) for arg in args))
        return rows.reshape(*args[0].shape[:2], *rows.shape[1:]), 0
    return batched(*args), 0


_layer_p = Primitive("layer")
_layer_p.def_impl(_run_portable)
_layer_p.def_abstract_eval(_get_output_aval)
ad.primitive_jvps[_layer_p] = _compute_jvp
ad.primitive_transposes[_layer_p] = _compute_transpose
batching.primitive_batchers[_layer_p] = _run_batched
mlir.register_lowering(_layer_p, mlir.lower_fun(_run_portable, multiple_results=False))
mlir.register_lowering(_layer_p, mlir.lower_fun(_run_on_cpu, multiple_results=False), "cpu")
