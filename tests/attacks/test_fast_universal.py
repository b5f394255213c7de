import jax
import numpy as np
import pytest

import uapjax
from tests.helpers import (
    make_random_affine_model,
    make_random_images,
    make_two_class_model,
    make_two_pixel_images,
)
from uapjax import Ball, Batch, FastUniversalDeepFool

KEY = jax.random.key(0)


def take_first_step(attack, images):
    model = make_two_class_model()
    state, info = attack.step(KEY, attack.init(KEY, model), model, Batch.of(model, images))
    return np.ravel(state.delta), int(info["gradients"])


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({"overshoot": 0.0, "confidence": 0.0}, 0.2),  # DeepFool's step: gap 1, slope 5
        ({"overshoot": 1.0, "confidence": 0.5}, 0.6),
        ({"longest_step": 0.1}, 0.1),
    ],
)
def test_step_on_affine_model_matches_closed_form(settings, length):
    attack = FastUniversalDeepFool(Ball("l2", 1.0), **{"longest_step": 1.0} | settings)
    delta, gradient_count = take_first_step(attack, make_two_pixel_images((0.5, 0.5)))
    np.testing.assert_allclose(delta, length * np.array([0.6, 0.8]), atol=1e-6)
    assert gradient_count == 1


def test_block_adds_mean_step():
    attack = FastUniversalDeepFool(Ball("l2", 1.0), 8, 0.0, 1.0, 0.0, block_size=2)
    delta, _ = take_first_step(attack, make_two_pixel_images((0.5, 0.5), (0.5, 0.25)))
    np.testing.assert_allclose(delta, 0.3 * np.array([0.6, 0.8]), atol=1e-6)


@pytest.mark.parametrize("ball", [Ball("linf", 0.1), Ball("l2", 0.4), Ball("l1", 1.0)])
def test_craft_stays_in_ball_and_skips_gradients_of_fooled_images(ball):
    attack = FastUniversalDeepFool(ball, visits=60, tile=3, confidence=0.0)
    v = uapjax.craft(make_random_affine_model(), make_random_images(20), attack)
    assert 0 < ball.measure(v.delta) <= ball.radius * (1 + 1e-5)
    np.testing.assert_array_equal(v.delta[0], v.delta[3])
    np.testing.assert_array_equal(v.history["gradients"], 1 - v.history["fooling_rate"])


def test_craft_beats_universal_deepfool_on_digits_with_fewer_gradients(lenet, digits):
    ball = Ball("linf", 0.3)
    images = digits[0][:500]
    attacks = FastUniversalDeepFool(ball, 1000), uapjax.UniversalDeepFool(ball, max_passes=1)
    fast, slow = (uapjax.craft(lenet, images, attack) for attack in attacks)
    rates = [uapjax.evaluate(lenet, digits[1], v).fooling_rate for v in (fast, slow)]
    assert rates[0] > rates[1] and 5 * fast.meta["gradients"] < slow.meta["gradients"]
