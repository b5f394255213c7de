"""When a prediction counts as fooled, and how far it is from the decision boundary."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def predict_labels(logits: Array) -> Array:
    """Return the top class, or -1 where a logit is NaN or +∞ (which `argmax` would select)."""
    is_valid = jnp.isfinite(logits.max(axis=-1)) & ~jnp.isnan(logits).any(axis=-1)
    return jnp.where(is_valid, logits.argmax(axis=-1), -1).astype(jnp.int32)


def is_fooled(clean_labels: Any, attacked_labels: Any) -> Any:
    """Return whether each prediction changed, for NumPy or JAX arrays.

    A label of -1 stands for NaN logits, and never counts.
    """
    return (attacked_labels != clean_labels) & (attacked_labels >= 0) & (clean_labels >= 0)


def split_logits(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Return each label's logit, (N,), and the logits with the label's set to -∞, (N, classes)."""
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    return jnp.where(is_label, logits, 0).sum(axis=-1), jnp.where(is_label, -jnp.inf, logits)


def compute_log_odds(logits: Array, labels: Array) -> Array:
    """Return log((1 - p) / p), (N,), where p is the softmax probability of each label."""
    label_logits, other_logits = split_logits(logits, labels)
    return jax.nn.logsumexp(other_logits, axis=-1) - label_logits
