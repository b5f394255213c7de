"""The names of the built-in transforms in flags and sweep files."""

import dataclasses
from typing import Any

from uapjax.core.transforms.base import Transform
from uapjax.core.transforms.jpeg import Jpeg
from uapjax.core.transforms.simple import Blur, Brightness, Resize, Rotate
from uapjax.errors import InputError, check_choice

# Each transform's class, and the type of its only field.
_TRANSFORMS: dict[str, tuple[Any, type]] = {
    "jpeg": (Jpeg, int),
    "resize": (Resize, float),
    "rotate": (Rotate, float),
    "blur": (Blur, float),
    "brightness": (Brightness, float),
}


def parse_builtin(text: str) -> Transform:
    """Parse "NAME:VALUE", or "NAME" for the default value."""
    name, separator, value_text = text.lower().partition(":")
    name = name.strip().replace("jpg", "jpeg")
    check_choice("transform", name, _TRANSFORMS)
    cls, value_type = _TRANSFORMS[name]
    try:
        arguments = [value_type(value_text)] if separator else []
    except ValueError:
        field_name = dataclasses.fields(cls)[0].name
        raise InputError(
            f"write {name}:{field_name.upper()}, as in {cls()}; not {text!r}"
        ) from None
    return cls(*arguments)
