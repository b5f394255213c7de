"""`with_restarts`, around attacks whose results are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import uapjax
from tests.helpers import make_random_affine_model, make_random_images
from uapjax import Ball, Batch, InputError, Plan, craft, fit, with_restarts

KEY = jax.random.key(0)
BALL = Ball("linf", 0.1)
IMAGES = make_random_images(20)


class AddIndex(uapjax.Attack):
    """Adds the batch's index to its state, and reports the batch's label as its score."""

    def init(self, key, classifier):
        return jnp.float32(0)

    def step(self, key, state, classifier, batch):
        return state + batch.index, {"trial_score": batch.labels}


class RandomGuess(uapjax.Attack):
    """Keeps its random start, whose first value is its loss."""

    def plan(self, classifier, num_images):
        return Plan(4, 24, vmappable=True)

    def init(self, key, classifier):
        return jax.random.uniform(key, classifier.input_shape, maxval=self.ball.radius)

    def step(self, key, delta, classifier, batch):
        return delta, {"loss": delta[0, 0, 0]}


def test_long_run_continues_from_restart_with_best_second_half():
    """There are three restarts of two steps."""
    model = make_random_affine_model()
    attack = with_restarts(AddIndex(BALL), 3, steps=12)
    state = attack.init(KEY, model)
    current_states = []
    deltas = []
    for step, score in enumerate([9, 1, 0, 5, 9, 2, 0, 0]):
        state, info = attack.step(KEY, state, model, Batch(None, jnp.float32(score), None, step))
        current_states.append(state.current)
        deltas.append(state.delta)
    assert current_states == [0, 0, 2, 0, 4, 2 + 3, 5 + 6, 11 + 7]
    assert deltas == [0, 1, 1, 5, 5, 5, 11, 18]
    assert info == {}


def test_restarts_select_lowest_loss_sequentially_and_under_vmap(request):
    attack = with_restarts(RandomGuess(BALL), 4)
    expected = craft(make_random_affine_model(), IMAGES, attack)
    restart_losses = expected.history["loss"][:12:3]
    assert len(set(restart_losses)) == 4
    assert expected.delta[0, 0, 0] == restart_losses.min()

    request.getfixturevalue("accelerator")
    for actual in (
        craft(make_random_affine_model(), IMAGES, attack),
        fit(KEY, make_random_affine_model(), IMAGES, attack),
    ):
        np.testing.assert_array_equal(actual.delta, expected.delta)
        np.testing.assert_array_equal(actual.history["loss"], expected.history["loss"])


@pytest.mark.parametrize(
    "attack",
    [
        uapjax.UniversalDeepFool(BALL, goal=0.5),
        uapjax.FastUniversalDeepFool(BALL, visits=30),
        uapjax.DataFree(BALL, target=2, gradients=40),
    ],
    ids=lambda attack: type(attack).__name__,
)
def test_one_restart_matches_wrapped_attack(attack):
    expected = craft(make_random_affine_model(), IMAGES, attack)
    actual = craft(make_random_affine_model(), IMAGES, with_restarts(attack, 1))
    np.testing.assert_allclose(actual.delta, expected.delta, atol=1e-6)
    for name in ("steps", "gradients", "num_images"):
        assert actual.meta[name] == expected.meta[name]
    assert (actual.target, actual.pass_rates) == (expected.target, expected.pass_rates)


def test_replace_ball_reaches_wrapped_attack():
    attack = with_restarts(RandomGuess(BALL), 2).replace(ball=Ball("linf", 0.5))
    assert attack.with_defaults(make_random_affine_model(), 20).attack.ball.radius == 0.5
    assert craft(make_random_affine_model(), IMAGES, attack).linf > 0.1


def test_restarts_without_score_or_step_count_raise():
    class Silent(RandomGuess):
        def step(self, key, delta, classifier, batch):
            return delta, {"l2": 0.0}

    with pytest.raises(InputError, match=r"'loss'.*only \['l2'\]"):
        craft(make_random_affine_model(), IMAGES, with_restarts(Silent(BALL), 2))
    with pytest.raises(InputError, match="count=13 restarts need 26 steps, not 24"):
        craft(make_random_affine_model(), IMAGES, with_restarts(RandomGuess(BALL), 13))
    with pytest.raises(InputError, match="pass `steps`"):
        with_restarts(RandomGuess(BALL), 2).init(KEY, make_random_affine_model())


class AddIndexTimesTrial(AddIndex):
    """Its state is (sum, factor). Short run i has the factor i + 1, and a challenger has -1."""

    def init(self, key, classifier):
        return jnp.array([0.0, 1.0])

    def step(self, key, state, classifier, batch):
        return state.at[0].add(state[1] * batch.index), {"trial_score": batch.labels}

    def vary_trial(self, state, index, is_challenger):
        return state.at[1].set(jnp.where(is_challenger, -1, index + 1))


@pytest.mark.parametrize(("challenger_score", "expected"), [(4, [10 + 12, 2]), (6, [1 - 6, -1])])
def test_challenger_continues_best_restart_and_replaces_it_only_if_better(
    challenger_score, expected
):
    """Two restarts and the challenger have two steps each. The second restart sums 2·(2 + 3)."""
    model = make_random_affine_model()
    attack = with_restarts(AddIndexTimesTrial(BALL), 2, steps=12).replace(has_challenger=True)
    state = attack.init(KEY, model)
    for step, score in enumerate([0, 1, 0, 5, 0, challenger_score, 0]):
        state, _ = attack.step(KEY, state, model, Batch(None, jnp.float32(score), None, step))
    assert state.delta.tolist() == expected
