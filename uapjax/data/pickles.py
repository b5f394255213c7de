"""Unpickle arrays and built-in containers, and reject pickles that reference any other global."""

import collections
import pickle
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from uapjax.data.archives import File, open_for_reading


def _validate_dtype(description: Any) -> np.dtype:
    """Return the dtype if it is numeric or a string, and so cannot contain object pointers."""
    dtype = np.dtype(description)
    if dtype.kind not in "biufcSU":
        raise pickle.UnpicklingError(f"it contains an array of dtype {dtype}")
    return dtype


# These replace NumPy's own constructors, which would let a file forge pointers to objects.
class _SafeDtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = _validate_dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _SafeArray(np.ndarray):
    def __new__(cls, *_: Any) -> Any:
        return super().__new__(cls, 0, np.uint8)

    def __setstate__(self, state: Any) -> None:
        *_, shape, dtype, is_fortran_order, data = state
        super().__setstate__((1, shape, _validate_dtype(dtype), is_fortran_order, data))


def _rebuild_bytes(data: Any = b"", *_: Any) -> bytes:
    return data.encode("latin1") if isinstance(data, str) else memoryview(data).tobytes()


def _rebuild_scalar(dtype: Any, data: Any) -> Any:
    return np.frombuffer(_rebuild_bytes(data), _validate_dtype(dtype))[0]


def _rebuild_array(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    flat = np.frombuffer(data, _validate_dtype(dtype))
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


NUMPY_GLOBALS: dict[str, Any] = {"numpy.dtype": _SafeDtype, "numpy.ndarray": _SafeArray} | {
    f"{package}.{name}": replacement
    for package in ("numpy.core", "numpy._core")
    for name, replacement in [
        ("multiarray._reconstruct", _SafeArray),
        ("multiarray.scalar", _rebuild_scalar),
        ("numeric._frombuffer", _rebuild_array),
    ]
}
_ALLOWED_GLOBALS = NUMPY_GLOBALS | {
    "collections.OrderedDict": collections.OrderedDict,
    **dict.fromkeys(["_codecs.encode", "__builtin__.bytes"], _rebuild_bytes),  # protocols 0 to 2
    **dict.fromkeys(["builtins.set", "__builtin__.set"], set),
}


class RestrictedUnpickler(pickle.Unpickler):
    """Allows arrays, built-in containers, and `extra_globals`, which is keyed by "module.name"."""

    def __init__(self, file: IO[bytes], extra_globals: dict[str, Any] | None = None) -> None:
        super().__init__(file, encoding="latin1")
        self._globals = _ALLOWED_GLOBALS | (extra_globals or {})

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._globals:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")
        return self._globals[f"{module}.{name}"]


def read_pickle(file: File, name: str) -> Any:
    """Unpickle `file`. Python 2 strings, as in CIFAR's batches, are decoded as Latin-1."""
    with open_for_reading(file, name, "pickle of plain arrays") as stream:
        return RestrictedUnpickler(stream).load()


def decode_keys(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Convert the keys of an unpickled mapping, which may be bytes, to strings."""
    return {
        key.decode("latin1") if isinstance(key, bytes) else str(key): value
        for key, value in mapping.items()
    }
