"""Read NumPy and MATLAB files, with size limits and without running code from them."""

import contextlib
import math
import os
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from uapjax.data.library_errors import convert_library_errors
from uapjax.errors import InputError

MAX_BYTES = 16 * 2**30
File = str | os.PathLike[str] | IO[bytes]


def check_size(byte_count: int, max_bytes: int, name: str) -> None:
    """Raise `InputError` if the file `name` requires more than `max_bytes` of memory."""
    if byte_count > max_bytes:
        limit = f"{max_bytes / 2**30:g} GiB" if max_bytes >= 2**30 else f"{max_bytes / 2**20:g} MiB"
        raise InputError(f"{name} requires {byte_count:,} bytes, over the limit of {limit}")


@contextlib.contextmanager
def open_for_reading(file: File, name: str, file_format: str) -> Iterator[IO[bytes]]:
    """Yield `file` as a binary stream, and convert any exception in the block to `InputError`.

    A stream must be at its start, and is left open. The message cites `name` and `file_format`.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(file, str | os.PathLike):
            file = stack.enter_context(open(file, "rb"))
        with convert_library_errors(f"{name} is not a readable {file_format}"):
            yield file


def _read_declared_size(stream: IO[bytes]) -> int:
    """Read the header of a .npy stream, and return the size of its array in bytes."""
    is_version_1 = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError("it contains pickled objects, which could run code; save plain arrays")
    if min(shape, default=0) < 0:
        raise ValueError(f"its header declares the invalid shape {shape}")
    return math.prod(shape) * dtype.itemsize


def read_npy(file: File, name: str, max_bytes: int = MAX_BYTES) -> np.ndarray:
    """Read a .npy file whose array has at most `max_bytes` bytes."""
    with open_for_reading(file, name, "NumPy file") as stream:
        check_size(_read_declared_size(stream), max_bytes, name)
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)


def memory_map_npy(path: Path) -> np.ndarray:
    """Memory-map a .npy file of any size."""
    with open_for_reading(path, str(path), "NumPy file") as stream:
        byte_count = _read_declared_size(stream)
        if byte_count > path.stat().st_size:
            raise ValueError(f"it is truncated: its array requires {byte_count:,} bytes")
        return np.load(path, mmap_mode="r")


def list_npz_keys(file: File, name: str) -> list[str]:
    """Return the keys of a .npz file without reading its arrays."""
    with open_for_reading(file, name, "NumPy file") as stream, zipfile.ZipFile(stream) as archive:
        return [
            member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")
        ]


def read_npz(
    file: File, name: str, max_bytes: int = MAX_BYTES, keys: Collection[str | None] | None = None
) -> dict[str, np.ndarray]:
    """Read the arrays of a .npz file, or those listed in `keys`, up to `max_bytes` in total."""
    selected_keys = [key for key in list_npz_keys(file, name) if keys is None or key in keys]
    with open_for_reading(file, name, "NumPy file") as stream, zipfile.ZipFile(stream) as archive:
        sizes = (_read_declared_size(archive.open(f"{key}.npy")) for key in selected_keys)
        check_size(sum(sizes), max_bytes, name)
        return {
            key: npy.read_array(archive.open(f"{key}.npy"), allow_pickle=False)
            for key in selected_keys
        }


def read_mat(file: File, name: str, **options: Any) -> dict[str, Any]:
    """Read the variables of a MATLAB file. `options` are passed to `scipy.io.loadmat`."""
    import scipy.io

    with open_for_reading(file, name, "MATLAB file") as stream:
        try:
            return scipy.io.loadmat(stream, **options)
        except NotImplementedError as error:
            raise InputError(f"{name} is a MATLAB 7.3 file; save it again with -v7") from error
