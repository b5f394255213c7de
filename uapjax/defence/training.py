"""Gradient descent on a classifier's weights, with a hook for perturbing its images."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from uapjax.attacks import schedules
from uapjax.attacks.base import Algorithm, Batch, Info, Plan, count_batches
from uapjax.core.classifier import Classifier
from uapjax.core.weights import get_trainable_weights, replace_trainable_weights
from uapjax.errors import InputError, check_count, check_range
from uapjax.pytree import PyTree, setting


class Adversary(PyTree):
    """Perturbs the training images. This base class leaves them unchanged."""

    def init(self, key: Array, classifier: Classifier) -> Any:
        return ()

    def perturb(self, key: Array, state: Any, classifier: Classifier, batch: Batch) -> Array:
        """Return the images to train on, (B, H, W, C)."""
        return batch.images

    def update(self, key: Array, state: Any, gradients: Array, batch: Batch) -> Any:
        """Return the next state, given the loss's gradient for those images."""
        return state


class TrainingState(NamedTuple):
    params: Any  # for `classifier.with_params`
    optimizer_state: optax.OptState
    adversary_state: Any
    image_count: Array  # trained on so far


class Training(Algorithm):
    """Minimise cross-entropy on the true labels. The state's `params` are the current weights.

    The model stays in inference mode, so batch-norm statistics are frozen and dropout is off.
    Under `train` the learning rate has a cosine schedule; in a caller's own loop it is constant.

    Example:
        >>> Training(epochs=2, optimizer=optax.sgd)
        Training(epochs=2, optimizer=sgd)
    """

    behavior_version: ClassVar[int] = 1
    epochs: int = setting(5, budget=True)
    """The number of times that every image is used."""
    batch_size: int = 64
    """The images in each step."""
    learning_rate: float = 1e-3
    """That of the first step."""
    optimizer: Callable[[Any], optax.GradientTransformation] = optax.adam
    """A function from the learning rate to an optax optimiser."""
    adversary: Adversary = Adversary()
    """What perturbs the training images; by default nothing does."""
    num_images: int | None = setting(None, budget=True)
    """The size of the training set, for the schedule. `train` fills it in."""

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size)
        check_range("learning_rate", self.learning_rate)

    def with_defaults(self, classifier: Classifier, num_images: int) -> Self:
        return self.replace(num_images=num_images)

    def plan(self, classifier: Classifier, num_images: int) -> Plan:
        classifier.require_classes("training")
        if not get_trainable_weights(classifier.params):
            raise InputError("this classifier has no weights that JAX can train")
        batch_size = min(self.batch_size, num_images)
        step_count = self.epochs * count_batches(num_images, batch_size)
        return Plan(batch_size, step_count, sharded=True, trains=True)

    def init(self, key: Array, classifier: Classifier) -> TrainingState:
        optimizer_state = self.optimizer(self.learning_rate).init(
            get_trainable_weights(classifier.params)
        )
        adversary_state = self.adversary.init(key, classifier)
        return TrainingState(classifier.params, optimizer_state, adversary_state, jnp.float32(0))

    def step(
        self, key: Array, state: TrainingState, classifier: Classifier, batch: Batch
    ) -> tuple[TrainingState, Info]:
        image_count = batch.total(batch.mask.sum())
        weights = get_trainable_weights(state.params)

        def compute_loss(weights: list[Array], images: Array) -> Array:
            logits = classifier.with_params(replace_trainable_weights(state.params, weights))(
                images
            )
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
            return jnp.where(batch.mask, losses, 0).sum() / jnp.maximum(image_count, 1)

        model = classifier.with_params(state.params)
        images = self.adversary.perturb(key, state.adversary_state, model, batch)
        loss, gradients = jax.value_and_grad(compute_loss, (0, 1))(weights, images)
        weight_gradients, image_gradients = gradients

        epoch_size = jnp.inf if self.num_images is None else self.num_images
        lr_scale = schedules.compute_lr_scale(
            "cosine", state.image_count / self.epochs / epoch_size
        )
        updates, optimizer_state = self.optimizer(self.learning_rate * lr_scale).update(
            batch.total(weight_gradients), state.optimizer_state, weights
        )
        new_state = TrainingState(
            replace_trainable_weights(state.params, optax.apply_updates(weights, updates)),  # type: ignore[arg-type]
            optimizer_state,
            self.adversary.update(key, state.adversary_state, image_gradients, batch),
            state.image_count + image_count,
        )
        return new_state, {"loss": batch.total(loss), "gradients": image_count}
