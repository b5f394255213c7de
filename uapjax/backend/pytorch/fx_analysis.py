"""Queries on the FX graph that `torch.export` produces."""

import collections
import operator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from uapjax.backend.pytorch.operators import OPERATORS

_SCALAR_READ_OPERATORS = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")


def get_operator_name(target: Any) -> str:
    """Return the name of a node's `target`. An in-place operator gets its functional name."""
    if getattr(target, "namespace", None) in ("aten", "uapjax"):
        name = target.overloadpacket.__name__
        return name if name.endswith("__") else name.removesuffix("_")
    return f"python.{target.__name__}" if target in vars(operator).values() else str(target)


def has_translation(node: Any) -> bool:
    """Return whether `node` can be translated without a decomposition."""
    name = get_operator_name(node.target)
    return (
        node.op != "call_function" or name in OPERATORS or name.startswith(("python.", "wrap_with"))
    )


def find_live_nodes(graph: Any) -> list[Any]:
    """Return the nodes that the output depends on, in order. This excludes assertions."""
    live_nodes = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in live_nodes:
            live_nodes.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in live_nodes]


def has_aliased_write(graph: Any) -> bool:
    """Return whether an in-place operator modifies an input, or a tensor that is read later."""
    aliases_by_storage: dict[Any, list[Any]] = collections.defaultdict(list)
    for node in graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor):
            aliases = aliases_by_storage[StorageWeakRef(value.untyped_storage())]
            is_in_place = hasattr(node.target, "_schema") and node.target._schema.is_mutable
            if is_in_place and any(
                alias.op == "placeholder" or any(user > node for user in alias.users)
                for alias in aliases
            ):
                return True
            aliases.append(node)
    return False


def has_scalar_read(graph: Any, input_names: set[str]) -> bool:
    """Return whether Python code may read a value that depends on one of `input_names`."""
    # Storages are tracked instead of nodes, so that a write through a view is detected.
    dependent_storages: set[StorageWeakRef] = set()
    for node in graph.nodes:
        if node.op == "get_attr":  # a block under `no_grad` or `autocast`
            subgraph = getattr(graph.owning_module, node.target).graph
            if has_scalar_read(
                subgraph, {arg.name for arg in subgraph.find_nodes(op="placeholder")}
            ):
                return True
        if node.name in input_names or dependent_storages & _get_storages(*node.all_input_nodes):
            if get_operator_name(node.target) in _SCALAR_READ_OPERATORS:
                return True
            dependent_storages |= _get_storages(node)
    return False


def _get_storages(*nodes: Any) -> set[StorageWeakRef]:
    return {
        StorageWeakRef(value.untyped_storage())
        for value in torch.utils._pytree.tree_leaves([node.meta.get("val") for node in nodes])
        if isinstance(value, torch.Tensor)
    }
