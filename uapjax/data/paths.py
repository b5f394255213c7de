"""Resolve the paths that users write on a command line or in a sweep file."""

import os
from pathlib import Path


def list_matching_paths(name: str | Path, root: str | Path | None = None) -> list[Path]:
    """Return the existing paths that `name` can refer to, in order of precedence.

    `root` is searched before the working directory. In each, `name` is tried as it is written, and
    then with `~` expanded and backslashes replaced by slashes.
    """
    spellings = [str(name), os.path.expanduser(str(name).replace("\\", "/"))] if name else []
    directories = [Path()] if root is None else [Path(root), Path()]
    paths = (directory / spelling for directory in directories for spelling in spellings)
    return list(filter(os.path.exists, paths))


def find_path(name: str | Path, root: str | Path | None = None) -> Path | None:
    """Return the first existing path that `name` can refer to, or None."""
    return next(iter(list_matching_paths(name, root)), None)


def decode_path(path: str | Path) -> str:
    """Decode a path as UTF-8, regardless of the locale of the process."""
    return os.fsencode(path).decode(errors="surrogateescape")
