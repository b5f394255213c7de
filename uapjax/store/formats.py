"""Load a perturbation from one of uapjax's files, or from an array that another tool saved."""

import io
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from uapjax.core.normalization import Normalization, parse_normalization
from uapjax.data.archives import list_npz_keys, open_for_reading, read_mat, read_npy
from uapjax.data.layout import CHANNEL_COUNTS, convert_tensor, move_channels_last
from uapjax.data.signatures import HUB_WEIGHT_FILES, detect_format
from uapjax.data.torch_files import read_torch
from uapjax.errors import InputError, check_range
from uapjax.store import patches, storage, units
from uapjax.store.perturbation import FILE_NAME, Perturbation

type StandardDeviations = str | float | Sequence[float]

_COMMON_KEYS = ("delta", "r", "v", "uap", "perturbation", "noise", "patch")
_OPTIMIZER_KEY = re.compile(r"(^|\.)(opt_state|optimi[sz]er)")
_SUFFIXES = (".npz", ".npy", ".mat", ".safetensors", ".pth", ".pt", ".tar", ".bin", ".ckpt")
_MIN_CANVAS_SIDE = 128
_SAFETENSORS_DTYPES: dict[str, Any] = {
    "BF16": jnp.bfloat16,
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "I8": "i1",
    "U8": "u1",
    "I16": "<i2",
    "I32": "<i4",
    "I64": "<i8",
}


def _read_safetensors(file: io.BytesIO, name: str) -> dict[str, np.ndarray]:
    with open_for_reading(file, name, "safetensors file"):
        return {
            key: np.frombuffer(raw["data"], _SAFETENSORS_DTYPES[raw["dtype"]]).reshape(raw["shape"])
            for key, raw in safetensors.deserialize(file.getvalue())
            if raw["dtype"] in _SAFETENSORS_DTYPES
        }


def _read_msgpack(file: io.BytesIO, name: str) -> Any:
    from flax import serialization

    with open_for_reading(file, name, "Flax checkpoint"):
        return serialization.msgpack_restore(file.getvalue())


def _read_npy(file: io.BytesIO, name: str) -> np.ndarray:
    return read_npy(file, name, storage.MAX_BYTES)


# By `detect_format`. It has no name for NumPy's own format.
_READERS: dict[str | None, Any] = {
    None: _read_npy,
    "matlab": read_mat,
    "msgpack": _read_msgpack,
    "pickle": read_torch,
    "safetensors": _read_safetensors,
    "zip": read_torch,
}


def _read_file(path: storage.Location) -> tuple[str, bytes]:
    """Return the name and the content of the file `path`, or of the one in that directory."""
    file_names = storage.Directory(path).list_names()
    if file_names:
        names = [name for name in (FILE_NAME, *HUB_WEIGHT_FILES) if name in file_names][:1]
        names = names or [name for name in file_names if name.lower().endswith(_SUFFIXES)]
        if len(names) != 1 or names[0].startswith("checkpoint-"):  # of an unfinished run
            hint = f"; name one of its files, such as {names[0]}" if len(names) > 1 else ""
            raise InputError(f"there is no perturbation at {path}{hint}")
        path = f"{storage.Directory(path)}/{names[0]}"
    directory, file_name = storage.split_location(path)
    content = directory.read(file_name)
    if content is None:
        raise InputError(f"there is no perturbation at {path}")
    return str(path), content


def _decode_file(content: bytes, name: str) -> tuple[Any, dict[str, Any]]:
    """Return the arrays of a file, and its `meta` if uapjax wrote it."""
    file_format = detect_format(content)
    if file_format == "zip" and list_npz_keys(io.BytesIO(content), name):
        return storage.decode_npz(content, name)
    if file_format is None and not content.startswith(np.lib.format.MAGIC_PREFIX):
        raise InputError(f"{name} is not a NumPy, MATLAB, safetensors, PyTorch or Flax file")
    return _READERS[file_format](io.BytesIO(content), name), {}


