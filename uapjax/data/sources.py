"""The `Source` protocol, and the source that wraps an array."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np

from uapjax.data.labels import Labels, encode_labels, export_labels
from uapjax.errors import InputError


class Source(Protocol):
    """A random-access sequence of items.

    An item is an image, an (image, label) pair, or a mapping with the keys "image" and "label". An
    image is an (H, W, C) array or a Pillow image. These members are optional:

    - `labels` and `classes`: the label of every image, and the names that the labels index.
    - `name(index)`: how error messages refer to an image.
    - `fingerprint(index)`: at least 8 bytes that identify an image without decoding it.
    - `thread_safe`: True if several threads may call `__getitem__` concurrently.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class ArraySource:
    """A source backed by one array, which may be memory-mapped.

    Attributes:
        images: shape (N, H, W, C).
        labels: an integer array of shape (N,), or None.
        classes: the names that `labels` indexes, or None.
    """

    def __init__(
        self, images: Any, labels: Any = None, classes: Sequence[str] | None = None
    ) -> None:
        self.images = np.asarray(images)
        if self.images.ndim < 3:
            raise InputError(f"expected images of shape (N, H, W, C), not {self.images.shape}")
        if labels is not None and len(labels) != len(images):
            raise InputError(f"got {len(labels)} labels for {len(images)} images")
        self._labels = None if labels is None else encode_labels(labels, classes)
        self.labels, self.classes = export_labels(self._labels)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.images[index]

    def __repr__(self) -> str:
        return f"ArraySource({len(self):,} images of shape {self.images.shape[1:]})"

    def get_dataset_labels(self) -> Labels | None:
        """Return string labels as they were passed, and otherwise the current `self.labels`."""
        labels = self._labels
        if labels is not None and not labels.is_class_list and isinstance(labels.values[0], str):
            return labels
        return None if self.labels is None else encode_labels(self.labels, self.classes)


def convert_to_source(data: Any) -> Source:
    """Wrap an array or an (images, labels) pair of arrays. Return any other source unchanged."""
    is_sequence = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if isinstance(data, str | bytes) or not is_sequence:
        raise InputError(
            f"data must be an array or have __len__ and __getitem__, not {type(data).__name__}; "
            "for a path or a name use uapjax.load_data"
        )
    if isinstance(data, dict) and isinstance(first_key := next(iter(data), None), str):
        raise InputError(f"data is a dict; pass one split of it, such as data[{first_key!r}]")
    if isinstance(data, np.ndarray | jax.Array):
        return ArraySource(data)
    if isinstance(data, tuple) and len(data) == 2 and getattr(data[0], "ndim", 0) == 4:
        return ArraySource(*data)
    return data
