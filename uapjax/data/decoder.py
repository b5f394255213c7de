"""Convert a source's images to one model's input: decode in parallel, resize and validate."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from uapjax.core.pixels import check_pixel_range, check_shape
from uapjax.core.preprocessing import Preprocessing
from uapjax.data.image_cache import ImageCache
from uapjax.data.image_files import preprocess_image
from uapjax.data.items import ItemReader
from uapjax.data.layout import move_channels_last
from uapjax.data.sources import ArraySource
from uapjax.errors import InputError

_thread_pool = ThreadPoolExecutor(min(32, os.cpu_count() or 1), "uapjax-decode")


def _scale_to_float(pixels: np.ndarray) -> np.ndarray:
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels


class Decoder:
    """The state that all selections of a `Reader` share. Indices refer to the full source."""

    def __init__(
        self, source: Any, shape: tuple[int, ...], preprocessing: Preprocessing, use_cache: bool
    ) -> None:
        self.source = source
        self.shape = shape
        self.preprocessing = preprocessing
        self.item_reader = ItemReader(source)
        self.image_cache = ImageCache(shape) if use_cache else None
        self.fingerprint_cache = np.zeros(len(source), np.uint64)  # 0 means "not yet computed"

    def read_pixels(self, indices: np.ndarray) -> np.ndarray:
        """Return a uint8 or float32 array of shape (len(indices), H, W, C)."""
        if len(indices) == 0:
            return np.zeros((0, *self.shape), np.uint8)
        if isinstance(self.source, ArraySource):
            return self._validate_batch(self.source.images[indices], indices)
        unique_indices, inverse_indices = np.unique(indices, return_inverse=True)
        images = list(_thread_pool.map(self._read_image, unique_indices.tolist()))
        if len({image.dtype for image in images}) > 1:
            images = list(map(_scale_to_float, images))
        return np.stack([images[index] for index in inverse_indices])

    def cache_fingerprints(self, indices: np.ndarray, pixels: np.ndarray | None = None) -> None:
        """Fill `fingerprint_cache[indices]`. Pass `pixels` if they are already decoded."""
        if self.fingerprint_cache[indices].all():
            return
        if hasattr(self.source, "fingerprint"):
            digests = list(_thread_pool.map(self.source.fingerprint, indices.tolist()))
        else:
            images = self.read_pixels(indices) if pixels is None else pixels
            digests = [
                hashlib.sha256(_scale_to_float(image).tobytes()).digest() for image in images
            ]
        prefixes = b"".join(digest[:8] for digest in digests)
        self.fingerprint_cache[indices] = np.frombuffer(prefixes, "<u8")

    def _read_image(self, index: int) -> np.ndarray:
        if self.image_cache is None:
            return self._decode_image(index)
        return self.image_cache.get_or_decode(index, self._decode_image)

    def _decode_image(self, index: int) -> np.ndarray:
        """Preprocess a Pillow image or a uint8 RGB array. Other arrays must match `shape`."""
        image = self.item_reader.read_image(index)
        if not isinstance(image, Image.Image):
            pixels = self._convert_to_hwc(image)
            is_uint8_rgb = pixels.dtype == np.uint8 and pixels.shape[2:] == (3,)
            if not (is_uint8_rgb and self.preprocessing.resize):
                return self._validate_batch(pixels[None], np.array([index]))[0]
            image = Image.fromarray(pixels)
        name = self.item_reader.get_image_name(index)
        return preprocess_image(image, self.shape, self.preprocessing, name)

    def _convert_to_hwc(self, image: Any) -> np.ndarray:
        """Transpose a channels-first PyTorch tensor, or add a missing channel axis."""
        is_tensor = type(image).__module__.startswith("torch")
        pixels = np.asarray(image)
        if is_tensor and pixels.shape == (self.shape[2], *self.shape[:2]):
            return pixels.transpose(1, 2, 0)  # an exact match, for any number of channels
        if is_tensor and pixels.shape != self.shape:
            return move_channels_last(pixels)
        return pixels[..., None] if (*pixels.shape, 1) == self.shape else pixels

    def _validate_batch(self, batch: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Check the shape and the value range of `batch`, and return it as uint8 or float32."""
        if (len(self.source), *batch.shape[1:]) == self.shape:
            raise InputError(
                f"data has shape {self.shape}, which is one image and not a batch; use image[None]"
            )
        check_shape(batch.shape[1:], self.shape)
        if batch.dtype == np.uint8:
            return batch
        batch = batch.astype(np.float32, copy=False)
        is_finite = np.isfinite(batch).all(axis=(1, 2, 3))
        if not is_finite.all():
            name = self.item_reader.get_image_name(int(indices[is_finite.argmin()]))
            raise InputError(f"{name} has NaN or infinite pixels")
        check_pixel_range(batch, "the data")
        return batch
