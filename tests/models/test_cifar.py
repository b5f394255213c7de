"""The CIFAR-10 networks: their authors' weights, and other depths against Linen references."""

import jax
import numpy as np
import pytest
from flax import serialization

from tests.helpers import compute_relative_error, make_random_images
from tests.models.linen_reference import UvaNetwork, sample_variables
from uapjax import load_model

PUBLISHED_ACCURACIES = {
    "resnet20.th": 91.7,
    "resnet32.th": 92.6,
    "resnet56.th": 93.4,
    "ResNet.ckpt": 91.0,
    "PreActResNet.ckpt": 90.7,
    "DenseNet.ckpt": 90.4,
    "GoogleNet.ckpt": 89.1,
}


@pytest.mark.parametrize("name", PUBLISHED_ACCURACIES)
def test_published_checkpoint_reaches_published_accuracy(real_data, include_large_models, name):
    if name in ("resnet32.th", "resnet56.th") and not include_large_models:
        pytest.skip("deeper variant of resnet20.th: set UAPJAX_TEST_HUB=all")
    if name.endswith(".th"):
        pytest.importorskip("torch")
    path = real_data / "cifar10/weights" / name
    if not path.exists():
        pytest.skip(f"requires {path}")
    classifier = load_model(path)
    test_set = np.load(real_data / "cifar10/test.npz")
    image_count = 5000 if include_large_models else 200
    tolerance = 1 if include_large_models else 5  # 2.5 standard errors, in percentage points
    batches = test_set["images"][:image_count].reshape(-1, 100, 32, 32, 3)
    predictions = np.concatenate([classifier(batch).argmax(1) for batch in batches])
    accuracy = 100 * np.mean(predictions == test_set["labels"][:image_count])
    print(f"{name}: {accuracy:.1f}%")
    assert accuracy == pytest.approx(PUBLISHED_ACCURACIES[name], abs=tolerance)
    assert classifier.class_names[:2] == ("airplane", "automobile")


@pytest.mark.parametrize(
    ("architecture", "min_folded_norms"),
    [("resnet", 5), ("preactresnet", 2), ("densenet", 3), ("googlenet", 13)],
)
def test_uva_network_of_other_depth_matches_linen(tmp_path, architecture, min_folded_norms):
    network = UvaNetwork(architecture)
    images = make_random_images(2, (32, 32, 3))
    variables = sample_variables(network, images)
    (tmp_path / "weights").write_bytes(serialization.to_bytes(variables))
    classifier = load_model(tmp_path / "weights")
    normalized_images = (images - [0.4914, 0.4822, 0.4465]) / [0.2470, 0.2435, 0.2616]
    expected = jax.jit(network.apply)(variables, normalized_images)
    assert compute_relative_error(classifier(images), expected) < 1e-5
    assert classifier.class_names is None
    signature = jax.eval_shape(classifier.prepare).prepared.signature
    assert sum("mul" in layer[1:] for layer in signature) >= min_folded_norms
