"""`fit`, and `init` and `step` in a caller's own loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import core as flax_core
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import uapjax
from tests.core.test_classifier import LinenWithDropout
from tests.helpers import (
    WIDE_SHAPE,
    WideNet,
    make_affine_model,
    make_random_affine_model,
    make_random_images,
    make_two_class_model,
    make_two_pixel_images,
    record_compilations,
)
from uapjax import (
    Ball,
    Batch,
    InputError,
    Plan,
    ProjectedNoise,
    UniversalDeepFool,
    craft,
    fit,
    with_restarts,
)
from uapjax.attacks.steps import shuffle_epoch

KEY = jax.random.key(0)
BALL = Ball("linf", 0.05)
IMAGES = make_random_images(29)


class SignAscent(uapjax.Attack):
    """It has a static integer field, and stops through `done`."""

    rows: int = 3
    step_size: float = 0.01

    def init(self, key, classifier):
        return 0.01 * jax.random.normal(key, classifier.input_shape, jnp.float32)

    def step(self, key, delta, classifier, batch):
        def loss(delta):
            logits = classifier(batch.images + delta)
            return batch.mean(uapjax.losses.cross_entropy(logits, batch.labels))

        value, gradient = jax.value_and_grad(loss)(delta)
        delta = delta.at[: self.rows].add(self.step_size * jnp.sign(gradient[: self.rows]))
        return delta, {"loss": value, "more": {"top": delta.max()}, "array": delta}

    def done(self, delta):
        return delta.max() > 0.045


ATTACKS = {
    "noise": ProjectedNoise(BALL, gradients=80, augment=True, trials=2),
    "sga": uapjax.presets.sga(BALL, gradients=400, batch_size=10),
    "deepfool": UniversalDeepFool(BALL, goal=0.45, max_passes=3),
    "fast-deepfool": uapjax.FastUniversalDeepFool(BALL, visits=40),
    "user": SignAscent(BALL),
    "restarts": with_restarts(uapjax.FastUniversalDeepFool(BALL, visits=40), 2),
}
parametrize_attacks = pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)


@parametrize_attacks
def test_fit_under_vmap_over_seeds_compiles_once_and_matches_craft(attack):
    model = make_random_affine_model()
    fit_seeds = jax.jit(jax.vmap(fit, (0, None, None, None)))
    keys, other_keys = jax.vmap(jax.random.key)(jnp.arange(16)).reshape(2, 8)
    fitted = fit_seeds(keys, model, IMAGES, attack)
    other_model = make_random_affine_model(1)
    with record_compilations() as compilations:
        fit_seeds(other_keys, other_model, IMAGES, attack.replace(ball=Ball("linf", 0.1)))
    assert not compilations and len({delta.tobytes() for delta in fitted.delta}) > 1
    for seed in range(8):
        expected = craft(model, IMAGES, attack, seed)
        step_count = int(fitted.steps[seed])
        np.testing.assert_allclose(fitted.delta[seed], expected.delta, atol=1e-5)
        assert set(expected.history) == set(fitted.history) and step_count == expected.meta["steps"]
        for name, values in fitted.history.items():
            np.testing.assert_allclose(values[seed, :step_count], expected.history[name], atol=1e-4)
            assert np.isnan(values[seed, step_count:]).all()


@pytest.mark.parametrize("cls", [ProjectedNoise, UniversalDeepFool])
def test_fit_under_vmap_over_radii_and_weights_matches_closed_form(cls):
    def run_attack(radius, shift):
        model = make_two_class_model().with_params(
            (jnp.float32([[0, 3], [0, 4]]), jnp.array([0, shift]))
        )
        return fit(
            KEY, model, make_two_pixel_images((0.5, 0.5)), cls(Ball("linf", radius))
        ).delta.ravel()

    deltas = jax.vmap(run_attack)(jnp.array([0.01, 0.02]), jnp.array([-4.5, -2.5]))
    np.testing.assert_allclose(deltas, [[0.01, 0.01], [-0.02, -0.02]], atol=1e-6)


@given(st.integers(1, 40), st.integers(1, 9), st.booleans(), st.integers(0, 2**32 - 1))
def test_epoch_order_contains_every_image_once(image_count, batch_size, sharded, seed):
    order = shuffle_epoch(
        np.uint32([0, seed]), 3, image_count, Plan(batch_size, 1, sharded=sharded)
    )
    assert sorted(order[order >= 0]) == list(range(image_count))
    assert not sharded or ((order % batch_size == np.arange(batch_size)) | (order < 0)).all()


def test_epoch_order_is_uniformly_distributed():
    first_pairs = [
        shuffle_epoch(np.uint32([0, seed]), epoch, 10, Plan(10, 1))[0, :2] @ [10, 1]
        for seed in range(100)
        for epoch in range(45)
    ]
    counts = np.unique(first_pairs, return_counts=True)[1]
    assert len(counts) == 90 and np.square(counts - 50).sum() / 50 < 135  # chi-squared, 99.9%


@pytest.mark.parametrize("steps", [250, 500, 1000, 2500])
@pytest.mark.parametrize("trials", [None, 4])
def test_step_in_scan_of_any_length_follows_changing_model(steps, trials):
    model = make_two_class_model()
    attack = ProjectedNoise(Ball("linf", 0.1), gradients=4000, trials=trials)
    batch = Batch.of(model, make_two_pixel_images((0.5, 0.5), (0.4, 0.4)))
    mirrored = model.with_params((np.float32([[0, -3], [0, -4]]), np.float32([0, 2])))

    def run_attack(state, model, length):
        def step(state, key):
            return attack.step(key, state, model, batch)

        return jax.lax.scan(step, state, jax.random.split(KEY, length))[0]

    state = run_attack(attack.init(KEY, model), model, steps)
    np.testing.assert_allclose(state.delta, 0.1, atol=1e-6)
    np.testing.assert_allclose(run_attack(state, mirrored, 400).delta, -0.1, atol=1e-6)


def test_training_step_keeps_batch_stats_of_frozen_dict():
    variables = flax_core.freeze(LinenWithDropout().init(KEY, IMAGES, False))
    model = uapjax.Classifier.from_linen(LinenWithDropout(), variables, (4, 4, 1))
    recipe = uapjax.Training()
    batch = Batch.of(model, IMAGES, np.zeros(29, int))
    state = recipe.init(KEY, model)
    losses = []
    for _ in range(200):
        state, info = jax.jit(uapjax.Training.step)(recipe, KEY, state, model, batch)
        losses.append(info["loss"])
    assert (np.diff(losses) < 0).all()
    assert jax.tree.all(
        jax.tree.map(np.array_equal, state.params["batch_stats"], variables["batch_stats"])
    )


def test_deepfool_result_has_zero_gradient():
    model = make_two_class_model()
    image = jnp.full((1, 2, 1), 0.5)

    def compute_logit(params, image):
        current = model.with_params(params)
        return current((image + uapjax.deepfool(current, image).perturbation)[None])[0, 1]

    (weights, _), pixels = jax.grad(compute_logit, (0, 1))(model.params, image)
    np.testing.assert_allclose(weights[:, 1], [0.6224, 0.6632], atol=1e-3)
    np.testing.assert_allclose(pixels.ravel(), [3, 4])


def test_custom_step_can_use_features_and_params(tmp_path):
    class Activations(uapjax.Attack):
        def init(self, key, classifier):
            return jnp.zeros(classifier.input_shape)

        def step(self, key, delta, classifier, batch):
            def compute_energy(delta):
                return jnp.square(classifier.features(batch.images + delta)["conv"]).mean()

            value, gradient = jax.value_and_grad(compute_energy)(delta)
            unrewritten_logits = classifier.apply(classifier.params, batch.images)
            error = jnp.abs(unrewritten_logits - classifier(batch.images)).max()
            return delta + 0.01 * jnp.sign(gradient), {"energy": value, "error": error}

    model = uapjax.Classifier.from_nnx(WideNet(nnx.Rngs(0)), WIDE_SHAPE)
    result = craft(model, make_random_images(4, WIDE_SHAPE), Activations(BALL), check=False)
    assert (np.diff(result.history["energy"]) > 0).all() and result.history["error"].max() < 1e-3
    assert result.meta["gradients"] is None


@parametrize_attacks
def test_craft_and_fit_with_x64_match_float32(attack):
    expected = craft(make_random_affine_model(), IMAGES, attack)
    with jax.enable_x64():
        model = make_random_affine_model()
        results = craft(model, IMAGES, attack), fit(KEY, model, IMAGES, attack)
    for result in results:
        assert result.delta.dtype == np.float32
        np.testing.assert_allclose(result.delta, expected.delta, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"screen": True, "refine": 1, "norm": "linf"}])
def test_minimal_perturbations_with_x64_match_float32(settings):
    expected = uapjax.minimal_perturbations(
        make_random_affine_model(), IMAGES, **settings
    ).perturbation
    with jax.enable_x64():
        result = uapjax.minimal_perturbations(
            make_random_affine_model(), IMAGES.astype(float), **settings
        )
    np.testing.assert_allclose(result.perturbation, expected, atol=1e-5)


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_universal_deepfool_update_fools_image_near_pixel_bound(norm):
    """This holds from any v, if [0, 1] contains a point of the other class."""
    random = np.random.default_rng(0)
    attack = UniversalDeepFool(Ball("l2", 100), inner_norm=norm)
    weights = np.float32(random.choice([-1, 1], (500, 2)) * random.uniform(0.3, 4, (500, 2)))
    images = np.float32(random.choice([0, 0.02, 0.5, 0.97, 1], (500, 1, 1, 2, 1)))
    deltas = np.float32(random.uniform(-0.3, 0.3, (500, 1, 2, 1)))
    thresholds = (weights * random.uniform(0.05, 0.95, (500, 2))).sum(axis=1)

    def is_fooled_after_step(weights, bias, image, delta):
        params = jnp.stack([weights * 0, weights], 1), jnp.stack([bias * 0, bias])
        model = make_affine_model(np.eye(2), [0, 0]).with_params(params)
        batch = Batch.of(model, image)
        state = attack.init(KEY, model)._replace(delta=delta)
        delta = attack.step(KEY, state, model, batch)[0].delta
        return model(uapjax.perturb(image, delta)).argmax() != batch.labels[0]

    assert jax.vmap(is_fooled_after_step)(weights, -np.float32(thresholds), images, deltas).all()


def test_custom_schedule_scales_every_step():
    attack = ProjectedNoise(
        BALL,
        optax.sign_sgd,
        gradients=4,
        step_fraction=1.0,
        schedule=lambda progress: progress / 10,
        smooth_clip=False,
    )
    fitted = fit(KEY, make_two_class_model(), make_two_pixel_images((0.5, 0.5)), attack)
    np.testing.assert_allclose(fitted.delta, 0.05 * (0 + 1 + 2 + 3) / 40, atol=1e-7)


def test_results_have_short_reprs_and_can_be_plotted():
    assert (
        repr(ProjectedNoise(BALL, tile=2))
        == "ProjectedNoise(ball=Ball(norm='linf', radius=0.05), tile=2)"
    )
    result = craft(make_random_affine_model(), IMAGES, ATTACKS["noise"])
    values = (
        result,
        fit(KEY, make_random_affine_model(), IMAGES, ATTACKS["noise"]),
        Batch.of(make_random_affine_model(), IMAGES),
    )
    assert all(len(repr(value)) < 130 for value in values)
    (plotted_image,) = result.show().images
    np.testing.assert_allclose(
        plotted_image.get_array(), 0.5 + result.delta[..., 0] / result.linf / 2, atol=1e-6
    )


def test_invalid_ball_or_pixel_range_raises():
    with pytest.raises(InputError, match=r'Ball\("linf".*not 0.3'):
        ProjectedNoise(0.3)
    with pytest.raises(InputError, match="255"):
        fit(KEY, make_random_affine_model(), IMAGES * 255, ATTACKS["noise"])


@pytest.mark.parametrize(
    ("norm", "expected"),
    [("linf", [1, 1, 0]), ("l2", [0.5**0.5, 0.5**0.5, 0])],
)
def test_gradient_of_fit_with_respect_to_radius_matches_closed_form(norm, expected):
    """The third pixel has no gradient, where the derivative of Adam's update is singular."""
    model = make_affine_model([[0, 3], [0, 4], [0, 0]], [0, -6], (1, 3, 1))
    images = np.full((4, 1, 3, 1), 0.5, np.float32)

    def fit_delta(radius):
        attack = uapjax.ProjectedNoise(uapjax.Ball(norm, radius), gradients=40)
        return uapjax.fit(jax.random.key(0), model, images, attack).delta.ravel()

    np.testing.assert_allclose(jax.jacrev(fit_delta)(0.1), expected, atol=1e-3)
