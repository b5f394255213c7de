"""Restarts for any attack: several short runs, and then a long run from the best of them.

Restarts differ in their random keys and in their batches. A universal perturbation settles early
on a class to send images to, and some classes work much better than others.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from uapjax.attacks.base import Attack, Batch, FoolingRate, Info, Plan
from uapjax.attacks.steps import call_step, check_attack
from uapjax.attacks.wrapper import AttackWrapper
from uapjax.backend.branching import select_tree
from uapjax.core.classifier import Classifier
from uapjax.errors import InputError, check_count
from uapjax.pytree import format_repr, setting


class RestartState(NamedTuple):
    delta: Array  # the best perturbation so far
    current: Any  # the wrapped attack's state
    best: Any  # its state at the end of the best restart
    best_score: Array  # -∞ until a restart ends
    score_sum: Array  # over the second half of the current restart
    step: Array
    step_count: Array  # of the restarts and the long run together

    def __repr__(self) -> str:
        return format_repr(RestartState, {"delta": self.delta})


def _get_score(info: Info) -> Array:
    """Return a step's score. It is measured on a batch before the attack has learnt from it."""
    for name in ("trial_score", "targeted_rate", "fooling_rate"):
        if name in info:
            return jnp.mean(info[name])
    if "loss" not in info:
        raise InputError(
            "restarts are ranked by the 'trial_score', 'targeted_rate', 'fooling_rate' or 'loss' "
            f"in a step's info, which has only {sorted(info)}"
        )
    return -jnp.mean(info["loss"])


