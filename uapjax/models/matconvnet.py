"""Load a MatConvNet SimpleNN `.mat` file. Its network takes RGB pixels from 0 to 255."""

from pathlib import Path
from typing import Any

import numpy as np

from uapjax.core.classes import match_names, resolve_class_names
from uapjax.core.classifier import Classifier
from uapjax.core.preprocessing import Preprocessing
from uapjax.data.archives import read_mat
from uapjax.errors import InputError
from uapjax.models.architectures.layers import Normalized
from uapjax.models.architectures.simplenn import SimpleNN
from uapjax.models.architectures.wrapping import wrap_builtin_model


def _convert_struct(struct: np.ndarray) -> dict[str, Any]:
    """Return a MATLAB struct as a dict, with text as `str`. Arrays keep their axes of length 1."""
    fields = {name: struct.ravel()[0][name] for name in struct.dtype.names or ()}
    return {
        name: "".join(value.ravel()) if value.dtype.kind == "U" else value
        for name, value in fields.items()
    }


def _get_preprocessing(normalization: dict[str, Any], input_size: int) -> Preprocessing:
    """Derive the resize from `border`, the margin around the crop, or `cropSize`, its fraction."""
    border = int(np.max(normalization.get("border", 0)))
    crop_fraction = float(np.min(normalization.get("cropSize", 1)))
    if border:
        resize = input_size + border
    elif crop_fraction < 1:
        resize = round(input_size / crop_fraction)
    else:  # The importer set neither for the VGG networks, which MatConvNet evaluates at 256.
        resize = 256 if "cropSize" in normalization and input_size in (224, 227) else input_size
    return Preprocessing(
        resize,
        normalization.get("interpolation", "bilinear"),
        squash=not np.all(normalization.get("keepAspect", True)),
    )


def _get_class_names(class_ids: list[str], class_count: int) -> tuple[str, ...] | None:
    """Return the class names, with the WordNet id appended to each one that is ambiguous.

    VGG-M and VGG-S have their own class order, so the index does not resolve a duplicate name.
    """
    names = resolve_class_names(class_ids, class_count)
    if names is None or len(class_ids) != class_count:
        return names
    matched_indices = match_names(class_ids, names)
    return tuple(
        f"{name}, {class_id}" if matched_indices[index] != index and name != class_id else name
        for index, (name, class_id) in enumerate(zip(names, class_ids, strict=True))
    )


def _crop_mean(mean: np.ndarray, input_shape: tuple[int, ...]) -> np.ndarray:
    """Return the mean of each channel, or the center of a mean image that exceeds the input."""
    height, width, channel_count = input_shape
    if mean.size <= channel_count:
        return mean.ravel() if mean.size else np.zeros(1)
    top = (mean.shape[0] - height) // 2
    left = (mean.shape[1] - width) // 2
    return np.atleast_3d(mean)[top : top + height, left : left + width]


def load_matconvnet(path: Path) -> Classifier:
    """Return the classifier in the file `path`, with its preprocessing and class names."""
    variables = read_mat(path, str(path))
    net = _convert_struct(variables["net"]) if "net" in variables else variables
    if "layers" not in net or "params" in net:
        raise InputError(f"{path} is not a MatConvNet SimpleNN network (DagNN is not supported)")
    try:
        meta = _convert_struct(net["meta"]) if "meta" in net else net  # older files have no `meta`
        normalization = _convert_struct(meta["normalization"])
        network = SimpleNN([_convert_struct(layer) for layer in net["layers"].ravel()], path)
        input_shape = tuple(int(length) for length in normalization["imageSize"].ravel()[:3])
        mean = np.asarray(normalization["averageImage"], np.float32)
    except KeyError as error:
        raise InputError(f"{path} has no field {error}") from error

    classes = _convert_struct(meta["classes"]) if "classes" in meta else {}
    class_ids = ["".join(name.ravel()) for name in np.ravel(classes.get("name", []))]
    model = Normalized(network, mean=_crop_mean(mean, input_shape) / 255, std=[1 / 255])
    preprocessing = _get_preprocessing(normalization, input_shape[0])
    # The layers differ from file to file, so no name identifies the architecture.
    classifier = wrap_builtin_model(model, input_shape, preprocessing, architecture=None)
    return classifier.replace(class_names=_get_class_names(class_ids, classifier.num_classes))
