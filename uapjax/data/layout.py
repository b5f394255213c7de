"""Convert PyTorch's tensors and its channels-first layout."""

from typing import Any

import numpy as np

CHANNEL_COUNTS = (1, 3)  # greyscale and RGB


def move_channels_last(images: np.ndarray) -> np.ndarray:
    """Transpose (..., C, H, W) to (..., H, W, C), and return any other array unchanged.

    An array is channels-first if axis -3 has a size in `CHANNEL_COUNTS` and the last axis does not.
    """
    if images.ndim < 3 or images.shape[-1] in CHANNEL_COUNTS:
        return images
    return np.moveaxis(images, -3, -1) if images.shape[-3] in CHANNEL_COUNTS else images


def convert_tensor(value: Any) -> Any:
    """Return a PyTorch tensor or parameter as a float32 array, and any other value unchanged."""
    return value.detach().float().cpu().numpy() if hasattr(value, "detach") else value
