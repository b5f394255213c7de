"""Withdraw from reports the runs whose subset of images was selected by labels that changed."""

import collections
import re
from typing import Any

from uapjax.research.reports.results import RESULT_FILE_NAME
from uapjax.research.sweeps.cells import Cell
from uapjax.store import storage
from uapjax.store.perturbation import FILE_NAME

_SUPERSEDED_FILE_NAME = "superseded.json"


class EarlierRuns:
    """The cells' directories that exist in `directory` when a sweep starts."""

    def __init__(self, directory: storage.Directory) -> None:
        self._directories = collections.defaultdict(list)  # by `Cell.name`
        for name in directory.list_names():
            self._directories[re.sub(r"-[0-9a-f]{8}$", "", name)].append(directory / name)

    def supersede_other_subsets(self, cell: Cell, current_location: str) -> None:
        """Rename the result file of each run of `cell` on another subset of the same images.

        `num_images` selects a class-balanced subset, which changes when labels are corrected.
        """
        others = [path for path in self._directories[cell.name] if str(path) != current_location]
        if cell.num_images is None or not others:
            return
        current_inputs = _read_inputs(storage.Directory(current_location))
        for directory in others:
            if current_inputs and _read_inputs(directory) == current_inputs:
                directory.rename(RESULT_FILE_NAME, _SUPERSEDED_FILE_NAME)


def _read_inputs(directory: storage.Directory) -> list[Any] | None:
    """Return what a scored run depends on, apart from its subset; None if it has no scores."""
    try:
        record = storage.from_json(directory.read(RESULT_FILE_NAME) or b"", RESULT_FILE_NAME)
        _, meta = storage.decode_npz(directory.read(FILE_NAME) or b"", FILE_NAME)
    except storage.CorruptFileError:
        return None
    return [record.get("origin"), meta.get("attack")]
