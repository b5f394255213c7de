"""Load a checkpoint's tensors into a model. Their keys and shapes must match the model's."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from uapjax.errors import InputError
from uapjax.models.checkpoints import Checkpoint, is_float, strip_wrapper_names

type Tensors = Mapping[str, np.ndarray]

_TORCH_PARAMETER_NAMES = {  # by their names in Flax
    "kernel": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}
_TORCH_TO_FLAX_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}  # by the rank of the kernel
_MAX_LISTED_ITEMS = 3


def rename_tensors(tensors: Tensors, rules: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Apply each `pattern: replacement` of `rules` to the keys with `re.sub`, in order."""
    for pattern, replacement in rules.items():
        tensors = {re.sub(pattern, replacement, key): tensor for key, tensor in tensors.items()}
    return dict(tensors)


def count_tensors(tensors: Tensors, pattern: str) -> int:
    """Return the number of keys that the regular expression `pattern` matches in full."""
    return sum(re.fullmatch(pattern, key) is not None for key in tensors)


def format_truncated(items: list[str]) -> str:
    """Join the first few `items` for an error message, and give the number of the others."""
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(items[:_MAX_LISTED_ITEMS]) + suffix


def _check_shapes(expected: Mapping[str, tuple[int, ...]], tensors: Tensors, path: object) -> None:
    """Raise `InputError` unless the float `tensors` have exactly the `expected` keys and shapes.

    Integer tensors, such as step counters, are ignored.
    """
    actual = {key: tensor.shape for key, tensor in sorted(tensors.items()) if is_float(tensor)}
    mismatches = {
        "wrong shape": [
            f"{key} is {actual[key]}, not {shape}"
            for key, shape in expected.items()
            if actual.get(key, shape) != shape
        ],
        "missing": [f"{key} {shape}" for key, shape in expected.items() if key not in actual],
        "unexpected": [f"{key} {shape}" for key, shape in actual.items() if key not in expected],
    }
    reasons = [f"{name}: {format_truncated(items)}" for name, items in mismatches.items() if items]
    if reasons:
        raise InputError(f"{path} does not match the architecture; {'; '.join(reasons)}")


def load_weights(build: Callable[[nnx.Rngs], nnx.Module], tensors: Tensors, path: object) -> Any:
    """Return the built-in network of `build` with `tensors` as its weights.

    `tensors` may have the names and layout of PyTorch or of Linen. No initializer runs.
    """
    try:
        graph, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    except KeyError as error:
        raise InputError(f"{path} has no tensor {error}; is it another architecture?") from error
    is_torch = not any(key.endswith(".kernel") for key in tensors)
    stored_names = _TORCH_PARAMETER_NAMES if is_torch else {}
    destinations = {}  # key: (the variable, the permutation from the stored axes to its axes)
    for (*module_path, name), variable in nnx.to_flat_state(state):
        key = ".".join(map(str, [*module_path, stored_names.get(str(name), name)]))
        rank = len(variable.shape)
        axes = _TORCH_TO_FLAX_AXES[rank] if is_torch and name == "kernel" else tuple(range(rank))
        destinations[key] = (variable, axes)
    expected_shapes = {
        key: tuple(variable.shape[axis] for axis in np.argsort(axes))
        for key, (variable, axes) in destinations.items()
    }
    _check_shapes(expected_shapes, tensors, path)
    for key, (variable, axes) in destinations.items():
        variable.set_value(jax.device_put(tensors[key].transpose(axes)))
    return nnx.merge(graph, state)


def restore_tree(tree: Any, checkpoint: Checkpoint) -> Any:
    """Return `tree` (NNX state, Linen variables or any pytree) with the checkpoint's arrays."""
    is_linen = isinstance(tree, Mapping) and not isinstance(tree, nnx.State) and "params" in tree

    def get_key(path: tuple[Any, ...]) -> str:
        """Return the checkpoint key of a leaf: without Linen's collection or NNX's `value`."""
        is_boxed = path and getattr(path[-1], "name", None) == "value"
        path = path[1 if is_linen else 0 : -1 if is_boxed else None]
        key = jax.tree_util.keystr(path, simple=True, separator=".")
        return strip_wrapper_names(key.replace("/", "."))

    leaves = jax.tree.leaves_with_path(tree)
    expected_shapes = {get_key(path): leaf.shape for path, leaf in leaves if is_float(leaf)}
    tensors = checkpoint.get_tensors(expected_shapes, set(tree) - {"params"} if is_linen else ())
    _check_shapes(expected_shapes, tensors, checkpoint.path)

    def restore_leaf(path: tuple[Any, ...], leaf: Any) -> Any:
        is_prng_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        if not is_prng_key and get_key(path) in tensors:
            return jax.device_put(tensors[get_key(path)])
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise InputError(f"{checkpoint.path} has no tensor {get_key(path)} {leaf.shape}")
        return leaf

    return jax.tree.map_with_path(restore_leaf, tree)


def restore_torch_module(module: Any, checkpoint: Checkpoint) -> None:
    """Convert the PyTorch `module` to float32, and load the checkpoint into it in place."""
    import torch

    state = module.float().state_dict()
    stored_keys = {key: strip_wrapper_names(key) for key in state}
    expected_shapes = {
        stored_keys[key]: tuple(tensor.shape)
        for key, tensor in state.items()
        if tensor.is_floating_point()
    }
    tensors = checkpoint.get_tensors(expected_shapes)
    _check_shapes(expected_shapes, tensors, checkpoint.path)
    restored = {
        key: torch.tensor(tensors[stored_key])
        for key, stored_key in stored_keys.items()
        if stored_key in tensors
    }
    module.load_state_dict(state | restored)
