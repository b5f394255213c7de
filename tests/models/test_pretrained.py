"""Pretrained weights on ImageNet images, against the framework that they come from."""

import re

import numpy as np
import pytest

import uapjax
from tests.models.reference import LARGE_NETWORK_GRADIENT_TOLERANCE, assert_matches, make_reference

pytestmark = pytest.mark.xdist_group("large")
LARGE_MODELS = [
    "timm/resnet50.a1_in1k",
    "timm/resnet50.tv_in1k",
    "timm/vgg16.tv_in1k",
    "timm/inception_v3.tv_in1k",
    "google/vit-base-patch16-224",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "microsoft/resnet-50",
]


def load_timm_reference(directory):
    """Return the reference model, and its preprocessing without the normalization."""
    timm = pytest.importorskip("timm")
    module = timm.create_model(f"local-dir:{directory}", pretrained=True)
    config = timm.data.resolve_data_config(model=module)
    transform = timm.data.create_transform(**config | {"mean": (0,), "std": (1,)})

    def preprocess(image):
        return transform(image).numpy()

    return make_reference(module, config["mean"], config["std"]), preprocess


def load_transformers_reference(directory):
    """Return the reference model, and its preprocessing without the normalization."""
    transformers = pytest.importorskip("transformers")
    processor = transformers.AutoImageProcessor.from_pretrained(directory, backend="pil")
    module = transformers.AutoModelForImageClassification.from_pretrained(directory)

    def preprocess(image):
        return processor(image, do_normalize=False, return_tensors="np")["pixel_values"][0]

    return make_reference(module, processor.image_mean, processor.image_std), preprocess


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", *LARGE_MODELS])
def test_hub_model_matches_source_framework(hub, real_data, include_large_models, name):
    if name in LARGE_MODELS and not include_large_models:
        pytest.skip("large model: set UAPJAX_TEST_HUB=all")
    directory = hub(name)
    load_reference = load_timm_reference if name.startswith("timm") else load_transformers_reference
    reference, preprocess = load_reference(directory)
    classifier = uapjax.load_model(directory)
    source = uapjax.load_data(real_data / "imagenet/test")
    reader = uapjax.Reader(source, classifier).subset(8)

    images = reader.pixels(slice(None)) / np.float32(255)
    expected_images = np.stack(
        [preprocess(source[index].convert("RGB")) for index in reader.indices]
    )
    np.testing.assert_allclose(images, expected_images.transpose(0, 2, 3, 1), atol=1e-6)

    tolerance = LARGE_NETWORK_GRADIENT_TOLERANCE if re.search("50|vgg|inception", name) else 1e-3
    assert_matches(classifier, reference, images[:3], tolerance)

    torch = pytest.importorskip("torch")
    expected_labels = reference(torch.tensor(expected_images)).argmax(1).numpy()
    result = uapjax.evaluate(classifier, reader, np.zeros_like(images[0]), controls=False)
    # The dataset has one image for each class, so an image's index is its true label.
    assert result.clean_accuracy == np.mean(expected_labels == reader.indices) > 0.5


@pytest.mark.usefixtures("require_large_models")
def test_dinov2_loads_as_encoder_that_matches_transformers(hub, real_data):
    transformers = pytest.importorskip("transformers")
    directory = hub("facebook/dinov2-small")
    encoder = uapjax.load_model(directory)
    assert isinstance(encoder, uapjax.Encoder)
    assert encoder.preprocessing == uapjax.Preprocessing(256, "bicubic")
    reference = make_reference(transformers.AutoModel.from_pretrained(directory))
    source = uapjax.load_data(real_data / "imagenet/test")
    images = uapjax.Reader(source, encoder).subset(2).pixels(slice(None)) / np.float32(255)
    assert_matches(encoder, lambda pixels: reference(pixels).pooler_output, images)


def test_default_attack_fools_resnet18_on_held_out_images(hub, real_data):
    classifier = uapjax.load_model(hub("timm/resnet18.a1_in1k"))
    fit_reader = uapjax.Reader(uapjax.load_data(real_data / "imagenet/fit"), classifier)
    test_reader = uapjax.Reader(uapjax.load_data(real_data / "imagenet/test"), classifier)
    attack = uapjax.ProjectedNoise(uapjax.Ball("linf", 10 / 255), gradients=160)
    perturbation = uapjax.craft(classifier, fit_reader.subset(96), attack)
    result = uapjax.evaluate(classifier, test_reader.subset(48), perturbation, controls=False)
    assert result.fooling_rate > 0.7
