"""Contain a failure, so that a sweep continues with its remaining work."""

from collections.abc import Callable
from typing import Any

from uapjax.backend import hosts


def try_call[T](function: Callable[..., T], *args: Any) -> T | Exception:
    """Return `function(*args)`, or the exception that it raises on any host."""
    try:
        with hosts.propagate_errors():
            return function(*args)
    except Exception as error:
        return error
