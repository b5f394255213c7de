from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import uapjax
from tests.helpers import (
    make_random_affine_model,
    make_random_images,
    make_three_class_model,
    make_two_class_model,
    make_two_pixel_images,
    record_compilations,
)
from uapjax import Ball, InputError, ProjectedNoise, UniversalDeepFool, craft, evaluate, presets
from uapjax.attacks.steps import shuffle_epoch
from uapjax.attacks.views import random_view

ATTACKS = {
    "sequential": UniversalDeepFool,
    "blocks": lambda ball: UniversalDeepFool(ball, block_size=4),
    "noise": ProjectedNoise,
    "classic": lambda ball: presets.classic(ball, gradients=4000),
    "spgd": lambda ball: presets.spgd(ball, gradients=1000),
    "sga": lambda ball: presets.sga(ball, gradients=12_000),
}
parametrize_attacks = pytest.mark.parametrize("make_attack", ATTACKS.values(), ids=ATTACKS)


@parametrize_attacks
@pytest.mark.parametrize(
    "ball", [Ball("linf", 0.2), Ball("l2", 0.8), Ball("l1", 2.0)], ids=lambda ball: ball.norm
)
def test_craft_stays_in_ball_and_fools_held_out_images(make_attack, ball):
    model = make_random_affine_model()
    images = make_random_images(130)
    result = craft(model, images[:30], make_attack(ball))
    assert result.delta.dtype == np.float32 and result.delta.shape == (4, 4, 1)
    assert ball.measure(result.delta) <= ball.radius * (1 + 1e-5)
    assert evaluate(model, images[30:], result).fooling_rate > 0.6


@parametrize_attacks
def test_craft_with_radius_zero_returns_zeros_without_recompiling(make_attack):
    images = make_random_images(30)
    attacks = [make_attack(Ball("linf", radius)) for radius in (0.2, 0)]
    if isinstance(attacks[0], ProjectedNoise):
        attacks = [attacks[0].replace(learning_rate=0.1), attacks[1].replace(learning_rate=1)]
    craft(make_random_affine_model(0), images, attacks[0], seed=0)
    other_model = make_random_affine_model(1)
    with record_compilations() as compilations:
        result = craft(other_model, images, attacks[1], seed=5)
    assert not compilations
    assert not result.delta.any() and evaluate(other_model, images, result).fooling_rate == 0


@pytest.mark.parametrize("lookahead", [1, 4])
def test_universal_deepfool_matches_reference_loop(lookahead):
    model = make_random_affine_model()
    images = make_random_images(11)
    ball = Ball("linf", 0.08)
    clean = model(images).argmax(1)
    v = np.zeros((4, 4, 1), np.float32)
    epochs = []
    for epoch in range(3):
        for index in shuffle_epoch(np.uint32([0, 7]), epoch, 11, uapjax.Plan(1, 0)).ravel():
            point = np.clip(images[index] + v, 0, 1)
            if model(point[None]).argmax() == clean[index]:
                v = np.asarray(
                    ball.project(
                        v + uapjax.deepfool(model, point, max_steps=10, clip=False).perturbation
                    )
                )
        epochs.append((float(np.mean(model(images + v).argmax(1) != clean)), v))

    result = craft(
        model, images, UniversalDeepFool(ball, goal=1, max_passes=3, lookahead=lookahead), seed=7
    )
    assert result.pass_rates == pytest.approx([rate for rate, _ in epochs])
    np.testing.assert_allclose(result.delta, max(epochs, key=lambda pair: pair[0])[1], atol=1e-5)


def test_universal_deepfool_warns_when_goal_is_not_met(caplog):
    result = craft(
        make_two_class_model(),
        make_two_pixel_images((0.5, 0.5), (0.9, 0.9)),
        UniversalDeepFool(Ball("linf", 0.5), max_passes=7),
    )
    assert (
        result.goal_met is False and len(result.pass_rates) == 7 and max(result.pass_rates) == 0.5
    )
    assert "missed" in caplog.text


