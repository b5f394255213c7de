"""The resizing and cropping that turn an image of any size into a model's input."""

import dataclasses
from typing import Any

from PIL import Image

from uapjax.errors import check_choice, check_count

_FILTERS = {resampling.name.lower(): resampling for resampling in Image.Resampling}
_MAX_RESIZED_LENGTH = 16_384  # a longer image is cropped before it is resized, to bound memory


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Resize an image, then crop its centre. Normalisation belongs inside the model, not here.

    Attributes:
        resize: the length of the short side before the crop; by default, just enough to cover the
            crop. For an input that is not square, it may be the (height, width) to cover.
        interpolation: the name of a Pillow filter.
        squash: resize both sides to that length, without keeping the aspect ratio.
        pad: if `resize` is smaller than the crop, pad with black instead of enlarging the image.

    Example:
        >>> Preprocessing(resize=256)(Image.new("RGB", (640, 480)), 224, 224).size
        (224, 224)
    """

    resize: int | tuple[int, int] | None = None
    interpolation: str = "bilinear"
    squash: bool = False
    pad: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        check_choice("interpolation", self.interpolation, _FILTERS)
        if isinstance(self.resize, list):  # JSON restores a tuple as a list
            object.__setattr__(self, "resize", tuple(self.resize))
        if self.resize is not None:
            for length in self._get_min_shape():
                check_count("resize", length)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as a run stores them. `pad` is stored only if it is set."""
        fields = dataclasses.asdict(self)
        return {name: value for name, value in fields.items() if name != "pad" or value}

    def __call__(self, image: Image.Image, height: int, width: int) -> Image.Image:
        """Return `image` at `height` by `width`. An image of that size is returned unchanged."""
        if image.size == (width, height):
            return image
        resampling = _FILTERS[self.interpolation]
        resized_width, resized_height = self._compute_resized_size(image, height, width)
        left = _compute_crop_offset(resized_width, width)
        top = _compute_crop_offset(resized_height, height)
        if max(resized_width, resized_height) <= _MAX_RESIZED_LENGTH:
            resized = image.resize((resized_width, resized_height), resampling)
            return resized.crop((left, top, left + width, top + height))
        x_scale = image.width / resized_width
        y_scale = image.height / resized_height
        x0, x1 = max(left, 0), min(left + width, resized_width)
        y0, y1 = max(top, 0), min(top + height, resized_height)
        box = (x0 * x_scale, y0 * y_scale, x1 * x_scale, y1 * y_scale)
        resized = image.resize((x1 - x0, y1 - y0), resampling, box)
        return resized.crop((left - x0, top - y0, left - x0 + width, top - y0 + height))

    def _get_min_shape(self) -> tuple[Any, Any]:
        """Return `resize` as (height, width), or zeros if it is None."""
        if isinstance(self.resize, tuple) and len(self.resize) == 2:
            return self.resize
        return self.resize or 0, self.resize or 0

    def _compute_resized_size(self, image: Image.Image, height: int, width: int) -> tuple[int, int]:
        """Return the (width, height) of `image` before a crop to `height` by `width`."""
        min_height, min_width = self._get_min_shape()
        if not (self.pad and self.resize):
            min_height, min_width = max(min_height, height), max(min_width, width)
        if self.squash:
            return min_width, min_height
        if min_width * image.height >= min_height * image.width:
            return min_width, min_width * image.height // image.width
        return min_height * image.width // image.height, min_height


def _compute_crop_offset(length: int, crop_length: int) -> int:
    """Round as torchvision's centre crop does. A negative offset pads."""
    margin = length - crop_length
    return round(margin / 2) if margin >= 0 else -(-margin // 2)
