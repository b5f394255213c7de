"""Files and objects that several data tests use."""

import os
import struct


class CreatesDirectory:
    """Creates the directory `path` if it is unpickled without restrictions."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def encode_idx(array):
    """Return the content of an idx file for a uint8 array."""
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return header + array.tobytes()
