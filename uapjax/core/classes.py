"""ImageNet's class names, and the lookup of a class by its name."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources

import numpy as np

from uapjax.errors import InputError, suggest_choice

_NO_MATCH = -1  # the index of a name that matches no class, or several
_MAX_HINT_LENGTH = 200


def parse_class_index(label: int | str) -> int | None:
    """Return `label` as an integer, or None if it is a string that is not a class index."""
    if isinstance(label, str):
        return int(label) if label.isdecimal() and len(label) < 10 else None
    return label


@functools.cache
def _load_imagenet_classes() -> dict[str, str]:
    """Return each WordNet id's comma-separated names, in the order of the standard classifiers."""
    text = resources.files(__package__).joinpath("imagenet_classes.txt").read_text("utf-8")
    return dict(line.split(" ", 1) for line in text.splitlines())


def get_imagenet_names() -> tuple[str, ...]:
    return tuple(_load_imagenet_classes().values())


def resolve_class_names(stored_names: Sequence[str], class_count: int) -> tuple[str, ...] | None:
    """Return `stored_names` with each WordNet id replaced by its names.

    If the names are missing or are placeholders, 1,000 classes are assumed to be ImageNet's, and
    1,001 to be a background class followed by those. Any other `class_count` gives None.
    """
    are_placeholders = all(re.fullmatch(r"LABEL_\d+", name) for name in stored_names)
    if are_placeholders or len(stored_names) != class_count:
        return {1000: get_imagenet_names(), 1001: ("background", *get_imagenet_names())}.get(
            class_count
        )
    return tuple(_load_imagenet_classes().get(name, name) for name in stored_names)


def has_background(class_names: Sequence[str]) -> bool:
    """Return whether the classes are a background class followed by 1,000 others."""
    return len(class_names) == 1001 and bool(re.search("(?i)background|dummy", class_names[0]))


def get_short_class_name(class_names: Sequence[str] | None, label: int) -> str:
    """Return the first of a class's names, or its index if the classes have no names."""
    return class_names[label].split(",")[0] if class_names and label >= 0 else str(label)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _build_name_index(class_names: Sequence[str]) -> dict[str, int]:
    """Map each normalised name and each WordNet id to its class, or to `_NO_MATCH`."""
    indexed_names = list(enumerate(class_names))
    synonyms = [(index, synonym) for index, name in indexed_names for synonym in name.split(",")]
    first_names = [(index, name.split(",")[0]) for index, name in indexed_names]
    full_names = [(index, name) for index, name in indexed_names if "," in name]
    index_by_name = {}
    for spellings in (synonyms, first_names, full_names):  # in order of increasing precedence
        matches = defaultdict(set)
        for index, spelling in spellings:
            matches[_normalize_name(spelling)].add(index)
        for name, indices in matches.items():
            index_by_name[name] = min(indices) if len(indices) == 1 else _NO_MATCH

    by_name = np.array(
        [index_by_name.get(_normalize_name(name), _NO_MATCH) for name in get_imagenet_names()]
    )
    by_order = np.arange(len(by_name)) + has_background(class_names)
    # In ImageNet's standard order, the position resolves names that differ or are duplicated.
    is_standard_order = np.mean(by_name == by_order) > 0.9
    wordnet_indices = np.where(is_standard_order & (by_name == _NO_MATCH), by_order, by_name)
    return (
        dict(zip(_load_imagenet_classes(), wordnet_indices.tolist(), strict=True)) | index_by_name
    )


def match_names(labels: Sequence[str], class_names: Sequence[str]) -> np.ndarray:
    """Return the class of each name, WordNet id or decimal index; -1 unless exactly one matches."""
    index_by_name = _build_name_index(class_names)
    has_numeric_names = any(name.isdecimal() for name in class_names)

    def match_name(label: str) -> int:
        name = _normalize_name(label)
        wordnet_id = re.match(r"n\d{8}\b", name)
        name = wordnet_id[0] if wordnet_id else name
        number = parse_class_index(name)
        if number is None or name in index_by_name:
            return index_by_name.get(name, _NO_MATCH)
        return index_by_name.get(str(number), _NO_MATCH) if has_numeric_names else number

    return np.array([match_name(label) for label in labels], np.int64)


def find_class(name: str, class_names: Sequence[str]) -> int:
    """Return the index of the one class that `name` matches, or raise `InputError`.

    >>> find_class("School_Bus", ["minibus", "school bus"])
    1
    """
    index = int(match_names([name], class_names)[0])
    if index != _NO_MATCH:
        return index
    if not class_names:
        raise InputError(f"the model's classes have no names, so give {name!r} as a number")
    synonym_sets = [set(map(_normalize_name, names.split(","))) for names in class_names]
    matches = [
        f"{index} ({class_names[index]})"
        for index, synonyms in enumerate(synonym_sets)
        if _normalize_name(name) in synonyms
    ]
    if matches:
        raise InputError(f"{name!r} names the classes {' and '.join(matches)}; give its number")
    message = f"the model has no class {name!r}"
    hint = suggest_choice(_normalize_name(name), sorted(set().union(*synonym_sets)))
    raise InputError(f"{message}; {hint}" if len(hint) < _MAX_HINT_LENGTH else message)


def match_classes(source_names: Sequence[str], target_names: Sequence[str]) -> np.ndarray:
    """Return the index in `target_names` of each class of another model, or -1 if it has none.

    >>> match_classes(["Dog", "cat, true cat", "owl"], ["cat", "dog", "hen"]).tolist()
    [1, 0, -1]
    """
    first_names = [name.split(",")[0] for name in source_names]
    indices = match_names(source_names, target_names)
    indices = np.where(indices == _NO_MATCH, match_names(first_names, target_names), indices)
    # The position resolves a name that several classes have.
    for index, (name, target_name) in enumerate(zip(first_names, target_names, strict=False)):
        is_equal = _normalize_name(name) == _normalize_name(target_name.split(",")[0])
        if is_equal and indices[index] == _NO_MATCH:
            indices[index] = index
    return np.where(indices < len(target_names), indices, _NO_MATCH)
