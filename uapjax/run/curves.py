"""A run's history as TensorBoard curves."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from uapjax.backend import hosts
from uapjax.errors import make_missing_extra_error


class CurveWriter:
    """Appends the new rows of a history to the event file in `directory`, on the primary host."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ModuleNotFoundError as error:
            raise make_missing_extra_error("TensorBoard", "tensorboard") from error
        self._writer_class = SummaryWriter
        self._directory = os.fspath(directory)
        self._writer: Any = None
        self._next_step = 0

    def write_history(self, columns: Mapping[str, np.ndarray], stride: int) -> None:
        """Write the rows that are not yet written. Row i is of step i · `stride`."""
        row_count = max(map(len, columns.values()), default=0)
        new_rows = range(-(-self._next_step // stride), row_count)
        if not hosts.is_primary() or not new_rows:
            return
        # A resumed run writes its whole history again, and TensorBoard drops the earlier copy.
        self._writer = self._writer or self._writer_class(self._directory, purge_step=0)
        for row in new_rows:
            for name, values in columns.items():
                self._writer.add_scalar(name, float(values[row]), row * stride)
        self._next_step = new_rows[-1] * stride + 1
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
