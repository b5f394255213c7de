"""How the default attack adapts to a model, and what a loss can see."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.spatial import distance

import uapjax
from tests.helpers import (
    apply_affine,
    make_affine_model,
    make_random_affine_model,
    make_random_images,
)
from uapjax import Ball, Batch, InputError, Patch, ProjectedNoise, craft, fit, losses
from uapjax.attacks.views import random_view

KEY = jax.random.key(0)
BALL = Ball("l2", 0.3)
SMALL = (6, 6, 1)
LARGE = (128, 128, 1)
IMAGES = make_random_images(20, SMALL)


@pytest.mark.parametrize(
    ("attack", "shape"),
    [
        (ProjectedNoise(BALL), SMALL),
        (ProjectedNoise(BALL), LARGE),
        (ProjectedNoise(BALL, target=1), LARGE),
        (ProjectedNoise(Patch(2), target=1), SMALL),
        (uapjax.DataFree(BALL), SMALL),
    ],
    ids=["small", "large", "targeted", "patch", "data-free"],
)
def test_default_result_is_independent_of_logit_scale_and_shift(attack, shape):
    """SGD's steps are proportional to the gradient, so any dependence on the scale would show."""
    attack = attack.replace(optimizer=optax.sgd, gradients=96, trials=2)
    model = make_random_affine_model(0, shape)
    weights, bias = model.params
    images = make_random_images(20, shape)
    expected = fit(KEY, model, images, attack).delta
    for scale in (2.0**-10, 2.0**10):
        scaled_model = model.with_params((scale * weights, scale * (bias + 3)))
        actual = fit(KEY, scaled_model, images, attack).delta
        np.testing.assert_allclose(actual, expected, atol=1e-2 * np.abs(expected).max())


def make_pattern_detector(pattern):
    """Class 1 is predicted where the correlation with `pattern` is 70% of the best in the ball."""
    weights = np.c_[np.zeros(pattern.size), pattern.ravel()]
    threshold = 0.5 * pattern.sum() + 0.7 * 0.05 * pattern.size
    return make_affine_model(weights, [threshold, 0], LARGE)


def test_challenger_is_chosen_when_no_tile_fools_the_model():
    pattern = np.random.default_rng(0).choice([-1.0, 1.0], LARGE)
    model = make_pattern_detector(pattern)
    images = np.full((8, *LARGE), 0.5, np.float32)
    attack = ProjectedNoise(Ball("linf", 0.05), loss="log_odds", gradients=960, trials=2)
    perturbation = craft(model, images, attack)
    assert perturbation.meta["recipe"] == {"tile": 0, "loss": "log_odds", "max_amplification": 1}
    np.testing.assert_allclose(perturbation.delta, 0.05 * pattern, atol=1e-6)


def test_tile_is_kept_when_it_fools_more_noisy_images_than_the_challenger():
    """Every image has its own random gradient, and only their tile components are alike."""
    pattern = jnp.tile(np.random.default_rng(0).choice([-1.0, 1.0], (32, 32, 1)), (4, 4, 1))

    @jax.custom_jvp
    def correlate(images):
        return ((images - 0.5) * pattern).mean(axis=(1, 2, 3))

    @correlate.defjvp
    def differentiate(primals, tangents):
        (images,) = primals
        noisy_pattern = pattern + 20 * jnp.sin(1e5 * images)
        return correlate(images), (tangents[0] * noisy_pattern).mean(axis=(1, 2, 3))

    model = uapjax.Classifier.from_function(lambda _, x: correlate(x) - 0.02, None, LARGE)
    attack = ProjectedNoise(Ball("linf", 0.05), loss="log_odds", gradients=960, trials=2)
    perturbation = craft(model, make_random_images(64, LARGE), attack)
    assert perturbation.meta["recipe"]["tile"] == 32
    np.testing.assert_array_equal(perturbation.delta[:32], perturbation.delta[32:64])


