"""The rules of the model rewrite for GPUs and TPUs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from uapjax.backend.accelerator import activations, bfloat16, convolution
from uapjax.backend.graph import Equation, Graph, bind, is_call_to, walk_equations
from uapjax.backend.layers import Layer, get_geometry, is_rewritable
from uapjax.backend.rewrite import Rules, Weights


@jax.custom_jvp
def _substitute_prepared(original: Array, prepared: Array) -> Array:
    """Return `prepared`, a precomputed copy of `original`, with the derivative of `original`."""
    return prepared.astype(original.dtype)


_substitute_prepared.defjvp(lambda primals, tangents: (_substitute_prepared(*primals), tangents[0]))


def _has_wide_layer(graph: Graph) -> bool:
    """Return whether a layer has enough channels for the model to benefit from bfloat16."""
    geometries = map(get_geometry, walk_equations(graph.equations))
    return any(geometry and geometry.is_wide for geometry in geometries)


class AcceleratorRules(Rules):
    """Rearrange kernels for matrix units, and run in bfloat16 if `reduced_precision` allows."""

    def prepare_layers(self, graph: Graph, layers: list[Layer], weights: list[Weights]) -> Any:
        hidden_ids = bfloat16.find_hidden_equations(graph)
        is_reduced = self.reduced_precision.forward and _has_wide_layer(graph)

        def prepare_layer(layer: Layer, kernel: Array, bias: Array | None) -> Weights | None:
            arrays = convolution.arrange_kernel(layer.geometry, kernel), bias
            if is_reduced and id(layer) in hidden_ids:
                return jax.tree.map(lambda array: array.astype(jnp.bfloat16), arrays)
            is_unchanged = layer.is_dense and not layer.is_scaled  # avoid storing a second copy
            return None if is_unchanged else arrays

        return [prepare_layer(layer, *pair) for layer, pair in zip(layers, weights, strict=True)]

    def run_layer(self, layer: Layer, images: Array, weights: Weights, prepared: Any) -> Array:
        kernel, bias = weights
        kernel = convolution.arrange_kernel(layer.geometry, kernel)
        if prepared is not None:
            kernel, bias = jax.tree.map(_substitute_prepared, (kernel, bias), prepared)
        return convolution.convolve(layer.geometry, images, kernel, bias, layer.precision)

    def run_equation(self, eqn: Equation, args: list[Any]) -> list[Any]:
        if is_call_to(eqn, jax.nn.relu) and is_rewritable(eqn.outvars[0].aval):
            return [activations.relu(*args)]
        return bind(eqn, args)

    def run_model(self, graph: Graph, evaluate: Callable[[Array], Any], images: Array) -> Any:
        if not (self.reduced_precision.backward and _has_wide_layer(graph)):
            return evaluate(images)
        if self.reduced_precision.forward:
            return bfloat16.run_in_bfloat16(evaluate, images)
        return bfloat16.differentiate_in_bfloat16(evaluate, images)
