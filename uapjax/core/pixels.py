"""The image format, floats in [0, 1] with shape (H, W, C), its conversions and its checks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from uapjax.errors import InputError

_RANGE_TOLERANCE = 1e-3  # resampling may leave pixels just outside [0, 1]
_UNCLIPPED_RANGE = (-1.5, 4)  # plausible pixels after an attack with `clip=False`
_FLOAT_BY_LEVEL = np.arange(256, dtype=np.float32) / 255


def convert_to_float(images: Any) -> Array:
    """Return `images` as float32. uint8 pixels are scaled to [0, 1]; floats are not scaled."""
    images = jnp.asarray(images)
    if images.dtype == jnp.uint8:
        # A lookup table, because XLA's `/ 255` differs from NumPy's in the last bit.
        return jnp.asarray(_FLOAT_BY_LEVEL)[images]
    return images.astype(jnp.float32)


def convert_to_uint8(images: Array) -> Array:
    """Round floats in [0, 1] to 8 bits."""
    return jnp.rint(images * 255).astype(jnp.uint8)


def check_shape(actual_shape: tuple[int, ...], expected_shape: tuple[int, ...]) -> None:
    """Raise `InputError` unless one image's shape is the one that the model expects."""
    if actual_shape == expected_shape:
        return
    message = f"the model takes images of shape {expected_shape} but got {actual_shape}"
    if actual_shape == (expected_shape[-1], *expected_shape[:-1]):
        message += "; that is channels first (NCHW): use images.transpose(0, 2, 3, 1) for NHWC"
    elif (*actual_shape, 1) == expected_shape:
        message += "; add the channel axis with images[..., None]"
    elif actual_shape[1:] == expected_shape:
        message += "; that is a batch: use jax.vmap or minimal_perturbations"
    raise InputError(message)


def check_pixel_range(pixels: Any, name: str) -> None:
    """Raise `InputError` if float `pixels` are outside [0, 1]. NaN and tracers pass unchecked."""
    if isinstance(pixels, jax.core.Tracer) or pixels.dtype == np.uint8:
        return
    low = float(np.min(pixels))
    high = float(np.max(pixels))
    message = f"{name} has pixels from {low:g} to {high:g}, not in [0, 1]"
    if low < -_RANGE_TOLERANCE:
        raise InputError(f"{message}; undo the normalisation, and put it inside the model")
    if high > 1 + _RANGE_TOLERANCE:
        hint = "divide by 255, or pass uint8" if high <= 255 else "scale them to that range"
        raise InputError(f"{message}; {hint}")


def check_units(images: Any, name: str = "the batch") -> None:
    """Raise `InputError` if `images` are too far outside [0, 1] even for an unclipped attack."""
    if isinstance(images, jax.core.Tracer) or images.dtype == np.uint8 or images.size == 0:
        return
    with jax.ensure_compile_time_eval():
        if images.min() < _UNCLIPPED_RANGE[0] or images.max() > _UNCLIPPED_RANGE[1]:
            check_pixel_range(images, name)
