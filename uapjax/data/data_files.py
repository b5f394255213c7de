"""Find the files of an array data set, such as MNIST or CIFAR, and dispatch on their format."""

import re
from pathlib import Path
from typing import Any

from uapjax.data import archives, arrays, cifar
from uapjax.data.idx import IDX_IMAGES_PATTERN, open_idx
from uapjax.data.listing import list_visible_entries
from uapjax.data.pickles import read_pickle
from uapjax.data.pixel_table import is_pixel_table, open_pixel_table
from uapjax.data.sources import ArraySource
from uapjax.data.splits import SplitRequest, infer_split
from uapjax.data.torch_files import read_torch
from uapjax.errors import InputError

_NUMPY_SUFFIXES = (".npy", ".npz")
_TAR_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_TORCH_SUFFIXES = (".pt", ".pth")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".p")
_SEARCH_DEPTH = 3  # a directory and two levels below it, as in torchvision's data/MNIST/raw
_IMAGES_TOKEN = re.compile(r"(?<![a-z])(x|images|imgs|data)(?![a-z])", re.IGNORECASE)
_LABELS_TOKEN = re.compile(r"(?<![a-z])(y|labels|targets)(?![a-z])", re.IGNORECASE)


def open_file(path: Path, request: SplitRequest) -> ArraySource:
    """Open one data file. Its suffix and its first bytes determine the format."""
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        signature = file.read(3)
    is_pickle = signature.startswith(b"\x80") or suffix in _PICKLE_SUFFIXES

    # These formats can contain several splits.
    if path.name.lower().endswith(_TAR_SUFFIXES):
        return cifar.open_archive(path, request)
    if suffix in _NUMPY_SUFFIXES and signature.startswith(b"PK"):
        return arrays.open_npz(path, request)
    if suffix in _TORCH_SUFFIXES:
        return arrays.convert_object(read_torch(path, str(path)), path, request)
    if suffix == ".mat" and not cifar.is_batch(content := archives.read_mat(path, str(path))):
        return arrays.convert_matlab_variables(content, path, request)
    if is_pickle and not cifar.is_batch(content := read_pickle(path, str(path))):
        return arrays.convert_object(content, path, request)

    # The others contain one split. If one is requested, the filename must agree.
    if request.split is not None:
        request.select_split({infer_split(path.name): path.name}, str(path))
    if suffix in _NUMPY_SUFFIXES:
        return arrays.build_source(archives.memory_map_npy(path), None, None, path)
    # The first label and pixels of a binary CIFAR batch can equal an idx or gzip signature.
    if signature.startswith((b"\0\0\x08", b"\x1f\x8b")) and not cifar.is_binary_batch(path):
        return open_idx(path)
    if suffix in _TABLE_SUFFIXES:
        return open_pixel_table(path)
    if is_pickle or suffix in (".bin", ".mat") or cifar.BATCH_NAME.fullmatch(path.name):
        return cifar.open_batches([path])
    raise InputError(
        f"{path} is not an idx, NumPy, MATLAB, PyTorch, CIFAR or CSV file of images; "
        "for image files, pass their directory"
    )


def open_files(paths: list[Path], request: SplitRequest, directory: Path) -> ArraySource:
    """Open the requested split from `paths`, the data files that were found in `directory`."""
    filename_by_split = {infer_split(path.name): path.name for path in reversed(paths)}
    filename_by_split.pop("", None)
    if filename_by_split:  # otherwise the splits, if there are any, are inside the file
        request = SplitRequest(request.select_split(filename_by_split, str(directory)))
        paths = [path for path in paths if infer_split(path.name) == request.split]
    is_uniform = len({(path.parent, path.suffix) for path in paths}) == 1
    if is_uniform and all(path.name.startswith("data_batch_") for path in paths):
        return cifar.open_batches(paths)
    if len(paths) > 1:
        parents = sorted({path.parent for path in paths})
        choices = ", ".join(map(str, (parents if len(parents) > 1 else paths)[:6]))
        raise InputError(f"{directory} contains several data sets; pass one of {choices}")
    (path,) = paths
    source = open_file(path, request)
    if source.labels is None and path.suffix in _NUMPY_SUFFIXES:
        return arrays.build_source(source.images, _read_sibling_labels(path), None, path)
    return source


def _read_sibling_labels(path: Path) -> Any:
    """Read y_test.npy for x_test.npy, or train-labels.npz for train-imgs.npz, if it exists."""
    name_pattern = _IMAGES_TOKEN.sub("*", path.name)
    for sibling in map(Path, list_visible_entries(path.parent)):
        if sibling != path and _LABELS_TOKEN.sub("*", sibling.name) == name_pattern:
            if sibling.suffix == ".npy":
                return archives.read_npy(sibling, str(sibling))
            return next(iter(archives.read_npz(sibling, str(sibling)).values()), None)
    return None


def find_data_files(directory: Path) -> list[Path]:
    """Return the data files at the smallest depth below `directory`, or else its CIFAR archives."""
    directories = [directory]
    for _ in range(_SEARCH_DEPTH):
        paths = [path for parent in directories for path in list_data_files(parent)]
        if paths:
            return paths
        entries = (entry for parent in directories for entry in list_visible_entries(parent))
        directories = [Path(entry) for entry in entries if entry.is_dir()]
    return [
        Path(entry)
        for entry in list_visible_entries(directory)
        if entry.name.endswith(_TAR_SUFFIXES) and "cifar" in entry.name.lower()
    ]


def list_data_files(directory: Path) -> list[Path]:
    """Return the files directly in `directory` that contain images. idx files take precedence."""
    paths = (Path(entry) for entry in list_visible_entries(directory) if entry.is_file())
    return list_idx_files(directory) or list(filter(_contains_images, paths))


def list_idx_files(directory: Path) -> list[Path]:
    """Return the idx image files, without duplicates that differ in punctuation or compression."""
    path_by_stem = {
        re.sub(r"\.gz$|[-._]", "", entry.name): Path(entry)
        for entry in reversed(list_visible_entries(directory))
        if IDX_IMAGES_PATTERN.search(entry.name) and entry.is_file()
    }
    return sorted(path_by_stem.values())


def _contains_images(path: Path) -> bool:
    """Decide from the filename, and from the header of a .npz file or a table."""
    suffix = path.suffix.lower()
    has_split = bool(infer_split(path.name))
    if suffix in _NUMPY_SUFFIXES and _LABELS_TOKEN.search(path.stem):
        return False
    if suffix == ".npz":
        try:
            return arrays.has_image_key(archives.list_npz_keys(path, str(path)))
        except InputError:
            return has_split  # opening the file then reports the error
    if suffix in _TABLE_SUFFIXES:
        return has_split and is_pixel_table(path)
    if path.name.lower() in ("images.npy", "x.npy") or cifar.BATCH_NAME.fullmatch(path.name):
        return True
    return has_split and suffix in (".npy", ".mat", *_TORCH_SUFFIXES, *_PICKLE_SUFFIXES)
