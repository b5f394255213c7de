"""List the visible entries of a directory, and the image files below it."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from uapjax.data.image_files import IMAGE_FORMATS, IMAGE_SUFFIXES
from uapjax.data.outputs import is_unlisted_figure, read_manifest
from uapjax.errors import InputError

_IGNORED_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}
_UNSUPPORTED_SUFFIXES = (
    *[".dcm", ".nii", ".exr", ".hdr", ".jxl", ".psd", ".svg", ".eps", ".tga", ".pcx", ".ico"],
    *[".dng", ".cr2", ".cr3", ".nef", ".arw"],
)
# The categories of files. The last three are skipped, and complete the warning's sentence.
_DATA = "data"
_ATTACKED = "attacked"
_OTHER = "not an image"
_OUTPUT = "that uapjax wrote"
_HIDDEN = "with a hidden name"
_UNSUPPORTED = "in an unsupported format"

log = logging.getLogger("uapjax")
type Manifest = tuple[set[Path], set[Path]]  # excluded outputs, and attacked images


def list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Return the entries sorted by name, without hidden files and operating-system metadata."""
    with os.scandir(directory) as entries:
        return [
            entry
            for entry in sorted(entries, key=lambda entry: entry.name)
            if not entry.name.startswith(".") and entry.name.lower() not in _IGNORED_NAMES
        ]


def _is_image(path: Path) -> bool:
    """Test the suffix before the content, so that a corrupt image is reported and not skipped."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=IMAGE_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def _iterate_files(
    directory: Path, manifests: list[Manifest], ancestors: frozenset[Path] = frozenset()
) -> Iterator[tuple[Path, str]]:
    """Yield each file in and below `directory`, with its category.

    `manifests` are those of `directory` and its ancestors. Those of subdirectories are read here.
    """
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:  # a cycle of symbolic links
        return
    entries = list_visible_entries(directory)
    names = {entry.name for entry in entries}
    for path in directory.glob(".[!_]*"):  # "._" starts the metadata files of macOS
        if path.suffix.lower() in IMAGE_SUFFIXES:
            yield path, _HIDDEN
    for entry in entries:
        path = Path(entry)
        if entry.is_dir():
            figures, attacked_images = read_manifest(path.resolve())
            inner_manifest = figures | attacked_images, set[Path]()
            yield from _iterate_files(
                path, [*manifests, inner_manifest], ancestors | {resolved_directory}
            )
        else:
            yield path, _categorize_file(path, resolved_directory / entry.name, names, manifests)


def _categorize_file(
    path: Path, resolved_path: Path, sibling_names: set[str], manifests: list[Manifest]
) -> str:
    is_output = any(resolved_path in figures for figures, _ in manifests)
    if (is_output or is_unlisted_figure(path, sibling_names)) and _is_image(path):
        return _OUTPUT
    if any(resolved_path in attacked_images for _, attacked_images in manifests):
        return _ATTACKED
    if _is_image(path):
        return _DATA
    return _UNSUPPORTED if path.suffix.lower() in _UNSUPPORTED_SUFFIXES else _OTHER


def list_images(root: Path) -> list[Path]:
    """Return the images below `root` in name order. Log a warning for any that are left out.

    Attacked images are included if `root` is, or is inside, the directory that `uapjax apply` wrote
    them to, and does not contain their originals.
    """
    resolved_root = root.resolve()
    manifests = filter(any, map(read_manifest, (resolved_root, *resolved_root.parents)))
    files = list(_iterate_files(root, list(manifests)))
    stems = {path.stem for path, category in files if category == _DATA}
    if any(path.stem in stems for path, category in files if category == _ATTACKED):
        files = [(path, _OUTPUT if category == _ATTACKED else category) for path, category in files]
    for reason in (_OUTPUT, _HIDDEN, _UNSUPPORTED):
        paths = [path for path, category in files if category == reason]
        if paths:
            log.warning("skipping %d image(s) %s, such as %s", len(paths), reason, paths[0])
    return [path for path, category in files if category in (_DATA, _ATTACKED)]


def find_images(root: Path) -> list[Path]:
    """Return `list_images(root)`, and raise `InputError` if it is empty."""
    paths = list_images(root)
    if not paths:
        raise InputError(f"there are no images in {root}, other than any that uapjax wrote")
    return paths
