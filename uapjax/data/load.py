"""Open a data set by name or path."""

import logging
from importlib import resources
from pathlib import Path

import numpy as np

from uapjax.data import data_files
from uapjax.data.image_directory import ImageDirectory
from uapjax.data.listing import find_images, list_images
from uapjax.data.paths import find_path, list_matching_paths
from uapjax.data.sources import ArraySource, Source
from uapjax.data.splits import SplitRequest, infer_split
from uapjax.errors import InputError, check_choice

log = logging.getLogger("uapjax")
_DIGIT_SPLITS = {"train": slice(4000), "test": slice(4000, None), "all": slice(None)}


def load_data(
    name: str | Path,
    split: str | None = None,
    *,
    labels: str | Path | None = None,
    data_dir: str | Path | None = None,
    held_out: bool = False,
    root: str | Path | None = None,
) -> Source:
    """Open "digits", "tfds:NAME", a directory of images, or a data set's file or directory.

    Args:
        name: the name or path. A `Path` is always a path, and "builtin:digits" never is.
        split: the split to open, such as "train" or "test", if the data set has splits.
        labels: the path of a label table, for a directory of images.
        data_dir: the directory in which TFDS stores its data sets.
        held_out: if `split` is None, open the test split instead of the training split.
        root: a directory that is searched for relative paths before the working directory.

    Returns:
        A source: a sequence of N images, each an (H, W, C) array or a Pillow image. Its `labels`
        is an integer array of shape (N,) or None, and its `classes` lists the names that the
        labels index or is None.

    Example:
        >>> source = load_data("builtin:digits", "test")
        >>> source.images.shape, source.labels.shape
        ((1000, 28, 28, 1), (1000,))
    """
    request = SplitRequest(split, held_out)
    if name == "digits" and any(map(_contains_data, list_matching_paths(name, root))):
        raise InputError(
            "'digits' is both the name of the bundled digits and a local path that contains data; "
            "write 'builtin:digits' or './digits'"
        )
    is_named = isinstance(name, str) and (
        name == "digits" or name.startswith(("builtin:", "tfds:"))
    )
    path = None if is_named else find_path(name, root)
    if path is None and not is_named:
        raise InputError(
            f"no such data: {name} (expected a directory, a file, 'digits' or 'tfds:NAME')"
        )
    if path is not None and path.is_dir():
        label_table = None if labels is None else find_path(labels, root) or labels
        return _open_directory(path, request, label_table)
    if labels is not None:
        raise InputError(f"labels={str(labels)!r} requires a directory of images, not {name}")
    if path is not None:
        return data_files.open_file(path, request)
    if str(name).startswith("tfds:"):
        from uapjax.data.tfds import TfdsSource

        data_dir = None if data_dir is None else str(find_path(data_dir, root) or data_dir)
        return TfdsSource(str(name).removeprefix("tfds:"), request, data_dir)
    check_choice("built-in data set", str(name).removeprefix("builtin:"), ["digits"])
    return ArraySource(*load_digits(split or ("test" if held_out else "train")))


def load_digits(split: str = "train") -> tuple[np.ndarray, np.ndarray]:
    """Return (N, 28, 28, 1) images and (N,) labels of the bundled MNIST digits.

    The splits are "train" (4,000), "test" (1,000) and "all". MNIST is by LeCun, Cortes and Burges.
    """
    check_choice("split", split, _DIGIT_SPLITS)
    with resources.files(__package__).joinpath("digits.npz").open("rb") as file:
        arrays = np.load(file)
        return arrays["images"][_DIGIT_SPLITS[split]], arrays["labels"][_DIGIT_SPLITS[split]]


def _contains_data(path: Path) -> bool:
    if path.is_dir():
        return bool(data_files.find_data_files(path) or list_images(path))
    try:
        return len(data_files.open_file(path, SplitRequest())) > 0
    except InputError:
        return False


def _open_directory(
    directory: Path, request: SplitRequest, label_table: str | Path | None
) -> Source:
    """Open either the data files or the image files of `directory`."""
    image_paths = []
    if label_table is None:
        if request.split is None and not data_files.list_idx_files(directory):
            image_paths = list_images(directory)
        data_paths = _find_preferred_data_files(directory, image_paths)
        if data_paths:
            return data_files.open_files(data_paths, request, directory)
    request.select_split({"": str(directory)}, str(directory))  # raises if a split is requested
    return ImageDirectory(directory, image_paths or find_images(directory), label_table)


def _find_preferred_data_files(directory: Path, image_paths: list[Path]) -> list[Path]:
    """Return the data files to open instead of `image_paths`, if there are any.

    Images are treated as previews if they are all next to the files of a complete data set.
    """
    if not image_paths:
        return data_files.find_data_files(directory)
    if all(path.parent == directory for path in image_paths):
        data_paths = data_files.list_data_files(directory)
        has_both_splits = {"train", "test"} <= {infer_split(path.name) for path in data_paths}
        if has_both_splits or any("_batch" in path.name for path in data_paths):
            log.warning(
                "using the data files in %s, not images such as %s", directory, image_paths[0].name
            )
            return data_paths
    return []
