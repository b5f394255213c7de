"""Run any JAX model with device-specific implementations of its layers.

The model is traced to a `Graph`, in which batch norms are folded into the layers before them and
max pools save their argmax. A device's `Rules` then select the implementation of each layer.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.backend.graph import (
    CHECKPOINTS,
    Equation,
    Graph,
    bind_with_body,
    get_name,
    read_values,
    walk_equations,
)
from uapjax.backend.layers import Layer, fuse_layers, get_geometry
from uapjax.backend.pooling import POOLS, MaxPool, find_pooled_axis, run_pool
from uapjax.backend.precision import ReducedPrecision
from uapjax.pytree import PyTree, static

Apply = Callable[[Any, Array], Any]
Weights = tuple[Array, Array | None]  # a layer's HWIO kernel and its bias, after folding


@dataclasses.dataclass(frozen=True)
class Rules(abc.ABC):
    """The device-specific part of the rewrite."""

    reduced_precision: ReducedPrecision

    @abc.abstractmethod
    def prepare_layers(self, graph: Graph, layers: list[Layer], weights: list[Weights]) -> Any:
        """Return a sequence with a pytree for each layer, which `run_layer` gets as `prepared`."""

    @abc.abstractmethod
    def run_layer(self, layer: Layer, images: Array, weights: Weights, prepared: Any) -> Array:
        """Convolve NHWC images and add the bias. `prepared` may be None.

        The result is NHWC, or already has the shape that the model expects.
        """

    @abc.abstractmethod
    def run_equation(self, eqn: Equation, args: list[Any]) -> list[Any]:
        """Evaluate an equation that is neither a layer nor a max pool."""

    def run_model(self, graph: Graph, evaluate: Callable[[Array], Any], images: Array) -> Any:
        """Return `evaluate(images)`, the rewritten model's float32 outputs."""
        return evaluate(images)


class PreparedLayers(PyTree):
    """The weights of a model's layers in a device's layout, in evaluation order."""

    signature: tuple[Any, ...] = static(default=())
    layers: tuple[Any, ...] = ()


def _contains_layers(eqn: Equation) -> bool:
    return any(get_name(inner) in POOLS or get_geometry(inner) for inner in walk_equations([eqn]))


@jax.jit
def _call_model(model: Callable[[Array], Any], images: Array) -> Any:
    """Call `model` under `jit`, which caches its trace for use at every precision."""
    return model(images)


def _should_inline(call: Equation) -> bool:
    return call.params["name"] == "_call_model" or _contains_layers(call)


def _trace_model(apply: Apply, params: Any, images: Any) -> Graph:
    with jax.softmax_custom_jvp(True):  # so that a softmax is one equation in every version of JAX
        call = partial(_call_model, jax.tree_util.Partial(apply, params))
        return Graph.trace(call, images, should_inline=_should_inline)


def _is_preparable(node: Equation) -> bool:
    return isinstance(node, Layer) and node.has_constant_kernel


def _get_signature(graph: Graph) -> tuple[Any, ...]:
    layers = filter(_is_preparable, graph.equations)
    return tuple((layer.geometry, *map(get_name, layer.equations)) for layer in layers)


def _run_node(rules: Rules, prepared: Iterator[Any], node: Equation, args: list[Any]) -> list[Any]:
    if isinstance(node, Layer):
        weights = node.fold_weights(*args[1:])
        prepared_layer = next(prepared, None) if _is_preparable(node) else None
        outputs = rules.run_layer(node, node.convert_inputs(args[0]), weights, prepared_layer)
        return [node.convert_outputs(outputs)]
    axis = find_pooled_axis(node) if get_name(node) == "reduce_window_max" else None
    if axis is not None:
        return [run_pool(MaxPool, node, axis, *args)]
    if get_name(node) in ("scan", *CHECKPOINTS) and _contains_layers(node):
        body = Graph.from_jaxpr(node.params["jaxpr"], _contains_layers)
        body = fuse_layers(body, should_fold=False)
        rule = partial(_run_node, rules, iter(()))
        return bind_with_body(node, args, partial(body.evaluate, rule))
    return rules.run_equation(node, args)


def prepare_model(
    rules: Rules, apply: Apply, params: Any, input_shape: tuple[int, ...]
) -> PreparedLayers:
    """Fold and rearrange the model's weights once, for many calls of `run_rewritten`."""
    image = jax.ShapeDtypeStruct((1, *input_shape), jnp.float32)
    graph = fuse_layers(_trace_model(apply, params, image), should_fold=True)
    constants = graph.evaluate_constants()
    layers = list(filter(_is_preparable, graph.equations))
    weights = [layer.fold_weights(*read_values(constants, layer.invars[1:])) for layer in layers]
    prepared_layers = rules.prepare_layers(graph, layers, lax.stop_gradient(weights))
    return PreparedLayers(_get_signature(graph), tuple(prepared_layers))


def run_rewritten(
    rules: Rules, apply: Apply, params: Any, images: Array, prepared: PreparedLayers | None
) -> Any:
    """Return `apply(params, images)`, with the same values and derivatives up to rounding."""
    unfused = _trace_model(apply, params, images)
    graph = fuse_layers(unfused, should_fold=True)
    # The layers differ where a model depends on the batch size, as by looping over its images.
    if prepared is None or prepared.signature != _get_signature(graph):
        graph = fuse_layers(unfused, should_fold=False)
        prepared = PreparedLayers()

    def evaluate(images: Array) -> Any:
        return graph.evaluate(partial(_run_node, rules, iter(prepared.layers)), images)

    return rules.run_model(graph, evaluate, images)
