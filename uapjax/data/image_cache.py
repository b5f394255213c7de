"""A thread-safe cache of decoded images, in memory while it is small and then on disk."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable

import numpy as np

MAX_MEMORY_BYTES = 2**30  # a larger cache moves to a temporary file
MAX_CACHE_BYTES = 32 * 2**30  # further images are decoded at every read


class ImageCache:
    """Stores images of one `shape` by index."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._lock = threading.Lock()
        self._entries: dict[int, tuple[int, np.dtype]] = {}  # index -> (file offset, dtype)
        self._file = tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def get_or_decode(self, index: int, decode_image: Callable[[int], np.ndarray]) -> np.ndarray:
        """Return the cached image, or call `decode_image(index)` and cache its result."""
        if index in self._entries:
            offset, dtype = self._entries[index]
            pixels = np.empty(self._shape, dtype)
            with self._lock:
                self._file.seek(offset)
                self._file.readinto(pixels.data.cast("B"))
        else:
            pixels = decode_image(index)
            with self._lock:
                offset = self._file.seek(0, os.SEEK_END)
                if offset < MAX_CACHE_BYTES:
                    self._file.write(pixels.tobytes())
                    self._entries[index] = (offset, pixels.dtype)
        return pixels
