"""Read checkpoint files, whose format is detected from their content. Reading never runs code."""

import collections
import json
import logging
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import serialization

from uapjax.data.archives import list_npz_keys, read_npz
from uapjax.data.library_errors import convert_library_errors
from uapjax.data.signatures import HEADER_BYTES, HUB_WEIGHT_FILES, detect_format
from uapjax.data.text import read_text
from uapjax.data.torch_files import read_torch
from uapjax.errors import InputError

log = logging.getLogger("uapjax")

MAX_JSON_BYTES = 64 * 2**20


def detect_file_format(path: Path) -> str | None:
    with path.open("rb") as file:
        return detect_format(file.read(HEADER_BYTES))


def _list_saved_steps(directory: Path) -> list[Path]:
    """Return the steps that Orbax's manager or `flax.training.checkpoints` saved, oldest first."""
    matches = {path: re.fullmatch(r"(\w+_)?(\d+)", path.name) for path in directory.iterdir()}
    step_indices = {
        path: int(match[2])
        for path, match in matches.items()
        if match
        and (_list_orbax_items(path) if path.is_dir() else detect_file_format(path) == "msgpack")
    }
    return sorted(step_indices, key=step_indices.__getitem__)


def _list_orbax_items(directory: Path) -> list[Path]:
    """Return `[directory]` if it is an Orbax item, or its items if it is a manager's step."""
    if (directory / "_METADATA").is_file():
        return [directory]
    is_step = any((directory / name).exists() for name in ("_CHECKPOINT_METADATA", "default"))
    return sorted(file.parent for file in directory.glob("*/_METADATA")) if is_step else []


def find_hub_weights(directory: Path) -> Path | None:
    """Return the first of `HUB_WEIGHT_FILES` that exists in `directory`, or None."""
    return next(filter(Path.is_file, (directory / name for name in HUB_WEIGHT_FILES)), None)


def is_model_path(path: Path) -> bool:
    """Return whether `path` is a file or a directory in one of the checkpoint formats."""
    try:
        if path.is_dir():
            return bool(
                find_hub_weights(path) or _list_orbax_items(path) or _list_saved_steps(path)
            )
        return path.is_file() and detect_file_format(path) is not None
    except OSError:
        return False


def _read_orbax_item(directory: Path) -> Any:
    """Restore NumPy arrays, so that the devices on which they were saved need not exist."""
    import orbax.checkpoint as orbax

    with orbax.PyTreeCheckpointer() as checkpointer:
        metadata = checkpointer.metadata(directory.resolve())
        tree = getattr(metadata, "item_metadata", metadata).tree
        restore_args = jax.tree.map(lambda _: orbax.RestoreArgs(restore_type=np.ndarray), tree)
        return checkpointer.restore(directory.resolve(), restore_args=restore_args)


def _read_directory(directory: Path) -> Any:
    items = _list_orbax_items(directory)
    if items == [directory]:
        return _read_orbax_item(directory)
    if items:
        return {item.name: _read_orbax_item(item) for item in items}
    steps = _list_saved_steps(directory)
    if len(steps) > 1:
        log.warning(
            "%s contains %d checkpoints; loading the last, %s",
            directory,
            len(steps),
            steps[-1].name,
        )
    path = steps[-1] if steps else find_hub_weights(directory)
    if path is None:
        raise InputError(
            f"{directory} contains no model: neither {HUB_WEIGHT_FILES[0]} nor an Orbax checkpoint"
        )
    return read_checkpoint_tree(path)


def _read_shards(index_path: Path) -> dict[str, Any]:
    weight_map = json.loads(read_text(index_path, MAX_JSON_BYTES))["weight_map"]
    shard_paths = map(index_path.with_name, sorted(set(weight_map.values())))
    return dict(collections.ChainMap(*map(read_checkpoint_tree, shard_paths)))


def read_checkpoint_tree(path: Path) -> Any:
    """Return the nested dictionaries and arrays that the file or directory `path` stores."""
    with convert_library_errors(f"{path} is not a readable checkpoint"):
        if path.is_dir():
            return _read_directory(path)
        if path.name.endswith(".index.json"):
            return _read_shards(path)
        match detect_file_format(path):
            case "zip" if list_npz_keys(path, str(path)):
                return read_npz(path, str(path))
            case "safetensors":
                return safetensors.numpy.load_file(path)
            case "zip" | "pickle":
                return read_torch(path, str(path))
            case "msgpack":
                return serialization.msgpack_restore(path.read_bytes())
    raise InputError(f"{path} is not a PyTorch, safetensors, Flax or MatConvNet checkpoint")