def test_amplification_follows_success_rate_within_its_falling_limit():
    """Only images with a pixel above 0.5 + 3·radius are fooled. `loss` reveals the pixel."""
    model = make_affine_model([[0, 1]], [0.8, 0], (1, 1, 1))
    attack = ProjectedNoise(
        Ball("linf", 0.1),
        optax.sign_sgd,
        lambda logits, labels: logits[:, 1],
        gradients=100,
        step_fraction=1.0,
        max_amplification=5,
    )
    result = fit(KEY, model, np.full((1, 1, 1, 1), 0.5, np.float32), attack)
    actual = (-result.history["loss"][1:] - 0.5) / 0.1

    expected = []
    amplification = 2 * np.exp(0.2 * 0.9)
    for step in range(1, 100):
        amplification = np.clip(amplification, 1, 1 + 4 * max(1 - step / 50, 0))
        expected.append(amplification)
        amplification *= np.exp(0.2 * (0.9 - (amplification > 3 + 1e-5)))
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert result.delta.item() == pytest.approx(0.1)


def test_logit_cosine_is_minus_correlation_over_unmasked_classes():
    logits, clean_logits = np.random.default_rng(0).normal(size=(2, 1, 6))
    expected = distance.correlation(logits[0, 1:], clean_logits[0, 1:]) - 1
    logits[0, 0] = clean_logits[0, 0] = -np.inf
    value, gradient = jax.value_and_grad(
        lambda logits: losses.logit_cosine(logits, None, clean_logits).sum()
    )(jnp.asarray(logits))
    assert value == pytest.approx(expected, abs=1e-6)
    assert np.isfinite(gradient).all()


def test_loss_receives_clean_logits_and_features_of_each_image():
    def compute_distance(logits, labels, clean_logits, features, clean_features):
        feature_change = features["dense0"] - clean_features["dense0"]
        return jnp.square(logits - clean_logits).sum(1) + jnp.square(feature_change).sum(1)

    model = make_random_affine_model(0, SMALL)
    attack = ProjectedNoise(Patch(6), loss=compute_distance, gradients=20, batch_size=20)
    patch = attack.init(jax.random.fold_in(KEY, 0), model).delta
    expected = 2 * np.square(model(patch[None]) - model(IMAGES)).sum(axis=1).mean()
    for result in (craft(model, IMAGES, attack), fit(KEY, model, IMAGES, attack)):
        assert -result.history["loss"][0] == pytest.approx(expected, rel=1e-4)


def test_step_on_batch_without_outputs_matches_batch_with_them():
    model = make_random_affine_model(0, SMALL)
    attack = ProjectedNoise(BALL, optax.sgd, "cosine", gradients=40)
    state = attack.step(KEY, attack.init(KEY, model), model, Batch.of(model, IMAGES))[0]
    batch = Batch.of(model, IMAGES)
    expected = attack.step(KEY, state, model, batch)[0].delta
    actual = attack.step(KEY, state, model, batch.replace(outputs=None))[0].delta
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_craft_with_masked_class_fools_images():
    weights, bias = make_random_affine_model(0, SMALL).params
    model = uapjax.Classifier.from_function(
        apply_affine, (weights, bias.at[0].set(-jnp.inf)), SMALL
    )
    for loss in ("smooth", "cosine"):
        perturbation = craft(
            model, IMAGES, ProjectedNoise(Ball("l2", 1.0), loss=loss, gradients=200)
        )
        assert uapjax.evaluate(model, IMAGES, perturbation).fooling_rate >= 0.7


def test_random_view_with_strength_zero_only_moves_pixels():
    image = jnp.asarray(make_random_images(1, (40, 40, 1))[0])
    views = jax.vmap(random_view, (0, None, None))(jax.random.split(KEY, 8), image, 0.0)
    distances = np.abs(np.ravel(views[:, ::4, ::4])[:, None] - np.ravel(image))
    assert distances.min(axis=1).max() < 1e-6
    assert len({view.tobytes() for view in np.asarray(views)}) > 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"loss": "cosine", "target": 1}, "no target"), ({"max_amplification": 0.5}, "at least 1")],
)
def test_inconsistent_settings_raise(settings, message):
    with pytest.raises(InputError, match=message):
        ProjectedNoise(BALL, **settings)


def test_cosine_loss_without_augmentation_leaves_zero():
    """Its gradient at v = 0 is zero."""
    model = make_random_affine_model(0, SMALL)
    attack = ProjectedNoise(BALL, optax.sgd, "cosine", gradients=80, learning_rate=1.0)
    assert BALL.measure(fit(KEY, model, IMAGES, attack).delta) == pytest.approx(0.3, rel=0.01)
