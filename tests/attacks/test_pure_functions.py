"""Warm starts, the pure fooling rate, stacks of results, and targeted DeepFool."""

import jax
import numpy as np
import pytest

import uapjax
from tests.helpers import make_random_affine_model, make_random_images, make_three_class_model
from uapjax import Ball, InputError, Patch, ProjectedNoise, compute_fooling_rate, evaluate, fit

MODEL = make_random_affine_model()
IMAGES = make_random_images(40)
BALL = Ball("linf", 0.1)
KEY = jax.random.key(0)
DELTA = np.asarray(BALL.sample(KEY, (4, 4, 1)))


class Identity(uapjax.Attack):
    def init(self, key, classifier):
        return np.zeros(classifier.input_shape, np.float32)

    def step(self, key, delta, classifier, batch):
        return delta, {}


def test_compute_fooling_rate_and_evaluate_agree_on_vmapped_fit():
    attack = ProjectedNoise(BALL, gradients=8)
    results = jax.vmap(lambda key: fit(key, MODEL, IMAGES, attack))(jax.random.split(KEY, 3))
    clean_labels = MODEL(IMAGES).argmax(axis=1)
    expected = [np.mean(MODEL(IMAGES + v).argmax(axis=1) != clean_labels) for v in results.delta]
    rates = jax.jit(jax.vmap(compute_fooling_rate, (None, None, 0)))(MODEL, IMAGES, results.delta)
    np.testing.assert_allclose(rates, expected)
    for stack in (results, results.delta):
        actual = [evaluation.fooling_rate for evaluation in evaluate(MODEL, IMAGES, stack)]
        np.testing.assert_allclose(actual, expected)


def test_compute_fooling_rate_of_patch_equals_evaluate():
    patch = uapjax.Perturbation(np.ones((2, 2, 1), np.float32), Patch(2))
    expected = evaluate(MODEL, IMAGES, patch).fooling_rate
    assert compute_fooling_rate(MODEL, IMAGES, patch) == pytest.approx(expected)


@pytest.mark.parametrize(
    "attack",
    [
        Identity(BALL),
        ProjectedNoise(BALL, learning_rate=0.0),
        uapjax.FastUniversalDeepFool(BALL, visits=4, longest_step=0.0),
        uapjax.UniversalDeepFool(BALL, max_passes=1, max_steps=0),
    ],
    ids=lambda attack: type(attack).__name__,
)
def test_warm_start_without_movement_returns_projected_initial_delta(attack):
    np.testing.assert_allclose(
        fit(KEY, MODEL, IMAGES, attack, initial_delta=2 * DELTA).delta, DELTA
    )


def test_craft_with_warm_start_equals_fit_and_has_own_identity(tmp_path):
    attack = ProjectedNoise(BALL, gradients=8)
    result = uapjax.craft(MODEL, IMAGES, attack, initial_delta=DELTA, out=tmp_path)
    expected = fit(KEY, MODEL, IMAGES, attack, initial_delta=DELTA).delta
    np.testing.assert_allclose(result.delta, expected, atol=1e-6)
    with pytest.raises(InputError, match="initial"):
        uapjax.craft(MODEL, IMAGES, attack, initial_delta=-DELTA, out=tmp_path)


@pytest.mark.parametrize("delta", [DELTA[:2], 255 * DELTA, np.nan * DELTA])
def test_invalid_initial_delta_raises(delta):
    with pytest.raises(InputError, match="initial_delta"):
        fit(KEY, MODEL, IMAGES, ProjectedNoise(BALL), initial_delta=delta)


def test_targeted_deepfool_reaches_each_boundary_by_shortest_step():
    solve = jax.vmap(
        lambda target: uapjax.deepfool(
            make_three_class_model(), np.full((1, 2, 1), 0.5, np.float32), target=target
        )
    )
    results = solve(np.arange(3))
    assert results.success.all() and results.label.tolist() == [0, 1, 2]
    expected = 1.02 * np.array([[0, 0], [0.3, 0], [0, 0.1]])
    np.testing.assert_allclose(results.perturbation.reshape(3, 2), expected, atol=1e-3)


def test_targeted_deepfool_on_lenet_reaches_target(lenet, digits):
    images = digits[1][::100]
    results = jax.vmap(lambda image: uapjax.deepfool(lenet, image, target=3))(images)
    assert results.success.all()
    assert (lenet(images / np.float32(255) + results.perturbation).argmax(axis=1) == 3).all()
