"""A model's outputs and a perturbation's fooling rate, as pure functions in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.attacks.base import count_batches
from uapjax.backend import sizing
from uapjax.core.classifier import Classifier
from uapjax.core.decisions import is_fooled
from uapjax.core.pixels import check_pixel_range, convert_to_float
from uapjax.core.threats import Threat, derive_evaluation_keys
from uapjax.errors import InputError


def validate_image_array(classifier: Classifier, images: Any) -> Any:
    """Return `images`, or raise `InputError` unless they are an array of the model's inputs."""
    if not hasattr(images, "shape") or len(images) == 0:
        raise InputError(
            "images must be an array of one image or more; for a source, use craft or evaluate"
        )
    with jax.ensure_compile_time_eval():
        images = classifier.validate_images(images)
        check_pixel_range(images, "the array")
    return images


def compute_outputs(
    classifier: Classifier,
    images: Array,
    perturb: Callable[[Array, Array], Array] = lambda images, indices: images,
) -> Array:
    """Return the outputs for `perturb(images, indices)`."""

    def run_image(index: Array) -> Array:
        image = perturb(convert_to_float(images[index][None]), index[None])
        return classifier(image)[0]

    # The batches are of equal size, so that the model is compiled once.
    batch_count = count_batches(len(images), sizing.get_max_batch_size(classifier))
    batch_size = count_batches(len(images), batch_count)
    indices = jnp.arange(batch_count * batch_size) % len(images)
    return lax.map(run_image, indices, batch_size=batch_size)[: len(images)]


@jax.jit
def _compute_rate(classifier: Classifier, images: Array, delta: Array, threat: Threat) -> Array:
    def perturb(images: Array, indices: Array) -> Array:
        return threat.put(derive_evaluation_keys(0, indices)[0], images, delta)

    model = classifier.prepare()
    clean_labels = model.decode_outputs(compute_outputs(model, images))
    attacked_labels = model.decode_outputs(compute_outputs(model, images, perturb))
    return is_fooled(clean_labels, attacked_labels).mean(dtype=jnp.float32)


def compute_fooling_rate(
    classifier: Classifier, images: Any, delta: Any, ball: Threat | None = None
) -> Array:
    """Return the fraction of predictions that a perturbation changes. `jit` and `vmap` apply.

    Args:
        classifier: the model.
        images: (N, H, W, C), floats in [0, 1] or uint8.
        delta: an (H, W, C) array, which is added to the images and clipped; or a `Perturbation`.
        ball: the threat that applies `delta`, if it is the pixels of a `Patch`.

    Returns:
        A scalar, equal to the `fooling_rate` of `evaluate`.

    Example:
        >>> classifier = Classifier.from_function(
        ...     lambda _, images: images.sum(axis=(1, 2, 3)) - 1, None, (1, 2, 1))
        >>> images = jnp.array([[0.1, 0.2], [0.4, 0.5]]).reshape(2, 1, 2, 1)
        >>> float(compute_fooling_rate(classifier, images, jnp.full((1, 2, 1), 0.1)))
        0.5
    """
    classifier.require_classes("compute_fooling_rate")
    images = validate_image_array(classifier, images)
    threat = ball or getattr(delta, "ball", Threat())
    delta = getattr(delta, "delta", delta)
    threat.validate_delta(delta, classifier.input_shape, "delta")
    return _compute_rate(classifier, images, jnp.asarray(delta), threat)
