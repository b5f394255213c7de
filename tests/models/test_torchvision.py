"""The built-in architectures against torchvision's, with seeded weights."""

import pytest

from tests.helpers import make_random_images
from tests.models.reference import (
    LARGE_NETWORK_GRADIENT_TOLERANCE,
    assert_matches,
    assert_outputs_match,
    make_reference,
    randomize_weights,
    save_safetensors,
)
from uapjax import load_model

torch = pytest.importorskip("torch")
models = pytest.importorskip("torchvision.models")


@pytest.mark.parametrize(
    ("name", "options", "architecture", "image_size"),
    [
        ("resnet152", {}, "resnet", 64),
        ("resnext50_32x4d", {"num_classes": 7}, "resnet", 64),
        ("vgg19", {"init_weights": False}, "vgg", 224),
        ("alexnet", {}, "alexnet", 224),
        ("googlenet", {"transform_input": True, "init_weights": False}, "googlenet", 64),
    ],
)
def test_builtin_architecture_matches_torchvision(
    tmp_path, include_large_models, name, options, architecture, image_size
):
    if name in ("resnet152", "vgg19") and not include_large_models:
        pytest.skip("large model: set UAPJAX_TEST_HUB=all")
    module = randomize_weights(getattr(models, name)(**options))
    reference = make_reference(module)
    wrapped_module = torch.nn.DataParallel(module, [])
    if name == "alexnet":  # PyTorch's ImageNet example wraps only `features`
        wrapped_module = torch.nn.ModuleDict(dict(module.named_children()))
        wrapped_module["features"] = torch.nn.DataParallel(module.features, [])
    path = save_safetensors(wrapped_module, tmp_path / "weights.safetensors")
    classifier = load_model(path)
    path.unlink()
    assert classifier.architecture == architecture
    classifier = classifier.replace(input_shape=(image_size, image_size, 3))
    images = make_random_images(2, classifier.input_shape)
    if include_large_models:
        tolerance = 1e-3 if name == "alexnet" else LARGE_NETWORK_GRADIENT_TOLERANCE
        assert_matches(classifier, reference, images, tolerance)
    else:
        assert_outputs_match(classifier.replace(cpu_rewrite=False), reference, images)
