"""Match the filenames in a label table to the images of a directory."""

import itertools
import operator
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from uapjax.data.paths import decode_path
from uapjax.data.splits import SPLIT_ALIASES


class NameMatch(NamedTuple):
    image_indices: set[int]  # has several elements if the name is ambiguous
    # How many of the name's directories match the root and its ancestors, counting upwards from the
    # root. It is -1 if the name does not include all of the image's path below the root.
    matched_depth: int
    is_complete: bool  # whether every directory in the name matches


def _split_path(name: str) -> list[str]:
    parts = unicodedata.normalize("NFKC", name).replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".", "..")]


def _count_common_suffix(parts: list[str], other_parts: list[str]) -> int:
    is_equal = map(operator.eq, reversed(parts), reversed(other_parts))
    return sum(itertools.takewhile(bool, is_equal))


def _get_last_split(directories: list[str]) -> str | None:
    return SPLIT_ALIASES.get(directories[-1]) if directories else None


class ImageNameIndex:
    """Finds an image by any trailing part of its path, in any case, with or without its suffix."""

    def __init__(self, root: Path, relative_paths: Sequence[Path]) -> None:
        self._root_spellings = [
            _split_path(decode_path(path).casefold())
            for path in (os.path.abspath(root), root.resolve())
        ]
        self._image_parts = [_split_path(decode_path(path)) for path in relative_paths]
        self._exact_index = {"/".join(parts): {i} for i, parts in enumerate(self._image_parts)}
        self._inexact_index: dict[str, set[int]] = defaultdict(set)
        for image_index, parts in enumerate(self._image_parts):
            for start in range(len(parts)):
                tail = "/".join(parts[start:]).casefold()
                self._inexact_index[tail].add(image_index)
                self._inexact_index[os.path.splitext(tail)[0]].add(image_index)

    def find_match(self, name: str) -> NameMatch | None:
        """Match the longest trailing part of `name`, which may start above the root."""
        parts = _split_path(name)
        for start in range(len(parts)):
            tail = "/".join(parts[start:])
            image_indices = self._exact_index.get(tail) or self._inexact_index.get(tail.casefold())
            if image_indices:
                directories = [part.casefold() for part in parts[:start]]
                return self._match_directories(image_indices, directories, len(parts) - start)
        return None

    def _match_directories(
        self, image_indices: set[int], directories: list[str], tail_length: int
    ) -> NameMatch | None:
        """Compare `directories`, which precede the name's matched tail, with the image's path."""
        image_directories = self._image_parts[next(iter(image_indices))][:-tail_length]
        if image_directories:
            depth = -1
            image_directories = [part.casefold() for part in image_directories]
        else:
            depth, root = max(
                (_count_common_suffix(directories, root), root) for root in self._root_spellings
            )
            image_directories = root[: len(root) - depth]
            directories = directories[: len(directories) - depth]
        splits = {_get_last_split(image_directories), _get_last_split(directories)} - {None}
        if len(splits) == 2:  # train/001.jpg never matches val/001.jpg
            return None
        return NameMatch(image_indices, depth, is_complete=not directories)
