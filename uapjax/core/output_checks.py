"""Run a newly wrapped model on synthetic images, to detect common errors in its definition."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from uapjax.errors import InputError

_BATCH_TOLERANCE = 0.02  # how much an output may vary between batches, relative to the largest


def _make_probe_images(input_shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).random((2, *input_shape), np.float32)


def probe_model(model: Callable[[Any], Any], input_shape: tuple[int, ...]) -> np.ndarray | None:
    """Return `model`'s outputs for some images with pixels in [0, 1], or None under a trace.

    Raise `InputError` if an image gives different outputs in two batches, as in training mode.
    """
    image, other_image = _make_probe_images(input_shape)
    outputs = model(np.stack([image, other_image / 10]))
    if isinstance(outputs, jax.core.Tracer):
        return None
    outputs = np.concatenate([outputs, model(np.stack([np.ceil(other_image - 0.2), image]))])
    first_output, repeated_output = np.nan_to_num(outputs[[0, 3]], posinf=0, neginf=0)
    if np.abs(first_output - repeated_output).max() > _BATCH_TOLERANCE * np.abs(first_output).max():
        raise InputError(
            "the model's output for an image is random, or depends on the rest of its batch; "
            "put batch normalisation and dropout in inference mode, or use RandomizedClassifier"
        )
    return outputs


def check_logits(model: Callable[[Any], Any], input_shape: tuple[int, ...]) -> None:
    """As `probe_model`, and raise `InputError` for probabilities or for unit embeddings."""
    outputs = probe_model(model, input_shape)
    if outputs is None or (outputs == outputs[0]).all():
        return
    if _is_in_unit_range(outputs):
        is_softmax = np.allclose(outputs.sum(axis=1), 1, atol=1e-2)
        extreme_outputs = _probe_extreme_pixels(model, input_shape)
        if is_softmax if extreme_outputs is None else _is_in_unit_range(extreme_outputs):
            raise InputError(
                "the model returns probabilities, not logits; "
                f"remove its final {'softmax' if is_softmax else 'sigmoid'}"
            )
    if np.allclose(np.linalg.norm(outputs, axis=1), 1, atol=1e-2):
        raise InputError(
            "the model returns embeddings of unit length, not logits; wrap it as a uapjax.Encoder"
        )


def _is_in_unit_range(outputs: Any) -> bool:
    return bool(((outputs >= 0) & (outputs <= 1)).all())


def _probe_extreme_pixels(
    model: Callable[[Any], Any], input_shape: tuple[int, ...]
) -> np.ndarray | None:
    """Return the outputs for pixels of up to ±100. Probabilities stay in [0, 1]; logits do not."""
    images = _make_probe_images(input_shape) * np.array([100, -100], np.float32).reshape(2, 1, 1, 1)
    try:
        return np.asarray(model(images))
    except (jax.errors.JaxRuntimeError, ValueError):  # the model accepts only valid pixels
        return None
