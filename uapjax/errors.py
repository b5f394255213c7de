"""The base class of errors in a user's input, and the checks that many modules share."""

import math
import numbers
from collections.abc import Collection
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid input. The message is one line that names the cause and, where known, the fix."""


class Interrupted(SystemExit):
    """A signal stopped a run, after its checkpoint was written. The exit status is the signal's."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(128 + signal_number)
        self.message = message


def check_seed(seed: object) -> None:
    check_count("seed", seed, 0, 2**32 - 1)


def suggest_choice(value: object, choices: Collection[str]) -> str:
    """Return a hint for an error message: the closest of `choices`, or else all of them."""
    matches = get_close_matches(str(value), list(choices), n=1)
    return (
        f"did you mean {matches[0]!r}?"
        if matches
        else f"choose from {', '.join(choices) or 'none'}"
    )


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"unknown {name} {value!r}; {suggest_choice(value, choices)}")


def check_count(name: str, value: object, minimum: int = 1, maximum: int = 2**31 - 1) -> None:
    """Require an integer, by default one that fits in int32. Arrays and tracers are not checked."""
    if hasattr(value, "shape") and not isinstance(value, numbers.Number):
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    if int(value) > maximum:
        raise InputError(f"{name} must be at most {maximum:,}, not {value:,}")


def check_range(name: str, value: object, low: float = 0, high: float = math.inf) -> None:
    """Require a finite number in [low, high]. Arrays and tracers are not checked."""
    if not isinstance(value, numbers.Real):
        if not hasattr(value, "shape"):
            raise InputError(f"{name} must be a number, not {value!r}")
    elif not (low <= float(value) <= high and math.isfinite(value)):
        bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be a finite number {bounds}, not {value}")


def make_missing_extra_error(purpose: str, extra: str) -> InputError:
    return InputError(
        f"{purpose} needs the {extra!r} extra: in the clone, pip install '.[{extra}]'"
    )
