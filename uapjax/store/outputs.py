"""Write tables and figures without overwriting a user's files.

Each output directory has a manifest with the digests of the files that uapjax wrote there. Only a
file that matches its digest is replaced.
"""

import hashlib
import itertools
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from uapjax.data.outputs import MANIFEST_NAME
from uapjax.errors import InputError
from uapjax.store import migrations, storage

log = logging.getLogger("uapjax")


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_manifest(directory: storage.Directory) -> dict[str, Any]:
    content = directory.read(MANIFEST_NAME)
    manifest = {} if content is None else storage.from_json(content, f"{directory}/{MANIFEST_NAME}")
    return {"files": manifest.get("files", {}), "images": manifest.get("images", [])}


def _write_manifest(directory: storage.Directory, manifest: dict[str, Any]) -> None:
    directory.write(MANIFEST_NAME, storage.to_json(manifest, sort_keys=True).encode())


def _read_existing(directory: storage.Directory, names: Iterable[str]) -> dict[str, bytes]:
    contents = {name: directory.read(name) for name in names}
    return {name: content for name, content in contents.items() if content is not None}


def check_overwrite(directory: storage.Directory, files: Mapping[str, bytes]) -> list[str]:
    """Raise `InputError` if writing `files` would overwrite a user's file or a user's edits.

    Return the names of existing outputs of format 1. That format had no manifest, so edits to them
    cannot be detected, and they need a backup.
    """
    digests = _read_manifest(directory)["files"]
    existing = _read_existing(directory, files)
    legacy_names = migrations.find_unlisted_outputs(existing) - set(digests)
    conflicts = [
        name
        for name, content in existing.items()
        if content != files[name] and _hash_bytes(content) not in digests.get(name, ())
    ]
    for name in conflicts:
        if name not in legacy_names:
            reason = (
                "has been edited since uapjax wrote it" if name in digests else "is not from uapjax"
            )
            raise InputError(
                f"{directory}/{name} {reason}; move it, or choose another directory with --out"
            )
    return conflicts


def write_outputs(directory: storage.Directory, files: Mapping[str, bytes]) -> None:
    """Write all of `files`, or none of them if one would overwrite a user's file."""
    for name in check_overwrite(directory, files):
        stem, _, extension = name.rpartition(".")
        candidates = (f"{stem}.old{index or ''}.{extension}" for index in itertools.count())
        backup_name = next(backup for backup in candidates if backup not in directory.list_names())
        directory.rename(name, backup_name)
        log.info("the earlier %s is kept as %s", name, backup_name)
    # The manifest lists the old digest too, so that it stays valid if the writing is interrupted.
    manifest = _read_manifest(directory)
    existing = _read_existing(directory, files)
    for name, content in files.items():
        versions = {content, existing.get(name, content)}
        manifest["files"][name] = sorted(map(_hash_bytes, versions))
    _write_manifest(directory, manifest)
    for name, content in files.items():
        directory.write(name, content)


def register_images(directory: storage.Directory, names: Iterable[str]) -> None:
    """Add attacked images to the manifest, so that a parent directory's data excludes them."""
    manifest = _read_manifest(directory)
    _write_manifest(directory, manifest | {"images": sorted({*manifest["images"], *names})})
