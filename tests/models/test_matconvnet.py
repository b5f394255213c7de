"""Files in MatConvNet's layout with seeded weights, against a separate PyTorch forward pass."""

import numpy as np
import pytest
import scipy.io

from tests.helpers import make_random_images
from tests.models.reference import assert_matches
from uapjax import Preprocessing, load_model
from uapjax.core.classes import _load_imagenet_classes, match_names


def describe_conv(shape, stride=1, pad=0):
    return {"type": "conv", "shape": shape, "stride": stride, "pad": pad}


def describe_pool(pad=0):
    return {"type": "pool", "method": "max", "pool": [3, 3], "stride": [2, 2], "pad": pad}


RELU = {"type": "relu"}
LRN = {"type": "lrn", "param": [5, 2, 2e-3, 0.75]}
HEAD = [
    describe_conv((6, 6, 256, 64)),
    RELU,
    {"type": "dropout"},
    describe_conv((1, 1, 64, 64)),
    RELU,
    describe_conv((1, 1, 64, 2)),
    {"type": "softmax"},
]
CAFFENET = [
    describe_conv((11, 11, 3, 96), stride=[4, 4]),
    RELU,
    describe_pool(),
    LRN,
    describe_conv((5, 5, 48, 256), pad=[2] * 4),
    RELU,
    describe_pool(),
    LRN,
    describe_conv((3, 3, 256, 384), pad=1),
    RELU,
    describe_conv((3, 3, 192, 384), pad=1),
    RELU,
    describe_conv((3, 3, 192, 256), pad=1),
    RELU,
    describe_pool(),
]
VGG_F = [
    describe_conv((11, 11, 3, 64), stride=4),
    RELU,
    LRN | {"type": "normalize"},
    describe_pool(pad=[0, 1, 0, 1]),
    describe_conv((5, 5, 64, 256), pad=2),
    RELU,
    LRN,
    describe_pool(),
    *[describe_conv((3, 3, 256, 256), pad=1), RELU] * 3,
    describe_pool(),
]


def run_torch_reference(layers, mean, x):
    import torch
    from torch.nn import functional

    x = x * 255 - torch.tensor(mean).permute(2, 0, 1)
    for layer in layers:
        top, bottom, left, right = np.broadcast_to(layer.get("pad", 0), 4).tolist()
        if layer["type"] == "conv":
            kernel = torch.tensor(layer["filters"])
            x = functional.conv2d(
                functional.pad(x, (left, right, top, bottom)),
                kernel.permute(3, 2, 0, 1),
                torch.tensor(layer["biases"])[:, 0],
                layer["stride"],
                groups=x.shape[1] // kernel.shape[2],
            )
        elif layer["type"] == "pool":
            x = functional.pad(x, (left, right, top, bottom), value=-np.inf)
            x = functional.max_pool2d(x, 3, 2)
        elif layer["type"] == "relu":
            x = x.relu()
        elif "param" in layer:
            size, kappa, alpha, beta = layer["param"]
            x = functional.local_response_norm(x, size, alpha * size, beta, kappa)
    return x.flatten(1)


def make_cell_array(items):
    cell_array = np.empty((1, len(items)), object)
    for index, item in enumerate(items):
        cell_array[0, index] = item
    return cell_array


def sample_weights(layer, random):
    """Return `layer` with seeded `filters` and `biases`, the old layout, in place of `shape`."""
    layer = dict(layer)
    if "shape" in layer:
        shape = layer.pop("shape")
        layer["filters"] = np.float32(random.normal(0, np.prod(shape[:3]) ** -0.5, shape))
        layer["biases"] = np.float32(random.normal(0, 0.1, (shape[3], 1)))
    return layer


def convert_to_new_layout(layer):
    layer = dict(layer)
    if "filters" in layer:
        layer["weights"] = make_cell_array([layer.pop("filters"), layer.pop("biases")])
    return layer


@pytest.mark.parametrize(
    ("body", "image_size", "is_old_layout"),
    [(CAFFENET, 227, False), (VGG_F, 224, True)],
    ids=["caffenet", "vgg-f"],
)
def test_matconvnet_file_matches_torch_reference(tmp_path, body, image_size, is_old_layout):
    pytest.importorskip("torch")
    random = np.random.default_rng(0)
    image_shape = (image_size, image_size, 3)
    layers = [sample_weights(layer, random) for layer in body + HEAD]
    mean = np.float32(random.uniform(100, 130, image_shape))
    meta = {
        "normalization": {
            "imageSize": [*image_shape, 10],
            "averageImage": mean,
            "border": [256 - image_size] * 2,
            "keepAspect": is_old_layout,
            "interpolation": "bicubic",
        },
        "classes": {"name": make_cell_array(["n01443537", "n01440764"])},
    }
    if is_old_layout:
        variables = {"layers": make_cell_array(layers)} | meta
    else:
        new_layers = [convert_to_new_layout(layer) for layer in layers]
        variables = {"layers": make_cell_array(new_layers), "meta": meta}
    scipy.io.savemat(tmp_path / "net.mat", variables)

    classifier = load_model(tmp_path / "net.mat")
    assert classifier.preprocessing == Preprocessing(256, "bicubic", squash=not is_old_layout)
    assert classifier.class_names[0].startswith("goldfish")
    images = make_random_images(3, image_shape)
    assert_matches(classifier, lambda x: run_torch_reference(layers, mean, x), images)


def load_minimal_network(directory, class_ids=("a", "b"), **normalization):
    """Save and load a network of global average pooling and one dense layer."""
    weights = [np.ones((1, 1, 3, len(class_ids))), np.zeros(len(class_ids))]
    layers = [
        {"type": "pool", "method": "avg", "pool": [224, 224]},
        {"type": "conv", "weights": make_cell_array(weights)},
    ]
    normalization |= {"imageSize": [224, 224, 3], "averageImage": [120, 110, 100]}
    meta = {"normalization": normalization, "classes": {"name": make_cell_array(class_ids)}}
    scipy.io.savemat(directory / "net.mat", {"layers": make_cell_array(layers), "meta": meta})
    return load_model(directory / "net.mat")


@pytest.mark.parametrize(
    ("normalization", "resize"),
    [
        ({"border": [0, 0], "cropSize": 1.0}, 256),
        ({"border": [0, 0], "cropSize": [0.875, 0.875]}, 256),
        ({"cropSize": 0.7}, 320),
        ({"border": [64, 64], "cropSize": 224 / 288}, 288),
    ],
)
def test_matconvnet_resize_follows_border_and_crop_size(tmp_path, normalization, resize):
    assert load_minimal_network(tmp_path, **normalization).preprocessing == Preprocessing(resize)


def test_matconvnet_with_reordered_classes_matches_wordnet_ids(tmp_path):
    """VGG-M and VGG-S reorder the classes, and two ImageNet classes are both named "crane"."""
    class_ids = list(_load_imagenet_classes())
    classifier = load_minimal_network(tmp_path, class_ids[::-1])
    indices = match_names(class_ids, classifier.class_names)
    np.testing.assert_array_equal(indices, np.arange(1000)[::-1])
