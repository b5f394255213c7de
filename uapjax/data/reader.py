"""`Reader`: a selection of a source's images, preprocessed for one model."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from uapjax.backend import hosts
from uapjax.core.classifier import Classifier
from uapjax.data.decoder import Decoder
from uapjax.data.labels import Labels, sample_balanced_indices
from uapjax.data.sources import convert_to_source
from uapjax.errors import InputError

_FINGERPRINT_BATCH_SIZE = 256


class Reader:
    """A selection of images, preprocessed for one model.

    Calls that receive the same reader as `data` share its decoded images and clean predictions. A
    *row* is a position in the selection, from 0 to `len(reader) - 1`.

    Args:
        data: an (N, H, W, C) array, an `(images, labels)` pair, or any object with `__len__` and
            `__getitem__`, such as the result of `load_data`.
        classifier: the model whose input shape and preprocessing are applied.
        keep: whether to cache decoded images. If False, every read decodes them again.

    Example:
        >>> import uapjax
        >>> classifier = uapjax.Classifier.from_function(
        ...     lambda params, images: images[:, 14, :10, 0], None, (28, 28, 1)
        ... )
        >>> reader = uapjax.Reader(uapjax.load_data("builtin:digits"), classifier).subset(100)
        >>> reader.pixels([0, 1]).shape
        (2, 28, 28, 1)
    """

    def __init__(self, data: Any, classifier: Classifier, keep: bool = True) -> None:
        self.source: Any = convert_to_source(data)
        if len(self.source) == 0:
            raise InputError("data contains no images")
        self.shape = classifier.input_shape
        self.indices = np.arange(len(self.source))  # the source index of each row
        self.decoder = Decoder(self.source, self.shape, classifier.preprocessing, use_cache=keep)

    @classmethod
    def of(cls, data: Any, classifier: Classifier, keep: bool = True) -> "Reader":
        """Return `data` if it is a reader with the preprocessing of `classifier`, or a new one."""
        if not isinstance(data, Reader):
            return cls(data, classifier, keep)
        has_same_shape = data.shape == classifier.input_shape
        if has_same_shape and data.decoder.preprocessing == classifier.preprocessing:
            return data
        return cls(data.source, classifier, keep).select(data.indices)

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return f"Reader({len(self):,} images of shape {self.shape})"

    def select(self, rows: Any) -> Self:
        """Return a reader of `rows`, a slice or an index array, that shares this one's caches."""
        selection = copy.copy(self)
        selection.indices = self.indices[rows]
        return selection

    def subset(self, count: int | None, seed: int = 0) -> Self:
        """Return a class-balanced random subset of `count` images, or all if `count` is None."""
        if count is None:
            return self
        labels = self.read_dataset_labels() if count != len(self) else None
        codes = np.zeros(len(self), int) if labels is None else labels.codes
        return self.select(sample_balanced_indices(codes, count, seed))

    def name(self, row: int) -> str:
        """Return the name of an image for use in messages, such as the path of its file."""
        return self.decoder.item_reader.get_image_name(int(self.indices[row]))

    def pixels(self, rows: Any) -> np.ndarray:
        """Return the images at `rows`, with shape (len(rows), H, W, C), as uint8 or float32."""
        return self.decoder.read_pixels(self.indices[rows])

    def preload_images(self) -> Self:
        """Cache the images now if labels come from the items, so that each item is read once."""
        if self.decoder.image_cache is not None and not hasattr(self.source, "get_dataset_labels"):
            self.map_shards(self._cache_images)
        return self

    def read_dataset_labels(self) -> Labels | None:
        """Return the labels as the data set gives them, not mapped to a model's classes."""
        return self.decoder.item_reader.read_labels(self.indices)

    def compute_fingerprints(self) -> np.ndarray:
        """Return a uint64 hash of each image, with shape (len(self),)."""
        return self.map_rows(self._hash_rows)

    def record_fingerprints(self, rows: np.ndarray, pixels: np.ndarray | None) -> None:
        """Cache the fingerprints of `rows`, using `pixels` if the caller has already read them."""
        self.decoder.cache_fingerprints(self.indices[rows], pixels)

    def map_rows(self, function: Callable[[np.ndarray], Any]) -> Any:
        """Return the result of `function(rows)` for every row. See `hosts.map_rows`."""
        return hosts.map_rows(function, len(self))

    def map_shards(self, function: Callable[[np.ndarray], Any]) -> list[Any]:
        """Return `function(rows)` for each shard of the rows. See `hosts.map_shards`."""
        return hosts.map_shards(function, len(self))

    def _cache_images(self, rows: np.ndarray) -> None:
        self.pixels(rows)

    def _hash_rows(self, rows: np.ndarray) -> np.ndarray:
        indices = self.indices[rows]
        uncached_indices = indices[self.decoder.fingerprint_cache[indices] == 0]
        for start in range(0, len(uncached_indices), _FINGERPRINT_BATCH_SIZE):
            self.decoder.cache_fingerprints(
                uncached_indices[start : start + _FINGERPRINT_BATCH_SIZE]
            )
        return self.decoder.fingerprint_cache[indices]
