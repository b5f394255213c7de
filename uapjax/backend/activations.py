"""The hidden activations that published losses read, recorded from a model of any library."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from uapjax.backend.graph import PRODUCTS, Equation, Graph, bind, get_name, get_variables
from uapjax.errors import InputError


class Activations(NamedTuple):
    # Each is (N, ...), before any bias. A model without convolutions gives its matrix products.
    convolutions: list[Array]
    embeddings: Array  # (N, size), the inputs of the last linear layer


def find_last_layers(graph: Graph) -> list[Equation]:
    """Return the products that no other product follows. An ensemble has one for each member."""
    layers = []
    reached_vars = set(get_variables(graph.outputs))
    for eqn in reversed(graph.equations):
        if not reached_vars.isdisjoint(eqn.outvars):
            if get_name(eqn) in PRODUCTS:
                layers.append(eqn)
            else:
                reached_vars.update(get_variables(eqn.invars))
    return layers


def record_activations(apply: Callable[..., Any], params: Any, images: Array) -> Activations:
    """Run `apply(params, images)`, and return its activations."""
    graph = Graph.trace(partial(apply, params), images)
    last_layer_ids = set(map(id, find_last_layers(graph)))
    if not last_layer_ids:
        raise InputError(
            "this loss reads hidden activations, but JAX sees no layer in the model; "
            "a model that runs through a callback needs a loss on its logits"
        )
    products: dict[str | None, list[Array]] = {name: [] for name in PRODUCTS}
    embeddings = []

    def record(eqn: Equation, args: list[Any]) -> list[Any]:
        results = bind(eqn, args)
        products.get(get_name(eqn), []).append(results[0])
        if id(eqn) in last_layer_ids:
            embeddings.append(args[graph.is_constant(eqn.invars[0])].reshape(len(images), -1))
        return results

    graph.evaluate(record, images)
    layers = next(filter(None, products.values()))
    return Activations(
        [layer.reshape(len(images), -1) for layer in layers], jnp.concatenate(embeddings, axis=1)
    )
