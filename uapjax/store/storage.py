"""Directories on a disk or in a bucket, with atomic writes, and the encoding of stored files."""

import contextlib
import errno
import io
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

from uapjax.backend import hosts
from uapjax.data.archives import read_npz
from uapjax.errors import InputError

FORMAT = 3  # version of every file that this package stores
MAX_BYTES = 4 * 2**30
_LOCK_NAME = ".lock"
Location = str | os.PathLike[str]


class CorruptFileError(InputError):
    """A stored file is truncated, or is not in the expected format."""


def get_cache_directory() -> Path:
    """Return the user's cache directory, which contains trained models and compiled code."""
    import platformdirs

    return Path(os.environ.get("UAPJAX_CACHE") or platformdirs.user_cache_dir("uapjax"))


class Directory:
    """A local directory or an fsspec URL.

    Each operation runs on the primary host, and returns its result or raises on every host.
    """

    def __init__(self, location: "Location | Directory") -> None:
        self._location: str = str(location).rstrip("/") or "/"
        self._filesystem: Any = LocalFileSystem()
        self._path = os.path.abspath(os.path.expanduser(self._location))
        if "://" in self._location:
            try:
                self._filesystem, self._path = fsspec.url_to_fs(self._location)
            except (ImportError, ValueError) as error:
                raise InputError(f"cannot open {location}: {error}") from error
        self._is_local = isinstance(self._filesystem, LocalFileSystem)
        self._lock_token: bytes | None = None

    def __str__(self) -> str:
        return self._location

    def __truediv__(self, name: str) -> "Directory":
        return Directory(f"{self}/{name}")

    def exists(self) -> bool:
        return hosts.run_on_primary(lambda: self._filesystem.exists(self._path))

    def list_names(self) -> list[str]:
        """Return the sorted names of the entries; an empty list if there is no such directory."""
        return hosts.run_on_primary(self._list_entries)

    def read(self, name: str) -> bytes | None:
        """Return the contents of the file `name`, or None if it does not exist."""
        return hosts.run_on_primary(lambda: self._read_file(name))

    def write(self, name: str, data: bytes) -> None:
        """Create or replace the file `name` atomically."""
        hosts.run_on_primary(lambda: self._write_file(name, data))

    def rename(self, name: str, new_name: str) -> None:
        self.write(new_name, self.read(name) or b"")  # fsspec's `mv` would expand * and [ in paths
        self.remove(name)

    def remove(self, name: str) -> None:
        hosts.run_on_primary(lambda: self._filesystem.rm_file(f"{self._path}/{name}"))

    @contextlib.contextmanager
    def acquire_lock(self, wait: bool = False) -> Iterator[None]:
        """Exclude other writers. If the directory is locked, block if `wait`, else raise.

        A bucket, or a disk without file locks, gets a token file instead: the latest process takes
        over, and the earlier one raises `InputError` at its next write.
        """
        with contextlib.ExitStack() as cleanup:
            hosts.run_on_primary(lambda: self._take_ownership(wait, cleanup))
            yield

    def _take_ownership(self, wait: bool, cleanup: contextlib.ExitStack) -> None:
        """Acquire the file lock or write a token, and register its release with `cleanup`."""
        if self._is_local and self._try_file_lock(wait, cleanup):
            for temporary_file in Path(self._path).glob(f".{'[0-9a-f]' * 32}.partial"):
                temporary_file.unlink()
        else:
            token = uuid.uuid4().hex.encode()
            self._write_file(_LOCK_NAME, token)
            self._lock_token = token
            cleanup.callback(setattr, self, "_lock_token", None)

    def _try_file_lock(self, wait: bool, cleanup: contextlib.ExitStack) -> bool:
        """Acquire the file lock. Return False if the file system does not support locks."""
        self._create_directory()
        # A soft lock is only the presence of a file, and would outlive a killed process.
        lock = filelock.FileLock(
            Path(self._path, _LOCK_NAME), blocking=wait, fallback_to_soft=False
        )
        try:
            cleanup.enter_context(lock)
        except filelock.Timeout:
            raise InputError(f"another process has locked {self}; wait for it to finish") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        return lock.is_locked

    def _create_directory(self) -> None:
        if self._filesystem.isfile(self._path):
            raise InputError(f"{self} is a file, not a directory")
        self._filesystem.makedirs(self._path, exist_ok=True)

    def _list_entries(self) -> list[str]:
        self._filesystem.invalidate_cache()
        if not self._filesystem.isdir(self._path):
            return []
        paths = self._filesystem.ls(self._path, detail=False)
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def _read_file(self, name: str) -> bytes | None:
        self._filesystem.invalidate_cache()
        try:
            if self._filesystem.size(f"{self._path}/{name}") > MAX_BYTES:
                raise InputError(f"{self}/{name} is over the limit of {MAX_BYTES // 2**30} GiB")
            return self._filesystem.cat_file(f"{self._path}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _write_file(self, name: str, data: bytes) -> None:
        if self._lock_token is not None and self._read_file(_LOCK_NAME) != self._lock_token:
            raise InputError(f"another process has taken over {self}; wait for it to finish")
        try:
            if self._is_local:
                self._create_directory()
                _write_atomically(Path(self._path, name), data)
            else:
                self._filesystem.pipe_file(f"{self._path}/{name}", data)  # uploads are atomic
        except OSError as error:
            reason = error.strerror or error
            raise OSError(
                error.errno, f"cannot write {self}/{name}: {reason}; existing files are intact"
            ) from error


def _write_atomically(path: Path, data: bytes) -> None:
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def split_location(location: Location) -> tuple[Directory, str]:
    """Return the directory and the name of the file at `location`."""
    directory, name = os.path.split(location)
    return Directory(directory or "."), name


def to_json(record: Mapping[str, Any], **json_options: Any) -> str:
    """Return `record` as JSON text with a "format" key. Arrays become lists."""
    record = {"format": FORMAT, **record}
    return json.dumps(record, default=lambda array: array.tolist(), **json_options)


def from_json(text: str | bytes, name: str) -> dict[str, Any]:
    """Parse the output of `to_json`. `name` identifies the file in error messages."""
    try:
        record = json.loads(text)
        is_newer = record["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptFileError(f"{name} is corrupt, or was not written by uapjax") from error
    if is_newer:
        raise InputError(f"{name} has format {record['format']}; upgrade uapjax to read it")
    return record


def encode_npz(arrays: Mapping[str, Any], meta: Mapping[str, Any]) -> bytes:
    """Return an .npz file with `arrays`, and `meta` as JSON text. The bytes are deterministic."""
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **arrays, meta=np.array(to_json(meta, sort_keys=True)))
    return file.getvalue()


def decode_npz(data: bytes, name: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the arrays of an .npz file and its `meta`, which is empty in another tool's file."""
    try:
        arrays = read_npz(io.BytesIO(data), name, MAX_BYTES)
    except InputError as error:
        raise CorruptFileError(str(error)) from error
    meta = arrays.pop("meta", None)
    return arrays, {} if meta is None else from_json(str(meta), name)
