"""Which of a model's parameters gradient descent may change."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def _mask_trainable(params: Any) -> list[bool]:
    """Return whether each leaf is trained: NNX's `Param`s, Linen's "params", or else any float."""
    from flax import nnx  # an attack on a plain function does not import Flax

    def is_linen_variables(node: Any) -> bool:
        return isinstance(node, Mapping) and "params" in node and not isinstance(node, nnx.State)

    def mask_node(node: Any) -> list[bool]:
        leaves = jax.tree.leaves_with_path(node)
        if is_linen_variables(node):
            return [path[0].key == "params" for path, _ in leaves]
        if isinstance(node, nnx.Variable):
            return [isinstance(node, nnx.Param)] * len(leaves)
        return [jnp.issubdtype(node.dtype, jnp.floating)]

    nodes = jax.tree.leaves(
        params, lambda node: is_linen_variables(node) or isinstance(node, nnx.Variable)
    )
    return [is_trainable for node in nodes for is_trainable in mask_node(node)]


def get_trainable_weights(params: Any) -> list[Array]:
    """Return the trainable leaves of `params`."""
    return list(itertools.compress(jax.tree.leaves(params), _mask_trainable(params)))


def replace_trainable_weights(params: Any, weights: Iterable[Array]) -> Any:
    """Return `params` with its trainable leaves replaced by `weights`."""
    leaves, structure = jax.tree.flatten(params)
    new_weights = iter(weights)
    pairs = zip(_mask_trainable(params), leaves, strict=True)
    new_leaves = [next(new_weights) if is_trainable else leaf for is_trainable, leaf in pairs]
    return jax.tree.unflatten(structure, new_leaves)