def load_perturbation(
    path: storage.Location,
    scale: float | None = None,
    *,
    std: StandardDeviations | None = None,
    bgr: bool = False,
    patch: bool = False,
    tanh: bool = False,
) -> Perturbation:
    """Load a run's directory, or a NumPy, MATLAB, safetensors, PyTorch or Flax file.

    Another tool's array may be (H, W, C) or (C, H, W). The options describe such a file.

    Args:
        path: a local path or a bucket URL.
        scale: the value of white in the file's units. Needed only if the values go beyond ±1.
        std: the standard deviations that the file's images were divided by, in RGB order; or a
            name for them, such as "imagenet". A patch also needs the means: a name, or "MEAN:STD".
        bgr: the file's channels are in the order blue, green, red.
        patch: the file contains the pixels of a patch, and not noise to add.
        tanh: the patch's pixels are (tanh(values) + 1) / 2.

    Returns:
        The perturbation. Its `delta` is (H, W, C), in units where pixels run from 0 to 1.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     np.save(f"{directory}/v.npy", np.full((3, 8, 8), 10.0))
        ...     load_perturbation(f"{directory}/v.npy", scale=255).delta.shape
        (8, 8, 3)
    """
    name, content = _read_file(path)
    arrays, meta = _decode_file(content, name)
    if meta:
        if scale not in (None, 1) or std is not None or bgr or tanh:
            raise InputError(
                f"{name} is in our own units; leave out --scale, --std, --bgr and --tanh"
            )
        return Perturbation.from_stored(arrays, meta, name)

    stored = _convert_to_hwc(_select_array(arrays, name), name)
    if not np.isfinite(stored).all():
        raise InputError(f"{name} has NaN or infinite values")
    scale = 1 if scale is None else scale
    check_range("the scale", scale, low=1e-6)
    values = (stored[..., ::-1] if bgr else stored) / np.float32(scale)
    normalization = _parse_std(1 if std is None else std, stored.shape[2], needs_mean=patch)
    delta = values * np.array(normalization.std, np.float32)
    if patch:
        pixels = (np.tanh(values) + 1) / 2 if tanh else delta + normalization.mean
        return patches.make_patch(stored, pixels, name)
    if tanh:
        raise InputError("--tanh describes the pixels of a patch; pass --patch too")
    if std is None:
        _check_pixel_units(stored, delta, name)
    if np.abs(delta).max() > 1:
        raise InputError(
            f"{name} reaches {np.abs(delta).max():g}, but pixels run from 0 to 1 here; if its "
            "pixels run to 255, pass --scale 255, if they were normalised, --std, and if it is a "
            "patch, --patch"
        )
    return Perturbation.from_delta(units.snap_to_levels(delta, units.detect_rounding_error(stored)))


def _check_pixel_units(stored: np.ndarray, delta: np.ndarray, name: str) -> None:
    """Raise `InputError` if the file appears to be normalised, or to be a patch on a canvas."""
    units.check_not_normalized(stored, name, "pass --std {}, or --std 1 if it is in pixel units")
    is_large = min(delta.shape[:2]) >= _MIN_CANVAS_SIDE
    if is_large and patches.resembles_pixels(delta) and delta.max() <= 1:
        raise InputError(
            f"{name} has values from {delta.min():g} to {delta.max():g}, like an image; pass "
            "--patch to paste it, or --std 1 if it is noise to add"
        )


def _select_array(tree: Any, name: str) -> np.ndarray:
    """Return the only image-shaped array in `tree`, or the only one with a common key."""
    candidates = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        key = jax.tree_util.keystr(path, simple=True, separator=".")
        array = convert_tensor(leaf)
        is_numeric = isinstance(array, np.ndarray) and jnp.issubdtype(array.dtype, jnp.number)
        if is_numeric and array.ndim > 1 and array.size > 1 and not _OPTIMIZER_KEY.search(key):
            candidates[key] = array
    keys = list(candidates)
    if len(keys) > 1:
        keys = [key for key in keys if key.rpartition(".")[2].lower() in _COMMON_KEYS]
    if len(keys) != 1:
        keys_text = ", ".join(list(candidates)[:8]) or "none"
        raise InputError(f"{name} must contain one image-shaped array, but has {keys_text}")
    return candidates[keys[0]].astype(np.float32)


def _convert_to_hwc(array: np.ndarray, name: str) -> np.ndarray:
    """Remove a batch axis of size 1, and add or move the channel axis."""
    image = array[..., None] if array.ndim == 2 else array
    if image.ndim == 4 and 1 in (image.shape[0], image.shape[3]):  # MATLAB puts the batch last
        image = image[0] if image.shape[0] == 1 else image[..., 0]
    image = move_channels_last(image)
    if image.ndim != 3 or image.shape[2] not in CHANNEL_COUNTS:
        raise InputError(
            f"{name} has shape {array.shape}, not that of one image with 1 or 3 channels"
        )
    return image


def _parse_std(std: StandardDeviations, channel_count: int, needs_mean: bool) -> Normalization:
    """Parse a normalisation, or standard deviations alone unless a patch `needs_mean`."""
    text = std if isinstance(std, str) else ",".join(map(str, np.ravel(std)))
    if text[:1].isalpha() or ":" in text:
        return parse_normalization(text, channel_count)
    try:
        normalization = parse_normalization(f"0:{text}", channel_count)
    except InputError:
        raise InputError(
            f"std must be a name, or 1 or {channel_count} positive numbers, not {std!r}"
        ) from None
    if needs_mean and set(normalization.std) != {1}:
        raise InputError(
            f"a normalised patch also needs its means: pass --std MEAN:STD, as in --std 0.5:{text}"
        )
    return normalization
