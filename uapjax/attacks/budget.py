"""A limit on the gradients of any attack that reports them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from uapjax.attacks.base import Batch, FoolingRate, Info, Plan
from uapjax.attacks.steps import call_step
from uapjax.attacks.wrapper import AttackWrapper
from uapjax.backend.branching import select_tree
from uapjax.core.classifier import Classifier
from uapjax.errors import check_count
from uapjax.pytree import setting


class BudgetState(NamedTuple):
    current: Any  # the wrapped attack's state
    remaining: Array  # gradients; 0 once a step has been discarded


class WithBudget(AttackWrapper):
    """Ends an attack at `gradients`. A step that would exceed them is discarded."""

    gradients: int | None = setting(None, budget=True)
    """Stop the attack after this many image gradients, if its steps report them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("gradients", self.gradients)

    def with_defaults(self, classifier: Classifier, num_images: int) -> Self:
        return self.replace(attack=self._inner.with_defaults(classifier, num_images))

    def plan(self, classifier: Classifier, num_images: int) -> Plan:
        return self._inner.plan(classifier, num_images)._replace(restarts=1)

    def init(self, key: Array, classifier: Classifier) -> BudgetState:
        return BudgetState(self._inner.init(key, classifier), jnp.int32(self.gradients))

    def step(
        self, key: Array, state: BudgetState, classifier: Classifier, batch: Batch
    ) -> tuple[BudgetState, Info]:
        current, info = call_step(self._inner, key, state.current, classifier, batch)
        if "gradients" not in info:
            return state._replace(current=current), info
        remaining = state.remaining - jnp.int32(info["gradients"])
        current = select_tree(remaining >= 0, current, state.current)
        info = {**info, "gradients": jnp.where(remaining >= 0, info["gradients"], 0)}
        return BudgetState(current, jnp.maximum(remaining, 0)), info

    def validate(self, state: BudgetState, fooling_rate: FoolingRate) -> tuple[BudgetState, Any]:
        current, score = self._inner.validate(state.current, fooling_rate)
        return state._replace(current=current), score

    def done(self, state: BudgetState) -> Array:
        return (state.remaining == 0) | self._inner.done(state.current)

    def delta(self, state: BudgetState) -> Array:
        return self._inner.delta(state.current)

    def summary(self, state: BudgetState, scores: Sequence[float]) -> dict[str, Any]:
        return self._inner.summary(state.current, scores)
