"""The parts of `ProjectedNoise`, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.helpers import (
    make_affine_model,
    make_random_affine_model,
    make_random_images,
    make_two_class_model,
    make_two_pixel_images,
)
from uapjax import (
    Attack,
    Ball,
    Batch,
    InputError,
    Parameterization,
    Patch,
    ProjectedNoise,
    fit,
    losses,
    presets,
)
from uapjax.attacks.noise.estimators import Estimate, NearestFirst
from uapjax.attacks.noise.objective import Objective

BALL = Ball("linf", 0.2)
ZERO = jnp.zeros((1, 2, 1))


def make_batch(images):
    image_count = len(images)
    return Batch(
        jnp.asarray(images),
        jnp.zeros(image_count, int),
        jnp.ones(image_count, bool),
        jnp.arange(image_count),
    )


@pytest.mark.parametrize(("smoothing", "slope"), [(None, 0), (1.0, 0.5), (0.5, 0.25), (0.0, 0)])
def test_smoothed_clip_slope_on_black_pixel_matches_closed_form(smoothing, slope):
    """The margin of model A is 3·x₁ + 4·x₂ - 4.5, and x₁ + v₁ = -0.1 is clipped."""
    objective = Objective(make_two_class_model(), BALL, ("margin",), smoothing=smoothing)
    gradient, _ = objective.gradient(ZERO - 0.1, make_batch(make_two_pixel_images((0, 0.5))))
    np.testing.assert_allclose(gradient.ravel(), [-3 * slope, -4], atol=2e-3)


def test_nearest_first_differentiates_images_nearest_boundary():
    images = make_two_pixel_images(
        (0.1, 0.1), (0.6, 0.6), (0.9, 0.9), (0.7, 0.7), (0.3, 0.3), (1, 1)
    )
    objective = Objective(make_two_class_model(), BALL, ("smooth",), clip=False)
    actual = NearestFirst().estimate(jax.random.key(0), objective, ZERO, make_batch(images), 2)
    expected, _ = objective.gradient(ZERO, make_batch(images[[1, 3]]))
    np.testing.assert_allclose(actual.gradient, expected, rtol=1e-6)
    assert (actual.gradients, actual.fooling_rate) == (2, 0.5)


@pytest.mark.parametrize("masked", [[], [-np.inf]])
def test_lead_is_mean_of_log_odds_and_mean_logit_gap(masked):
    logits = jnp.array([[1.0, 2.0, 6.0, *masked]])
    label = jnp.array([0])
    expected = (np.logaddexp(2, 6) + 3) / 2 - 1
    np.testing.assert_allclose(losses.lead(logits, label), [expected], rtol=1e-6)
    assert np.isfinite(jax.grad(lambda z: losses.lead(z, label).sum())(logits)).all()


TILED = 2 * [(32, "blend")]


@pytest.mark.parametrize(
    ("side", "overrides", "expected"),
    [
        (128, {}, (5000, 8, 5, [*TILED, (0, "cosine")])),
        (128, {"gradients": 400}, (400, 4, 1, [*TILED, (0, "cosine")])),
        (128, {"gradients": 400, "batch_size": 50, "tile": 0}, (400, 50, 1, [(0, "cosine")])),
        (128, {"gradients": 400, "tile": 8, "loss": "lead"}, (400, 4, 1, 2 * [(8, "lead")])),
        (128, {"gradients": 8000, "target": 1}, (8000, 16, 1, [(0, "lead")])),
        (128, {"ball": Patch(8), "target": 1}, (5000, 8, 5, [(0, "lead")])),
        (28, {}, (20_000, 4, 10, [(0, "smooth")])),
        (28, {"gradients": 160_000}, (160_000, 32, 10, [(0, "smooth")])),
    ],
)
def test_defaults_depend_on_task_and_budget(side, overrides, expected):
    if "gradients" not in overrides and jax.default_backend() != "cpu":
        pytest.skip("an accelerator has larger budgets")
    model = make_random_affine_model(shape=(side, side, 1))
    actual = ProjectedNoise(**{"ball": BALL} | overrides).with_defaults(model, 1000)
    recipes = [(recipe.tile, recipe.loss) for recipe in actual.assemble(model).attack.recipes]
    assert (actual.gradients, actual.batch_size, actual.trials, recipes) == expected


def test_trial_score_of_patch_ranks_by_loss_when_rate_is_zero():
    attack = ProjectedNoise(Patch(8), target=1)
    scores = [attack.trial_score(Estimate(ZERO, loss, 0.0, 4)) for loss in (6.0, 2.0, -3.0)]
    assert 0 <= scores[0] < scores[1] < scores[2]


def test_target_reduces_default_learning_rate_except_in_preset():
    model = make_random_affine_model(shape=(128, 128, 1))
    steps = [
        make_attack(BALL, target=1).assemble(model).attack.recipes[0].learning_rate
        for make_attack in (ProjectedNoise, presets.spgd)
    ]
    assert steps == pytest.approx([0.4 * 0.2, 0.1 * 0.2])


class RowsPlusColumns(Parameterization):
    """Its parameters are a pytree, and it keeps the default projection."""

    def encode(self, delta):
        rows = delta.mean(axis=1, keepdims=True)
        return {"rows": rows, "columns": (delta - rows).mean(axis=0, keepdims=True)}

    def decode(self, params, shape):
        return params["rows"] + params["columns"]


def test_custom_parameterization_follows_pulled_back_gradient():
    """Every gradient is a multiple of the weights, so every step has the same direction."""
    weights = np.random.default_rng(0).normal(size=(4, 4, 1))
    model = make_affine_model(np.c_[np.zeros(16), weights.ravel()], [20, 0], (4, 4, 1))
    attack = ProjectedNoise(
        Ball("l2", 0.1), optax.sgd, "log_odds", gradients=80, tile=RowsPlusColumns(), trials=2
    )
    delta = fit(jax.random.key(0), model, make_random_images(8), attack).delta
    expected = weights.sum(axis=1, keepdims=True) + weights.sum(axis=0, keepdims=True)
    np.testing.assert_allclose(delta, 0.1 * expected / np.linalg.norm(expected), atol=1e-5)


def test_custom_augmentation_matches_augmented_data():
    """With a target and this loss, the clean logits play no part."""
    attack = ProjectedNoise(BALL, loss="cross_entropy", target=1, gradients=40)
    images = make_random_images(8)
    augmented_attack = attack.replace(augment=lambda key, image: image[::-1])
    actual = fit(jax.random.key(0), make_random_affine_model(), images, augmented_attack)
    expected = fit(jax.random.key(0), make_random_affine_model(), images[:, ::-1], attack)
    np.testing.assert_allclose(actual.history["loss"], expected.history["loss"], atol=1e-6)


class Fourier(Parameterization):
    def encode(self, delta):
        return jnp.fft.fft2(delta, axes=(0, 1), norm="ortho")

    def decode(self, params, shape):
        return jnp.fft.ifft2(params, axes=(0, 1), norm="ortho").real


def test_unitary_complex_parameterization_matches_pixels_under_sgd():
    attack = ProjectedNoise(Ball("l2", 0.5), optax.sgd, gradients=40)
    inputs = jax.random.key(0), make_random_affine_model(), make_random_images(8)
    actual = fit(*inputs, attack.replace(tile=Fourier())).delta
    np.testing.assert_allclose(actual, fit(*inputs, attack).delta, atol=1e-5)


class TwoDimensionalState(Attack):
    def init(self, key, classifier):
        return jnp.zeros(classifier.input_shape[:2])


@pytest.mark.parametrize(
    ("make_attack", "message"),
    [
        (lambda: ProjectedNoise(BALL, tile=Fourier), "an instance of a subclass"),
        (lambda: ProjectedNoise(BALL, estimator=NearestFirst), "must be an instance"),
        (lambda: ProjectedNoise(BALL, tile=Parameterization()), "must define encode"),
        (lambda: ProjectedNoise(BALL, loss=lambda logits, labels: None), "loss must return"),
        (lambda: Attack(BALL), "must define init"),
        (lambda: TwoDimensionalState(BALL), r"\(H, W, C\) array, not \(4, 4\)"),
    ],
)
def test_invalid_part_raises_specific_message(make_attack, message):
    with pytest.raises(InputError, match=message):
        fit(jax.random.key(0), make_random_affine_model(), make_random_images(8), make_attack())
