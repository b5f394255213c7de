"""The mean and standard deviation by which a network's input pixels are normalised."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from uapjax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Normalization:
    """The network receives (pixels - mean) / std. Each has one value, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: Iterable[Any], std: Iterable[Any]) -> "Normalization":
        return cls(tuple(map(float, mean)), tuple(map(float, std)))

    def __str__(self) -> str:
        """Return the text that `parse_normalization` accepts."""
        for name, normalization in NORMALIZATIONS.items():
            if normalization == self:
                return name
        return ":".join(",".join(f"{x:g}" for x in values) for values in (self.mean, self.std))


NORMALIZATIONS = {
    "none": Normalization((0.0,), (1.0,)),
    "inception": Normalization((0.5,), (0.5,)),
    "imagenet": Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "clip": Normalization(
        (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    ),
    "cifar10": Normalization((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "cifar10-per-image": Normalization((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "cifar100": Normalization((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
}


def parse_normalization(text: str, channel_count: int = 3) -> Normalization:
    """Parse a key of `NORMALIZATIONS`, or MEAN:STD, where each is one number or R,G,B.

    >>> print(parse_normalization("0.5,0.5,0.4:0.25"), parse_normalization("0:1"))
    0.5,0.5,0.4:0.25 none
    """
    try:
        normalization = NORMALIZATIONS.get(text.lower()) or Normalization.of(
            *(part.split(",") for part in text.split(":"))
        )
        mean, std = np.array(normalization.mean), np.array(normalization.std)
        has_valid_lengths = {len(mean), len(std)} <= {1, channel_count}
        if has_valid_lengths and (np.abs(mean) <= 1).all() and (np.isfinite(std) & (std > 0)).all():
            return normalization
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"a normalisation is one of {', '.join(NORMALIZATIONS)}, or MEAN:STD for pixels from 0 to "
        f"1, each with 1 or {channel_count} comma-separated numbers; not {text!r}"
    )
