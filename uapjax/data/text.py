"""Read text files with a size limit."""

from pathlib import Path

from uapjax.data.archives import check_size
from uapjax.errors import InputError


def read_text(path: Path, max_bytes: int) -> str:
    """Read a UTF-8 file of at most `max_bytes` bytes, with or without a byte-order mark."""
    check_size(path.stat().st_size, max_bytes, str(path))
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from None
