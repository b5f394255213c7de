"""Read the files that `torch.save` writes, without running code from them."""

import argparse
import collections
import os
import pathlib
import pickle
import re
import struct
import warnings
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from uapjax.data.archives import MAX_BYTES, File, check_size, open_for_reading
from uapjax.data.pickles import NUMPY_GLOBALS, RestrictedUnpickler
from uapjax.errors import make_missing_extra_error

_ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_LIGHTNING_MODULES = (
    "lightning.fabric.utilities.data",
    "lightning_fabric.utilities.data",
    "lightning.pytorch.utilities.parsing",
    "pytorch_lightning.utilities.parsing",
)
# The containers in which training scripts save their arguments and hyperparameters.
_CHECKPOINT_GLOBALS = NUMPY_GLOBALS | {
    "argparse.Namespace": argparse.Namespace,
    **{f"{module}.AttributeDict": collections.OrderedDict for module in _LIGHTNING_MODULES},
    **{
        f"{module}.{system}Path": pathlib.PurePath
        for module in ("pathlib", "pathlib._local")
        for system in ("Posix", "Windows")
    },
}
_STORAGE_DTYPES: dict[str, Any] = {
    "BFloat16": jnp.bfloat16,
    "Half": "<f2",
    "Float": "<f4",
    "Double": "<f8",
    "Bool": "?",
    "Byte": "u1",
    "Char": "i1",
    "Short": "<i2",
    "Int": "<i4",
    "Long": "<i8",
}


class _LegacyUnpickler(RestrictedUnpickler):
    """Unpickles tensors as NumPy views of `storages`, which the caller then fills."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        tensor_globals = {
            "collections.Counter": collections.Counter,
            "torch.Size": tuple,
            "torch.device": _get_first_argument,
            "torch.nn.parameter.Parameter": _get_first_argument,
            "torch._utils._rebuild_parameter": _get_first_argument,
            "torch._utils._rebuild_parameter_with_state": _get_first_argument,
            "torch._utils._rebuild_tensor": self._rebuild_tensor,
            "torch._utils._rebuild_tensor_v2": self._rebuild_tensor,
        }
        # A storage class is represented by its name, so that the pickle cannot obtain a dtype.
        storage_globals = {
            f"{module}.{storage_type}Storage": storage_type
            for module in ("torch", "torch.cuda")
            for storage_type in _STORAGE_DTYPES
        }
        super().__init__(stream, _CHECKPOINT_GLOBALS | tensor_globals | storage_globals)
        self.storages: dict[str, np.ndarray] = {}
        self._name = name
        self._tensor_bytes = 0
        start = stream.tell()
        self._unclaimed_bytes = stream.seek(0, os.SEEK_END) - start
        stream.seek(start)

    def persistent_load(self, persistent_id: Any) -> np.ndarray:
        if persistent_id[0] != "storage":
            raise pickle.UnpicklingError("it contains a whole module, which could run code")
        _, storage_type, key, _device, element_count, view = persistent_id
        if key not in self.storages:
            dtype = np.dtype(_STORAGE_DTYPES[storage_type])
            self._unclaimed_bytes -= int(element_count) * dtype.itemsize
            if self._unclaimed_bytes < 0:
                raise EOFError("it is truncated")
            self.storages[key] = np.zeros(int(element_count), dtype)
        if view is None:
            return self.storages[key]
        _, offset, size = view
        return self.storages[key][offset : offset + size]

    def _rebuild_tensor(
        self, storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: Any
    ) -> np.ndarray:
        if type(storage) is not np.ndarray:
            raise ValueError(f"a tensor has a {type(storage).__name__} for its storage")
        byte_offset = int(offset) * storage.itemsize
        byte_strides = [int(stride) * storage.itemsize for stride in strides]
        if storage.size == 0:  # PyTorch 0.3 gives an empty tensor the shape ()
            return storage.reshape(shape or 0)
        # NumPy checks that the view lies inside the buffer.
        tensor = np.ndarray(shape, storage.dtype, storage.view(np.uint8), byte_offset, byte_strides)
        self._tensor_bytes += tensor.nbytes
        check_size(self._tensor_bytes, MAX_BYTES, self._name)
        return tensor


def _get_first_argument(value: Any, *_: Any) -> Any:
    return value


def _read_legacy_format(stream: IO[bytes], name: str) -> Any:
    """Read five pickles, and then each storage as an element count and its little-endian bytes."""
    if RestrictedUnpickler(stream).load() != _LEGACY_MAGIC_NUMBER:
        raise ValueError("it was not written by torch.save")
    for _ in ("protocol version", "system information"):
        RestrictedUnpickler(stream).load()
    unpickler = _LegacyUnpickler(stream, name)
    content = unpickler.load()
    keys = RestrictedUnpickler(stream).load()
    if sorted(keys) != sorted(unpickler.storages):
        raise ValueError("its list of storages does not match its tensors")
    for key in keys:
        storage = unpickler.storages[key]
        header = stream.read(8)
        data = stream.read(storage.nbytes)
        if header != struct.pack("<q", storage.size) or len(data) != storage.nbytes:
            raise EOFError("it is truncated or corrupt")
        storage[:] = np.frombuffer(data, storage.dtype)
    return content


def _read_zip_format(stream: IO[bytes], name: str) -> Any:
    try:
        import torch
    except ImportError as error:
        raise make_missing_extra_error(f"reading {name}", "torch") from error
    safe_globals = [(value, key) for key, value in _CHECKPOINT_GLOBALS.items()]
    with torch.serialization.safe_globals(safe_globals), warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(stream, map_location="cpu", weights_only=True)
        except Exception as error:  # PyTorch's own message advises `weights_only=False`
            match = re.search(r"GLOBAL (\S+)", str(error))
            reason = f"it asks for {match[1]}, which" if match else "it is corrupt, or it"
            raise pickle.UnpicklingError(f"{reason} could run code") from error


def read_torch(file: File, name: str) -> Any:
    """Return the tensors, arrays and containers of a `torch.save` file, on the CPU.

    The zip format of PyTorch 1.6 and later gives `torch.Tensor`s. The earlier format gives NumPy
    arrays and does not need PyTorch, whose own restricted loader rejects it.
    """
    with open_for_reading(file, name, "PyTorch file of plain tensors") as stream:
        is_zip = stream.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
        stream.seek(0)
        try:
            return _read_zip_format(stream, name) if is_zip else _read_legacy_format(stream, name)
        except pickle.UnpicklingError as error:
            hint = "save tensors alone, as with torch.save(model.state_dict(), FILE)"
            raise ValueError(f"{error}; {hint}") from error
