"""A model's network without the steps around it that can mask its gradient.

The rules depend on shapes and primitives alone, so they apply to a model of any library.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from uapjax.backend.activations import find_last_layers
from uapjax.backend.graph import Equation, Graph, bind, get_name

_STEP_FUNCTIONS = ("round", "floor", "ceil", "sign", "stop_gradient", "reduce_precision")
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_AFFINE_STEPS = ("add", "convert_element_type")


def _with_identity_gradient(value: Array, source: Array) -> Array:
    return lax.stop_gradient(value) + (source - lax.stop_gradient(source)).astype(value.dtype)


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.floating)


def _remove_output_steps(graph: Graph) -> Graph:
    """End the graph after the last linear layer and its bias, if that has the outputs' shape."""
    layers = find_last_layers(graph)
    if len(layers) != 1 or layers[0].outvars[0].aval.shape != graph.outputs[0].aval.shape:
        return graph
    logits = layers[0].outvars[0]
    while (eqn := graph.get_only_consumer(logits)) and get_name(eqn) in _AFFINE_STEPS:
        logits = eqn.outvars[0]
    return dataclasses.replace(graph, outputs=[logits])


def _run_equation(images: Array, eqn: Equation, args: list[Any]) -> list[Any]:
    name = get_name(eqn)
    if all(var.aval.shape == images.shape for var in eqn.outvars):
        return bind(eqn, lax.stop_gradient(args))  # a preprocessing step
    # Where preprocessing ends, its Jacobian becomes the identity.
    is_image = [jnp.shape(arg) == images.shape and _is_float(arg) for arg in args]
    args = [
        _with_identity_gradient(arg, images) if flag else arg
        for arg, flag in zip(args, is_image, strict=True)
    ]
    if name in _CUSTOM_DERIVATIVES and (any(is_image) or name == "custom_vjp_call"):
        body = Graph.from_jaxpr(eqn.params["call_jaxpr"])
        return body.evaluate(partial(_run_equation, images), *args)
    if name in _STEP_FUNCTIONS and _is_float(args[0]):
        return [_with_identity_gradient(bind(eqn, args)[0], args[0])]
    return bind(eqn, args)


@dataclasses.dataclass(frozen=True)
class StraightThroughApply:
    """`apply` with backward-pass differentiable approximation (BPDA) applied automatically.

    Preprocessing, rounding and `stop_gradient` keep their values and get the identity's gradient.
    Custom gradients are ignored, and any steps after the last linear layer are removed.
    """

    apply: Callable[[Any, Array], Array]

    def __call__(self, params: Any, images: Array) -> Array:
        graph = _remove_output_steps(Graph.trace(partial(self.apply, params), images))
        return graph.evaluate(partial(_run_equation, images), images)
