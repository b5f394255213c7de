"""JPEG: Pillow's codec for evaluation, and a differentiable approximation of it for attacks."""

import functools
import io
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from PIL import Image

from uapjax.core.pixels import convert_to_float
from uapjax.core.threats import perturb
from uapjax.core.transforms.base import Transform
from uapjax.errors import InputError, check_count, check_range

_BLOCK_SIZE = 8
_MIN_ROUNDING_SLOPE = 0.2  # without it, a coefficient at zero would get no gradient
_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YCBCR = np.array([_LUMA, ([0, 0, 1] - _LUMA) / 1.772, ([1, 0, 0] - _LUMA) / 1.402], np.float32)
_FREQUENCIES = np.arange(_BLOCK_SIZE)[:, None]
_COSINES = np.cos(np.pi / _BLOCK_SIZE * _FREQUENCIES * (np.arange(_BLOCK_SIZE) + 0.5))
_DCT = np.float32(_COSINES / np.linalg.norm(_COSINES, axis=1, keepdims=True))
_einsum = functools.partial(jnp.einsum, precision="highest")


def _encode_and_decode(image: Image.Image, quality: int) -> Any:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


@functools.cache
def _get_quantization_steps(quality: int) -> np.ndarray:
    """Return the codec's quantisation steps for luma and chroma, (2, 8, 8), in pixel units."""
    tables = _encode_and_decode(Image.new("RGB", (_BLOCK_SIZE, _BLOCK_SIZE)), quality).quantization
    return np.array([tables[0], tables[1]], np.float32).reshape(2, _BLOCK_SIZE, _BLOCK_SIZE) / 255


def _round_differentiably(values: Array) -> Array:
    """Round exactly, with a surrogate slope that is steepest where the result is about to jump."""
    rounded = lax.stop_gradient(jnp.rint(values))
    surrogate = _MIN_ROUNDING_SLOPE * values + (values - rounded) ** 3
    return rounded + (surrogate - lax.stop_gradient(surrogate))


def _quantize_blocks(planes: Array, steps: np.ndarray) -> Array:
    """Round the DCT coefficients of each block of (C, H, W) `planes` to multiples of `steps`."""
    chex.assert_rank(planes, 3)
    blocks = planes.reshape(
        len(planes), -1, _BLOCK_SIZE, planes.shape[2] // _BLOCK_SIZE, _BLOCK_SIZE
    )
    coefficients = _einsum("uy,ciyjx,vx->cijuv", _DCT, blocks, _DCT)
    quantized = _round_differentiably(coefficients / steps) * steps
    return _einsum("uy,cijuv,vx->ciyjx", _DCT, quantized, _DCT).reshape(planes.shape)


def _is_grayscale(images: Any) -> bool:
    if images.shape[-1] not in (1, 3):
        raise InputError(f"a JPEG has 1 or 3 channels, and these images have {images.shape[-1]}")
    return images.shape[-1] == 1


class Jpeg(Transform):
    """Compress as a JPEG, with Pillow's default settings apart from the quality, and decompress.

    Attributes:
        quality: from 1 to 100.

    Example:
        >>> print(Jpeg(60))
        jpeg:60
    """

    quality: int = 75

    def __post_init__(self) -> None:
        check_count("JPEG's quality", self.quality)
        check_range("JPEG's quality", self.quality, 1, 100)

    def one(self, key: Array, image: Array) -> Array:
        height, width, _ = image.shape
        luma_steps, chroma_steps = _get_quantization_steps(self.quality)
        padding = [(0, -length % (2 * _BLOCK_SIZE)) for length in (height, width)]
        planes = jnp.pad(image - 128 / 255, (*padding, (0, 0)), "edge").transpose(2, 0, 1)
        if _is_grayscale(image):
            planes = _quantize_blocks(planes, luma_steps)
        else:
            luma, chroma = jnp.split(_einsum("kc,chw->khw", _TO_YCBCR, planes), [1])
            subsampled = chroma.reshape(2, -1, 2, chroma.shape[2] // 2, 2).mean(axis=(2, 4))
            subsampled = _quantize_blocks(subsampled, chroma_steps)
            chroma = jax.image.resize(subsampled, chroma.shape, "bilinear")
            planes = jnp.concatenate([_quantize_blocks(luma, luma_steps), chroma])
            planes = _einsum("ck,khw->chw", np.linalg.inv(_TO_YCBCR), planes)
        return perturb(planes.transpose(1, 2, 0)[:height, :width], 128 / 255)

    def real(self, keys: Array, images: Any) -> Array:
        pixels = np.rint(np.clip(convert_to_float(images), 0, 1) * 255).astype(np.uint8)
        pil_images = map(Image.fromarray, pixels[..., 0] if _is_grayscale(images) else pixels)
        decoded = np.stack([_encode_and_decode(image, self.quality) for image in pil_images])
        return convert_to_float(decoded.reshape(pixels.shape))
