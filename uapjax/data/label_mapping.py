"""List the possible mappings from a data set's labels to a model's class indices."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uapjax.core.classes import has_background, match_names, parse_class_index, resolve_class_names
from uapjax.data.labels import Labels
from uapjax.errors import InputError

_ZERO_BASED = "are class indices from 0"
_ONE_BASED = "count from 1 (a shift of -1 to the model's classes)"
_WITHOUT_BACKGROUND = "count from 0 without the model's background class (a shift of +1)"
_BY_NAME = "are the names of the model's classes"
_BY_POSITION = "follow the order of the data set's classes"


class LabelMapping(NamedTuple):
    """One interpretation of a data set's labels."""

    # The model's class index for each image. Within this module: for each of `Labels.values`.
    classes: np.ndarray
    description: str  # completes the sentence "the labels ..." in messages
    is_shifted: bool = False  # whether the class indices are the labels plus or minus 1


def _map_by_meaning(
    labels: Labels, class_names: Sequence[str], class_count: int
) -> list[LabelMapping]:
    """Interpret `labels.values` as class names or as class indices, most likely mapping first.

    `values` covers the full data set where possible, so a subset gets the same mappings.
    """
    integers = labels.parse_integers()
    if integers is None:
        return [LabelMapping(match_names(labels.values, class_names), _BY_NAME)]

    name_mappings = []
    index_by_number = {parse_class_index(name): index for index, name in enumerate(class_names)}
    if len(index_by_number) == class_count and None not in index_by_number:
        classes = np.array([index_by_number.get(integer, -1) for integer in integers.tolist()])
        name_mappings.append(LabelMapping(classes, _BY_NAME))
    # If the model has numeric names that differ from their indices, a string is never an index.
    has_numeric_names = any(number is not None for number in index_by_number)
    are_names_indices = list(index_by_number) == list(range(class_count))
    if isinstance(labels.values[0], str) and has_numeric_names and not are_names_indices:
        return [*name_mappings, LabelMapping(match_names(labels.values, class_names), _BY_NAME)]

    # A shifted mapping comes first if the range of the labels indicates it.
    index_mappings = [LabelMapping(integers, _ZERO_BASED)]
    if integers.min() >= 1:
        rank = 0 if integers.max() == class_count else 1
        index_mappings.insert(rank, LabelMapping(integers - 1, _ONE_BASED, is_shifted=True))
    if has_background(class_names) and integers.min() >= 0 and integers.max() < class_count - 1:
        rank = 0 if integers.min() == 0 else len(index_mappings)
        index_mappings.insert(
            rank, LabelMapping(integers + 1, _WITHOUT_BACKGROUND, is_shifted=True)
        )
    return name_mappings + index_mappings


def _map_by_position(
    labels: Labels, class_names: Sequence[str], class_count: int
) -> list[LabelMapping]:
    """Map the i-th class of the data set to the i-th class of a model with as many classes.

    Return no mapping if the model's class names contradict that order.
    """
    first_class = 1 if has_background(class_names) and len(labels.values) < class_count else 0
    classes = np.arange(first_class, class_count)
    if not labels.is_class_list or len(classes) != len(labels.values):
        return []
    if class_names and labels.parse_integers() is None:
        classes_by_name = match_names(labels.values, class_names)
        conflict_count = ((classes_by_name >= 0) & (classes_by_name != classes)).sum()
        if conflict_count > class_count // 50:  # synonyms cause a few false conflicts
            return []
    return [LabelMapping(classes, _BY_POSITION)]


def list_label_mappings(
    labels: Labels, class_names: Sequence[str] | None, class_count: int
) -> list[LabelMapping]:
    """Return the mappings that give every image a valid class, most likely first.

    Raises:
        InputError: if an image has no label, or if no mapping is valid.
    """
    missing_count = labels.get_missing_mask().sum()
    if missing_count:
        raise InputError(f"{missing_count} of {len(labels.codes)} images have no label")
    names = class_names or resolve_class_names((), class_count) or ()
    by_meaning = _map_by_meaning(labels, names, class_count)
    by_position = _map_by_position(labels, names, class_count)
    mappings = [
        mapping._replace(classes=mapping.classes[labels.codes])
        for mapping in (by_meaning + by_position if class_names else by_position + by_meaning)
    ]
    masks = [(mapping.classes < 0) | (mapping.classes >= class_count) for mapping in mappings]
    if all(is_invalid.any() for is_invalid in masks):
        label = labels.values[labels.codes[min(masks, key=np.sum).argmax()]]
        needs_names = not names and labels.parse_integers() is None
        hint = "; give the model its class_names" if needs_names else ""
        raise InputError(
            f"the label {label!r} is not exactly one of the model's {class_count:,} classes{hint}"
        )
    return [
        mapping for mapping, is_invalid in zip(mappings, masks, strict=True) if not is_invalid.any()
    ]
