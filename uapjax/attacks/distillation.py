"""Transfer from a surrogate that is distilled from the model's outputs during the attack."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from uapjax.attacks import losses, surrogate_model
from uapjax.attacks.base import Batch, Info
from uapjax.attacks.noise.attack import ProjectedNoise
from uapjax.attacks.noise.estimators import Minibatch
from uapjax.attacks.restarts import RestartState
from uapjax.core.classifier import Classifier
from uapjax.core.surrogate import with_surrogate_gradient

_BATCH_SIZE = 8
_LEARNING_RATE = 2e-3
_NOISE_FRACTION = 0.4  # of the perturbation's values, which a query replaces at random
_MEAN_WEIGHT = 0.1  # of the error in a pair's mean, relative to that in its difference
_QUERIES_PER_IMAGE = 3  # a pair to learn from, and one for the attack's loss


class DistillationState(NamedTuple):
    delta: Array
    restarts: RestartState
    weights: Any  # of the surrogate
    optimizer_state: optax.OptState


def _query_model(classifier: Classifier, images: Array) -> Array:
    """Return centred logits. A logit of -∞, as after a saturated softmax, becomes finite."""
    logits = classifier(images)
    lowest = logits.min(axis=1, where=jnp.isfinite(logits), initial=jnp.inf, keepdims=True)
    logits = jnp.where(jnp.isneginf(logits), lowest - 1, logits)
    return logits - logits.mean(axis=1, keepdims=True)


def _apply_with_surrogate(params: tuple[Classifier, Any], images: Array) -> Array:
    classifier, weights = params
    surrogate = partial(surrogate_model.apply_weights, weights)
    return with_surrogate_gradient(partial(_query_model, classifier), surrogate)(images)


class SurrogateTransfer(ProjectedNoise):
    """Each step trains a surrogate to match the model near x + v, and follows its gradient.

    The model is only queried. The setting `gradients` counts those of the surrogate.

    References:
        Papernot et al., "Practical black-box attacks against machine learning", ASIA CCS 2017.
    """

    behavior_version: ClassVar[int] = 1
    uses_gradients = False

    def defaults(self, classifier: Classifier) -> dict[str, Any]:
        settings = {"batch_size": _BATCH_SIZE, "estimator": Minibatch(), "step_fraction": 0.2}
        return super().defaults(classifier) | settings | {"trials": 1}

    def init(self, key: Array, classifier: Classifier) -> Any:
        weights = surrogate_model.init_weights(key, classifier.input_shape, classifier.num_classes)
        restarts = super().init(key, classifier)
        return DistillationState(restarts.delta, restarts, weights, optax.adam(1).init(weights))

    def step(
        self, key: Array, state: Any, classifier: Classifier, batch: Batch
    ) -> tuple[Any, Info]:
        query_key, attack_key = jax.random.split(key)
        weights, optimizer_state = self._distill(query_key, state, classifier, batch)
        model = Classifier(_apply_with_surrogate, (classifier, weights), classifier.input_shape)
        restarts, info = super().step(attack_key, state.restarts, model.disable_rewrite(), batch)
        new_state = DistillationState(restarts.delta, restarts, weights, optimizer_state)
        return new_state, {**info, "gradients": jnp.int32(0)}

    def summary(self, state: Any, scores: Sequence[float]) -> dict[str, Any]:
        queries = _QUERIES_PER_IMAGE * int(state.restarts.step) * int(self.batch_size or 0)
        return super().summary(state.restarts, scores) | {"queries": queries}

    def with_delta(self, state: Any, classifier: Classifier, delta: Array) -> Any:
        restarts = super().with_delta(state.restarts, classifier, delta)
        return state._replace(delta=restarts.delta, restarts=restarts)

    def _sample_query(self, delta: Array, key: Array, image: Array) -> Array:
        """Return `image` under two noisy copies of `delta`, (2, H, W, C)."""
        position_key, mask_key, *noise_keys = jax.random.split(key, 4)
        is_noise = jax.random.bernoulli(mask_key, _NOISE_FRACTION, (2, *delta.shape))
        noise = jnp.stack([self.ball.sample(noise_key, image.shape) for noise_key in noise_keys])
        put = partial(self.ball.put, position_key[None], image[None])
        return jax.vmap(put)(jnp.where(is_noise, noise, delta))[:, 0]

    def _distill(
        self, key: Array, state: DistillationState, classifier: Classifier, batch: Batch
    ) -> tuple[Any, optax.OptState]:
        """Take one step on the squared error of the surrogate's logits, on pairs of queries.

        The difference within a pair cancels the error that depends on the image alone.
        """
        sample_query = partial(self._sample_query, state.restarts.current.delta)
        images = jax.lax.collapse(jax.vmap(sample_query)(batch.keys(key), batch.images), 0, 2)
        expected = _query_model(classifier, images) / losses.compute_clean_logit_std(batch)

        def compute_loss(weights: Any) -> Array:
            errors = surrogate_model.apply_weights(weights, images) - expected
            first, second = errors[::2], errors[1::2]
            values = jnp.square(first - second) + _MEAN_WEIGHT * jnp.square(first + second)
            return jnp.where(batch.mask[:, None], values, 0).sum()

        gradients = batch.total(jax.grad(compute_loss)(state.weights))
        progress = state.restarts.step / state.restarts.step_count
        optimizer = optax.adam(_LEARNING_RATE * jnp.maximum(1 - progress, 0))
        updates, optimizer_state = optimizer.update(gradients, state.optimizer_state)
        return optax.apply_updates(state.weights, updates), optimizer_state
