"""Losses: `loss(logits, labels)` maps (N, classes) and (N,) to (N,), higher for a worse prediction.

An untargeted attack raises the loss of the clean prediction. A targeted one lowers the target's.
A loss may also have the parameters `clean_logits`, `features`, `clean_features`, `activations` and
`clean_activations`.

Example:
    >>> logits, labels = jnp.array([[3.0, 1.0, 0.0]]), jnp.array([0])
    >>> margin(logits, labels).tolist()
    [-2.0]
"""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from uapjax.attacks.batch import Batch
from uapjax.core import encoder
from uapjax.core.decisions import compute_log_odds, split_logits
from uapjax.errors import InputError

Loss = Callable[..., Array]
_CLAMP = 9.0  # Shafahi et al., AAAI 2020
_SMOOTH_ERROR_WIDTH = 4.0  # in log-odds


def _center_logits(logits: Array) -> Array:
    """Subtract the mean. A class that a logit of -∞ masks gets 0."""
    is_finite = jnp.isfinite(logits)
    return jnp.where(is_finite, logits - logits.mean(-1, where=is_finite, keepdims=True), 0)


def compute_logit_std(logits: Array) -> Array:
    """Return each image's standard deviation over the classes, (N,)."""
    return logits.std(axis=-1, where=jnp.isfinite(logits))


def compute_clean_logit_std(batch: Batch) -> Array:
    """Return the mean of `compute_logit_std` over the clean outputs of `batch`; 1 if it is 0."""
    assert batch.outputs is not None
    std = batch.mean(compute_logit_std(batch.outputs))
    return jnp.where(std > 0, std, 1)


def cross_entropy(logits: Array, labels: Array) -> Array:
    """Return -log p, where p is the label's probability."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def margin(logits: Array, labels: Array) -> Array:
    """Return the largest other logit minus the label's."""
    label_logits, other_logits = split_logits(logits, labels)
    return other_logits.max(axis=-1) - label_logits


def negative_logit(logits: Array, labels: Array) -> Array:
    """Return minus the label's logit."""
    return -split_logits(logits, labels)[0]


def log_odds(logits: Array, labels: Array) -> Array:
    """Return log((1 - p) / p). Unlike cross-entropy's, its gradient does not vanish near p = 1."""
    return compute_log_odds(logits, labels)


def smooth_error(logits: Array, labels: Array) -> Array:
    """Return a smooth 0-1 loss, which gives little weight to images far from the boundary."""
    center = math.log(logits.shape[-1] - 1) / 2
    return jnp.arctan((log_odds(logits, labels) - center) / _SMOOTH_ERROR_WIDTH)


def lead(logits: Array, labels: Array) -> Array:
    """Return the mean of two terms: the log-odds, and the mean logit minus the label's.

    With a target, the log-odds alone can stall on lowering the logit of each image's clean class.
    """
    mean_logits = logits.mean(axis=-1, where=jnp.isfinite(logits))
    label_logits, _ = split_logits(logits, labels)
    return (log_odds(logits, labels) + mean_logits - label_logits) / 2


def takeover(logits: Array, labels: Array) -> Array:
    """Return log(q / (1 - q)) for the likeliest other class. It rewards one dominant class."""
    _, other_logits = split_logits(logits, labels)
    return -log_odds(logits, other_logits.argmax(axis=-1))


def logit_cosine(logits: Array, labels: Array, clean_logits: Array) -> Array:
    """Return minus the cosine with the clean logits, after subtracting the mean from both."""
    return -encoder.compute_cosine(_center_logits(logits), _center_logits(clean_logits))


def blend(logits: Array, labels: Array, clean_logits: Array) -> Array:
    """Return `smooth_error` plus `logit_cosine`, weighted so that their gradients are comparable.

    The cosine has a gradient on every image, and the smooth error stresses those not yet fooled.
    """
    cosine_weight = math.sqrt(logits.shape[-1]) / 4
    return smooth_error(logits, labels) + cosine_weight * logit_cosine(logits, labels, clean_logits)


def cosine(embeddings: Array, clean: Array) -> Array:
    """For an encoder, return minus the cosine with the clean embedding. Both are (N, size)."""
    return -encoder.compute_cosine(embeddings, clean)


LOSSES: dict[str, Loss] = {
    "blend": blend,
    "smooth": smooth_error,
    "cross_entropy": cross_entropy,
    "clamped": cross_entropy,
    "margin": margin,
    "logit": negative_logit,
    "log_odds": log_odds,
    "lead": lead,
    "takeover": takeover,
    "cosine": logit_cosine,
    "embedding_cosine": cosine,
}
# These get normalised logits. The rest get the model's own, as their published forms do.
_NORMALIZED_LOSSES = ("blend", "smooth", "log_odds", "lead", "takeover")
_OPTIONAL_INPUTS = (
    "clean_logits",
    "features",
    "clean_features",
    "activations",
    "clean_activations",
)


def list_optional_inputs(loss: str | Loss) -> list[str]:
    """Return the names in `_OPTIONAL_INPUTS` that are parameters of `loss`."""
    parameters = inspect.signature(LOSSES[loss] if isinstance(loss, str) else loss).parameters
    return [name for name in _OPTIONAL_INPUTS if name in parameters]


def compute_signed_loss(
    loss: str | Loss,
    logits: Array,
    labels: Array,
    is_targeted: bool,
    logit_factor: Array | float,
    optional_inputs: Mapping[str, Any],
) -> Array:
    """Return the value to minimise for each image. A clamp stops the gradient of a fooled image."""
    function = LOSSES[loss] if isinstance(loss, str) else loss

    def compute_image_loss(*rows: Any) -> Array:
        """A batch of one image, so that a loss which returns the batch's mean works too."""
        image_logits, label, keywords = jax.tree.map(lambda row: row[None], rows)
        value = function(image_logits, label, **keywords)
        if not hasattr(value, "shape"):
            raise InputError(
                f"loss must return an array with a value for each image, not {value!r}"
            )
        return value.sum()

    logits = logits * logit_factor if loss in _NORMALIZED_LOSSES else logits
    keywords = {name: optional_inputs[name] for name in list_optional_inputs(loss)}
    values = jax.vmap(compute_image_loss)(logits, labels, keywords)
    signed_values = values if is_targeted else -values
    return jnp.maximum(signed_values, -_CLAMP) if loss in ("clamped", "margin") else signed_values
