"""A faster sum of DeepFool steps: one long step for each image, on a cosine schedule."""

import math
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from uapjax.attacks import losses, schedules
from uapjax.attacks.base import Attack, Batch, Info, Plan, count_batches
from uapjax.attacks.deepfool.plane import step_to_plane
from uapjax.attacks.noise import defaults, tiles
from uapjax.backend import sizing
from uapjax.backend.branching import compute_if
from uapjax.backend.precision import PRECISIONS
from uapjax.core.classifier import Classifier
from uapjax.core.decisions import is_fooled, predict_labels
from uapjax.core.threats import Ball, perturb
from uapjax.errors import check_choice, check_count, check_range
from uapjax.pytree import format_repr, setting


class FastUniversalState(NamedTuple):
    delta: Array  # (H, W, C)
    tile: Array  # the steps are added to it, and `delta` repeats it
    step: Array
    step_count: Array  # the length of the schedule

    def __repr__(self) -> str:
        return format_repr(FastUniversalState, {"delta": self.delta})


class FastUniversalDeepFool(Attack):
    """For each image x that v does not yet fool confidently: v ← project(v + (1 + overshoot)·r).

    r is DeepFool's first step from x + v, towards all the other classes together, so it costs one
    gradient where the paper's search costs up to ninety. This is a variant, not the paper's method.

    Example:
        >>> FastUniversalDeepFool(Ball("linf", 0.1), visits=500)
        FastUniversalDeepFool(ball=Ball(norm='linf', radius=0.1), visits=500)
    """

    behavior_version: ClassVar[int] = 1
    ball: Ball
    visits: int | None = setting(None, budget=True)
    """The total of images, with repeats; by default 1,000, or 4,000 below 128 pixels a side."""
    overshoot: float = 10.0
    """How far a step goes past its plane, as a fraction of the distance to it."""
    longest_step: float = 0.15
    """The limit on a step, as a fraction of the length of a perturbation that fills the ball."""
    confidence: float = 2.0
    """An image gets a step until another class's logit exceeds its label's by this much."""
    block_size: int = 1
    """Above 1, for accelerators: take this many images at once, and add the mean step."""
    tile: int | None = None
    """Repeat one square of this many pixels; 0 for none. By default 32, from 128 pixels a side."""
    clip: bool = True
    """Keep the attacked images within 0 to 1."""
    precision: str = "fast"
    """float32; or bfloat16 in the backward pass (mixed), or in both passes (fast)."""

    def __post_init__(self) -> None:
        check_count("visits", 1 if self.visits is None else self.visits)
        check_count("tile", self.tile or 0, minimum=0)
        check_count("block_size", self.block_size)
        check_choice("precision", self.precision, PRECISIONS)
        for name in ("overshoot", "longest_step", "confidence"):
            check_range(name, getattr(self, name))

    def step(
        self, key: Array, state: FastUniversalState, classifier: Classifier, batch: Batch
    ) -> tuple[FastUniversalState, Info]:
        shape = classifier.input_shape
        sum_steps = partial(self._sum_steps, state, classifier.prepare(self.precision))
        sums, predictions = batch.in_parts(sum_steps, sizing.get_max_batch_size(classifier))
        step_sum, pending_count, gradient_count = batch.total(sums)
        lr_scale = schedules.compute_lr_scale("cosine", state.step / state.step_count)
        tile = state.tile + lr_scale * step_sum / jnp.maximum(pending_count, 1)
        tile = tiles.project(tile, self.ball, shape)
        delta = self.ball.project(tiles.repeat(tile, shape))

        rate = batch.mean(is_fooled(batch.labels, predictions))
        info = {"loss": 1 - rate, "fooling_rate": rate, "gradients": gradient_count}
        return FastUniversalState(delta, tile, state.step + 1, state.step_count), info

    def with_defaults(self, classifier: Classifier, num_images: int) -> Self:
        shape = classifier.input_shape
        default_visits = 1000 if defaults.is_large_input(shape) else 4000
        return self.replace(
            visits=default_visits if self.visits is None else self.visits,
            tile=defaults.get_tile_size(shape) if self.tile is None else self.tile,
            block_size=min(self.block_size, num_images),
        )

    def plan(self, classifier: Classifier, num_images: int) -> Plan:
        classifier.require_classes("FastUniversalDeepFool")
        settings: Any = self.with_defaults(classifier, num_images)
        batch_size = settings.block_size
        step_count = count_batches(settings.visits, batch_size)
        return Plan(batch_size, step_count, sharded=batch_size > 1, precision=self.precision)

    def init(self, key: Array, classifier: Classifier) -> FastUniversalState:
        settings: Any = self.with_defaults(classifier, self.block_size)
        delta = jnp.zeros(classifier.input_shape, jnp.float32)
        tile = tiles.Tile(settings.tile).encode(delta)
        step_count = count_batches(settings.visits, self.block_size)
        return FastUniversalState(delta, tile, jnp.int32(0), jnp.int32(step_count))

    def reset_schedule(
        self, state: FastUniversalState, classifier: Classifier, step_count: Any
    ) -> FastUniversalState:
        return state._replace(step=jnp.int32(0), step_count=jnp.int32(step_count))

    def for_budget(self, gradients: int) -> Self:
        return self.replace(visits=self.visits or gradients)

    def for_warm_start(self) -> Self:
        return self.replace(tile=self.tile or 0)

    def with_delta(
        self, state: FastUniversalState, classifier: Classifier, delta: Array
    ) -> FastUniversalState:
        tile = tiles.Tile(self.tile or 0).encode(delta)
        return state._replace(delta=tiles.repeat(tile, delta.shape), tile=tile)

    def _sum_steps(
        self, state: FastUniversalState, classifier: Classifier, batch: Batch
    ) -> tuple[tuple[Array, Array, Array], Array]:
        """Return (the sum of the steps, their number, the gradients taken), and the predictions."""
        logits, pullback = jax.vjp(classifier, perturb(batch.images, state.delta, self.clip))
        gaps = self.confidence - losses.margin(logits, batch.labels)
        is_pending = batch.mask & (gaps > 0)
        pixel_scale = self.ball.pixel_scale(classifier.input_shape)
        max_length = self.longest_step * pixel_scale * math.sqrt(state.tile.size)

        def compute_step(normal: Array, gap: Array) -> Array:
            step = step_to_plane(tiles.fold(normal, state.tile), gap, None, "l2")
            return step.move * jnp.minimum(1 + self.overshoot, max_length / step.distance)

        def compute_step_sum() -> Array:
            cotangent = jax.grad(lambda z: losses.log_odds(z, batch.labels).sum())(logits)
            moves = jax.vmap(compute_step)(pullback(cotangent)[0], gaps)
            return jnp.where(is_pending[:, None, None, None], moves, 0).sum(0, dtype=jnp.float32)

        step_sum = compute_if(is_pending.any(), compute_step_sum, jnp.zeros_like(state.tile))
        gradient_count = is_pending.any() * batch.mask.sum()
        return (step_sum, is_pending.sum(), gradient_count), predict_labels(logits)
