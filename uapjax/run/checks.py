"""Check a model's logits, gradients and accuracy on a few real images before a long run."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from uapjax.core.classifier import Classifier
from uapjax.core.decisions import compute_log_odds
from uapjax.core.pixels import convert_to_float
from uapjax.data.reader import Reader
from uapjax.errors import InputError
from uapjax.run.inference import check_finite_logits
from uapjax.run.labels import check_accuracy

_MAX_IMAGE_COUNT = 4  # one image is enough, unless its gradient is zero


def check_model(classifier: Classifier, data: Any) -> None:
    """Check that a model's logits and gradients are finite, and its accuracy is above chance.

    Args:
        classifier: the model.
        data: an (N, H, W, C) array, an (images, labels) pair, or a source. Without labels, the
            accuracy is not checked.

    Raises:
        InputError: a check failed.

    Example:
        >>> classifier = Classifier.from_function(
        ...     lambda _, images: images.sum(axis=(1, 2, 3)) - 1, None, (1, 2, 1))
        >>> check_model(classifier, np.full((1, 1, 2, 1), 0.25, np.float32))
    """
    reader = Reader.of(data, classifier)
    check_accuracy(classifier, reader)
    check_gradients(classifier, reader)


def check_gradients(classifier: Classifier, reader: Reader) -> None:
    """Raise `InputError` if the input gradient is not finite, or is zero though the logits vary."""
    # The model compiles much faster without the rewrite.
    reader.map_shards(partial(_check_row_gradients, classifier.disable_rewrite(), reader))


def _check_row_gradients(classifier: Classifier, reader: Reader, row_indices: np.ndarray) -> None:
    distinct_logits = set()
    for row in row_indices[:_MAX_IMAGE_COUNT]:
        gradient, logits = jax.device_get(compute_input_gradient(classifier, reader.pixels([row])))
        check_finite_logits(~np.isfinite(logits.max(axis=1)), reader, [row])
        if not np.isfinite(gradient).all():
            raise InputError(f"the model's gradient is NaN or infinite for {reader.name(row)}")
        if gradient.any():
            return
        distinct_logits.add(logits.tobytes())
    if len(distinct_logits) > 1:
        raise InputError(
            "the model's logits vary but its gradient is zero, so this attack would fail; "
            "look for stop_gradient, no_grad, detach or rounding, or run `uapjax audit`"
        )


@jax.jit
def compute_input_gradient(classifier: Classifier, pixels: Array) -> tuple[Array, Array]:
    """Return the input gradient of the log-odds against the predicted class, and the logits."""

    def compute_loss(images: Array) -> tuple[Array, Array]:
        logits = classifier(images)
        return compute_log_odds(logits, logits.argmax(axis=1)).sum(), logits

    return jax.grad(compute_loss, has_aux=True)(convert_to_float(pixels))