def test_universal_deepfool_stops_when_goal_is_met():
    result = craft(
        make_two_class_model(),
        make_two_pixel_images((0.5, 0.5), (0.4, 0.4)),
        UniversalDeepFool(Ball("linf", 0.5)),
    )
    assert result.goal_met and result.pass_rates == [1]


@pytest.mark.parametrize("make_attack", [ProjectedNoise, UniversalDeepFool])
def test_craft_with_white_first_image_does_not_clip_delta(make_attack):
    model = uapjax.Classifier.from_function(
        make_two_class_model().apply,
        (np.float32([[0, 3], [0, 4]]), np.float32([0, -4.5])),
        (1, 2, 1),
    )
    images = make_two_pixel_images((1, 1), (0.5, 0.5), (0.5, 0.55), (0.55, 0.5))
    assert (craft(model, images, make_attack(Ball("linf", 0.2))).delta > 0.05).all()


@pytest.mark.parametrize(("radius", "rate"), [(0.1, 0), (0.2, 0.5), (0.25, 1)])
def test_projected_noise_reaches_optimal_rate_on_affine_model(radius, rate):
    images = make_two_pixel_images((0.5, 0.5), (0.4, 0.4))
    assert (
        evaluate(
            make_two_class_model(),
            images,
            craft(make_two_class_model(), images, ProjectedNoise(Ball("linf", radius))),
        ).fooling_rate
        == rate
    )


@pytest.mark.parametrize("loss", ["smooth", "cross_entropy", "clamped", "margin"])
def test_projected_noise_reaches_valid_target_and_rejects_invalid_target(loss):
    image = make_two_pixel_images((0.5, 0.5))
    result = craft(
        make_three_class_model(), image, ProjectedNoise(Ball("linf", 0.35), target=1, loss=loss)
    )
    assert evaluate(make_three_class_model(), image, result).targeted_rate == 1
    with pytest.raises(InputError, match="target 7"):
        craft(make_three_class_model(), image, ProjectedNoise(Ball("linf", 0.35), target=7))


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": optax.sgd},
        {"optimizer": optax.chain(optax.clip(1), optax.adamw(0.05))},
        {"optimizer": optax.lbfgs(), "gradients": 20},
        {"loss": optax.softmax_cross_entropy_with_integer_labels},
        {
            "loss": lambda logits, labels: (
                -jnp.take_along_axis(logits - logits.mean(), labels[:, None], 1).mean()
            )
        },
    ],
)
def test_projected_noise_with_custom_optimizer_or_loss_reaches_optimum(settings):
    images = make_two_pixel_images((0.5, 0.5), (0.4, 0.4))
    np.testing.assert_allclose(
        craft(make_two_class_model(), images, ProjectedNoise(Ball("linf", 0.25), **settings)).delta,
        0.25,
    )


def make_gradient_function(model, images, clamp=np.inf):
    labels = model(images).argmax(1)

    def loss(v):
        values = optax.softmax_cross_entropy_with_integer_labels(model(images + v), labels)
        return jnp.minimum(values, clamp).mean()

    return jax.jit(jax.grad(loss))


def test_classic_preset_matches_reference_loop():
    model = make_random_affine_model()
    images = make_random_images(300)
    gradient = make_gradient_function(model, images)
    adam = optax.adam(0.05)
    v = jnp.zeros((4, 4, 1))
    state = adam.init(v)
    for _ in range(6):
        update, state = adam.update(0.02 * v - gradient(v), state)
        v = jnp.clip(v + update, -0.2, 0.2)
    result = craft(
        model, images, presets.classic(Ball("linf", 0.2), batch_size=300, gradients=1800)
    )
    np.testing.assert_allclose(result.delta, v, atol=1e-4)
    assert result.meta["gradients"] == 1800


