"""Find the tensors of one network among everything that a training script saved."""

import collections
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from uapjax.core.normalization import Normalization
from uapjax.data.library_errors import convert_library_errors
from uapjax.errors import InputError
from uapjax.models.formats import read_checkpoint_tree

# DataParallel, torch.compile, FSDP and activation checkpointing insert these into keys.
_WRAPPER_NAME = re.compile(
    r"(?<![^./])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_OPTIMIZER_KEY = re.compile(r"opt_state|optimi[sz]er(_?state\w*|s)?")
_STATISTIC_KEY = re.compile(r"(running_)?(mean|var)$|num_batches_tracked$")
_TRAINING_ONLY_KEY = re.compile(r"_?(criterion|\w*loss\w*|\w*metrics?|\w*acc(uracy)?)\.")
_COUNTER_KEY = re.compile(r"(^|[./])total_(ops|params)$")  # FLOP counters add these buffers
_MEAN_KEY = re.compile(r"(?P<prefix>.*[._]|)(?P<name>mean|mu)")
_STD_NAMES = ("std", "sigma")
# A small pickle can reference one list many times, and so expand to a huge tree.
_MAX_ENTRY_COUNT = 1_000_000
_MAX_KEY_LENGTH = 2_000


class WeightSelectionError(InputError):
    """A checkpoint contains several sets of weights and none is selected, or `#KEY` is unknown."""


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def strip_wrapper_names(key: str) -> str:
    """Remove `module.` and the other components that PyTorch's wrappers insert into `key`."""
    return _WRAPPER_NAME.sub("", key)


def _flatten_tree(tree: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the key and value of each array in `tree`, except those of an optimizer."""
    queue: collections.deque[tuple[str, Any]] = collections.deque([("", tree)])
    entry_count = 0
    while queue:
        path, node = queue.popleft()
        if isinstance(node, Mapping | list | tuple):
            entry_count += len(node)
            if entry_count > _MAX_ENTRY_COUNT or len(path) > _MAX_KEY_LENGTH:
                raise ValueError(
                    f"it has over {_MAX_ENTRY_COUNT:,} entries, or is nested too deeply"
                )
            for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
                # NNX saves a variable as {"value": array}.
                is_boxed = key == "value" and len(node) == 1 and hasattr(child, "shape")
                if not _OPTIMIZER_KEY.fullmatch(str(key)):
                    queue.append((path if is_boxed else f"{path}/{key}", child))
        elif hasattr(node, "is_floating_point"):  # a PyTorch tensor
            yield path[1:], (node.float() if node.is_floating_point() else node).detach().numpy()
        elif isinstance(node, np.ndarray | np.generic):
            yield path[1:], np.asarray(node, np.float32 if is_float(node) else None)


class Checkpoint:
    """All arrays of a checkpoint file or directory.

    Attributes:
        path: the file or directory.
        selector: the text after "#", which selects one of several sets of weights.
        arrays: the arrays, with floats as float32. "/" joins the keys of nested dictionaries.
        normalization: set by `get_tensors` if an input normaliser that the network lacks is stored
            with it.
    """

    def __init__(self, path: Path, selector: str = "") -> None:
        self.path = path
        self.selector = selector
        self.normalization: Normalization | None = None
        tree = read_checkpoint_tree(path)
        # A sparse or quantized tensor cannot be converted to a NumPy array.
        with convert_library_errors(f"{path} is not a checkpoint of dense tensors"):
            self.arrays = {strip_wrapper_names(key): array for key, array in _flatten_tree(tree)}

    def find_prefixes(self, keys: Collection[str]) -> list[str]:
        """Return the prefixes under which the largest number of `keys` is stored.

        There is one for each copy of the network, such as the model and its moving average.
        """
        match_counts = collections.Counter(
            stored_key[: separator.end()]
            for stored_key in self.arrays
            for separator in re.finditer(r"^|[./]", stored_key)
            if stored_key[separator.end() :].replace("/", ".") in keys
            and not _STATISTIC_KEY.search(stored_key)
        )
        return [
            prefix for prefix, count in match_counts.items() if count == max(match_counts.values())
        ]

    def get_tensors(
        self, keys: Collection[str], state_collections: Collection[str] = ("batch_stats",)
    ) -> dict[str, np.ndarray]:
        """Return the tensors of the network that has some of `keys`, without their prefix.

        The result includes the arrays of Linen's `state_collections`.

        Raises:
            WeightSelectionError: `selector` names no copy of the network, or it is empty and the
                copies differ.
        """
        prefixes = self.find_prefixes(keys) or [""]
        copies = {
            prefix[:-1] or "main": self._extract_copy(prefix, prefixes, keys, state_collections)
            for prefix in prefixes
        }
        first_copy, *other_copies = copies.values()
        are_copies_equal = all(_are_equal(first_copy, copy) for copy in other_copies)
        if self.selector in copies or (not self.selector and are_copies_equal):
            tensors = _remove_device_axis(copies.get(self.selector, first_copy))
            self.normalization = _pop_normalization(tensors, keys, self.path) if keys else None
            return tensors
        reason = f"no weights {self.selector!r}" if self.selector else "several sets of weights"
        choices = " or ".join(f"{self.path}#{selector}" for selector in copies)
        raise WeightSelectionError(f"{self.path} contains {reason}; write {choices}")

    def _extract_copy(
        self,
        prefix: str,
        all_prefixes: list[str],
        keys: Collection[str],
        state_collections: Collection[str],
    ) -> dict[str, np.ndarray]:
        """Return the tensors of the copy of the network that is stored under `prefix`."""
        tensors = {}
        parent_prefix = prefix[: prefix.rfind("/") + 1]  # of the dictionary that contains the copy
        other_prefixes = tuple(other for other in all_prefixes if not prefix.startswith(other))
        state_pattern = re.compile(rf"(.*/)?({'|'.join(state_collections)})/(?P<key>.+)")
        # If several copies have statistics, those nearest to `prefix` overwrite the others.
        for key in sorted(self.arrays, key=lambda key: _measure_proximity(key, prefix)):
            array = self.arrays[key]
            relative_key = key.removeprefix(parent_prefix)
            state_match = state_pattern.fullmatch(key)
            is_training_only = (
                _TRAINING_ONLY_KEY.match(relative_key) or _COUNTER_KEY.search(key)
            ) and not (relative_key in keys or key.removeprefix(prefix) in keys)
            if state_collections and state_match:
                tensors[state_match["key"]] = array
            elif key.startswith(other_prefixes) or is_training_only:
                continue
            elif key.startswith(prefix):
                tensors[key.removeprefix(prefix)] = array
            elif key.startswith(parent_prefix) and "/" not in relative_key and array.ndim:
                # A layer outside the network. It is kept so that loading reports it as unexpected.
                tensors[relative_key] = array
        return {key.replace("/", "."): array for key, array in tensors.items()}


def _remove_device_axis(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Undo the replication of `pmap`. Batch statistics may differ by device, and are averaged."""
    floats = {key: array for key, array in tensors.items() if is_float(array)}
    sizes = {len(array) if array.ndim > 1 else 0 for array in floats.values()}
    has_vector = any(key.endswith(("bias", "scale")) for key in floats)  # which has one axis
    is_replicated = (
        len(sizes) == 1
        and min(sizes) > (0 if has_vector else 1)
        and all((x == x[0]).all() or _STATISTIC_KEY.search(key) for key, x in floats.items())
    )
    if not is_replicated:
        return tensors
    return {
        key: array.mean(0)
        if key in floats and (array != array[0]).any()
        else np.atleast_1d(array)[0]
        for key, array in tensors.items()
    }


def _pop_normalization(
    tensors: dict[str, np.ndarray], keys: Collection[str], path: Path
) -> Normalization | None:
    """Remove each mean and standard deviation of the input that is not in `keys`, and return it."""
    normalizations = set()
    for match in filter(None, map(_MEAN_KEY.fullmatch, list(tensors))):
        std_keys = [match["prefix"] + name for name in _STD_NAMES]
        std_key = next((key for key in std_keys if key in tensors), None)
        if std_key and match[0] not in keys and tensors[match[0]].size in (1, 3):
            mean, std = tensors.pop(match[0]).ravel(), tensors.pop(std_key).ravel()
            scale = 255 if mean.max() > 1 else 1  # the normaliser takes pixels up to 255
            normalizations.add(Normalization.of(mean / scale, std / scale))
    if len(normalizations) > 1:
        raise InputError(
            f"{path} contains several normalisations: {' and '.join(map(str, normalizations))}"
        )
    return next(iter(normalizations), None)


def _are_equal(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> bool:
    """Return whether `first` and `second` have equal arrays at the keys that they share."""
    return all(np.array_equal(first[key], second[key]) for key in first.keys() & second.keys())


def _measure_proximity(key: str, prefix: str) -> tuple[int, int]:
    """Return a sort key that increases with shared path components, then with a shorter `key`."""
    return len(set(key.split("/")) & set(prefix.split("/"))), -len(key)
