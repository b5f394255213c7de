"""`ProjectedNoise` on synthetic images, for an attacker who has no data."""

from typing import Any, ClassVar

import jax
from jax import Array

from uapjax.attacks.batch import Batch
from uapjax.attacks.noise.attack import ProjectedNoise
from uapjax.attacks.noise.estimators import Minibatch
from uapjax.attacks.synthetic import sample_dead_leaves
from uapjax.core.classifier import Classifier


class DataFree(ProjectedNoise):
    """An attack that reads no real image, even to rank restarts: `craft(classifier, None, attack)`.

    It has the settings of `ProjectedNoise`.

    Example:
        >>> from uapjax import Ball
        >>> DataFree(Ball("linf", 10 / 255)).uses_images
        False
    """

    behavior_version: ClassVar[int] = 1
    uses_images = False

    def defaults(self, classifier: Classifier) -> dict[str, Any]:
        """Synthetic images are easily misclassified, so the loss rewards a dominant class."""
        loss = "takeover" if self.target is None else "lead"
        return super().defaults(classifier) | {"loss": loss, "estimator": Minibatch()}

    def images(self, key: Array, classifier: Classifier, batch: Batch) -> Array:
        sample_key, augmentation_key = jax.random.split(key)
        sample = jax.vmap(lambda key: sample_dead_leaves(key, classifier.input_shape))
        batch = batch.replace(images=sample(batch.keys(sample_key)))
        return super().images(augmentation_key, classifier, batch)