@pytest.mark.parametrize(("preset", "inner_steps"), [(presets.spgd, 1), (presets.sga, 4)])
def test_sign_step_preset_matches_reference_loop(preset, inner_steps):
    model = make_random_affine_model()
    images = make_random_images(10)
    gradient = make_gradient_function(model, images, 9)
    v = np.zeros((4, 4, 1), np.float32)
    for _ in range(8):
        inner_delta = v
        total = 0
        for _ in range(inner_steps):
            step = gradient(inner_delta)
            total += step
            inner_delta = np.clip(inner_delta + np.sign(step) * 0.002, -0.02, 0.02)
        v = np.clip(v + np.sign(total) * 0.002, -0.02, 0.02)
    result = craft(
        model, images, preset(Ball("linf", 0.02), gradients=80 * inner_steps, batch_size=250)
    )
    np.testing.assert_allclose(result.delta, v, atol=1e-6)


@pytest.mark.parametrize("ball", [Ball("linf", 0.1), Ball("l2", 0.5)])
def test_tile_that_does_not_divide_image_repeats_within_ball(ball):
    shape = (7, 8, 1)
    delta = craft(
        make_random_affine_model(shape=shape),
        make_random_images(20, shape),
        ProjectedNoise(ball, tile=3, augment=True),
    ).delta
    np.testing.assert_array_equal(delta, np.tile(delta[:3, :3], (3, 3, 1))[:7, :8])
    assert 0.8 * ball.radius < ball.measure(delta) <= ball.radius * (1 + 1e-5)


def test_random_view_keeps_ramps_linear_and_sharpens_edges():
    def sample_views(row):
        image = jnp.broadcast_to(row[None, :, None], (64, 64, 3))
        keys = jax.random.split(jax.random.key(0), 32)
        return np.asarray(jax.vmap(random_view, (0, None))(keys, image))

    views = sample_views(jnp.linspace(0.4, 0.6, 64))
    slopes = np.diff(views[:, 5, 22:-22, 0]) / (0.2 / 63)
    assert np.ptp(slopes, axis=1).max() < 1e-2 and np.ptp(views, axis=1).max() < 1e-5
    assert slopes.min() < -1.5 and slopes.max() > 1.5  # mirrored; contrast alone gives 1.5 at most
    assert 1 / 1.4 <= np.abs(slopes).min() < 1 and np.abs(slopes).max() <= 1.4 * 1.5
    assert sample_views(jnp.repeat(jnp.array([0.4, 0.6]), 32)).max() > 0.5 + 0.1 * 1.5


def test_default_attack_beats_classic_preset_on_digits(lenet, digits):
    ball = Ball("linf", 0.3)
    fit, held_out, _ = digits
    rates = [
        evaluate(
            lenet, held_out, craft(lenet, fit, make_attack(ball, gradients=4000)), controls=False
        ).fooling_rate
        for make_attack in (ProjectedNoise, partial(presets.classic, batch_size=128))
    ]
    assert rates[0] > max(0.65, rates[1] + 0.1)


@parametrize_attacks
def test_init_and_step_under_vmap_use_each_radius(make_attack):
    model = make_random_affine_model()
    images = make_random_images(250)
    key = jax.random.key(0)
    batch = uapjax.Batch(images, model(images).argmax(1), np.ones(250, bool), np.arange(250))

    def take_step(attack):
        return attack.step(key, attack.init(key, model), model, batch)[0].delta

    attacks = [make_attack(Ball("linf", radius)) for radius in (0.002, 0.1)]
    deltas = jax.jit(jax.vmap(take_step))(jax.tree.map(lambda *rows: jnp.array(rows), *attacks))
    assert np.abs(deltas[0]).max() <= 0.002 < np.abs(deltas[1]).max()


def test_craft_gives_custom_attack_five_epochs():
    class MeanImage(uapjax.Attack):
        def init(self, key, classifier):
            return jnp.zeros(classifier.input_shape)

        def step(self, key, state, classifier, batch):
            return state + (batch.images * batch.mask[:, None, None, None]).sum(0) / 1000, {}

    images = make_random_images(34)
    np.testing.assert_allclose(
        craft(make_random_affine_model(), images, MeanImage(Ball("linf", 1))).delta,
        5 * images.sum(0) / 1000,
        rtol=1e-5,
    )
