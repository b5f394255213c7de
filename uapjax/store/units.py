"""Detect that another tool's perturbation is in normalised units, or in half precision."""

import jax.numpy as jnp
import numpy as np

from uapjax.core.normalization import NORMALIZATIONS
from uapjax.errors import InputError

_MIN_PIXEL_COUNT = 64  # with fewer, a channel's maximum is no evidence of a bound
_MIN_SATURATED_FRACTION = 0.01  # of a clipped channel's values lie on each of its bounds


def detect_rounding_error(array: np.ndarray) -> float:
    """Return the relative error of a 16-bit format that represents `array` exactly, or 0."""
    for dtype in (jnp.bfloat16, np.float16):
        with np.errstate(over="ignore"):
            if (array.astype(dtype).astype(array.dtype) == array).all():
                return float(jnp.finfo(dtype).eps) / 2
    return 0.0


def snap_to_levels(delta: np.ndarray, rounding_error: float) -> np.ndarray:
    """Restore integer grey levels if half precision moved the bound off one, as 10 to 9.9998."""
    max_level = float(np.abs(delta).max()) * 255
    if not 0 < abs(max_level - round(max_level)) <= min(rounding_error * max_level, 0.1):
        return delta
    levels = np.rint(delta * 255)
    is_near = np.abs(delta * 255 - levels) <= 1.01 * rounding_error * np.abs(levels)
    return np.where(is_near, levels / 255, delta).astype(np.float32)


def check_not_normalized(delta: np.ndarray, name: str, hint: str) -> None:
    """Raise `InputError` if `delta` appears to be divided by per-channel standard deviations.

    An L∞ radius then becomes a different bound in each channel. `hint` ends the error message,
    with the matching value of `--std` in place of any "{}".
    """
    pixels = delta.reshape(-1, delta.shape[2])
    bounds = np.abs(pixels).max(axis=0)
    if pixels.shape[1] != 3 or len(pixels) < _MIN_PIXEL_COUNT or not bounds.all():
        return
    if np.ptp(bounds) <= 1e-4 * bounds.max():
        return
    saturated_fractions = np.mean([pixels == bounds, pixels == -bounds], axis=1)
    is_saturated = saturated_fractions.min() >= _MIN_SATURATED_FRACTION
    rounding_error = detect_rounding_error(delta)

    # The right standard deviations turn the three bounds back into one radius.
    radii_by_flags = {
        std_name + order_flag: bounds * normalization.std[::step]
        for std_name, normalization in NORMALIZATIONS.items()
        if len(normalization.std) == 3
        for order_flag, step in (("", 1), (" --bgr", -1))
    }
    mismatch, flags = min((np.ptp(r) / r.max(), flags) for flags, r in radii_by_flags.items())
    if mismatch <= 1e-4 + 2 * rounding_error * is_saturated:
        radius = 255 * radii_by_flags[flags].mean()
        reason = f"{radius:.3g}/255 divided by the standard deviations of {flags.split()[0]}"
    elif is_saturated and np.ptp(bounds) > 4 * rounding_error * bounds.max():
        reason = "as if divided by each channel's standard deviation"
        flags = "R,G,B"
    else:
        return
    bounds_text = ", ".join(f"{bound:.4g}" for bound in bounds)
    raise InputError(f"the channels of {name} reach {bounds_text}: {reason}; {hint.format(flags)}")
