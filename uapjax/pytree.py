"""Frozen dataclasses that pass through `jit` and `vmap`."""

import dataclasses
import functools
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np

from uapjax.errors import InputError, check_count

_TRACED_TYPES = (float, jax.Array, np.ndarray)


def static(**kwargs: Any) -> Any:
    """Declare a field that is part of the compiled program, whatever its value.

    Args:
        **kwargs: as for `dataclasses.field`, such as `default`.

    Returns:
        The field, for a class body.

    Example:
        >>> class Blur(PyTree):
        ...     width: float = static(default=1.5)
        >>> jax.tree.leaves(Blur())
        []
    """
    return dataclasses.field(metadata={"static": True}, **kwargs)


def setting(
    default: Any,
    *,
    budget: bool = False,
    neutral: bool = False,
    named: Callable[[], Mapping[str, Any]] | None = None,
    parse: Callable[[str, Callable[[str], Any]], Any] | None = None,
) -> Any:
    """Declare a field with a default and metadata for `craft`, flags and sweeps.

    Args:
        default: the default value.
        budget: the value is a count that sets the length of a run and no shape, so `craft`
            compiles nothing when it changes.
        neutral: the value changes only the speed, and is left out of a run's id.
        named: returns the values that a flag or a sweep can select by name.
        parse: converts a flag's text to the value. Its second argument loads "file.py:name".

    Returns:
        The field, for a class body.

    Example:
        >>> class Search(PyTree):
        ...     step_count: int = setting(100, budget=True)
        >>> Search().step_count
        100
    """
    metadata = {"budget": budget, "neutral": neutral, "named": named, "parse": parse}
    return dataclasses.field(default=default, metadata=metadata)


def expand_annotation(annotation: Any, namespace: dict[str, Any]) -> Iterator[Any]:
    """Yield the members of a union, with forward references and `type` aliases resolved."""
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        resolved = typing.get_type_hints(holder, namespace)["value"]
        while isinstance(resolved, typing.TypeAliasType):
            resolved = resolved.__value__
    except NameError:  # the type is imported only for type checkers
        resolved = Any
    if typing.get_origin(resolved) in (typing.Union, types.UnionType):
        for member in typing.get_args(resolved):
            yield from expand_annotation(member, namespace)
    else:
        yield resolved


@functools.cache
def get_field_types(cls: type) -> dict[str, tuple[Any, ...]]:
    """Return the types that each field of a dataclass admits: the members of its union."""
    namespace: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        namespace |= getattr(sys.modules.get(base.__module__), "__dict__", {})
    fields = dataclasses.fields(cls)
    return {field.name: tuple(expand_annotation(field.type, namespace)) for field in fields}


def _is_static(field: dataclasses.Field[Any], field_types: tuple[Any, ...], value: Any) -> bool:
    """Return True for integers, flags, names and functions, and for a `static` field.

    An integer in a field that admits floats or arrays is traced, as they are.
    """
    if field.metadata.get("static"):
        return True
    if isinstance(value, int | np.integer | np.bool_):
        return not any(field_type in _TRACED_TYPES for field_type in field_types)
    leaves = jax.tree.leaves(value)
    if isinstance(value, PyTree | list | dict) or not leaves:
        return False
    return not any(isinstance(leaf, float) or hasattr(leaf, "shape") for leaf in leaves)


def _format_value(value: Any) -> str:
    if getattr(value, "ndim", 0):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return f"{type(value).__name__}(...)"
    return f"{value:.4g}" if isinstance(value, float) else getattr(value, "__name__", repr(value))


def format_repr(cls: type, fields: Mapping[str, Any]) -> str:
    """Return a repr in which arrays appear as their shapes, and functions as their names."""
    arguments = ", ".join(f"{name}={_format_value(value)}" for name, value in fields.items())
    return f"{cls.__name__}({arguments})"


def _flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
    static_names, traced_names = node._field_names
    children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in traced_names]
    return children, (node._field_names, tuple(getattr(node, name) for name in static_names))


def _unflatten(cls: type, metadata: tuple[Any, ...], children: Any) -> Any:
    field_names, static_values = metadata
    node: Any = object.__new__(cls)
    values = zip(sum(field_names, ()), (*static_values, *children), strict=True)
    vars(node).update(values, _field_names=field_names)
    return node


def _classify_fields(node: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Check the fields that contain parts, and return the static and the traced field names."""
    names: dict[bool, list[str]] = {True: [], False: []}
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        field_types = get_field_types(type(node))[field.name]  # type: ignore[arg-type]
        example = getattr(field_types[0], "_example", "")
        if example and len(field_types) == 1 and not isinstance(value, field_types):
            raise InputError(
                f"the {field.name} of {type(node).__name__} must be like {example}, not {value!r}"
            )
        names[_is_static(field, field_types, value)].append(field.name)
    return tuple(names[True]), tuple(names[False])


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class PyTree:
    """Subclasses are frozen dataclasses and pytrees, whose leaves are their floats and arrays.

    JAX rebuilds them without `__init__`, so `__post_init__` checks only what a caller passes.
    """

    # If set, a field of this type rejects any other value, and the error message shows this text.
    _example: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        dataclass_init = dataclasses.dataclass(frozen=True, repr=False)(cls).__init__

        @functools.wraps(dataclass_init)
        def initialize(node: Any, *args: Any, **kwargs: Any) -> None:
            dataclass_init(node, *args, **kwargs)
            vars(node)["_field_names"] = _classify_fields(node)

        cls.__init__ = initialize  # type: ignore[method-assign, assignment]
        jax.tree_util.register_pytree_with_keys(cls, _flatten, functools.partial(_unflatten, cls))

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` to its fields."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def __repr__(self) -> str:
        """Show the fields that differ from their defaults."""
        changed_values = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)  # type: ignore[arg-type]
            if _format_value(getattr(self, field.name)) != _format_value(field.default)
        }
        return format_repr(type(self), changed_values)


def with_traced_budgets(node: Any) -> Any:
    """Return a copy whose budget fields are leaves, so one compiled program serves all budgets."""
    budgets = {}
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        if field.metadata.get("budget") and value is not None:
            check_count(field.name, value, minimum=0)
            budgets[field.name] = np.asarray(value, np.int32)
    return node.replace(**budgets)
