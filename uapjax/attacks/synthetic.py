"""Synthetic images with natural statistics: textured, overlapping objects of all sizes."""

import jax
import jax.numpy as jnp
from jax import Array

_LEAF_COUNT = 32
# These three are fractions of the image's longer side.
_MAX_RADIUS = 0.6
_MIN_RADIUS = 0.05
_WARP = 0.2  # without it every leaf would be a disc
_SATURATION = 0.3
_MAX_TEXTURE_STD = 0.25


def _sample_fractal_noise(key: Array, shape: tuple[int, ...], exponent: float) -> Array:
    """Return (H, W) noise of unit variance, with amplitudes of frequency ** -exponent."""
    frequencies = jnp.hypot(jnp.fft.fftfreq(shape[0])[:, None], jnp.fft.rfftfreq(shape[1]))
    amplitudes = jnp.where(frequencies > 0, frequencies**-exponent, 0)
    spectrum = jnp.fft.rfft2(jax.random.normal(key, shape[:2], jnp.float32))
    noise = jnp.fft.irfft2(spectrum * amplitudes, shape[:2])
    return (noise / jnp.maximum(noise.std(), 1e-6)).astype(jnp.float32)


def sample_dead_leaves(key: Array, shape: tuple[int, ...]) -> Array:
    """Sample an image of `shape` from the dead-leaves model. Smaller leaves cover larger ones."""
    leaf_key, color_key, texture_key, *warp_keys = jax.random.split(key, 5)
    y, x, size, roughness = jax.random.uniform(leaf_key, (4, _LEAF_COUNT, 1, 1), jnp.float32)
    radii = max(shape[:2]) * _MAX_RADIUS * (_MIN_RADIUS / _MAX_RADIUS) ** jnp.sort(size, axis=0)
    warp = jnp.stack([_sample_fractal_noise(warp_key, shape, 2) for warp_key in warp_keys])
    rows, columns = jnp.indices(shape[:2], jnp.float32) + _WARP * max(shape[:2]) * warp
    is_covered = jnp.square(rows - y * shape[0]) + jnp.square(columns - x * shape[1]) < radii**2
    top_leaves = (is_covered * jnp.arange(_LEAF_COUNT)[:, None, None]).max(axis=0)

    tones = jax.random.uniform(color_key, (_LEAF_COUNT, 1 + shape[2]), jnp.float32)
    colors = tones[:, :1] + _SATURATION * (tones[:, 1:] - 0.5)
    texture_stds = _MAX_TEXTURE_STD * roughness.ravel()[top_leaves] ** 2
    texture = texture_stds * _sample_fractal_noise(texture_key, shape, 1)
    return jnp.clip(colors[top_leaves] + texture[..., None], 0, 1)
