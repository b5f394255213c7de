"""Build a built-in or user-defined attack from its name and the values of flags or sweep keys."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from uapjax.attacks import presets
from uapjax.attacks.base import Attack
from uapjax.attacks.budget import WithBudget
from uapjax.core.threats import Ball, Patch, Threat
from uapjax.data.paths import find_path
from uapjax.errors import InputError, check_choice, suggest_choice
from uapjax.models.user_code import import_object
from uapjax.pytree import PyTree, get_field_types
from uapjax.research.values import convert_value, is_sequence_type, parse_number

_BUDGET_KEY = "gradients"  # every attack takes it
# The keys of commands and sweeps. An attack's field with such a name has the key attack_NAME.
_RESERVED_KEYS = {
    *("attack", "check", "checkpoint_seconds", "data", "data_dir", "eps", "format", "held_out"),
    *("labels", "model", "name", "norm", "num_images", "out", "patch", "seed", "split"),
}


def load_reference(reference: str, root: Path | None = None) -> Any:
    """Import the object that "file.py:name" or "module:name" names. Search `root` first."""
    location, _, name = reference.rpartition(":")
    path = find_path(location, root) if location.endswith(".py") else None
    with import_object(f"{path or location}:{name}") as value:
        return value


def make_threat(
    norm: str = "linf", eps: str | float | None = None, patch: int | None = None
) -> Threat:
    """Return the threat that the settings `norm` and `eps`, or the setting `patch`, describe."""
    if (eps is None) == (patch is None):
        raise InputError(
            f"give either a radius, --eps, or the size of a patch, --patch; got {eps=} and {patch=}"
        )
    return Ball(norm, parse_number(eps)) if patch is None else Patch(patch)


class AttackFactory:
    """Builds one kind of attack from overrides: plain values for its fields, by key.

    A field's key is its flag and its sweep key. It is the field's name in lowercase, with the
    prefix `attack_` if a command or a sweep already uses that name.

    Args:
        attack: a built-in name, "file.py:Name", a subclass of `Attack`, an instance of one, or a
            function such as those in `uapjax.presets`.
        root: the directory in which relative paths are searched first.

    Attributes:
        name: the attack's name in directory names and reports.
        attack_class: the class of the attacks that `build` returns.
        instance: `attack` if it is an instance, otherwise None.
        fields: the dataclass fields other than `ball`, by key. "gradients" is always among them.
        instance_overrides: the settings of `instance` that differ from their defaults, by key.
    """

    def __init__(self, attack: Any, root: Path | None = None) -> None:
        # Cached, because `load_reference` executes a file on every call.
        self._load = functools.cache(functools.partial(load_reference, root=root))
        name = ""
        if isinstance(attack, str):
            name, attack = self._resolve_name(attack.strip())
        self.instance = attack if isinstance(attack, Attack) else None
        self._constructor: Any = type(attack) if self.instance else attack
        self.attack_class = _get_attack_class(self._constructor, name)
        self.name = name or _get_default_name(self._constructor, self.attack_class)
        self.fields = {
            _get_field_key(field.name): field
            for field in dataclasses.fields(self.attack_class)
            if field.init and field.name != "ball"
        }
        self.instance_overrides = {
            key: getattr(self.instance, field.name)
            for key, field in self.fields.items()
            if self.instance and not _is_default(field, getattr(self.instance, field.name))
        }
        self._has_own_budget = _BUDGET_KEY in self.fields
        self.fields.setdefault(_BUDGET_KEY, WithBudget.__dataclass_fields__[_BUDGET_KEY])  # type: ignore[attr-defined]

    def find_key(self, spelling: str) -> str | None:
        """Return the key that a flag's name or a sweep key refers to, or None."""
        spelling = spelling.lower().replace("-", "_")
        for key, field in self.fields.items():
            if spelling in (key, f"attack_{field.name.lower()}"):
                return key
        return None

    def get_key(self, spelling: str, is_flag: bool = False) -> str:
        """Return the key that `spelling` refers to, or raise `InputError` with a suggestion."""
        key = self.find_key(spelling)
        if key is None:
            flag_note = f", so --{spelling} is unknown" if is_flag else ""
            raise InputError(
                f"the {self.name} attack has no setting {spelling!r}{flag_note}; "
                f"{suggest_choice(spelling.replace('-', '_'), self.fields)}"
            )
        return key

    def is_sequence_field(self, key: str) -> bool:
        """Return whether one value of the field is a tuple or a list."""
        return any(map(is_sequence_type, self._get_types(key)))

    def convert_override(self, key: str, value: Any) -> Any:
        """Convert `value` to the field's type. The name of a part or of a function stays text."""
        metadata = self.fields[key].metadata
        if metadata.get("parse"):
            return None if str(value).strip().lower() == "none" else value
        if isinstance(value, str):
            if metadata.get("named") or self._is_reference(key, value):
                return value.strip()
            if self.attack_class.__module__.startswith("uapjax"):
                value = value.lower()  # the choices of built-in attacks are case-insensitive
        return convert_value(key, value, self._get_types(key))

    def build(self, threat: Threat, overrides: Mapping[str, Any]) -> Attack:
        """Return the attack for `threat`, with `overrides` applied over the instance's settings."""
        settings = dict(self.instance_overrides)
        for spelling, value in overrides.items():
            key = self.get_key(spelling)
            settings[key] = self._resolve_override(key, self.convert_override(key, value))
        for key, field in self.fields.items():
            is_required = field.default is field.default_factory is dataclasses.MISSING
            # A preset function may supply a required field itself.
            if is_required and key not in settings and self._constructor is self.attack_class:
                raise InputError(f"the {self.name} attack needs the setting {key!r}")
        budget = None if self._has_own_budget else settings.pop(_BUDGET_KEY, None)
        attack = self._constructor(
            threat, **{self.fields[key].name: value for key, value in settings.items()}
        )
        return attack if budget is None else WithBudget(threat, attack.for_budget(budget), budget)

    def _resolve_name(self, name: str) -> tuple[str, Any]:
        """Return the normalized name, and the class, instance or function that it refers to."""
        if ":" in name:
            return name, self._load(name)
        if name.endswith(".py"):
            raise InputError(f"attack={name!r} names only a file; write it as {name}:MyAttack")
        name = name.lower().replace("_", "-")
        check_choice("attack", name, presets.BY_NAME)
        return name, presets.BY_NAME[name]

    def _resolve_override(self, key: str, value: Any) -> Any:
        """Replace the name of a part or of a function with the object itself."""
        metadata = self.fields[key].metadata
        if not isinstance(value, str):
            return value
        if metadata.get("parse"):
            return metadata["parse"](value, self._load)
        if self._is_reference(key, value):
            return self._load(value)
        if metadata.get("named"):
            check_choice(key, value, metadata["named"]())
            return metadata["named"]()[value]
        return value

    def _is_reference(self, key: str, text: str) -> bool:
        """Return whether `text` is "file.py:name" or "module:name", for a field that takes code."""
        origins = [typing.get_origin(member) or member for member in self._get_types(key)]
        takes_part = any(isinstance(cls, type) and issubclass(cls, PyTree) for cls in origins)
        if takes_part or Callable in origins or self.fields[key].metadata.get("named"):
            return ":" in text
        # An annotation whose names are imported only for type checkers resolves to `Any`.
        return Any in origins and ".py:" in text

    def _get_types(self, key: str) -> tuple[Any, ...]:
        field_types = get_field_types(WithBudget) | get_field_types(self.attack_class)
        return field_types[self.fields[key].name]


def _get_field_key(field_name: str) -> str:
    key = field_name.lower()
    return f"attack_{key}" if key in _RESERVED_KEYS else key


def _is_default(field: dataclasses.Field[Any], value: Any) -> bool:
    return not hasattr(value, "shape") and value == field.default


def _get_attack_class(constructor: Any, name: str) -> Any:
    """Return `constructor` if it is a class, or the class that it returns if it is a function."""
    is_function = callable(constructor) and not isinstance(constructor, type)
    cls = type(constructor(Ball("linf", 0.1))) if is_function else constructor
    if not (isinstance(cls, type) and issubclass(cls, Attack)):
        raise InputError(f"attack={name or constructor!r} is not a subclass of uapjax.Attack")
    return cls


def _get_default_name(constructor: Any, attack_class: type) -> str:
    builtin_names = (name for name, preset in presets.BY_NAME.items() if preset is constructor)
    return next(builtin_names, getattr(constructor, "__name__", attack_class.__name__))