class WithRestarts(AttackWrapper):
    """The attack that `with_restarts` returns."""

    behavior_version: ClassVar[int] = 1
    count: int = setting(4, budget=True)
    """The number of restarts."""
    steps: int | None = setting(None, budget=True)
    """The total number of steps; by default that of the wrapped attack's plan."""
    has_challenger: bool = False
    """After the restarts, one more short run continues the best of them, and may replace it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("count", self.count)

    @property
    def _trial_count(self) -> Any:
        """The number of short runs: the restarts, and any challenger."""
        return self.count + self.has_challenger

    def with_defaults(self, classifier: Classifier, num_images: int) -> Self:
        attack = self._inner.with_defaults(classifier, num_images)
        steps = self.steps or attack.plan(classifier, num_images).steps
        if self.count > 1 and self._count_restart_steps(steps) == 0:
            raise InputError(
                f"count={self.count} restarts need {2 * self._trial_count} steps, not {steps}"
            )
        return self.replace(attack=attack, steps=steps)

    def plan(self, classifier: Classifier, num_images: int) -> Plan:
        plan = self._inner.plan(classifier, num_images)
        steps = self.steps or plan.steps
        # An attack that may stop by itself ends the whole run, so its restarts are not independent.
        if not plan.vmappable or type(self.attack).done is not Attack.done:
            return plan._replace(steps=steps, restarts=1)
        restart_steps = self._count_restart_steps(steps)
        return plan._replace(steps=steps, restarts=self.count, restart_steps=restart_steps)

    def init(self, key: Array, classifier: Classifier) -> RestartState:
        if self.steps is None:
            raise InputError("to step restarts by hand, pass `steps` to with_restarts")
        return self._start(self._inner.init(key, classifier), classifier, self.steps)

    def step(
        self, key: Array, state: RestartState, classifier: Classifier, batch: Batch
    ) -> tuple[RestartState, Info]:
        current, info = call_step(self._inner, key, state.current, classifier, batch)

        length = self._count_restart_steps(state.step_count)
        position = state.step % jnp.maximum(length, 1)
        ends_restart = (state.step < length * self._trial_count) & (position + 1 == length)
        score_sum = state.score_sum + jnp.where(2 * position >= length, _get_score(info), 0)
        mean_score = score_sum / jnp.maximum(length // 2, 1)
        is_best = ends_restart & (mean_score > state.best_score)
        state = state._replace(
            best=select_tree(is_best, current, state.best),
            best_score=jnp.where(is_best, mean_score, state.best_score),
            score_sum=jnp.where(ends_restart, 0, score_sum),
            step=state.step + 1,
        )

        successor = self._start_next_run(key, state, classifier)
        state = self._with_current(state, select_tree(ends_restart, successor, current))
        return state, {name: value for name, value in info.items() if name != "trial_score"}

    def validate(self, state: RestartState, fooling_rate: FoolingRate) -> tuple[RestartState, Any]:
        current, score = self._inner.validate(state.current, fooling_rate)
        return self._with_current(state, current), score

    def done(self, state: RestartState) -> Array | bool:
        return self._inner.done(state.current)

    def summary(self, state: RestartState, scores: Sequence[float]) -> dict[str, Any]:
        return self._inner.summary(state.current, scores)

    def reset_schedule(
        self, state: RestartState, classifier: Classifier, step_count: Any
    ) -> RestartState:
        return self._start(state.current, classifier, step_count)

    def for_warm_start(self) -> Self:
        return self.replace(attack=self.attack.for_warm_start())

    def with_delta(self, state: RestartState, classifier: Classifier, delta: Array) -> RestartState:
        return self._with_current(state, self._inner.with_delta(state.current, classifier, delta))

    def start_restart(self, key: Array, classifier: Classifier, step: Array) -> RestartState:
        state = self.init(key, classifier)._replace(step=step)
        return self._with_current(state, self._start_next_run(key, state, classifier))

    def merge_restarts(self, states: RestartState, classifier: Classifier) -> RestartState:
        best_index = states.best_score.argmax()
        state = jax.tree.map(lambda leaf: leaf[best_index], states)._replace(step=states.step[-1])
        unused_key = jax.random.key(0)  # the next run continues the best one
        return self._with_current(state, self._start_next_run(unused_key, state, classifier))

    def _count_restart_steps(self, step_count: Any) -> Any:
        """Return the length of each restart; 0 if there is only the long run."""
        return (self.count > 1) * (step_count // 2 // self._trial_count)

    def _is_in_long_run(self, state: RestartState) -> Array:
        return state.step >= self._count_restart_steps(state.step_count) * self._trial_count

    def _start(self, current: Any, classifier: Classifier, step_count: Any) -> RestartState:
        step_count = jnp.asarray(step_count, jnp.int32)
        length = self._count_restart_steps(step_count)
        trial = self._start_trial(current, classifier, length, jnp.int32(0))
        only_run = self._inner.reset_schedule(current, classifier, step_count)
        current = select_tree(length > 0, trial, only_run)
        return RestartState(
            delta=self._inner.delta(current),
            current=current,
            best=current,
            best_score=jnp.float32(-jnp.inf),
            score_sum=jnp.float32(0),
            step=jnp.int32(0),
            step_count=step_count,
        )

    def _start_trial(self, start: Any, classifier: Classifier, length: Array, index: Array) -> Any:
        start = self._inner.reset_schedule(start, classifier, length)
        return self._inner.vary_trial(start, index, index >= self.count)

    def _start_next_run(self, key: Array, state: RestartState, classifier: Classifier) -> Any:
        """Return the wrapped attack's state for the run that begins at `state.step`."""
        length = self._count_restart_steps(state.step_count)
        index = state.step // jnp.maximum(length, 1)
        start = select_tree(index < self.count, self._inner.init(key, classifier), state.best)
        trial = self._start_trial(start, classifier, length, index)
        long_run = self._inner.reset_schedule(state.best, classifier, state.step_count - state.step)
        return select_tree(self._is_in_long_run(state), long_run, trial)

    def _with_current(self, state: RestartState, current: Any) -> RestartState:
        """Return `state` with a new `current`, and with `delta` brought up to date."""
        has_no_best = state.best_score == -jnp.inf
        is_final = self._is_in_long_run(state) | has_no_best | self._inner.done(current)
        delta = jnp.where(is_final, self._inner.delta(current), self._inner.delta(state.best))
        return state._replace(delta=delta, current=current)


def with_restarts(attack: Attack, count: int, steps: int | None = None) -> WithRestarts:
    """Spend half of an attack's steps on `count` restarts, and continue from the best of them.

    A restart's score is the mean, over its second half, of the first of these that its steps
    report in `info`: "trial_score", "targeted_rate", "fooling_rate", or minus "loss".

    Args:
        attack: any attack.
        count: the number of restarts. With 1, the attack runs as it would alone.
        steps: the total number of steps; by default that of the attack's plan. To call `init`
            and `step` by hand, it must be given.

    Returns:
        An attack, whose state has the best perturbation so far as `delta`.

    Example:
        >>> from uapjax import Ball, FastUniversalDeepFool
        >>> with_restarts(FastUniversalDeepFool(Ball("linf", 0.1)), 3).count
        3
    """
    check_attack(attack)
    return WithRestarts(attack.ball, attack, count, steps)
