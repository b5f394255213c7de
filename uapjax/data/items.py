"""Read the images and the labels of any source, without reading an item twice for its label."""

import contextlib
import functools
import logging
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from uapjax.backend import hosts
from uapjax.data.conventions import (
    IMAGE_KEYS,
    NO_LABEL_FIELD,
    get_class_names,
    get_label_list,
    unpack_item,
)
from uapjax.data.labels import Labels, convert_label, encode_labels

log = logging.getLogger("uapjax")
_LABEL_SAMPLE_SIZE = 8  # the number of items that are compared with a source's label list


class ItemReader:
    """Reads items from any thread, and caches the label of each item that it reads."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self._label_cache: dict[int, Any] = {}
        self._unrecognized_keys: list[str] = []  # of a mapping item without a label key
        is_thread_safe = getattr(source, "thread_safe", False)
        self._lock = contextlib.nullcontext() if is_thread_safe else threading.Lock()

    def get_image_name(self, index: int) -> str:
        get_name = getattr(self.source, "name", None)
        return get_name(index) if callable(get_name) else f"image {index}"

    def read_image(self, index: int) -> Any:
        with self._lock:
            item = self.source[index]
        image, self._label_cache[index] = unpack_item(item)
        if isinstance(item, Mapping) and self._label_cache[index] is NO_LABEL_FIELD:
            self._unrecognized_keys = [repr(key) for key in item if key not in IMAGE_KEYS]
        return image

    def read_labels(self, indices: np.ndarray) -> Labels | None:
        """Return the labels at `indices`, reading items only if the source has no valid list."""
        if hasattr(self.source, "get_dataset_labels"):
            labels = self.source.get_dataset_labels()
        elif self._label_list is not None and self._is_label_list_consistent:
            labels = encode_labels(self._label_list, get_class_names(self.source))
        else:
            # If the items contradict the label list, the class names describe only the list.
            classes = get_class_names(self.source) if self._label_list is None else None
            item_labels = hosts.map_rows(
                lambda rows: self._read_item_labels(indices[rows].tolist()), len(indices)
            )
            return encode_labels(item_labels, classes)
        return None if labels is None else labels._replace(codes=labels.codes[indices])

    def _read_item_labels(self, indices: list[int]) -> list[Any]:
        if hasattr(self.source, "read_label"):
            return list(map(self.source.read_label, indices))
        if indices and self._read_item_label(indices[0]) is NO_LABEL_FIELD:
            if self._unrecognized_keys:
                keys = ", ".join(self._unrecognized_keys)
                log.warning("no accuracy: items have no 'label' key, only %s", keys)
                self._unrecognized_keys = []
            return [None] * len(indices)
        labels = map(self._read_item_label, indices)
        return [None if label is NO_LABEL_FIELD else label for label in labels]

    def _read_item_label(self, index: int) -> Any:
        if index not in self._label_cache:
            self.read_image(index)
        label = self._label_cache[index]
        return label if label is NO_LABEL_FIELD else convert_label(label)

    @functools.cached_property
    def _label_list(self) -> Any:
        # A source with `read_label` would have to read every record to build the list.
        return None if hasattr(self.source, "read_label") else get_label_list(self.source)

    @functools.cached_property
    def _is_label_list_consistent(self) -> bool:
        """Whether a fixed sample of the items has no labels, or the same labels as the list."""
        if self._read_item_label(0) is NO_LABEL_FIELD:
            return True
        return all(
            np.ravel(self._label_list[index]).tolist() == [self._read_item_label(index)]
            for index in np.linspace(
                0, len(self.source) - 1, _LABEL_SAMPLE_SIZE, dtype=int
            ).tolist()
        )
