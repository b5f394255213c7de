"""Evidence that a model's gradient is masked, from a few images."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uapjax.backend import sizing
from uapjax.core.classifier import Classifier
from uapjax.core.decisions import compute_log_odds
from uapjax.core.pixels import convert_to_float
from uapjax.core.randomized import RandomizedClassifier
from uapjax.data.reader import Reader
from uapjax.run.checks import compute_input_gradient
from uapjax.store.digests import NO_GRADIENT_ERRORS

_IMAGE_COUNT = 32
_STEP = 0.5 / 255  # of the finite differences
_JITTER = 4 / 255  # moves the images off flat regions, where pooling has ties
_MAX_DISAGREEMENT = 0.7  # as a relative error, which is under 0.3 for ordinary ResNets and ViTs


class GradientCheck(NamedTuple):
    is_usable: bool  # an attack can follow the gradient, whether or not that helps
    problem: str | None  # completes a sentence that begins "The gradient is masked:"


def _compute_gradients(classifier: Classifier, images: np.ndarray) -> tuple[Any, Any]:
    """Return the input gradients of the log-odds, and the logits, in bounded memory."""
    batch_size = 8 if sizing.get_max_gradient_batch_size(classifier) >= 8 else 1
    batches = np.split(images, len(images) // batch_size)
    results = jax.device_get([compute_input_gradient(classifier, batch) for batch in batches])
    gradients, logits = map(np.concatenate, zip(*results, strict=True))
    return gradients, logits


def _measure_disagreement(
    classifier: Classifier, images: np.ndarray, gradients: np.ndarray, labels: np.ndarray
) -> float:
    """Return the relative error of `gradients` in predicting central differences."""
    steps = np.float32(_STEP * np.random.default_rng(1).choice([-1, 1], images.shape))
    upper, lower = (
        compute_log_odds(_compute_gradients(classifier, images + step)[1], jnp.asarray(labels))
        for step in (steps, -steps)
    )
    measured = np.asarray(upper - lower, np.float64) / 2
    predicted = (gradients * steps).sum(axis=(1, 2, 3), dtype=np.float64)
    sizes = np.maximum(np.abs(measured), np.abs(predicted))
    return float(np.abs(measured - predicted).sum() / sizes.sum()) if sizes.any() else 0.0


def check_gradient(
    classifier: Classifier, reader: Reader, test_agreement: bool = True
) -> GradientCheck:
    """Test whether the gradient exists, is finite and non-zero, and matches finite differences.

    The last test does not affect `is_usable`, and is skipped without `test_agreement`.
    """
    model = classifier.disable_rewrite()
    pixels = reader.pixels(np.linspace(0, len(reader) - 1, _IMAGE_COUNT).astype(int))
    jitter = np.random.default_rng(0).uniform(_STEP, 2 * _JITTER - _STEP, pixels.shape)
    images = np.asarray(convert_to_float(pixels) * (1 - 2 * _JITTER) + jitter, np.float32)
    try:
        gradients, logits = _compute_gradients(model, images)
    except NO_GRADIENT_ERRORS:
        return GradientCheck(False, "JAX cannot differentiate the model")
    if not np.isfinite(gradients).all():
        return GradientCheck(False, "it is NaN or infinite")
    zero_count = int((~gradients.any(axis=(1, 2, 3))).sum())
    if 2 * zero_count > _IMAGE_COUNT:
        problem = f"it is zero on {zero_count} of {_IMAGE_COUNT} images"
        return GradientCheck(zero_count < _IMAGE_COUNT, problem)
    # For a random model, each difference would be between two draws.
    if not test_agreement or isinstance(classifier, RandomizedClassifier):
        return GradientCheck(True, None)
    disagreement = _measure_disagreement(model, images, gradients, logits.argmax(axis=1))
    if disagreement <= _MAX_DISAGREEMENT:
        return GradientCheck(True, None)
    return GradientCheck(True, f"it disagrees with finite differences, by {disagreement:.0%}")
