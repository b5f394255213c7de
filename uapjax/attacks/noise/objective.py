"""The loss of a perturbation on a batch, and its gradient, in bounded memory."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from uapjax.attacks.batch import Batch
from uapjax.attacks.losses import Loss, compute_signed_loss, list_optional_inputs
from uapjax.attacks.noise.parameterization import Parameterization
from uapjax.attacks.noise.recipes import select_value
from uapjax.attacks.noise.tiles import Tile
from uapjax.backend import sizing
from uapjax.core.classifier import Classifier
from uapjax.core.threats import Threat
from uapjax.core.transforms import Transform
from uapjax.pytree import PyTree


class ImageScores(NamedTuple):
    """Each field is (B,). The last two are from `Classifier.measure_success`."""

    loss: Array
    fooled: Array
    distance: Array


class Objective(PyTree):
    """mean loss(classifier(through(clip(x + v)))), the function of v that is minimised."""

    classifier: Classifier
    ball: Threat
    losses: tuple[str | Loss, ...]  # of which that at `loss_index` is used
    target: Array | int | None = None
    clip: bool = True
    through: Transform | None = None
    # The remaining fields change with every step.
    loss_index: Array | int = 0
    parameterization: Parameterization = Tile()  # of the perturbation that is being optimised
    progress: Array | float = 0.0  # of the run, from 0 to 1
    logit_factor: Array | float = 1.0  # normalises the logits
    smoothing: Array | float | None = None  # of the clip's slope, as a fraction of the ball
    # Of a patch's positions and the transform's parameters.
    key: Array = dataclasses.field(default_factory=lambda: jax.random.key(0))

    def scores(self, delta: Array, batch: Batch) -> ImageScores:
        """Return the scores of this device's images, from forward passes alone."""

        def score_part(part: Batch) -> tuple[None, ImageScores]:
            return None, self._score_images(self._apply_delta(delta, part), part)

        return batch.in_parts(score_part, sizing.get_max_batch_size(self.classifier))[1]

    def gradient(self, delta: Array, batch: Batch) -> tuple[Array, ImageScores]:
        """Return the gradient of the mean loss over all devices, and this device's scores."""

        def differentiate_part(part: Batch) -> tuple[Array, ImageScores]:
            def compute_loss(attacked_images: Array) -> tuple[Array, ImageScores]:
                scores = self._score_images(attacked_images, part)
                return scores.loss.sum(), scores

            gradients, scores = jax.grad(compute_loss, has_aux=True)(self._apply_delta(delta, part))
            gradients = jnp.where(part.mask[:, None, None, None], gradients, 0)
            gradient_sum = self.ball.pull_back(
                part.keys(self.key), part.images, delta, gradients, self.clip, self.smoothing
            )
            return gradient_sum, scores

        max_part_size = sizing.get_max_gradient_batch_size(self.classifier)
        local_sum, scores = batch.in_parts(differentiate_part, max_part_size)
        gradient_sum, image_count = batch.total((local_sum, batch.mask.sum()))
        return gradient_sum / jnp.maximum(image_count, 1), scores

    def score_deltas(self, deltas: Array, batch: Batch) -> ImageScores:
        """As `scores`, with a perturbation for each image."""

        def apply_delta(key: Array, image: Array, delta: Array) -> Array:
            return self.ball.put(key[None], image[None], delta, self.clip)[0]

        images = jax.vmap(apply_delta)(batch.keys(self.key), batch.images, deltas)
        return self._score_images(images, batch)

    def compute_outputs(self, images: Array, batch: Batch) -> Array:
        """Return the model's outputs for a batch's clean or attacked images, after `through`."""
        return self.classifier(self._transform_images(images, batch))

    def _transform_images(self, images: Array, batch: Batch) -> Array:
        if self.through is None:
            return images
        return self.through.each(batch.keys(jax.random.fold_in(self.key, 1)), images)

    def _apply_delta(self, delta: Array, batch: Batch) -> Array:
        return self.ball.put(batch.keys(self.key), batch.images, delta, self.clip)

    def _score_images(self, attacked_images: Array, batch: Batch) -> ImageScores:
        outputs = self.compute_outputs(attacked_images, batch)
        is_targeted = self.target is not None
        labels = batch.labels if self.target is None else jnp.full_like(batch.labels, self.target)

        names = {name for loss in self.losses for name in list_optional_inputs(loss)}
        optional_inputs: dict[str, Any] = {"clean_logits": batch.outputs}
        for prefix, images in (("", attacked_images), ("clean_", batch.images)):
            if f"{prefix}features" in names:
                features = self.classifier.features(self._transform_images(images, batch))
                optional_inputs[f"{prefix}features"] = features
            if f"{prefix}activations" in names:
                activations = self.classifier.activations(self._transform_images(images, batch))
                optional_inputs[f"{prefix}activations"] = activations

        factor = self.logit_factor
        values = [
            compute_signed_loss(loss, outputs, labels, is_targeted, factor, optional_inputs)
            for loss in self.losses
        ]
        success, distance = self.classifier.measure_success(outputs * factor, labels, is_targeted)
        return ImageScores(select_value(self.loss_index, values), success, distance)
