"""Read CIFAR-10 and CIFAR-100 in binary, Python or MATLAB format, extracted or in a tar file."""

import io
import re
import tarfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from uapjax.data.archives import MAX_BYTES, check_size, open_for_reading, read_mat
from uapjax.data.pickles import decode_keys, read_pickle
from uapjax.data.sources import ArraySource
from uapjax.data.splits import SplitRequest, infer_split
from uapjax.errors import InputError

BATCH_NAME = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin|\.mat)?")
_CLASS_COUNT_BY_METADATA_FILE = {
    **dict.fromkeys(["batches.meta.txt", "batches.meta", "batches.meta.mat"], 10),
    **dict.fromkeys(["fine_label_names.txt", "meta", "meta.mat"], 100),
}
_IMAGE_BYTES = 3 * 32 * 32  # in CHW order
# A binary record is one byte for each label, then the image. These are the labels' class counts:
# CIFAR-10 has one label, and CIFAR-100 has a coarse and a fine label.
_RECORD_FORMATS = [(10,), (20, 100)]


def is_batch(content: Any) -> bool:
    """Return whether the content of a pickle or MATLAB file is a CIFAR batch."""
    data = decode_keys(content).get("data") if isinstance(content, Mapping) else None
    return getattr(data, "shape", ())[1:] == (_IMAGE_BYTES,)


def is_binary_batch(path: Path) -> bool:
    """Return whether `path` has the suffix and a possible size of a binary CIFAR batch."""
    record_sizes = (len(class_counts) + _IMAGE_BYTES for class_counts in _RECORD_FORMATS)
    return path.suffix.lower() == ".bin" and any(
        path.stat().st_size % record_size == 0 for record_size in record_sizes
    )


def _parse_arrays(data: bytes, name: str) -> dict[str, Any]:
    if name.lower().endswith(".mat"):
        return read_mat(io.BytesIO(data), name, squeeze_me=True)
    content = read_pickle(io.BytesIO(data), name)
    return decode_keys(content) if isinstance(content, Mapping) else {}


def _parse_binary_batch(data: bytes, name: str) -> tuple[np.ndarray, np.ndarray, int]:
    # Only CIFAR-10's filenames contain "batch". Try the more likely format first.
    for class_counts in _RECORD_FORMATS if "batch" in Path(name).name else _RECORD_FORMATS[::-1]:
        record_size = len(class_counts) + _IMAGE_BYTES
        if data and len(data) % record_size == 0:
            records = np.frombuffer(data, np.uint8).reshape(-1, record_size)
            labels, pixels = np.hsplit(records, [len(class_counts)])
            if (labels < class_counts).all():
                return pixels, labels[:, -1], class_counts[-1]
    raise InputError(f"{name} is not a binary CIFAR batch, or is truncated")


def _parse_batch(data: bytes, name: str) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the pixels (N, 3072), the labels (N,) and the number of classes."""
    if name.lower().endswith(".bin"):
        return _parse_binary_batch(data, name)
    arrays = _parse_arrays(data, name)
    pixels = np.atleast_2d(arrays.get("data", ()))
    labels = np.ravel(arrays.get("fine_labels", arrays.get("labels", ())))
    if pixels.shape != (len(labels), _IMAGE_BYTES) or pixels.dtype != np.uint8:
        raise InputError(f"{name} is not a CIFAR batch, with the arrays 'data' and 'labels'")
    return pixels, labels, 100 if "fine_labels" in arrays else 10


def _parse_class_names(data: bytes, name: str) -> list[str]:
    if name.endswith(".txt"):
        return data.decode("latin1").split()
    arrays = _parse_arrays(data, name)
    names = arrays.get("fine_label_names", arrays.get("label_names", ()))
    return np.ravel(names).astype(str).tolist()


def _concatenate_batches(
    batch_names: Sequence[str],
    available_names: Collection[str],
    read_file: Callable[[str], bytes],
    location: Path,
) -> ArraySource:
    """Concatenate the batches, with class names if `available_names` includes a metadata file."""
    batches = (_parse_batch(read_file(name), str(location / name)) for name in batch_names)
    pixels, labels, class_counts = zip(*batches, strict=True)
    class_lists = (
        _parse_class_names(read_file(name), str(location / name))
        for name, class_count in _CLASS_COUNT_BY_METADATA_FILE.items()
        if class_count == class_counts[0] and name in available_names
    )
    classes = next(class_lists, None) or None
    images = np.concatenate(pixels).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return ArraySource(np.ascontiguousarray(images), np.concatenate(labels), classes)


def open_batches(paths: Sequence[Path]) -> ArraySource:
    """Open batch files that are in one directory."""
    directory = paths[0].parent
    check_size(sum(path.stat().st_size for path in paths), MAX_BYTES, str(paths[0]))
    return _concatenate_batches(
        batch_names=[path.name for path in paths],
        available_names=[
            name for name in _CLASS_COUNT_BY_METADATA_FILE if (directory / name).is_file()
        ],
        read_file=lambda name: (directory / name).read_bytes(),
        location=directory,
    )


def open_archive(path: Path, request: SplitRequest) -> ArraySource:
    """Open a split of a tar file, without extracting it to disk."""
    files: dict[str, bytes] = {}
    with (
        open_for_reading(path, str(path), "archive") as stream,
        tarfile.open(fileobj=stream) as archive,
    ):
        for member in archive:
            check_size(member.offset_data + member.size, 2**30, str(path))
            name = PurePosixPath(member.name).name
            is_cifar_file = BATCH_NAME.fullmatch(name) or name in _CLASS_COUNT_BY_METADATA_FILE
            if is_cifar_file and member.isfile() and (file := archive.extractfile(member)):
                if name in files:
                    raise InputError(f"{path} contains several data sets; extract it and pass one")
                files[name] = file.read()
    batch_names = sorted(filter(BATCH_NAME.fullmatch, files))
    if not batch_names:
        raise InputError(f"{path} contains no CIFAR batches; extract it and pass the directory")
    split = request.select_split({infer_split(name): name for name in batch_names}, str(path))
    batch_names = [name for name in batch_names if infer_split(name) == split]
    return _concatenate_batches(batch_names, files, files.__getitem__, path)
