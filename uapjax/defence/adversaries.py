"""Adversaries, which add universal perturbations to the training images."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.attacks.batch import Batch
from uapjax.core.classifier import Classifier
from uapjax.core.decisions import is_fooled, predict_labels
from uapjax.core.threats import Ball, perturb
from uapjax.defence.training import Adversary
from uapjax.errors import check_count, check_range


def _assign_deltas(
    key: Array, batch: Batch, delta_count: int, probability: float
) -> tuple[Array, Array]:
    """Return each image's perturbation index, (B,), and whether it is perturbed, (B, 1, 1, 1)."""
    samples = jax.vmap(lambda key: jax.random.uniform(key, (2,), jnp.float32))(batch.keys(key))
    indices = (samples[:, 0] * delta_count).astype(jnp.int32)
    return indices, (samples[:, 1] < probability)[:, None, None, None]


def find_min_fooling_scales(
    classifier: Classifier, images: Array, deltas: Array, levels: int
) -> Array:
    """Return the smallest of 1/levels, 2/levels, ..., 1 at which each image's delta fools it.

    The result is (N,), and 1 where no scale does.
    """
    clean_labels = predict_labels(classifier(images))

    def try_scale(min_scales: Array, scale: Array) -> tuple[Array, None]:
        attacked_labels = predict_labels(classifier(perturb(images, scale * deltas)))
        return jnp.where(is_fooled(clean_labels, attacked_labels), scale, min_scales), None

    descending_scales = jnp.arange(levels - 1, 0, -1, jnp.float32) / levels
    return lax.scan(try_scale, jnp.ones(len(images), jnp.float32), descending_scales)[0]


class PerturbationPool(Adversary):
    """Add a perturbation from a fixed pool to an image, at the smallest scale that fools it.

    Attributes:
        deltas: the pool, (count, H, W, C).
        probability: that an image is perturbed.
        levels: the number of scales to try; with 1, the whole perturbation is always added.

    References:
        Moosavi-Dezfooli et al., "Universal adversarial perturbations", CVPR 2017: fine-tuning.
    """

    deltas: Array
    probability: float = 0.5
    levels: int = 10

    def __post_init__(self) -> None:
        check_range("probability", self.probability, high=1)
        check_count("levels", self.levels)

    def perturb(self, key: Array, state: None, classifier: Classifier, batch: Batch) -> Array:
        indices, is_perturbed = _assign_deltas(key, batch, len(self.deltas), self.probability)
        deltas = jnp.asarray(self.deltas)[indices]
        scales = find_min_fooling_scales(classifier, batch.images, deltas, self.levels)
        return perturb(batch.images, is_perturbed * scales[:, None, None, None] * deltas)


class UniversalAdversary(Adversary):
    """Keep perturbations that ascend the training loss by sign steps.

    Their gradients come from the backward pass that also updates the weights.

    Attributes:
        ball: the allowed perturbations.
        count: the number of perturbations; each image gets one at random.
        step_size: as a fraction of each pixel's budget.
        probability: that an image is perturbed.

    References:
        Shafahi et al., "Universal adversarial training", AAAI 2020, which has one perturbation.
    """

    ball: Ball
    count: int = 4
    step_size: float = 0.2
    probability: float = 1.0

    def __post_init__(self) -> None:
        check_count("count", self.count)
        check_range("step_size", self.step_size)
        check_range("probability", self.probability, high=1)

    def init(self, key: Array, classifier: Classifier) -> Array:
        keys = jax.random.split(key, self.count)
        return jax.vmap(lambda key: self.ball.sample(key, classifier.input_shape))(keys)

    def perturb(self, key: Array, state: Array, classifier: Classifier, batch: Batch) -> Array:
        indices, is_perturbed = _assign_deltas(key, batch, self.count, self.probability)
        return perturb(batch.images, is_perturbed * state[indices])

    def update(self, key: Array, state: Array, gradients: Array, batch: Batch) -> Array:
        indices, is_perturbed = _assign_deltas(key, batch, self.count, self.probability)
        sums = batch.total(jax.ops.segment_sum(is_perturbed * gradients, indices, self.count))
        step_size = self.step_size * self.ball.pixel_scale(state.shape[1:])
        return jax.vmap(self.ball.project)(state + step_size * jnp.sign(sums))
