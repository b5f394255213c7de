"""The scalars that a run's steps report, in bounded memory."""

from collections.abc import Mapping

import numpy as np

MAX_ROWS = 2**16
_PREFIX = "history/"


class History:
    """The values of every `stride`-th step. The stride doubles when a column exceeds `MAX_ROWS`."""

    def __init__(self, columns: Mapping[str, np.ndarray] | None = None, stride: int = 1) -> None:
        self.columns = dict(columns or {})
        self.stride = stride

    def extend(self, first_step: int, columns: Mapping[str, np.ndarray]) -> None:
        """Append `columns`, which have one value per step from `first_step` on."""
        for name, values in columns.items():
            sampled = values[-first_step % self.stride :: self.stride].astype(np.float32)
            self.columns[name] = np.concatenate([self.columns.get(name, sampled[:0]), sampled])
        while any(len(column) > MAX_ROWS for column in self.columns.values()):
            self.columns = {name: column[::2] for name, column in self.columns.items()}
            self.stride *= 2


def to_arrays(columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return history columns under their names in an .npz file."""
    return {_PREFIX + name: columns[name] for name in sorted(columns)}


def from_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the history columns among the arrays of an .npz file."""
    return {
        name.removeprefix(_PREFIX): array
        for name, array in arrays.items()
        if name.startswith(_PREFIX)
    }
