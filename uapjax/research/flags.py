"""Parse the flags of a command or of an experiment script, with tyro.

There are two stages. `parse_flags` parses the program's own flags without importing JAX.
`parse_attack_flags` parses the rest after `initialize_runtime`, because loading a user's attack
may initialize JAX's devices.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

import docstring_parser
import tyro

from uapjax.errors import InputError
from uapjax.research.settings import AttackSettings

if TYPE_CHECKING:
    from uapjax.research.attack_factory import AttackFactory

# One built-in attack for each set of flags, and the names of all attacks that take that set.
_HELP_SECTIONS = {
    "noise": "noise, data-free, gradient-free (which also has --queries) and the presets",
    "deepfool": "deepfool",
    "fast-deepfool": "fast-deepfool",
}


def parse_known_flags[T](
    cls: type[T], argv: Sequence[str] | None = None, **options: Any
) -> tuple[T, list[str]]:
    """Return an instance of the dataclass `cls`, and the arguments that it has no field for.

    `argv` defaults to the command line, and `options` are passed to `tyro.cli`. For an invalid
    value or a missing flag, tyro prints the error and exits with status 2.
    """
    config = (tyro.conf.OmitArgPrefixes,)
    return tyro.cli(cls, args=argv, config=config, return_unknown_args=True, **options)


def parse_flags(cls: Any, argv: Sequence[str] | None = None, **options: Any) -> Any:
    """Return an instance of the dataclass `cls`. The arguments are as for `parse_known_flags`.

    If `cls` has the field `settings`, an `AttackSettings`, then unknown arguments are kept in
    `settings.argv`, and --help also lists the attack's flags. Otherwise they raise `InputError`.
    """
    if "settings" not in cls.__dataclass_fields__:
        return _parse_all_flags(cls, argv, **options)
    try:
        config, attack_argv = parse_known_flags(cls, argv, **options)
    except SystemExit as exit_request:
        if not exit_request.code:  # tyro has printed the help
            _print_attack_help(parse_known_flags(AttackSettings, argv, add_help=False)[0].attack)
        raise
    settings = dataclasses.replace(config.settings, argv=tuple(attack_argv))
    return dataclasses.replace(config, settings=settings)


def parse_attack_flags(factory: "AttackFactory", argv: Sequence[str]) -> dict[str, Any]:
    """Return the overrides for `factory.build` that the attack's flags in `argv` give.

    A flag is `--name value`, `--name=value` or `--name a b`; or `--name` or `--no-name` for a bool.
    """
    normalized_argv = [_normalize_token(factory, token) for token in argv]
    flags = _parse_all_flags(_make_flag_schema(factory), normalized_argv)
    return {key: factory.convert_override(key, _get_value(tokens)) for key, tokens in flags.items()}


def _get_value(tokens: tuple[str, ...]) -> Any:
    """Return True for a flag without tokens, the token for a flag with one, or else a list."""
    if not tokens:
        return True
    return tokens[0] if len(tokens) == 1 else list(tokens)


def _parse_all_flags(cls: Any, argv: Sequence[str] | None, **options: Any) -> Any:
    config, unknown_argv = parse_known_flags(cls, argv, **options)
    if unknown_argv:
        raise InputError(f"unknown flag or argument {unknown_argv[0]!r} (see --help)")
    return config


def _normalize_token(factory: "AttackFactory", token: str) -> str:
    """Respell a flag with its field's key, and `--no-name` as `--name=False`."""
    if not token.startswith("--"):
        return token
    name, equals, value = token.removeprefix("--").partition("=")
    if name.startswith("no-") and not equals and not factory.find_key(name):
        return _normalize_token(factory, f"--{name.removeprefix('no-')}=False")
    return f"--{factory.get_key(name, is_flag=True)}{equals}{value}"


def _make_flag_schema(factory: "AttackFactory") -> Any:
    """Return a `TypedDict` for tyro, in which each field of the attack is a tuple of tokens."""
    docstrings = {
        parameter.arg_name: parameter.description
        for cls in reversed(factory.attack_class.__mro__)
        if dataclasses.is_dataclass(cls)
        for parameter in docstring_parser.parse_from_object(cls).params
    }
    annotations = {
        key: Annotated[
            tuple[str, ...],
            tyro.conf.arg(
                metavar="VALUE",
                help=docstrings.get(field.name) or "",
                help_behavior_hint=_format_default(field),
            ),
        ]
        for key, field in factory.fields.items()
    }
    return TypedDict("AttackFlags", annotations, total=False)  # type: ignore[operator]


def _format_default(field: dataclasses.Field[Any]) -> str:
    default = field.default_factory() if callable(field.default_factory) else field.default
    if default is dataclasses.MISSING:
        return "(required)"
    return f"(default: {getattr(default, '__name__', default)})"


def _print_attack_help(attack: str) -> None:
    """Print the flags of a user's attack, or those of all built-in attacks."""
    from uapjax.research.attack_factory import AttackFactory

    sections = {attack: attack} if ":" in attack else _HELP_SECTIONS
    for name, title in sections.items():
        with contextlib.suppress(SystemExit):
            tyro.cli(
                _make_flag_schema(AttackFactory(name)),
                args=["--help"],
                prog=f"--attack {name}",
                description=f"Settings of {title}.",
            )
