"""The names of attacks and models as a paper prints them."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from uapjax.models.names import get_short_label
from uapjax.research.reports.tables import format_radius

_ATTACK_NAMES = {
    "noise": "ProjectedNoise",
    "data-free": "DataFree",
    "gradient-free": "GradientFree",
    "deepfool": "UAP (DeepFool)",
    "fast-deepfool": "Fast UAP",
    "classic": "Classic",
    "spgd": "SPGD",
    "sga": "SGA",
    "cosine-uap": "Cosine-UAP",
} | {f"{name}-uap": f"{name.upper()}-UAP" for name in ("df", "fg", "gd", "trm", "psp", "dm", "tsc")}
_MODEL_PATTERNS = {
    "lenet": "LeNet",
    "fc": "FC",
    "googlenet": "GoogLeNet",
    "vit|vit-base-patch16-224": "ViT-B/16",
    r"resnet(\d+)(\.\w+)?": r"ResNet-\1",
    r"vgg(\d+)(\.\w+)?": r"VGG-\1",
}


def _format_attack(name: str) -> str:
    return _ATTACK_NAMES.get(name, name.rpartition(":")[2])


def _format_member(label: str) -> str:
    for pattern, template in _MODEL_PATTERNS.items():
        if match := re.fullmatch(pattern, label, re.IGNORECASE):
            return match.expand(template)
    return label


def _format_model(name: str) -> str:
    return " + ".join(map(_format_member, get_short_label(name).split("+")))


def _format_setting(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


_FORMATTERS: dict[str, tuple[Callable[[Any], str], ...]] = {
    "attack": (_format_attack,),
    "model": (_format_model, get_short_label),
    "evaluated_on": (_format_model, get_short_label),
    "eps": (format_radius,),
}


def get_display_names(column: str, values: Iterable[Any]) -> dict[Any, str]:
    """Return the name of each of a column's `values`: the shortest form that no other has."""
    remaining_values = [value for value in dict.fromkeys(values) if value is not None]
    names: dict[Any, str] = {None: ""}
    for format_value in (*_FORMATTERS.get(column, ()), _format_setting):
        candidates = {value: format_value(value) for value in remaining_values}
        used_names = [*names.values(), *candidates.values()]
        names |= {value: name for value, name in candidates.items() if used_names.count(name) == 1}
        remaining_values = [value for value in remaining_values if value not in names]
    return names | {value: repr(value) for value in remaining_values}
