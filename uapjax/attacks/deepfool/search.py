"""DeepFool's search for one image. `DeepFool.step` is the algorithm."""

from functools import partial
from typing import ClassVar

import chex
import jax.numpy as jnp
from jax import Array, lax

from uapjax.attacks.deepfool import nearest
from uapjax.attacks.deepfool.plane import Step, compute_norm, step_through_clip, step_to_plane
from uapjax.attacks.deepfool.state import (
    Candidates,
    DeepFoolResult,
    Linearization,
    SearchState,
    linearize,
)
from uapjax.backend import sizing
from uapjax.backend.branching import (
    compute_if,
    compute_in_active_rows,
    reduce_any_over_batch,
    select_tree,
)
from uapjax.core.classifier import Classifier
from uapjax.core.threats import perturb
from uapjax.errors import check_choice, check_count, check_range
from uapjax.pytree import PyTree

_PIXEL_TOLERANCE = 2e-7  # a few float32 steps of a pixel, by which a step aims past its plane
# Later steps also aim past it by this fraction of the initial gap, or they would converge slowly.
_PROGRESS_MARGIN = 2e-3
# The box makes steps on digits long, and the boundary curves along them. Taking only these
# fractions of the first such steps gives a norm that is a tenth smaller.
_DAMPING = (0.4, 0.7, 1.0)


