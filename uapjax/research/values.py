"""Convert the value of a flag or of a sweep key to the type of its field.

pydantic validates numbers and strings. This module adds the spellings that it does not accept:
fractions, comma-separated tuples, and case-insensitive choices.
"""

import contextlib
import enum
import types
import typing
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import pydantic

from uapjax.errors import InputError, check_choice
from uapjax.pytree import expand_annotation

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SCALAR_ADAPTERS: dict[type, pydantic.TypeAdapter[Any]] = {
    cls: pydantic.TypeAdapter(cls, config={"str_strip_whitespace": True})
    for cls in (int, float, str)
}


def parse_number(text: Any, name: str = "eps") -> float:
    """Parse a decimal or a fraction. `name` identifies the setting in the error message.

    >>> parse_number("1/4"), parse_number("1e3")
    (0.25, 1000.0)
    """
    numerator, slash, denominator = str(text).partition("/")
    try:
        # `Fraction` rejects NaN and infinity.
        return float(Fraction(float(numerator)) / Fraction(float(denominator) if slash else 1))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(
            f"{name} must be a number or a fraction such as 10/255, not {text!r}"
        ) from None


def convert_value(name: str, value: Any, field_types: Sequence[Any]) -> Any:
    """Convert `value` to the first of `field_types`, the members of a union, that accepts it.

    A Python object such as a function or an array is returned unchanged, unless the field can only
    be a scalar. If no member is a scalar, tuple, `Literal` or `Enum`, the type is inferred.

    >>> convert_value("size", "1e3", [int, types.NoneType])
    1000
    >>> convert_value("band", "2, 1/4", [tuple[int, float]])
    (2, 0.25)
    """
    if types.NoneType in field_types and str(value).lower() == "none":
        return None
    is_scalar_field = len(field_types) == 1 and field_types[0] in (bool, *_SCALAR_ADAPTERS)
    is_object = isinstance(value, enum.Enum) or not isinstance(
        value, str | int | float | list | tuple
    )
    if is_object and not is_scalar_field:
        return value
    errors = []
    for field_type in filter(_is_convertible, field_types):
        try:
            return _convert_to_type(name, value, field_type)
        except InputError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    if isinstance(value, str):
        with contextlib.suppress(InputError):
            return convert_value(name, value, [int, float, bool])
    return value


def is_sequence_type(field_type: Any) -> bool:
    """Return whether `field_type` is `tuple` or `list`, with or without element types."""
    return (typing.get_origin(field_type) or field_type) in (tuple, list)


def _is_convertible(field_type: Any) -> bool:
    is_scalar = field_type in _SCALAR_ADAPTERS
    return is_scalar or is_sequence_type(field_type) or bool(_get_choices(field_type))


def _get_choices(field_type: Any) -> dict[str, Any]:
    """Return the values of a `bool`, `Literal` or `Enum` by lowercase name; otherwise `{}`."""
    if typing.get_origin(field_type) is typing.Literal:
        return {str(choice).lower(): choice for choice in typing.get_args(field_type)}
    if isinstance(field_type, enum.EnumType):
        return {key.lower(): field_type[key] for key in field_type.__members__}
    return _BOOLEANS if field_type is bool else {}


def _convert_to_type(name: str, value: Any, field_type: Any) -> Any:
    if is_sequence_type(field_type):
        return _convert_to_tuple(name, value, typing.get_args(field_type) or (Any,))
    choices = _get_choices(field_type)
    if choices:
        key = str(getattr(value, "name", value)).strip().lower()
        check_choice(name, key, choices)
        return choices[key]
    # An `int` is not parsed as a float, which would round a large one.
    needs_parsing = field_type is not str and type(value) is not int
    try:
        return _SCALAR_ADAPTERS[field_type].validate_python(
            parse_number(value, name) if needs_parsing else value
        )
    except pydantic.ValidationError as error:
        raise InputError(f"{name}={value!r}: {error.errors()[0]['msg']}") from None


def _convert_to_tuple(name: str, value: Any, item_types: tuple[Any, ...]) -> tuple[Any, ...]:
    items = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        items = [items]
    if len(item_types) == 1 or ... in item_types:
        item_types = item_types[:1] * len(items)
    if len(item_types) != len(items):
        raise InputError(f"{name} takes {len(item_types)} values, not {value!r}")
    return tuple(
        convert_value(name, item, list(expand_annotation(item_type, {})))
        for item, item_type in zip(items, item_types, strict=True)
    )
