"""Evaluate a float32 function with its activations and matrix products in bfloat16.

Values enter bfloat16 at the first hidden layer, so pixels are preprocessed in float32. Reductions
and nonlinear functions compute in float32, and XLA fuses them with the conversions around them.
The last product, which gives the logits, and all that follows it stay in float32.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from uapjax.backend.accelerator import activations
from uapjax.backend.cpu.convolution import Convolution
from uapjax.backend.graph import (
    CHECKPOINTS,
    PRODUCTS,
    Equation,
    Graph,
    bind,
    bind_with_body,
    get_variables,
    is_call_to,
    walk_equations,
)
from uapjax.backend.layers import get_geometry

_MIN_HIDDEN_CHANNELS = 16  # a layer with fewer is treated as pixel preprocessing
# These run in bfloat16 if one of their operands is in it. "layer" is an `Operation`.
_BFLOAT16_PRIMITIVES = {
    *("add", "add_any", "mul", "neg", "max", "min", "select_n", "reduce_max", "reduce_window_max"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile", "pad", "gather"),
    *("slice", "dynamic_slice", "dynamic_update_slice", "concatenate", "split", "stack", "unstack"),
    *("copy", "stop_gradient", "optimization_barrier", "layer"),
}


def _get_convolution(eqn: Equation) -> Convolution | None:
    operation = eqn.params.get("operation")
    return operation if isinstance(operation, Convolution) else None


def _contains_hidden_layer(eqn: Equation) -> bool:
    for inner in walk_equations([eqn]):
        convolution = _get_convolution(inner)
        geometry = convolution.geometry if convolution else get_geometry(inner)
        if geometry and geometry.kernel_shape[3] >= _MIN_HIDDEN_CHANNELS:
            return True
    return False


def _contains_product(eqn: Equation) -> bool:
    equations = walk_equations([eqn])
    return any(inner.primitive.name in PRODUCTS or _get_convolution(inner) for inner in equations)


def find_hidden_equations(graph: Graph) -> set[int]:
    """Return the ids of the equations from a first hidden layer up to a last product, excluded."""
    product_inputs: set[Any] = set()  # everything that a later product depends on
    for eqn in reversed(graph.equations):
        if not product_inputs.isdisjoint(eqn.outvars) or _contains_product(eqn):
            product_inputs.update(get_variables(eqn.invars))
    hidden_vars: set[Any] = set()
    hidden_ids = set()
    for eqn in graph.equations:
        if not hidden_vars.isdisjoint(get_variables(eqn.invars)) or _contains_hidden_layer(eqn):
            hidden_vars.update(eqn.outvars)
            if not product_inputs.isdisjoint(eqn.outvars):
                hidden_ids.add(id(eqn))
    return hidden_ids


def _is_bfloat16(value: Any) -> bool:
    return jnp.result_type(value) == jnp.bfloat16


def _cast_to_bfloat16(values: list[Any]) -> list[Any]:
    return [
        lax.convert_element_type(value, jnp.bfloat16)
        if jnp.result_type(value) == jnp.float32
        else value
        for value in values
    ]


def _restore_dtypes(values: list[Any], atoms: list[Any]) -> list[Any]:
    """Cast bfloat16 values back to the dtypes with which they were traced."""
    return [
        value.astype(atom.aval.dtype) if _is_bfloat16(value) else value
        for value, atom in zip(values, atoms, strict=True)
    ]


def _run_body(eqn: Equation, args: list[Any]) -> list[Any]:
    graph = Graph.from_jaxpr(eqn.params["jaxpr"])
    evaluate = partial(graph.evaluate, _run_equation)
    if eqn.primitive.name in CHECKPOINTS:
        return bind_with_body(eqn, args, evaluate)
    # The dtype of a loop's carry cannot change.
    args = _restore_dtypes(args, eqn.invars)
    return bind_with_body(eqn, args, lambda *args: _restore_dtypes(evaluate(*args), graph.outputs))


def _run_equation(eqn: Equation, args: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    if name in ("scan", *CHECKPOINTS):
        return _run_body(eqn, args)
    dtypes = {atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)}
    float_dtypes = {dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)}
    if float_dtypes != {jnp.dtype(jnp.float32)}:  # the model chose its own dtypes here
        return bind(eqn, _restore_dtypes(args, eqn.invars))

    convolution = _get_convolution(eqn)
    if convolution is not None:
        return [dataclasses.replace(convolution, precision=None)(*_cast_to_bfloat16(args))]
    if name in PRODUCTS:
        args = _cast_to_bfloat16(args)
        return bind(eqn, args, precision=None, preferred_element_type=jnp.dtype(jnp.bfloat16))
    if not any(map(_is_bfloat16, args)):
        return bind(eqn, args)
    if is_call_to(eqn, activations.relu):
        return [activations.relu(*args)]
    axes = activations.get_softmax_axes(eqn)
    if axes:
        return [activations.softmax(args[0], axes).reshape(eqn.outvars[0].aval.shape)]
    if name == "convert_element_type" and len(dtypes) == 1:
        return args
    if name == "mul" and len({jnp.shape(arg) for arg in args} - {()}) > 1:
        # A broadcast factor is a statistic or a gate. Its cotangent is a sum, which needs float32.
        return _cast_to_bfloat16(bind(eqn, _restore_dtypes(args, eqn.invars)))
    if name in _BFLOAT16_PRIMITIVES:
        return bind(eqn, _cast_to_bfloat16(args))
    return bind(eqn, _restore_dtypes(args, eqn.invars))


def _is_residual_sum(graph: Graph, eqn: Equation) -> bool:
    """Return whether `eqn` adds two activations of one shape, for more than one consumer."""
    if eqn.primitive.name != "add" or any(map(graph.is_constant, eqn.invars)):
        return False
    left, right = eqn.invars
    return left.aval.shape == right.aval.shape and graph.count_consumers(eqn.outvars[0]) > 1


def run_in_bfloat16(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)` in its original dtypes. Its derivatives are in bfloat16 too."""
    graph = Graph.trace(function, *args)
    hidden_ids = find_hidden_equations(graph)

    def run_equation(eqn: Equation, args: list[Any]) -> list[Any]:
        if id(eqn) not in hidden_ids:
            return bind(eqn, _restore_dtypes(args, eqn.invars))
        outputs = _run_equation(eqn, args)
        # XLA would otherwise add up the whole chain of residual branches again for every consumer.
        return lax.optimization_barrier(outputs) if _is_residual_sum(graph, eqn) else outputs

    outputs, structure = jax.tree.flatten(graph.evaluate(run_equation, *args))
    return jax.tree.unflatten(structure, _restore_dtypes(outputs, graph.outputs))


def differentiate_in_bfloat16(function: Callable[[Array], Any], images: Array) -> Any:
    """Return `function(images)` in float32, with only its derivatives in bfloat16."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(images)

    def evaluate(*args: Any) -> list[Any]:
        return jax.core.eval_jaxpr(program.jaxpr, args[:-1], args[-1])

    def differentiate(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        nonzero = {
            i: tangent
            for i, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero)
        }

        def evaluate_at(perturbed: dict[int, Any]) -> list[Any]:
            return evaluate(*(perturbed.get(i, primal) for i, primal in enumerate(primals)))

        outputs, linear_function = jax.linearize(evaluate_at, {i: primals[i] for i in nonzero})
        return outputs, run_in_bfloat16(linear_function, nonzero)

    custom_function = jax.custom_jvp(evaluate)
    custom_function.defjvp(differentiate, symbolic_zeros=True)
    outputs = custom_function(*program.consts, images)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)