class DeepFool(PyTree):
    """The settings of `uapjax.deepfool`, and its loop."""

    behavior_version: ClassVar[int] = 1
    norm: str = "l2"
    candidates: int = 10
    overshoot: float | Array = 0.02
    max_steps: int | Array = 50
    clip: bool = True
    screen: bool = False
    refine: int = 0
    precision: str = "mixed"

    def __post_init__(self) -> None:
        check_choice("DeepFool norm", self.norm, ("l2", "linf"))
        check_count("candidates", self.candidates, minimum=2)
        check_range("overshoot", self.overshoot)
        check_range("max_steps", self.max_steps)
        check_count("refine", self.refine, minimum=0)
        check_choice("DeepFool precision", self.precision, ("mixed", "float32"))

    def step(self, classifier: Classifier, image: Array, state: SearchState) -> SearchState:
        """Run one forward pass and, unless the search is over, the backward passes of one move."""
        # Linearise the classifier at x + r.
        linear = self._linearize(classifier, perturb(image, state.offset, self.clip), state)
        result = self._select_result(state, linear)
        is_active = ~state.is_done & (linear.label >= 0) & (result.steps < self.max_steps)

        # While the label is unchanged: r ← r + (1 + overshoot) · (the step to the nearest plane).
        is_stepping = is_active & ~linear.is_adversarial
        plane = self._find_nearest_plane(classifier, image, state, linear, is_stepping)
        offset = state.offset + jnp.float32(1 + self.overshoot) * plane.move

        # Once it has changed, `refine` times: r ← the projection of r onto the boundary's normal.
        can_refine = (result.steps > 0) & (state.refinement_count < self.refine)
        is_refining = is_active & linear.is_adversarial & can_refine
        if self.refine:
            offset = compute_if(
                is_refining, lambda: self._project_onto_normal(image, state, linear), offset
            )

        offset = self._clip_offset(image, offset)
        has_moved = (is_stepping | is_refining) & (offset != state.offset).any()
        gradient_count = result.gradients + plane.gradient_count + is_refining
        return SearchState(
            result=result._replace(steps=result.steps + has_moved, gradients=gradient_count),
            offset=jnp.where(has_moved, offset, state.offset),
            candidates=linear.candidates,
            slopes=plane.slopes,
            refinement_count=state.refinement_count + is_refining,
            is_done=~has_moved,
        )

    def init(
        self, classifier: Classifier, image: Array, original_label: Array | int = -1
    ) -> SearchState:
        chex.assert_shape(image, classifier.input_shape)
        classifier.require_classes("DeepFool")
        # These are made from the image, so that under `shard_map` they vary across devices too.
        offset = jnp.zeros_like(image)
        zero = jnp.zeros_like(image, jnp.int32, shape=())
        zeros = jnp.zeros_like(image, shape=min(self.candidates, classifier.num_classes) - 1)
        result = DeepFoolResult(offset, zero, zero, zero > 0, zero)
        candidates = Candidates(zero + jnp.int32(original_label), zeros.astype(jnp.int32), zeros)
        return SearchState(result, offset, candidates, zeros, zero, zero > 0)

    def solve(
        self, classifier: Classifier, image: Array, original_label: Array | int = -1
    ) -> DeepFoolResult:
        """Run to the end. If the prediction already differs from `original_label`, take no step.

        To a gradient taken through it, the result is a constant.
        """
        settings, classifier, image = lax.stop_gradient((self, classifier, image))
        return lax.while_loop(
            lambda state: reduce_any_over_batch(~state.is_done),
            partial(settings.step, classifier, image),
            settings.init(classifier, image, original_label),
        ).result

    def _linearize(self, classifier: Classifier, point: Array, state: SearchState) -> Linearization:
        return linearize(classifier, point, state)

    def _select_result(self, state: SearchState, linear: Linearization) -> DeepFoolResult:
        """Return the current point; while a success is refined, only if it is a smaller one."""
        previous = state.result
        current = previous._replace(
            perturbation=state.offset, label=linear.label, success=linear.success
        )
        previous_norm = compute_norm(previous.perturbation, self.norm)
        is_better = linear.is_adversarial & (compute_norm(state.offset, self.norm) < previous_norm)
        return select_tree(
            state.is_done | ((state.refinement_count > 0) & ~is_better), previous, current
        )

    def _find_nearest_plane(
        self,
        classifier: Classifier,
        image: Array,
        state: SearchState,
        linear: Linearization,
        is_active: Array,
    ) -> nearest.Nearest:
        """Return the step to the nearest candidate's plane; no move unless `is_active`."""
        step_index = state.result.steps
        damping = jnp.array(_DAMPING, jnp.float32).at[step_index].get(mode="clip")
        damping = jnp.where(step_index + 1 >= self.max_steps, 1, damping)

        def compute_step(index: Array) -> Step:
            normal = linear.compute_normal(linear.candidates.classes[index])
            gap = linear.gaps[index] + linear.tolerance + _PIXEL_TOLERANCE * jnp.abs(normal).max()
            initial_gap = linear.candidates.initial_gaps[index]
            gap += jnp.where(step_index > 0, _PROGRESS_MARGIN * initial_gap, 0)
            return self._step_to_plane(normal, gap, image + state.offset, damping)

        no_move = nearest.Nearest(jnp.zeros_like(image), state.slopes, jnp.zeros_like(step_index))
        min_passes = sizing.get_min_backward_batch_size(classifier)
        if self.screen:
            gaps = linear.gaps + linear.tolerance
            return nearest.find_by_screening(compute_step, gaps, no_move, is_active, min_passes)
        max_group_size = sizing.get_max_candidate_count(classifier)
        find = partial(nearest.find_exactly, compute_step, state.slopes, max_group_size)
        return compute_in_active_rows(is_active, find, no_move, -(-min_passes // len(state.slopes)))

    def _project_onto_normal(
        self, image: Array, state: SearchState, linear: Linearization
    ) -> Array:
        """Return the shortest step from `image` to the boundary's tangent plane (SuperDeepFool)."""
        normal = linear.compute_normal(linear.label)
        gap = (normal * state.offset).sum() - linear.logit_margin
        step = self._step_to_plane(
            normal, (1 + _PROGRESS_MARGIN) * gap + linear.tolerance, image, 1.0
        )
        return jnp.where(gap > 0, step.move, state.offset)

    def _step_to_plane(
        self, normal: Array, gap: Array, point: Array, damping: Array | float
    ) -> Step:
        box = (-point, 1 - point) if self.clip else None
        return step_to_plane(normal, gap, box, self.norm, damping)

    def _clip_offset(self, image: Array, offset: Array) -> Array:
        return jnp.clip(offset, -image, 1 - image) if self.clip else offset


class TargetedDeepFool(DeepFool):
    """Each step crosses the boundary between the current prediction and `target`."""

    target: int | Array = 0

    def _linearize(self, classifier: Classifier, point: Array, state: SearchState) -> Linearization:
        return linearize(classifier, point, state, self.target)


class DeepFoolThroughClip(DeepFool):
    """DeepFool from x + v, which may lie outside [0, 1] and is clipped only to be classified.

    Each step follows the normal, and is lengthened by what the clip removes. On a black background,
    steps within the box could only increase v, which halves the fooling rate.
    """

    def _step_to_plane(
        self, normal: Array, gap: Array, point: Array, damping: Array | float
    ) -> Step:
        return step_through_clip(normal, gap, point, self.norm)

    def _clip_offset(self, image: Array, offset: Array) -> Array:
        return offset
