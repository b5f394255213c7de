"""Inspect traced programs: the text and constants that identify one, and its host callbacks."""

import re
from pathlib import PurePath
from typing import Any

from jax.extend.core import Jaxpr, jaxprs_in_params

_PACKAGE_DIRECTORY = PurePath(__file__).parents[1]
_CALLBACK_PRIMITIVES = ("pure_callback", "io_callback", "buffer_callback", "ffi_call")

# Parts of a printed jaxpr that do not affect what it computes.
_ADDRESS_OR_LOCATION = re.compile(r"0x[0-9a-f]+| at \S+:\d+")
_FUNCTION_NAME = re.compile(r"\b(name|jvp|fwd|bwd|rule)=(<function )?[\w.<>]+")
_SHARED_JAXPR_NAME = re.compile(r"(?<=\blet )\S+(?= = )")
_LAYOUT = re.compile(r"[\s;]+")


def describe_program(program: Any) -> tuple[str, list[Any]]:
    """Return the text of a closed jaxpr without names and addresses, and its captured arrays."""
    text = _ADDRESS_OR_LOCATION.sub("", str(program))
    if _calls_package_function(program.jaxpr):
        text = _remove_function_names(text)
    return text, _collect_constants({"jaxpr": program})


def has_callback(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` calls code that it does not contain, such as NumPy or PyTorch."""
    return any(
        eqn.primitive.name in _CALLBACK_PRIMITIVES
        or any(map(has_callback, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _calls_package_function(jaxpr: Jaxpr) -> bool:
    """Return whether a jaxpr nested in `jaxpr` was traced from a function of this package."""
    return any(
        PurePath(inner.debug_info.func_filename or "").is_relative_to(_PACKAGE_DIRECTORY)
        or _calls_package_function(inner)
        for eqn in jaxpr.eqns
        for inner in jaxprs_in_params(eqn.params)
    )


def _remove_function_names(text: str) -> str:
    """Remove the function names from a printed jaxpr, and the line breaks that depend on them."""
    indices = {name: str(index) for index, name in enumerate(_SHARED_JAXPR_NAME.findall(text))}
    text = _SHARED_JAXPR_NAME.sub("", _FUNCTION_NAME.sub("", text))
    text = re.sub(r"(?<=jaxpr=)[\w<>]+", lambda match: indices.get(match[0], match[0]), text)
    return _LAYOUT.sub("", text)


def _collect_constants(params: dict[str, Any]) -> list[Any]:
    """Return the constants of the jaxprs in an equation's `params`, recursively."""
    constants = [getattr(value, "consts", []) for value in params.values()]
    inner_params = (eqn.params for jaxpr in jaxprs_in_params(params) for eqn in jaxpr.eqns)
    return constants + list(map(_collect_constants, inner_params))
