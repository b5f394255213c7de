"""Convert an image processor of transformers into a `Preprocessing` and a normalization."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from uapjax.core.preprocessing import Preprocessing
from uapjax.errors import InputError
from uapjax.models.builtin import InputSpec

# These processors read an integer `size` as the shortest edge. The others read it as a square.
_SHORTEST_EDGE_PROCESSOR = re.compile("ConvNext|CLIP|Bit|Mobile|Levit|PoolFormer")
# What the processor classes of the built-in architectures assume for a missing setting.
_STANDARD_NORMALIZATION = {"image_mean": 3 * [0.5], "image_std": 3 * [0.5]}
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": Image.Resampling.BILINEAR, **_STANDARD_NORMALIZATION},
    "ConvNext": {"size": 384, "resample": Image.Resampling.BICUBIC, **_STANDARD_NORMALIZATION},
}
_MAX_MEAN_PIXEL_ERROR = 0.02  # on the test image, that of a shift by about two pixels


def _parse_size(size: Any) -> tuple[int, int]:
    """Return (height, width) from an integer, a pair, or a size dictionary of transformers."""
    if isinstance(size, int):
        return size, size
    if isinstance(size, Mapping):
        edge = size.get("shortest_edge")
        return (edge, edge) if edge else (size["height"], size["width"])
    return size[0], size[1]


def _get_geometry(
    config: Mapping[str, Any], processor_type: str
) -> tuple[tuple[int, int], Preprocessing]:
    """Return the (height, width) of the crop, and the resize that precedes it."""
    size = config["size"]
    resize = crop = _parse_size(size)
    if isinstance(size, Mapping):
        squash = not size.get("shortest_edge")
    else:
        squash = not (isinstance(size, int) and _SHORTEST_EDGE_PROCESSOR.match(processor_type))
    if processor_type.startswith(("ConvNext", "PoolFormer")):
        squash = processor_type.startswith("ConvNext") and crop[0] >= 384
        resize = crop if squash else _parse_size(int(crop[0] / config.get("crop_pct", 0.875)))
    elif processor_type.startswith("Levit") and not squash:
        resize = _parse_size(int(256 / 224 * crop[0]))
    if config.get("do_center_crop") and config.get("crop_size"):
        crop = _parse_size(config["crop_size"])
    if crop[0] > resize[0] or crop[1] > resize[1]:
        raise InputError(f"the image processor pads {resize} to {crop}, which is not supported")
    interpolation = Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)).name.lower()
    return crop, Preprocessing(
        resize[0] if resize[0] == resize[1] else resize, interpolation, squash
    )


def _get_normalization(config: Mapping[str, Any]) -> tuple[list[float], list[float]]:
    """Return the mean and standard deviation for pixels in [0, 1], including any rescaling."""
    is_normalized = config.get("do_normalize", True)
    mean = np.ravel(config["image_mean"] if is_normalized else 0.0)
    std = np.ravel(config["image_std"] if is_normalized else 1.0)
    if config.get("include_top"):  # EfficientNet's processor divides by `image_std` twice
        std = std * np.ravel(config["image_std"])
    scale = 255.0
    if config.get("do_rescale", True):
        scale *= config.get("rescale_factor", 1 / 255)
        mean = mean + bool(config.get("rescale_offset"))
    return (mean / scale).tolist(), (std / scale).tolist()


def _get_processor_type(config: Mapping[str, Any], default_type: str) -> str:
    return (
        config.get("image_processor_type") or config.get("feature_extractor_type") or default_type
    )


def add_class_defaults(config: Mapping[str, Any], default_type: str) -> dict[str, Any] | None:
    """Return `config` with its processor class's defaults, or None if those are not known here."""
    processor_type = _get_processor_type(config, default_type)
    defaults = _CLASS_DEFAULTS.get(
        re.sub("(ImageProcessor|FeatureExtractor).*", "", processor_type)
    )
    settings = {key: value for key, value in config.items() if value is not None}
    if defaults is None:
        is_complete = {*_CLASS_DEFAULTS["ViT"], "do_center_crop", "crop_size"} <= set(settings)
        return dict(config) if is_complete else None
    return {**config, **defaults, **settings}


def parse_processor_config(
    config: Mapping[str, Any], default_type: str = "", channel_count: int = 3
) -> InputSpec:
    """Return the input that `config` describes. `default_type` applies if it names no processor."""
    crop, preprocessing = _get_geometry(config, _get_processor_type(config, default_type))
    return InputSpec((*crop, channel_count), preprocessing, *_get_normalization(config))


def get_processor_config(processor: Any) -> dict[str, Any]:
    """Return the settings of `processor`, including the defaults of its class."""
    # `to_dict` omits a step that None disables.
    return processor.to_dict() | {
        step: getattr(processor, step, None) for step in ("do_rescale", "do_normalize")
    }


def check_input_spec(processor: Any, input_spec: InputSpec, is_bgr: bool) -> None:
    """Raise `InputError` unless `input_spec` reproduces `processor` on an image of linear ramps.

    This detects the steps of a processor that its settings do not show.
    """
    height, width, channel_count = input_spec.shape
    y, x = np.mgrid[0:1:300j, 0:1:450j]
    ramps = np.stack([x, y, 1 - x * y], axis=-1)
    image = Image.fromarray(np.uint8(ramps * 255)).convert("RGB" if channel_count == 3 else "L")
    expected = processor(image, do_resize=True, return_tensors="pt")["pixel_values"].numpy()
    actual = np.atleast_3d(np.asarray(input_spec.preprocessing(image, height, width))) / 255
    if expected.shape == (1, channel_count, height, width):
        expected = expected[0, :: -1 if is_bgr else 1].transpose(1, 2, 0)
        errors = np.abs(expected * input_spec.std + input_spec.mean - actual).mean(axis=(0, 1))
        if errors.max() < _MAX_MEAN_PIXEL_ERROR + 1 / min(height, width):
            return
    raise InputError(
        f"{type(processor).__name__} does more than resize, crop and normalize; "
        "wrap the model with Classifier.from_torch in a file.py:factory"
    )
