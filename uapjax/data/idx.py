"""Read MNIST's idx files, uncompressed or gzipped."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from uapjax.data.archives import MAX_BYTES, check_size, open_for_reading
from uapjax.data.sources import ArraySource

IDX_IMAGES_PATTERN = re.compile(r"images([-._])idx3")
_BLOCK_BYTES = 2**24


def _read_idx(path: Path, ndim: int) -> np.ndarray:
    """Read a uint8 array with `ndim` dimensions."""
    with open_for_reading(path, str(path), "idx file") as stream:
        # The suffix is unreliable: browsers decompress these files without renaming them.
        is_gzipped = stream.read(2) == b"\x1f\x8b"
        stream.seek(0)
        file = gzip.GzipFile(fileobj=stream) if is_gzipped else stream
        try:
            if file.read(4) != bytes([0, 0, 8, ndim]):
                raise ValueError(f"its header does not declare a {ndim}-dimensional uint8 array")
            shape = struct.unpack(f">{ndim}I", file.read(4 * ndim))
            byte_count = math.prod(shape)
            check_size(byte_count, MAX_BYTES, str(path))
            data = bytearray()
            while len(data) <= byte_count and (block := file.read(_BLOCK_BYTES)):
                data += block
        except (EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"it is truncated or corrupt: {error}") from error
        if len(data) != byte_count:
            raise ValueError(
                f"it is truncated or corrupt; its header declares {byte_count:,} bytes"
            )
        return np.frombuffer(data, np.uint8).reshape(shape)


def open_idx(path: Path) -> ArraySource:
    """Open an images file, with the matching labels file in its directory if there is one."""
    images = _read_idx(path, ndim=3)[..., None]
    labels_name = IDX_IMAGES_PATTERN.sub(r"labels\1idx1", path.name).removesuffix(".gz")
    for labels_path in (path.parent / labels_name, path.parent / f"{labels_name}.gz"):
        if "labels" in labels_name and labels_path.is_file():
            return ArraySource(images, _read_idx(labels_path, ndim=1))
    return ArraySource(images)
