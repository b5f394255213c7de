"""A data set's labels, independent of any model, and class-balanced sampling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from uapjax.core.classes import parse_class_index
from uapjax.errors import InputError, check_count, check_seed


class Labels(NamedTuple):
    """The label of each image, as a categorical array."""

    codes: np.ndarray  # (N,) indices into `values`; -1 for an unlabelled image
    values: Sequence[Any]  # the distinct labels: all integers or all strings
    is_class_list: bool = False  # whether `values` is the data set's complete, ordered class list

    def get_missing_mask(self) -> np.ndarray:
        """Return an (N,) mask of the unlabelled images, which test sets often label -1."""
        placeholder_codes = [code for code, value in enumerate(self.values) if value == -1]
        return np.isin(self.codes, [-1, *placeholder_codes])

    def parse_integers(self) -> np.ndarray | None:
        """Return `values` as integers, or None unless all are integers or decimal strings."""
        integers = [parse_class_index(value) for value in self.values]
        return None if None in integers else np.array(integers, np.int64)


def encode_labels(labels: Any, classes: Sequence[str] | None = None) -> Labels | None:
    """Build `Labels` from one integer, string or None for each image.

    `classes` gives the names that integer labels index, and is ignored if a label is out of its
    range. Return None if no image has a label.
    """
    labels = np.asarray(labels).tolist() if hasattr(labels, "shape") else labels
    labels = [
        label if isinstance(label, int | str | None) else convert_label(label) for label in labels
    ]
    has_strings = any(isinstance(label, str) for label in labels)
    if has_strings:
        labels = [None if label is None else str(label) for label in labels]
    values = sorted(set(labels) - {None})
    if not values:
        return None
    if classes is not None and not has_strings and values[0] >= -1 and values[-1] < len(classes):
        codes = np.array([-1 if label is None else label for label in labels])
        return Labels(codes, classes, is_class_list=True)
    code_by_value = {value: code for code, value in enumerate(values)}
    return Labels(np.array([code_by_value.get(label, -1) for label in labels]), values)


def export_labels(labels: Labels | None) -> tuple[np.ndarray | None, Sequence[str] | None]:
    """Return the `labels` and `classes` attributes of a source.

    The first is an (N,) integer array, with -1 for an unlabelled image. The second lists the names
    that it indexes, and is None if the labels are themselves integers.
    """
    if labels is None:
        return None, None
    integers = labels.parse_integers()
    if labels.is_class_list or integers is None:
        return labels.codes, labels.values
    return np.where(labels.codes < 0, -1, integers[labels.codes]), None


def convert_label(label: Any) -> int | str | None:
    """Convert one image's label from a one-element array, tensor or list, bytes or a float."""
    array = np.asarray(label)
    match array.ravel().tolist():
        case [bytes(value)]:
            return value.decode(errors="replace")
        case [float(value)] if value.is_integer():
            return int(value)
        case [int() | str() | None as value]:
            return value
    actual = repr(array.item()) if array.size == 1 else f"an array of shape {array.shape}"
    raise InputError(
        f"a label must be one integer or name, not {actual}; apply argmax to one-hot labels"
    )


def sample_balanced_indices(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return `count` sorted random indices into `labels`, spread as evenly as possible by class.

    For one `seed`, the result for a smaller `count` is a subset of that for a larger one.
    """
    check_count("the number of images", count)
    check_seed(seed)
    if count > len(labels):
        raise InputError(f"{count:,} images were asked for, but the data has {len(labels):,}")
    rng = np.random.default_rng(seed)
    # Shuffle each class, then take the first image of every class, the second, and so on.
    order = np.lexsort((rng.random(len(labels)), labels))
    sorted_labels = labels[order]
    rank_in_class = np.arange(len(order)) - np.searchsorted(sorted_labels, sorted_labels)
    return np.sort(order[np.lexsort((rng.random(len(order)), rank_in_class))[:count]])
