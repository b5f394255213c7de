"""The published recipes: their losses against NumPy, and their scaling to a budget."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import uapjax
from tests.helpers import make_random_affine_model, make_random_images
from uapjax import Ball, InputError, presets
from uapjax.attacks.noise.objective import Objective
from uapjax.attacks.published import losses
from uapjax.attacks.published.maximin import DynamicMaximin
from uapjax.backend.activations import Activations

BALL = Ball("linf", 0.2)
IMAGE_PRESETS = ["classic", "spgd", "sga", "df_uap", "cosine_uap", "fg_uap", "dm_uap", "tsc_uap"]
DATA_FREE_PRESETS = ["gd_uap", "trm_uap", "psp_uap"]
RNG = np.random.default_rng(0)
WEIGHTS = np.float32(RNG.normal(size=(3, 3, 1, 4))), np.float32(RNG.normal(size=(64, 5)))


def convolve(kernel, images):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(images - 0.5, kernel, (1, 1), "SAME", None, None, layout)


def apply_network(weights, images):
    return jnp.tanh(convolve(weights[0], images)).reshape(len(images), -1) @ weights[1]


NETWORK = uapjax.Classifier.from_function(apply_network, WEIGHTS, (4, 4, 1))


def test_activations_are_convolution_outputs_and_last_layer_inputs():
    images = make_random_images(3)
    expected = np.reshape(convolve(WEIGHTS[0], images), (3, -1))
    actual = NETWORK.prepare().activations(images)
    np.testing.assert_allclose(actual.convolutions, [expected], atol=1e-5)
    np.testing.assert_allclose(actual.embeddings, np.tanh(expected), atol=1e-5)
    ensemble = uapjax.ensemble([NETWORK, make_random_affine_model()])
    assert ensemble.activations(images).embeddings.shape == (3, 64 + 16)


def test_activation_losses_match_formulas():
    layers = [np.float32([[3, -4]]), np.float32([[-1, 2]])]
    activations = Activations(layers, layers[0])
    logits = jnp.array([[1.0, 0.0]])
    assert losses.gd_uap_energy(logits, 0, activations) == pytest.approx(np.log(12.5 * 2.5))
    assert losses.trm_uap_ratio(logits, 0, activations, 1, 0.5, 2) == pytest.approx(
        np.log(4.5 * 2) - 2 * np.log(2)
    )
    divergence = np.tanh(0.5)  # the KL divergence between softmax([1, 0]) and its reverse
    assert losses.psp_uap_energy(logits, 0, activations, logits[:, ::-1], 0.5, 1) == pytest.approx(
        np.log(12.5) / divergence, rel=1e-5
    )


def test_df_uap_targeted_margin_differentiates_only_target():
    gradient = jax.grad(lambda z: losses.df_uap_targeted_margin(z, jnp.array([2])).sum())
    assert gradient(jnp.array([[3.0, 1.0, 0.0]])).tolist() == [[0, 0, -1]]
    assert not gradient(jnp.array([[3.0, 1.0, 14.0]])).any()


def test_dynamic_maximin_lowers_cross_entropy_and_counts_inner_gradients():
    batch = uapjax.Batch.of(NETWORK, make_random_images(8))
    objective = Objective(NETWORK, BALL, ("cross_entropy",))
    estimate = jax.jit(
        lambda progress: DynamicMaximin(2, 0.5, 0.02).estimate(
            jax.random.key(0), objective.replace(progress=progress), jnp.zeros((4, 4, 1)), batch, 8
        )
    )
    expected, _ = objective.gradient(jnp.zeros((4, 4, 1)), batch)
    np.testing.assert_allclose(estimate(0.0).gradient, expected, atol=1e-5)
    assert estimate(0.0).loss < estimate(1.0).loss < 0  # the objective is minus the cross-entropy
    assert estimate(1.0).gradients == 5 * 8


@pytest.mark.parametrize("name", IMAGE_PRESETS + DATA_FREE_PRESETS)
def test_preset_under_budget_keeps_its_steps_and_is_effective(name):
    images = make_random_images(260)
    result = uapjax.craft(NETWORK, images[:60], getattr(presets, name)(BALL, gradients=3200))
    assert result.meta["gradients"] <= 3200 and result.meta["steps"] >= 200
    assert result.linf <= 0.2 + 1e-6
    if name == "gd_uap":  # it raises the activations, which does not fool so shallow a network
        losses_by_half = result.history["loss"].reshape(2, -1).mean(axis=1)
        assert losses_by_half[1] < losses_by_half[0]
    else:
        evaluation = uapjax.evaluate(NETWORK, images[60:], result)
        assert evaluation.fooling_rate > evaluation.random_fooling_rate


@pytest.mark.parametrize("name", IMAGE_PRESETS[1:] + DATA_FREE_PRESETS)
def test_preset_at_published_budget_or_with_batch_size_is_not_scaled(name):
    preset = getattr(presets, name)
    published = preset(BALL)
    assert preset(BALL, gradients=published.gradients) == published
    changes = {"gradients": 1000, "batch_size": 8}
    assert preset(BALL, **changes) == published.replace(**changes)


@pytest.mark.parametrize("name", ["cosine_uap", *DATA_FREE_PRESETS])
def test_preset_without_targeted_form_rejects_target(name):
    with pytest.raises(InputError, match="takes no target"):
        getattr(presets, name)(BALL, target=1)
