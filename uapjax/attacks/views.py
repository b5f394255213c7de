"""The default augmentation, computed on the device."""

import jax
import jax.numpy as jnp
from jax import Array

_MAX_ZOOM = 1.4  # in or out
_MAX_SHIFT = 0.05  # as a fraction of the side
_MAX_SHARPENING = 3.0  # the strength of an unsharp mask
_MAX_CONTRAST = 1.5


def _resample_rows(image: Array, start: Array, scale: Array, is_flipped: Array | bool) -> Array:
    """Resample a window of `scale` times the height, with linear weights and mirrored edges.

    As `start` goes from 0 to 1, the window moves from the top of the image to its bottom.
    """
    height = len(image)
    # The shift is an integer, so that a `scale` of 1 does not blur the image.
    offset = start * (1 - scale) * height + jnp.round((2 * start - 1) * _MAX_SHIFT * height)
    centers = offset + (jnp.arange(height, dtype=jnp.float32) + 0.5) * scale
    centers = height - jnp.abs(height - jnp.abs(jnp.where(is_flipped, centers[::-1], centers)))
    positions = jnp.clip(centers - 0.5, 0, height - 1)
    indices = positions.astype(jnp.int32)
    weights = (positions - indices)[:, None, None]
    return image[indices] * (1 - weights) + image[jnp.minimum(indices + 1, height - 1)] * weights


def _blur_image(image: Array) -> Array:
    """Convolve with the 3×3 binomial kernel."""
    padded = jnp.pad(image, ((1, 1), (1, 1), (0, 0)), "edge")
    rows = padded[:-2] + 2 * padded[1:-1] + padded[2:]
    return (rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:]) / 16


def random_view(key: Array, image: Array, strength: float | Array = 1.0) -> Array:
    """Shift, mirror, zoom, sharpen, and raise the contrast, all at random.

    Fine detail and contrast make an image harder to fool, so a perturbation that fools the
    augmented images generalises better.

    Args:
        key: a random key.
        image: (H, W, C), floats in [0, 1].
        strength: scales the zoom, the sharpening and the contrast. With 0, the image is only
            shifted and mirrored.

    Returns:
        (H, W, C), floats in [0, 1].

    Example:
        >>> random_view(jax.random.key(0), jnp.ones((8, 8, 3))).shape
        (8, 8, 3)
    """
    zoom, top, left, flip, sharpening, contrast = jax.random.uniform(key, (6,), jnp.float32)
    scale = _MAX_ZOOM ** (strength * (2 * zoom - 1))
    image = _resample_rows(image, top, scale, False).swapaxes(0, 1)
    image = _resample_rows(image, left, scale, flip < 0.5).swapaxes(0, 1)
    image += strength * sharpening * _MAX_SHARPENING * (image - _blur_image(image))
    return jnp.clip(0.5 + (image - 0.5) * (1 + strength * contrast * (_MAX_CONTRAST - 1)), 0, 1)


def shift_randomly(key: Array, image: Array) -> Array:
    """Shift by up to 5% of the side, and mirror half of the images."""
    return random_view(key, image, strength=0.0)
