"""The state of a DeepFool search, and the classifier's linearisation at its current point."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.core.classifier import Classifier
from uapjax.core.decisions import is_fooled, predict_labels
from uapjax.pytree import format_repr

# Steps aim this far past a plane, so that rounding cannot undo a change of class, and ties break.
_LOGIT_TOLERANCE = 1e-5  # relative to the largest logit


class DeepFoolResult(NamedTuple):
    """The result of DeepFool. With several images, each field has a leading axis.

    Attributes:
        perturbation: (H, W, C); it includes the overshoot, and keeps the pixels in [0, 1].
        label: the prediction on image + perturbation; -1 if the logits are NaN.
        steps: the number of steps taken.
        success: whether `label` differs from the prediction on the image; or is the target.
        gradients: the number of backward passes.
    """

    perturbation: Array
    label: Array
    steps: Array
    success: Array
    gradients: Array

    def __repr__(self) -> str:
        return format_repr(DeepFoolResult, self._asdict())


class Candidates(NamedTuple):
    """What the first prediction fixes for the rest of a search."""

    original_label: Array  # -1 until it is known
    classes: Array  # (candidates - 1,), the likeliest other classes
    initial_gaps: Array  # (candidates - 1,)


class SearchState(NamedTuple):
    result: DeepFoolResult  # the smallest success so far, or else the latest point
    offset: Array  # (H, W, C), the perturbation to evaluate next
    candidates: Candidates
    slopes: Array  # (candidates - 1,), kept for screening
    refinement_count: Array
    is_done: Array


class Linearization(NamedTuple):
    label: Array  # the prediction; -1 if the point or its logits are NaN
    candidates: Candidates
    gaps: Array  # (candidates - 1,), the original label's logit minus each candidate's
    logit_margin: Array  # the prediction's logit minus the original label's
    tolerance: Array  # in logits
    success: Array  # the prediction has changed
    is_adversarial: Array  # it has, by more than rounding
    compute_normal: Callable[[Array], Array]  # ∇(a class's logit - the original label's)


def linearize(
    classifier: Classifier, point: Array, state: SearchState, target: Array | int | None = None
) -> Linearization:
    """Run the forward pass at `point`. Each call of `compute_normal` is one backward pass.

    With a `target`, that is the only candidate, and the likeliest other class stands for the
    original label.
    """
    logits, pullback = jax.vjp(lambda x: classifier(x[None])[0], point)
    label = jnp.where(jnp.isfinite(point).all(), predict_labels(logits), -1)

    is_first = state.result.steps == 0
    original_label, classes, initial_gaps = state.candidates
    if target is None:
        original_label = jnp.where(original_label < 0, label, original_label)
        _, likeliest_classes = lax.top_k(logits.at[original_label].set(-jnp.inf), len(classes))
        classes = jnp.where(is_first, likeliest_classes, classes)
        success = is_fooled(original_label, label)
    else:
        original_label = logits.at[target].set(-jnp.inf).argmax().astype(jnp.int32)
        classes = jnp.full_like(classes, target)
        success = (label == target) & (label >= 0)
    gaps = logits[original_label] - logits[classes]
    candidates = Candidates(original_label, classes, jnp.where(is_first, gaps, initial_gaps))

    logit_margin = logits[label] - logits[original_label]
    tolerance = _LOGIT_TOLERANCE * jnp.where(jnp.isfinite(logits), jnp.abs(logits), 0).max()
    is_adversarial = success & ((logit_margin >= tolerance / 2) | is_first)

    def compute_normal(class_index: Array) -> Array:
        indices = jnp.arange(len(logits))
        cotangent = (indices == class_index).astype(logits.dtype) - (indices == original_label)
        return pullback(cotangent)[0]

    return Linearization(
        label, candidates, gaps, logit_margin, tolerance, success, is_adversarial, compute_normal
    )
