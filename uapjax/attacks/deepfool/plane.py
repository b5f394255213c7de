"""The shortest step onto a hyperplane that stays within a box."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from uapjax.core.threats import ORDERS

Box = tuple[Array, Array] | None  # the minimum and maximum step of each pixel
_NEWTON_STEPS = 3
_DAMPING_THRESHOLD = 1.1  # a step is damped if the box lengthens it by more than this factor
_UNREACHABLE_COST_FACTOR = 1e12  # so that a plane outside the box is chosen last


class Step(NamedTuple):
    move: Array  # (H, W, C)
    distance: Array  # infinite if no step reaches the plane
    cost: Array  # by which planes are compared


def compute_norm(move: Array, norm: str) -> Array:
    return jnp.linalg.norm(move.ravel(), ORDERS[norm])


def _normalize_plane(normal: Array, gap: Array, norm: str) -> tuple[Array, Array, Array]:
    """Return |normal| and `gap`, scaled so that squares stay in range, and the steepest direction.

    The direction is for the magnitudes alone. `_make_step` restores the normal's signs.
    """
    scale = jnp.abs(normal).max()
    weights = jnp.abs(normal) / scale
    return weights, gap / scale, weights if norm == "l2" else jnp.sign(weights)


def _make_step(
    normal: Array, magnitudes: Array, distance: Array, is_reachable: Array | bool
) -> Step:
    is_valid = jnp.isfinite(distance) & (distance > 0)
    distance = jnp.where(is_valid, distance, jnp.inf)
    move = jnp.where(is_valid, jnp.sign(normal) * magnitudes, 0)
    cost = jnp.where(is_reachable, distance, distance * _UNREACHABLE_COST_FACTOR)
    return Step(move, distance, cost)


def step_to_plane(
    normal: Array, gap: Array, box: Box, norm: str, damping: Array | float = 1
) -> Step:
    """Return the smallest r in `box` with normal·r = gap, for a positive `gap`.

    The solution is clip(t·d), where d is the normal (L2) or its sign (L∞). normal·clip(t·d) is
    concave and piecewise linear in t, so Newton's method approaches it from below.

    If the box lengthens the step noticeably, the step is multiplied by `damping`.
    """
    weights, gap, direction = _normalize_plane(normal, gap, norm)
    # For L2, this is the paper's |f|·w / ‖w‖².
    unconstrained = direction * (gap / (weights * direction).sum())
    if box is None:
        return _make_step(normal, unconstrained, compute_norm(unconstrained, norm), True)

    headroom = jnp.maximum(jnp.where(normal > 0, box[1], -box[0]), 0)
    t = jnp.zeros_like(gap)
    for _ in range(_NEWTON_STEPS):
        is_free = t * direction < headroom
        slope = jnp.where(is_free, weights * direction, 0).sum()
        saturated_gain = jnp.where(is_free, 0, weights * headroom).sum()
        t = jnp.where(slope > 0, (gap - saturated_gain) / slope, t)
    magnitudes = jnp.minimum(t * direction, headroom)
    # If the step closes only part of the gap, its distance is extrapolated to the whole.
    distance = compute_norm(magnitudes, norm) * (gap / (weights * magnitudes).sum())
    is_damped = distance > _DAMPING_THRESHOLD * compute_norm(unconstrained, norm)
    magnitudes *= jnp.where(is_damped, damping, 1)
    return _make_step(normal, magnitudes, distance, (weights * headroom).sum() >= gap)


def step_through_clip(normal: Array, gap: Array, point: Array, norm: str) -> Step:
    """Return the step t·d that closes `gap` after `point` + t·d is clipped to [0, 1].

    A pixel contributes only between its `entry` into [0, 1] and its `exit` at the other bound.
    """
    weights, gap, direction = _normalize_plane(normal, gap, norm)
    position = jnp.where(normal > 0, point, 1 - point)
    entry = jnp.maximum(-position, 0)
    exit = jnp.maximum(1 - position, 0)

    def compute_weighted_sums(*terms: Array) -> Array:
        """On a CPU, one matrix product is much faster than several small sums."""
        rows = jnp.stack(terms).reshape(len(terms), -1)
        return jnp.matmul(rows, weights.ravel(), precision="highest")

    initial_slope, max_gain = compute_weighted_sums(direction, exit - entry)
    t = gap / initial_slope
    for _ in range(_NEWTON_STEPS - 1):
        distance_to_entry = jnp.maximum(entry - t * direction, 0)
        free_direction = jnp.where(t * direction < exit, direction, 0)
        gain, deficit, full_slope, current_slope = compute_weighted_sums(
            jnp.minimum(t * direction, exit) - entry,
            distance_to_entry,
            free_direction,
            free_direction * (distance_to_entry == 0),
        )
        # Either the pixels within [0, 1] close the gap, or all do once they have entered it.
        increment = jnp.minimum((gap - gain - deficit) / current_slope, (gap - gain) / full_slope)
        t += jnp.where(jnp.isfinite(increment), jnp.maximum(increment, 0), 0)
    magnitudes = jnp.minimum(t * direction, 1 + entry)
    return _make_step(normal, magnitudes, compute_norm(magnitudes, norm), max_gain >= gap)
