"""Reduced precision affects only the passes that it is set for, and with a bounded error."""

import jax
import numpy as np
import pytest
from flax import nnx

import uapjax
from tests.helpers import (
    WIDE_SHAPE,
    WideNet,
    compute_relative_error,
    make_random_affine_model,
    make_random_images,
)
from uapjax.backend.cpu import convolution
from uapjax.backend.layers import Geometry
from uapjax.backend.precision import PRECISIONS
from uapjax.run import inference

IMAGES = make_random_images(6, WIDE_SHAPE)


@pytest.fixture(scope="module")
def model():
    return uapjax.Classifier.from_nnx(WideNet(nnx.Rngs(0)), WIDE_SHAPE)


@jax.jit
def compute_logits_and_gradient(model, images):
    return model(images), jax.grad(lambda x: model(x)[:, 1].sum())(images)


def compute_errors(model, precision, images=IMAGES):
    """Return the relative errors of the logits and of the input gradient at `precision`."""
    actual = compute_logits_and_gradient(model.prepare(precision), images)
    expected = compute_logits_and_gradient(model, images)
    return list(map(compute_relative_error, actual, expected))


def test_prepare_rounds_only_the_passes_that_precision_selects(model):
    assert max(compute_errors(model, "float32")) < 1e-5
    logit_error, gradient_error = compute_errors(model, "mixed")
    assert logit_error < 1e-5 < gradient_error < 0.05
    assert all(1e-5 < error < 0.05 for error in compute_errors(model, "fast"))


@pytest.mark.parametrize(
    ("has_bfloat16", "expected_dtype"), [(True, "bfloat16"), (False, "float32")]
)
def test_prepare_kernel_uses_bfloat16_only_with_cpu_support(
    has_bfloat16, expected_dtype, monkeypatch
):
    monkeypatch.setattr(convolution, "cpu_has_bfloat16", lambda: has_bfloat16)
    kernel = np.ones((1, 1, 64, 64), np.float32)
    geometry = Geometry((4, 4), kernel.shape)
    kernels = convolution.prepare_kernel(kernel, geometry, False, PRECISIONS["fast"])
    assert {leaf.dtype.name for leaf in jax.tree.leaves(kernels)} == {expected_dtype}


def test_fast_precision_without_wide_layers_matches_float32():
    model = make_random_affine_model(shape=(8, 8, 3), classes=100)
    assert max(compute_errors(model, "fast", make_random_images(2, (8, 8, 3)))) < 1e-6


def test_deepfool_in_mixed_precision_matches_float32_norms_and_changes_predictions(model):
    mixed = uapjax.minimal_perturbations(model, IMAGES, precision="mixed").perturbation
    exact = uapjax.minimal_perturbations(model, IMAGES, precision="float32").perturbation
    mixed_norms = np.linalg.norm(mixed.reshape(6, -1), axis=1)
    exact_norms = np.linalg.norm(exact.reshape(6, -1), axis=1)
    np.testing.assert_allclose(mixed_norms, exact_norms, rtol=0.01)
    assert not np.array_equal(mixed_norms, exact_norms)
    assert (model(IMAGES + mixed).argmax(1) != model(IMAGES).argmax(1)).all()
    assert compute_relative_error(uapjax.deepfool(model, IMAGES[3]).perturbation, mixed[3]) < 0.01


def test_craft_uses_and_records_the_precision(model):
    attack = uapjax.ProjectedNoise(uapjax.Ball("l2", 1), gradients=8)
    fast = uapjax.craft(model, IMAGES, attack.replace(precision="fast"))
    exact = uapjax.craft(model, IMAGES, attack.replace(precision="float32"))
    assert fast.meta["precision"] == "fast"
    assert exact.meta["precision"] == "float32"
    assert not np.array_equal(fast.delta, exact.delta)


def test_inference_with_a_fast_classifier_runs_in_float32(model):
    replicated_model = inference.replicate_classifier(model.prepare("fast"), "float32")
    assert compute_relative_error(replicated_model(IMAGES), model(IMAGES)) < 1e-5


def test_deepfool_rejects_fast_precision(model):
    with pytest.raises(uapjax.InputError, match="mixed"):
        uapjax.deepfool(model, IMAGES[0], precision="fast")
