"""Identify the image files that uapjax wrote, so that they are not loaded as data."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path

from uapjax.data.text import read_text
from uapjax.errors import InputError

MANIFEST_NAME = ".uapjax-outputs.json"  # lists the outputs in and below its directory
_MAX_MANIFEST_BYTES = 2**30
FORMAT_1_TABLE = re.compile(
    rb"\| model \| attack \| norm \| eps \||model,attack,norm,eps,"
    rb"|\\begin\{tabular\}\{l+\}\n\\toprule\nmodel & attack & norm & eps"
    rb'|\{\n "format": \d+,\n "setup"'
)


def read_manifest(directory: Path) -> tuple[set[Path], set[Path]]:
    """Return the paths of the figures and of the attacked images in a directory's manifest."""
    path = directory / MANIFEST_NAME
    if not os.path.isfile(path):
        return set(), set()
    try:
        manifest = json.loads(read_text(path, _MAX_MANIFEST_BYTES))
        files = {directory / name for name in manifest.get("files", ())}
        attacked_images = {directory / name for name in manifest.get("images", ())}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"the output manifest {path} is corrupt; move uapjax's outputs out of that directory "
            "and delete the manifest"
        ) from error
    return files - attacked_images, attacked_images


def _read_header(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(256)


def is_unlisted_figure(path: Path, sibling_names: Collection[str]) -> bool:
    """Recognise a figure from version 0.1, which wrote no manifest, by the files next to it."""
    if path.name == "demo.png":
        return b"Matplotlib" in _read_header(path) or any(path.parent.glob("*/perturbation.npz"))
    if path.name == "perturbation.png":
        return "perturbation.npz" in sibling_names
    table_name = "report.csv" if path.name == "report.png" else f"{path.stem}.json"
    return (
        path.suffix == ".png"
        and table_name in sibling_names
        and bool(FORMAT_1_TABLE.match(_read_header(path.with_name(table_name))))
    )
