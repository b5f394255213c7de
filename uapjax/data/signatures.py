"""Detect the format of a file of arrays from its first bytes, whatever its name."""

import re

HEADER_BYTES = 16
HUB_WEIGHT_FILES = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SIGNATURES = {
    "safetensors": rb".{4}\0{4}\{",
    "zip": rb"PK\x03\x04",
    "pickle": rb"\x80[\x02-\x05]",
    "matlab": rb"MATLAB",
    "msgpack": rb"([\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9]",  # a map, and its first key
}


def detect_format(header: bytes) -> str | None:
    """Return the key of `_SIGNATURES` that `header` starts with, or None."""
    matches = (name for name, pattern in _SIGNATURES.items() if re.match(pattern, header, re.S))
    return next(matches, None)
