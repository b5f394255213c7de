"""A sequence of transforms, and the conversion of lists, functions and text to transforms."""

import re
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from uapjax.core.transforms.base import Function, Transform
from uapjax.core.transforms.names import parse_builtin
from uapjax.errors import InputError

# One part of a chain, up to a "+" or ",": "file.py:function", or a built-in "name:value".
_PART_PATTERN = re.compile(
    r"\s*(?:(?P<code>[^:]+\.[^:]+:[A-Za-z_][\w.]*)|(?P<builtin>[^+,]+?))\s*(?:[+,]|$)"
)


def _fold_in_keys(keys: Array, part_index: int) -> Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, part_index)


class Chain(Transform):
    """Several transforms, applied in order.

    Attributes:
        parts: transforms, functions `(key, images) -> images`, or text such as "jpeg:75".

    Example:
        >>> print(Chain(["resize:0.5", "jpeg:75"]))
        resize:0.5+jpeg:75
    """

    parts: tuple[Any, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.parts, list | tuple) or not self.parts:
            raise InputError(f"a chain takes a list of transforms, not {self.parts!r}")
        object.__setattr__(self, "parts", tuple(map(as_transform, self.parts)))

    def one(self, key: Array, image: Array) -> Array:
        for part_index, part in enumerate(self.parts):
            image = part.each(_fold_in_keys(key[None], part_index), image[None])[0]
        return image

    def real(self, keys: Array, images: Any) -> Any:
        for part_index, part in enumerate(self.parts):
            images = part.apply_real(_fold_in_keys(keys, part_index), images)
        return images

    def __str__(self) -> str:
        return "+".join(map(str, self.parts))


def as_transform(value: Any) -> Transform:
    """Convert a transform, a function, text such as "jpeg:75", or a list of those."""
    if isinstance(value, Transform):
        return value
    if isinstance(value, str):
        return parse(value)
    if isinstance(value, list | tuple):
        return Chain(tuple(value))
    if isinstance(value, type) or not callable(value):
        raise InputError(
            "through must be a transform such as uapjax.transforms.Jpeg(75), "
            f"a function of a key and images, or a list of those; not {value!r}"
        )
    return Function(value)


def parse(text: str, load: Callable[[str], Any] | None = None) -> Transform:
    """Parse NAME:VALUE, or several joined by "+". `load` imports a part like "file.py:function".

    >>> print(parse("resize:0.5 + JPEG"))
    resize:0.5+jpeg:75
    """
    parts = []
    for match in _PART_PATTERN.finditer(text):
        if load and match["code"]:
            parts.append(load(match["code"]))
        else:
            parts.append(parse_builtin(match["code"] or match["builtin"]))
    if len(parts) > 1:
        return Chain(tuple(parts))
    return as_transform(parts[0]) if parts else parse_builtin(text)
