"""Where PyTorch, torchvision and Hugging Face data sets keep images, labels and class names."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from uapjax.data.layout import move_channels_last
from uapjax.errors import InputError

IMAGE_KEYS = ("image", "img", "pixel_values")
_LABEL_KEYS = ("label", "labels", "fine_label", "target", "class")
NO_LABEL_FIELD = object()  # distinct from None, which is the label of an unlabelled image


def unpack_item(item: Any) -> tuple[Any, Any]:
    """Return the image and the label of a source's item. The label may be `NO_LABEL_FIELD`."""
    if isinstance(item, tuple | list) and len(item) > 1 and np.ndim(item[1]) < 2:
        return item[0], item[1]
    if not isinstance(item, Mapping):
        return item, NO_LABEL_FIELD
    image_key = next((key for key in IMAGE_KEYS if key in item), None)
    if image_key is None:
        raise InputError(f"items need an 'image' key, but have {', '.join(map(str, item))}")
    image = item[image_key]
    if image_key == "pixel_values" and not isinstance(image, Image.Image):
        image = move_channels_last(np.asarray(image))
    # Keys other than "label" may refer to a segmentation mask or to several labels.
    labels = (
        item[key]
        for key in _LABEL_KEYS
        if key in item and (key == "label" or np.size(item[key]) == 1)
    )
    return image, next(labels, NO_LABEL_FIELD)


def _find_label_feature(source: Any) -> str | None:
    """Return the key of a Hugging Face data set's `ClassLabel` feature, or None."""
    features = getattr(source, "features", None)
    if not isinstance(features, Mapping):
        return None
    key = next((key for key in _LABEL_KEYS if key in features), None)
    return key if key and hasattr(features[key], "names") else None


def _is_subset(source: Any) -> bool:
    """Return whether `source` has the attributes of a `torch.utils.data.Subset`."""
    return hasattr(source, "dataset") and hasattr(source, "indices")


def get_label_list(source: Any) -> Any:
    """Return the labels of all images if `source` stores them apart from its items, or None."""
    if getattr(source, "target_transform", None) is not None:
        return None
    if _is_subset(source) and (parent_labels := get_label_list(source.dataset)) is not None:
        return [parent_labels[int(index)] for index in source.indices]
    feature_key = _find_label_feature(source)
    if feature_key and hasattr(source, "with_format"):
        return source.with_format(None)[feature_key][:]
    for attribute in ("labels", "targets"):
        labels: Any = getattr(source, attribute, None)
        if (isinstance(labels, list | tuple) or np.ndim(labels)) and len(labels) == len(source):
            return labels if isinstance(labels, list | tuple) else np.asarray(labels)
    return None


def get_class_names(source: Any) -> list[str] | None:
    """Return the names that the integer labels of `source` index, or None."""
    if getattr(source, "target_transform", None) is not None:
        return None
    if _is_subset(source):
        return get_class_names(source.dataset)
    datasets = getattr(source, "datasets", None)  # of a `torch.utils.data.ConcatDataset`
    if isinstance(datasets, list) and datasets:
        first_names, *other_names = map(get_class_names, datasets)
        return first_names if all(names == first_names for names in other_names) else None
    feature_key = _find_label_feature(source)
    names = source.features[feature_key].names if feature_key else getattr(source, "classes", None)
    if not isinstance(names, list | tuple | np.ndarray):
        return None
    return [", ".join(name) if isinstance(name, tuple) else str(name) for name in names]
