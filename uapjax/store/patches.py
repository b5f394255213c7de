"""Convert another tool's array to a patch: restore its pixels, and cut it out of a canvas."""

import logging

import numpy as np

from uapjax.core.normalization import NORMALIZATIONS
from uapjax.core.threats import Patch
from uapjax.errors import InputError
from uapjax.store.perturbation import Perturbation

log = logging.getLogger("uapjax")
_RANGE_TOLERANCE = 4e-3  # the rounding error of half precision, or of shortened constants
_MAX_CONTENT_FRACTION = 0.8  # of the area of a canvas, for the bounding box of its content
_CORNER_FRACTION = 8  # the corners of a round patch's square are empty over 1 / this of its side


def is_in_pixel_range(values: np.ndarray) -> bool:
    return bool(values.min() >= -_RANGE_TOLERANCE and values.max() <= 1 + _RANGE_TOLERANCE)


def resembles_pixels(delta: np.ndarray) -> bool:
    """Return whether `delta` has no negative value and a bright one, unlike additive noise."""
    return bool(delta.min() >= 0 and delta.max() > 0.5)


def _suggest_flags(stored: np.ndarray) -> str:
    """Return advice whose every option converts `stored` to valid pixels."""
    if stored.min() >= 0 and stored.max() > 16:
        return "if its pixels run to 255, pass --scale 255"
    names = [
        name
        for name, normalization in NORMALIZATIONS.items()
        if len(normalization.std) in (1, stored.shape[2])
        and is_in_pixel_range(stored * normalization.std + normalization.mean)
    ]
    tanh_advice = "if its pixels are (tanh(values) + 1) / 2, pass --tanh"
    if not names:
        return tanh_advice
    return (
        f"if it is normalised, pass {' or '.join(f'--std {name}' for name in names)}; {tanh_advice}"
    )


def _find_content(stored: np.ndarray) -> tuple[tuple[slice, slice], np.ndarray] | None:
    """Return the bounding box and the mask of a patch on a canvas of zeros, if there is one."""
    from scipy import ndimage

    is_set = stored.any(axis=2)
    if not is_set.any():
        return None
    (box,) = ndimage.find_objects(is_set.astype(np.int8))
    side = len(stored) // _CORNER_FRACTION
    corners = np.roll(is_set, (side, side), (0, 1))[: 2 * side, : 2 * side]
    is_round = stored.shape[2] == 3 and side > 1 and not corners.any()
    if is_set[box].size > _MAX_CONTENT_FRACTION * is_set.size and not is_round:
        return None
    # A patch has black pixels of its own: inside it, and on the edges of a rectangular one.
    content = is_set[box]
    edges = content[0], content[-1], content[:, 0], content[:, -1]
    is_rectangle = min(edge.mean() for edge in edges) > 0.5
    return box, np.ones_like(content) if is_rectangle else ndimage.binary_fill_holes(content)


def make_patch(stored: np.ndarray, pixels: np.ndarray, name: str) -> Perturbation:
    """Return the patch of the file `name`, whose (H, W, C) values `stored` mean `pixels`."""
    if not is_in_pixel_range(pixels):
        raise InputError(
            f"{name} gives a patch with pixels from {pixels.min():.3g} to {pixels.max():.3g}, not "
            f"from 0 to 1; {_suggest_flags(stored)}"
        )
    mask = np.ones(stored.shape[:2], bool)
    content = _find_content(stored)
    if content:
        box, mask = content
        pixels = pixels[box]
        log.warning("note: %s is a canvas of zeros; its patch is %d by %d", name, *mask.shape)
    size = max(mask.shape)
    padding = [(0, size - length) for length in mask.shape]
    mask = np.pad(mask, padding)
    pixels = np.pad(pixels.clip(0, 1), [*padding, (0, 0)]).astype(np.float32, order="C")
    return Perturbation(pixels, Patch(size, None if mask.all() else mask))
