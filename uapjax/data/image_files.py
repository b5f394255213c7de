"""Decode image files to upright 8-bit images, convert those to model inputs, and encode PNG."""

import io
import warnings
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

from uapjax.core.preprocessing import Preprocessing
from uapjax.errors import InputError

MAX_PIXELS = 120_000_000
# EPS is excluded because Pillow would run Ghostscript on it.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
IMAGE_SUFFIXES = (
    *[".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"],
    *[".ppm", ".pgm", ".pbm", ".jp2", ".heic", ".heif"],
)
_MODE_BY_CHANNEL_COUNT = {1: "L", 3: "RGB"}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # see `MAX_PIXELS`


def decode_image(file: Path | IO[bytes], name: str) -> Image.Image:
    """Decode an image and apply its EXIF orientation. The content determines the format."""
    try:
        with Image.open(file, formats=IMAGE_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            upright_image = ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise InputError(f"{name} is over the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{name} is not a readable image: {error}") from error
    return _convert_to_8_bit(upright_image, image, name)


def _get_tiff_tag(image: Image.Image, tag: int, default: int) -> int:
    """Return the maximum of a TIFF tag over the channels, or `default` if it is absent."""
    return int(np.max(getattr(image, "tag_v2", {}).get(tag, default)))


def _infer_white_level(values: np.ndarray, original: Image.Image) -> int | None:
    """Return the value of white in an image of more than 8 bits, or None if it is ambiguous."""
    if values.min() < 0:
        return None
    max_value = int(values.max())
    if original.format in ("PPM", "JPEG2000") or max_value == 0:
        return 2**16 - 1  # Pillow rescales these formats to 16 bits
    bit_depth = _get_tiff_tag(original, BITSPERSAMPLE, 0)
    if bit_depth == 12:
        return 2**12 - 1
    declared_max = _get_tiff_tag(original, ExifTags.Base.MaxSampleValue, 0)
    if max_value <= declared_max:
        return declared_max
    if original.mode == "I" and not bit_depth:  # a 32-bit image without file metadata
        return None
    sign_bit_count = 1 if _get_tiff_tag(original, SAMPLEFORMAT, 1) == 2 else 0
    white_level = 2 ** ((bit_depth or 8 * values.itemsize) - sign_bit_count) - 1
    # Very dark data may have a lower bit depth than its container, such as 12 bits stored in 16.
    return white_level if max_value > white_level // 16 else None


def _convert_to_8_bit(image: Image.Image, original: Image.Image, name: str) -> Image.Image:
    """Rescale an image of more than 8 bits, which Pillow's own conversion would clip.

    `original` is the image as it was opened, which still has the format and tags of its file.
    """
    if image.mode == "F":
        raise InputError(
            f"{name} has floating-point pixels of unknown range; save it as 8 or 16 bits"
        )
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "I" and _get_tiff_tag(original, SAMPLEFORMAT, 1) == 1:  # 1 means unsigned
        values = values.view(np.uint32)
    white_level = _infer_white_level(values, original)
    if white_level is None:
        raise InputError(
            f"{name} has pixels from {values.min()} to {values.max()}, and the value of white is "
            "ambiguous; scale it to the full range of 8 or 16 bits"
        )
    pixels = np.rint(values / (white_level / 255)).astype(np.uint8)
    pixels[values == image.info.get("transparency", -1)] = 255
    return Image.fromarray(pixels)


def preprocess_image(
    image: Image.Image, shape: tuple[int, ...], preprocessing: Preprocessing, name: str
) -> np.ndarray:
    """Return `image` as a uint8 array of `shape`, with transparency composited over white."""
    height, width, channel_count = shape
    if channel_count not in _MODE_BY_CHANNEL_COUNT:
        raise InputError(
            f"{name} can be converted to 1 or 3 channels, but the model takes {channel_count}"
        )
    image = _convert_to_8_bit(image, image, name)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    image = preprocessing(image.convert(_MODE_BY_CHANNEL_COUNT[channel_count]), height, width)
    return np.asarray(image).reshape(shape)


def encode_png(pixels: np.ndarray) -> bytes:
    """Return uint8 (H, W, C) `pixels` as a PNG file."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
