"""DM-UAP's estimator: the gradient after the weights and the images have moved against it."""

import math

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from uapjax.attacks.batch import Batch
from uapjax.attacks.losses import cross_entropy
from uapjax.attacks.noise.estimators import Estimate, Minibatch
from uapjax.attacks.noise.objective import Objective
from uapjax.backend import sizing
from uapjax.core.classifier import Classifier
from uapjax.core.threats import Ball
from uapjax.core.weights import get_trainable_weights, replace_trainable_weights
from uapjax.errors import InputError, check_count, check_range

_LABEL_SMOOTHING = -0.2


class DynamicMaximin(Minibatch):
    """Make the batch harder to fool, by descent on a copy of the weights and then on the images.

    Attributes:
        inner_steps: the steps of each descent.
        weight_radius: the length of the weights' descent at the end of the run, ρ.
        image_radius: likewise for an image, r, as the root mean square of a pixel's change.
    """

    inner_steps: int = 10
    weight_radius: float = 4.0
    image_radius: float = 25 / math.sqrt(224 * 224 * 3)

    def __post_init__(self) -> None:
        check_count("inner_steps", self.inner_steps)
        check_range("weight_radius", self.weight_radius)
        check_range("image_radius", self.image_radius)

    def truncate_to_first_step(self) -> "DynamicMaximin":
        """Return the estimator whose descents take one step of the same length."""
        radii = self.weight_radius / self.inner_steps, self.image_radius / self.inner_steps
        return DynamicMaximin(1, *radii)

    def gradients(self, batch_size: int) -> int:
        return (2 * self.inner_steps + 1) * batch_size

    def estimate(
        self, key: Array, objective: Objective, delta: Array, batch: Batch, batch_size: int
    ) -> Estimate:
        objective.classifier.require_classes("DM-UAP")
        model = self._move_weights(objective.classifier, batch, objective.progress)
        batch = batch.replace(images=self._move_images(model, batch, objective.progress))
        objective = objective.replace(classifier=model)
        estimate = super().estimate(key, objective, delta, batch, batch_size)
        return estimate._replace(gradients=estimate.gradients * self.gradients(1))

    def _move_weights(self, model: Classifier, batch: Batch, progress: Array | float) -> Classifier:
        step_size = progress * self.weight_radius / self.inner_steps
        initial_weights = get_trainable_weights(model.params)
        if not initial_weights:
            raise InputError("DM-UAP moves the weights, and this model has none that JAX can train")

        def with_weights(weights: list[Array]) -> Classifier:
            return model.with_params(replace_trainable_weights(model.params, weights))

        def compute_loss(weights: list[Array], part: Batch) -> Array:
            logits = with_weights(weights)(part.images)
            one_hot = jax.nn.one_hot(part.labels, logits.shape[1])
            losses = optax.softmax_cross_entropy(
                logits, optax.smooth_labels(one_hot, _LABEL_SMOOTHING)
            )
            return jnp.where(part.mask, losses, 0).sum()

        def take_step(_: Array, weights: list[Array]) -> list[Array]:
            local_sum, _ = batch.in_parts(
                lambda part: (jax.grad(compute_loss)(weights, part), None),
                sizing.get_max_gradient_batch_size(model),
            )
            gradients = batch.total(local_sum)
            scale = step_size / (optax.tree.norm(gradients) + 1e-12)
            return optax.apply_updates(weights, optax.tree.scale(-scale, gradients))  # type: ignore[return-value]

        return with_weights(lax.fori_loop(0, self.inner_steps, take_step, initial_weights))

    def _move_images(self, model: Classifier, batch: Batch, progress: Array | float) -> Array:
        radius = progress * self.image_radius * math.sqrt(math.prod(model.input_shape))
        step_size = 1.25 * radius / self.inner_steps

        def move_part(part: Batch) -> tuple[None, Array]:
            def take_step(_: Array, images: Array) -> Array:
                gradients = jax.grad(lambda x: cross_entropy(model(x), part.labels).sum())(images)
                norms = jnp.sqrt(jnp.square(gradients).sum(axis=(1, 2, 3), keepdims=True))
                offsets = images - step_size * gradients / (norms + 1e-10) - part.images
                return jnp.clip(part.images + jax.vmap(Ball("l2", radius).project)(offsets), 0, 1)

            return None, lax.fori_loop(0, self.inner_steps, take_step, part.images)

        return batch.in_parts(move_part, sizing.get_max_gradient_batch_size(model))[1]
