"""Convert the exceptions of third-party readers to `InputError`."""

import contextlib
from collections.abc import Iterator

from uapjax.errors import InputError


@contextlib.contextmanager
def convert_library_errors(message: str) -> Iterator[None]:
    """Re-raise any exception as an `InputError` with `message` and the exception's first line.

    File readers and the hub client have no common exception class for invalid input.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"{message}: {reason}") from error
