"""The algorithm of "Universal adversarial perturbations" (Moosavi-Dezfooli et al., CVPR 2017)."""

import logging
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.attacks.base import Attack, Batch, FoolingRate, Info, Plan, count_batches
from uapjax.attacks.deepfool.search import DeepFool, DeepFoolThroughClip
from uapjax.backend import sizing
from uapjax.core.classifier import Classifier
from uapjax.core.decisions import predict_labels
from uapjax.core.threats import Ball, perturb
from uapjax.errors import check_count, check_range
from uapjax.pytree import format_repr, setting

log = logging.getLogger("uapjax")
_ACCELERATOR_LOOKAHEAD = 16


class UniversalState(NamedTuple):
    delta: Array  # (H, W, C)
    best_delta: Array  # `delta` at the end of the best epoch
    best_rate: Array  # -1 until an epoch is scored

    def __repr__(self) -> str:
        return format_repr(UniversalState, {"delta": self.delta})


class _Counts(NamedTuple):
    gradients: Array
    searches: Array  # the images that were not yet fooled
    successes: Array  # the searches that crossed a boundary


class UniversalDeepFool(Attack):
    """For each image x that v does not yet fool: v ← project(v + deepfool(x + v)).

    A search that fails is dropped. The result is v after the epoch with the best rate on the fit
    images.

    Example:
        >>> UniversalDeepFool(Ball("linf", 0.1), screen=True)
        UniversalDeepFool(ball=Ball(norm='linf', radius=0.1), screen=True)

    References:
        Moosavi-Dezfooli et al., "Universal adversarial perturbations", CVPR 2017, Algorithm 1.
    """

    behavior_version: ClassVar[int] = 1
    ball: Ball
    goal: float = 0.8
    """Stop once this fraction of the fit images is fooled; the paper's 1 - δ."""
    max_passes: int = setting(10, budget=True)
    """Stop after this many epochs in any case."""
    block_size: int = 1
    """Above 1, a variant for accelerators: solve this many images at once, and add the mean."""
    lookahead: int | None = setting(None, neutral=True)
    """Images classified at once to find the next one not yet fooled; it changes only the speed."""
    inner_norm: str = "l2"
    """The norm of DeepFool's own steps: l2 or linf."""
    candidates: int = 10
    """The number of top classes that DeepFool considers."""
    overshoot: float = 0.02
    """How far DeepFool steps past a boundary, as a fraction of the step."""
    max_steps: int | Array = 10
    """The limit on DeepFool's steps for each image."""
    screen: bool = False
    """Differentiate only the classes that could be nearest."""
    clip: bool = True
    """Keep the attacked images within 0 to 1, which the authors' code does not."""
    precision: str = "mixed"
    """float32, or bfloat16 in the backward pass (mixed)."""

    def __post_init__(self) -> None:
        check_range("goal", self.goal, high=1)
        check_count("max_passes", self.max_passes)
        check_count("block_size", self.block_size)
        check_count("lookahead", 1 if self.lookahead is None else self.lookahead)
        self._make_deepfool()

    def update_delta(
        self, delta: Array, classifier: Classifier, batch: Batch
    ) -> tuple[Array, _Counts]:
        """The paper's update, for a batch of one image. A larger block adds the mean of r."""
        # r ← deepfool(x + v), which is 0 if v already fools x
        step_sum, counts = self._sum_deepfool_steps(delta, classifier, batch)
        # v ← project(v + r)
        return self.ball.project(delta + step_sum / jnp.maximum(counts.successes, 1)), counts

    def step(
        self, key: Array, state: UniversalState, classifier: Classifier, batch: Batch
    ) -> tuple[UniversalState, Info]:
        is_one_update = self.block_size > 1 or len(batch.images) == 1
        update = self.update_delta if is_one_update else self._update_sequentially
        delta, counts = update(state.delta, classifier.prepare(self.precision), batch)
        loss = counts.searches / jnp.maximum(batch.total(batch.mask.sum()), 1)
        info = {
            "loss": loss,
            "fooling_rate": 1 - loss,
            "gradients": counts.gradients,
            "l2": jnp.linalg.norm(delta.ravel()),
        }
        return state._replace(delta=delta), info

    def plan(self, classifier: Classifier, num_images: int) -> Plan:
        classifier.require_classes("UniversalDeepFool")
        has_blocks = self.block_size > 1
        lookahead = self.lookahead or (1 if sizing.is_on_cpu() else _ACCELERATOR_LOOKAHEAD)
        lookahead = min(lookahead, sizing.get_max_batch_size(classifier))
        batch_size = min(self.block_size if has_blocks else lookahead, num_images)
        epoch_steps = count_batches(num_images, batch_size)
        step_count = self.max_passes * epoch_steps
        return Plan(batch_size, step_count, epoch_steps, has_blocks, precision=self.precision)

    def init(self, key: Array, classifier: Classifier) -> UniversalState:
        zeros = jnp.zeros(classifier.input_shape, jnp.float32)
        return UniversalState(zeros, zeros, jnp.float32(-1))

    def validate(
        self, state: UniversalState, fooling_rate: FoolingRate
    ) -> tuple[UniversalState, Any]:
        rate = fooling_rate(state.delta, self.clip)
        best_delta = jnp.where(jnp.float32(rate) > state.best_rate, state.delta, state.best_delta)
        return UniversalState(state.delta, best_delta, jnp.maximum(state.best_rate, rate)), rate

    def done(self, state: UniversalState) -> Array:
        return state.best_rate >= self.goal - 1e-7  # either may have been rounded

    def delta(self, state: UniversalState) -> Array:
        return jnp.where(state.best_rate < 0, state.delta, state.best_delta)

    def summary(self, state: UniversalState, scores: Sequence[float]) -> dict[str, Any]:
        is_goal_met = bool(self.done(state))
        if scores and not is_goal_met:  # a budget can end the run within its first epoch
            log.warning(
                "the goal of %.0f%% was missed: the best of %d epochs fooled %.1f%% of the images",
                100 * self.goal,
                len(scores),
                100 * max(scores, default=0),
            )
        return {"pass_rates": list(scores), "goal_met": is_goal_met}

    def _make_deepfool(self) -> DeepFool:
        cls = DeepFoolThroughClip if self.clip else DeepFool
        return cls(
            norm=self.inner_norm,
            candidates=self.candidates,
            overshoot=self.overshoot,
            max_steps=self.max_steps,
            clip=self.clip,
            screen=self.screen,
            precision=self.precision,
        )

    def _sum_deepfool_steps(
        self, delta: Array, classifier: Classifier, batch: Batch
    ) -> tuple[Array, _Counts]:
        """Return the sum of the successful perturbations of x + v, over all devices."""
        solve = jax.vmap(self._make_deepfool().solve, (None, 0, 0))

        def solve_part(part: Batch) -> tuple[tuple[Array, _Counts], None]:
            # A search from NaN, or from a point that is already fooled, ends at once.
            points = jnp.where(part.mask[:, None, None, None], part.images + delta, jnp.nan)
            results = solve(classifier, points, part.labels)
            is_success = results.success & (results.steps > 0)
            step_sum = jnp.where(is_success[:, None, None, None], results.perturbation, 0).sum(0)
            counts = _Counts(results.gradients, results.gradients > 0, is_success)
            return (step_sum, jax.tree.map(lambda rows: rows.sum(dtype=jnp.int32), counts)), None

        max_part_size = sizing.get_max_batch_size(classifier) // (self.candidates - 1)
        return batch.total(batch.in_parts(solve_part, max_part_size)[0])

    def _update_sequentially(
        self, delta: Array, classifier: Classifier, batch: Batch
    ) -> tuple[Array, _Counts]:
        """Call `update_delta` on each image in order. One forward pass skips the fooled ones."""
        indices = jnp.arange(len(batch.images))
        no_counts = _Counts(*jnp.zeros(3, jnp.int32))

        def visit_next_image(carry: tuple[Array, Array, _Counts]) -> tuple[Array, Array, _Counts]:
            start, delta, counts = carry
            predictions = predict_labels(classifier(perturb(batch.images, delta, self.clip)))
            is_pending = (predictions == batch.labels) & batch.mask & (indices >= start)
            index = jnp.where(is_pending.any(), is_pending.argmax(), len(indices))
            row = jax.tree.map(lambda rows: lax.dynamic_slice_in_dim(rows, index, 1), batch)
            new_delta, new_counts = lax.cond(
                is_pending.any(),
                lambda: self.update_delta(delta, classifier, row),
                lambda: (delta, no_counts),
            )
            return index + 1, new_delta, jax.tree.map(jnp.add, counts, new_counts)

        carry = (indices[0], delta, no_counts)
        return lax.while_loop(lambda carry: carry[0] < len(indices), visit_next_image, carry)[1:]
