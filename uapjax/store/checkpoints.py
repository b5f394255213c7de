"""The directory of one run: its lock, its checkpoints and its result."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from uapjax.errors import InputError
from uapjax.store import digests, migrations, storage

log = logging.getLogger("uapjax")
Stored = tuple[dict[str, np.ndarray], dict[str, Any]]  # the arrays and the `meta` of an .npz file
_CHECKPOINT_NAME = re.compile(r"checkpoint-\d{10}\.npz")


class RunMismatchError(InputError):
    """The output directory contains a run that this call can neither resume nor reuse."""


def add_run_id(identity: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `identity` with its "run_id"."""
    return identity | {"run_id": digests.compute_run_id(identity)}


def find_run_directory(
    parent: Any, identity: dict[str, Any], result_name: str
) -> storage.Directory:
    """Return the subdirectory of `parent` that is named by the run's id.

    If an earlier release stored the file `result_name` for this run, return that subdirectory.
    """
    parent = storage.Directory(parent)
    for legacy_id in sorted(migrations.get_legacy_ids(identity).intersection(parent.list_names())):
        if result_name in (parent / legacy_id).list_names():
            return parent / legacy_id
    return parent / digests.compute_run_id(identity)


class RunDirectory:
    """A directory whose files must belong to the run with the inputs `identity`.

    Every method that reads a file of another run raises `RunMismatchError`.
    """

    def __init__(
        self, directory: storage.Directory, identity: dict[str, Any], result_name: str
    ) -> None:
        self.directory = directory
        self.identity = identity
        self.result_name = result_name

    def load_result(self) -> Stored | None:
        """Return the result, or None if the run has not finished."""
        try:
            result = self._load_file(self.result_name)
        except storage.CorruptFileError as error:
            raise InputError(f"{error}; move it away to compute it again") from error
        if result is None:
            for name in self._list_checkpoints()[-1:]:
                with contextlib.suppress(storage.CorruptFileError):
                    self._load_file(name)  # raises if the checkpoint belongs to another run
        return result

    @contextlib.contextmanager
    def load_result_or_lock(self, wait: bool) -> Iterator[Stored | None]:
        """Yield the result, or yield None with the directory locked.

        Reusing a finished run takes no lock, so it works in a read-only directory.
        """
        result = self.load_result()
        if result and not self._list_checkpoints():
            yield result
            return
        with self.directory.acquire_lock(wait):
            result = self.load_result()  # another process may have finished the run meanwhile
            if result:
                self._remove_checkpoints()
            yield result

    def load_checkpoint(self) -> Stored | None:
        """Return the newest checkpoint that is not corrupt, if any."""
        for name in reversed(self._list_checkpoints()):
            try:
                return self._load_file(name)
            except storage.CorruptFileError:
                log.warning(
                    "%s/%s is corrupt; renaming it and repeating its steps", self.directory, name
                )
                self.directory.rename(name, f"{name}.damaged")
        return None

    def save_checkpoint(self, arrays: dict[str, np.ndarray], meta: dict[str, Any]) -> None:
        """Write a checkpoint. The previous one is kept, in case this one becomes corrupt."""
        older_names = self._list_checkpoints()
        index = int(re.sub(r"\D", "", older_names[-1])) + 1 if older_names else 0
        data = storage.encode_npz(arrays, add_run_id(self.identity) | meta)
        self.directory.write(f"checkpoint-{index:010}.npz", data)
        for name in older_names[:-1]:
            self.directory.remove(name)

    def save_result(self, result: Stored) -> None:
        self.directory.write(self.result_name, storage.encode_npz(*result))
        self._remove_checkpoints()

    def make_version_error(self) -> RunMismatchError:
        """Return the error for a checkpoint whose state this version of the code cannot load."""
        return RunMismatchError(
            f"{self.directory} contains an unfinished run from an earlier version of uapjax or of "
            "the attack; finish it with that version, or choose another output directory"
        )

    def _remove_checkpoints(self) -> None:
        for name in self._list_checkpoints():
            self.directory.remove(name)

    def _list_checkpoints(self) -> list[str]:
        return list(filter(_CHECKPOINT_NAME.fullmatch, self.directory.list_names()))

    def _load_file(self, name: str) -> Stored | None:
        data = self.directory.read(name)
        if data is None:
            return None
        arrays, meta = storage.decode_npz(data, f"{self.directory}/{name}")
        if name != self.result_name and meta.get("format", storage.FORMAT) < storage.FORMAT:
            raise self.make_version_error()
        valid_ids = {
            digests.compute_run_id(self.identity),
            *migrations.get_legacy_ids(self.identity),
        }
        if meta.get("run_id") in valid_ids:
            return arrays, meta
        changed_keys = [
            key for key, value in self.identity.items() if meta.get(key, value) != value
        ]
        raise RunMismatchError(
            f"{self.directory} contains a different run (it differs in "
            f"{', '.join(changed_keys) or 'run_id'}); choose another output directory"
        )
