"""Two ways to find the nearest of the candidate classes' hyperplanes: exact, and screened."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from uapjax.attacks.deepfool.plane import Step
from uapjax.backend.branching import compute_in_active_rows, reduce_any_over_batch, select_tree

# A candidate with an unknown slope is assumed to be at most this much steeper than the steepest.
_SLOPE_BOUND_FACTOR = 1.25


class Nearest(NamedTuple):
    move: Array  # (H, W, C)
    slopes: Array  # (candidates - 1,), the latest logit gap per unit of distance; 0 if unknown
    gradient_count: Array


class _ScreeningState(NamedTuple):
    best_step: Step
    slopes: Array
    is_evaluated: Array  # (candidates - 1,)


def find_exactly(
    compute_step: Callable[[Array], Step], slopes: Array, max_group_size: int
) -> Nearest:
    """Differentiate all candidates, in groups. `compute_step(k)` is the step to the k-th plane."""
    candidate_count = len(slopes)
    group_count = -(-candidate_count // max_group_size)
    group_size = -(-candidate_count // group_count)
    # Equal groups compile once, so the last candidate is repeated as padding.
    indices = jnp.minimum(jnp.arange(group_count * group_size), candidate_count - 1)
    steps = lax.map(compute_step, indices, batch_size=group_size)
    move = lax.dynamic_index_in_dim(steps.move, steps.cost.argmin(), keepdims=False)
    return Nearest(move, slopes, jnp.int32(candidate_count))


def find_by_screening(
    compute_step: Callable[[Array], Step],
    gaps: Array,
    inactive_result: Nearest,
    is_active: Array,
    min_rows: int,
) -> Nearest:
    """Differentiate one candidate at a time, while another could still be nearer than the best.

    A candidate's distance is estimated as its current logit gap over its latest slope. Under
    `vmap`, a round differentiates only the rows that still have such a candidate.
    """

    def estimate_distances(state: _ScreeningState) -> Array:
        is_known = state.slopes > 0
        distances = gaps / jnp.where(
            is_known, state.slopes, _SLOPE_BOUND_FACTOR * state.slopes.max()
        )
        # Until two slopes are known, candidates are evaluated in the order of their logits.
        return jnp.where(state.is_evaluated, jnp.inf, jnp.where(is_known.sum() >= 2, distances, 0))

    def evaluate_next(state: _ScreeningState) -> _ScreeningState:
        index = estimate_distances(state).argmin()
        step = compute_step(index)
        return _ScreeningState(
            select_tree(step.cost < state.best_step.cost, step, state.best_step),
            state.slopes.at[index].set(gaps[index] / step.distance),
            state.is_evaluated.at[index].set(True),
        )

    def is_pending(state: _ScreeningState) -> Array:
        return is_active & (estimate_distances(state).min() < state.best_step.cost)

    def run_round(state: _ScreeningState) -> _ScreeningState:
        return compute_in_active_rows(
            is_pending(state), lambda: evaluate_next(state), state, min_rows
        )

    no_step = Step(inactive_result.move, *jnp.full_like(gaps, jnp.inf, shape=2))
    state = _ScreeningState(no_step, inactive_result.slopes, jnp.zeros_like(gaps, bool))
    state = lax.while_loop(lambda state: reduce_any_over_batch(is_pending(state)), run_round, state)
    return Nearest(state.best_step.move, state.slopes, state.is_evaluated.sum(dtype=jnp.int32))
