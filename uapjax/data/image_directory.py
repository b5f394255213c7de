"""A directory of image files as a source."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from uapjax.data.image_files import decode_image
from uapjax.data.label_table import read_label_table
from uapjax.data.labels import Labels, encode_labels, export_labels
from uapjax.data.paths import decode_path


class ImageDirectory:
    """The image files `paths`, which are below `root`.

    Labels come from the first of these that exists: `label_table`, `root/labels.csv`, and the name
    of each image's top-level subdirectory.

    Attributes:
        labels: an integer array of shape (N,), or None.
        classes: the names that `labels` indexes, or None if the labels are integers.
    """

    thread_safe = True

    def __init__(self, root: Path, paths: Sequence[Path], label_table: str | Path | None) -> None:
        self.root = root
        self.paths = paths
        relative_paths = [path.relative_to(root) for path in paths]
        label_table = label_table or next(root.glob("labels.csv", case_sensitive=False), None)
        if label_table is not None:
            labels = read_label_table(Path(label_table), root, relative_paths)
        else:
            labels = [
                decode_path(path.parts[0]) if len(path.parts) > 1 else None
                for path in relative_paths
            ]
        self._labels = encode_labels(labels)
        self.labels, self.classes = export_labels(self._labels)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Image.Image:
        return decode_image(self.paths[index], self.name(index))

    def __repr__(self) -> str:
        return f"ImageDirectory({len(self):,} images in {self.root})"

    def get_dataset_labels(self) -> Labels | None:
        return self._labels

    def name(self, index: int) -> str:
        return str(self.paths[index])

    def fingerprint(self, index: int) -> bytes:
        """Hash the file, which needs no decoding and is independent of the preprocessing."""
        with self.paths[index].open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
