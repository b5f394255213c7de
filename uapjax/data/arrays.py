"""Build a source from the named arrays of a NumPy, MATLAB, PyTorch or pickle file."""

import contextlib
import logging
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from uapjax.data.archives import list_npz_keys, read_npz
from uapjax.data.layout import CHANNEL_COUNTS, move_channels_last
from uapjax.data.pickles import decode_keys
from uapjax.data.sources import ArraySource
from uapjax.data.splits import SPLIT_ALIASES, SplitRequest, infer_split
from uapjax.errors import InputError

log = logging.getLogger("uapjax")
# Keys in order of preference, in lower case and without punctuation or a split name.
_IMAGE_KEYS = ["images", "image", "imgs", "img", "x", "data", "pixelvalues", "inputs", "arr0"]
_LABEL_KEYS = ["labels", "label", "finelabels", "y", "targets", "target", "arr1"]
_CLASS_KEYS = ["classes", "classnames", "labelnames"]
_SPLIT_AFFIX = re.compile(rf"^({'|'.join(SPLIT_ALIASES)})|({'|'.join(SPLIT_ALIASES)})$")


def _find_keys(keys: Collection[str], base_keys: list[str]) -> dict[str, str]:
    """Map each split to its key with the earliest of `base_keys`, as in {"test": "x_test"}."""
    key_by_split = {}
    for base_key in reversed(base_keys):
        for key in keys:
            normalized_key = re.sub(r"[\W_]", "", key.lower())
            if _SPLIT_AFFIX.sub("", normalized_key, count=1) == base_key:
                key_by_split[SPLIT_ALIASES.get(normalized_key.replace(base_key, "", 1), "")] = key
    return key_by_split


def has_image_key(keys: Collection[str]) -> bool:
    return bool(_find_keys(keys, _IMAGE_KEYS))


def _select_keys(
    keys: Collection[str], request: SplitRequest, path: Path
) -> tuple[str, str | None, str | None]:
    """Return the keys of the requested split's images and labels, and of the class names."""
    image_keys = _find_keys(keys, _IMAGE_KEYS)
    label_keys = _find_keys(keys, _LABEL_KEYS)
    if not image_keys:
        raise InputError(
            f"{path} needs an array named 'images'; it has {', '.join(keys) or 'none'}"
        )
    file_split = infer_split(path.name)
    if len(image_keys) == 1 and SPLIT_ALIASES.get(request.split or file_split) == file_split:
        (split,) = image_keys  # the filename gives the split, so the keys need not
    else:
        split = request.select_split(image_keys, str(path))
    other_keys = [key for key in keys if key not in (*image_keys.values(), *label_keys.values())]
    if split not in label_keys and other_keys:
        log.warning("no accuracy: %s has no array 'labels', only %s", path, ", ".join(other_keys))
    return image_keys[split], label_keys.get(split), _find_keys(keys, _CLASS_KEYS).get("")


def _normalize_images(images: np.ndarray) -> np.ndarray:
    """Reshape flattened square images, add a channel axis, and cast 0-255 integers to uint8."""
    if images.ndim == 2 and (side := math.isqrt(images.shape[1])) ** 2 == images.shape[1]:
        images = images.reshape(len(images), side, side)
    is_wide_integer = images.dtype.kind in "iu" and images.itemsize > 1
    if is_wide_integer and images.size and images.min() >= 0 and 1 < images.max() < 256:
        images = images.astype(np.uint8)
    return images[..., None] if images.ndim == 3 else images


def _normalize_labels(labels: np.ndarray, image_count: int) -> np.ndarray:
    """Flatten a row or a column of labels, or decode one-hot labels."""
    if labels.ndim == 2 and labels.size == image_count:
        return labels.ravel()
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return labels.argmax(axis=1)
    return labels


def build_source(images: np.ndarray, labels: Any, classes: Any, path: Path) -> ArraySource:
    """Build a source from the arrays of the file `path`. `labels` and `classes` may be None."""
    if images.dtype.kind not in "biuf":
        raise InputError(f"the images in {path} have dtype {images.dtype}, expected real numbers")
    if labels is not None:
        labels = _normalize_labels(np.atleast_1d(labels), len(np.atleast_1d(images)))
    has_class_names = np.ndim(classes) == 1 and np.asarray(classes).dtype.kind in "SU"
    classes = np.asarray(classes).astype(str).tolist() if has_class_names else None
    try:
        return ArraySource(_normalize_images(images), labels, classes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def open_npz(path: Path, request: SplitRequest) -> ArraySource:
    """Open a .npz file, reading only the arrays of the requested split."""
    image_key, label_key, class_key = _select_keys(list_npz_keys(path, str(path)), request, path)
    arrays: dict[Any, Any] = read_npz(path, str(path), keys=[image_key, label_key])
    with contextlib.suppress(InputError):  # pickled class names are ignored
        arrays |= read_npz(path, str(path), keys=[class_key])
    return build_source(arrays[image_key], arrays.get(label_key), arrays.get(class_key), path)


def convert_matlab_variables(
    variables: Mapping[Any, Any], path: Path, request: SplitRequest
) -> ArraySource:
    """Build a source from a MATLAB file, where images are usually (H, W, C, N), as in SVHN."""
    keys = [key for key in variables if not key.startswith("__")]
    image_key, label_key, _ = _select_keys(keys, request, path)
    images = np.asarray(variables[image_key])
    labels: Any = variables.get(label_key)
    if images.ndim == 2:
        raise InputError(
            f"{path} contains flattened images of shape {images.shape}, whose pixel order is "
            "unknown; save them as H×W×C×N"
        )
    label_count = None if labels is None else np.size(labels)
    if images.shape[2:] == (3,) and label_count == 1:  # MATLAB drops a trailing axis of size 1
        images = images[..., None]
    is_hwcn = images.ndim == 4 and images.shape[2] in CHANNEL_COUNTS
    is_hwn = images.ndim == 3 and images.shape[0] == images.shape[1] != images.shape[2]
    if is_hwn or (is_hwcn and label_count in (None, images.shape[3])):
        images = np.moveaxis(images, -1, 0)
    is_svhn = (image_key, label_key, images.shape[1:]) == ("X", "y", (32, 32, 3))
    if is_svhn and np.all(labels) and np.max(labels) == 10:
        labels = labels % 10  # SVHN gives the digit 0 the label 10
    return build_source(np.ascontiguousarray(images), labels, None, path)


def convert_object(content: Any, path: Path, request: SplitRequest) -> ArraySource:
    """Build a source from unpickled images, an (images, labels) pair, or a dict of arrays."""
    if isinstance(content, tuple | list) and len(content) == 2 and np.ndim(content[0]) > 1:
        content = {"images": content[0], "labels": content[1]}
    arrays: Any = decode_keys(content) if isinstance(content, Mapping) else {"images": content}
    images, labels, classes = map(arrays.get, _select_keys(arrays, request, path))
    if hasattr(images, "is_floating_point") and images.is_floating_point():  # a `torch.Tensor`
        images = images.detach().float()
    elif getattr(images, "dtype", None) == jnp.bfloat16:
        images = np.asarray(images, np.float32)
    return build_source(move_channels_last(np.asarray(images)), labels, classes, path)
