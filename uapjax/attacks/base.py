"""The interface between an attack and the loops that run it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

from jax import Array

from uapjax.attacks.batch import Batch
from uapjax.core.classifier import Classifier
from uapjax.core.threats import Threat
from uapjax.errors import InputError
from uapjax.pytree import PyTree

# A step's diagnostics. Its scalars become the history, and "gradients" is also summed.
Info = Mapping[str, Any]
# `fooling_rate(delta, clip)` returns a perturbation's rate on all the fit images.
FoolingRate = Callable[[Array, bool], Any]


class Plan(NamedTuple):
    """The batches and steps that an algorithm needs from a loop.

    Attributes:
        batch_size: the images in each step.
        steps: the total number of steps.
        validate_every: the steps between calls of `validate`; None for no calls.
        sharded: `step` uses `Batch.total`, so its batch may be split over devices.
        vmappable: `step` has no data-dependent loop, so several runs may advance under `vmap`.
        trains: the weights change, and batches carry true labels.
        precision: that of the classifier that `step` receives; see `Classifier.prepare`.
        restarts: the run begins with this many independent restarts, which an accelerator may
            run under `vmap`. `with_restarts` sets it.
        restart_steps: the steps in each of those restarts.
        uses_outputs: batches also carry the model's clean `outputs`.
    """

    batch_size: int
    steps: int
    validate_every: int | None = None
    sharded: bool = False
    vmappable: bool = False
    trains: bool = False
    precision: str = "float32"
    restarts: int = 1
    restart_steps: int = 0
    uses_outputs: bool = False


def count_batches(image_count: int, batch_size: int) -> int:
    """Return the number of batches that hold `image_count` images. The last may be partial."""
    return -(-image_count // batch_size)


class Algorithm(PyTree):
    """Anything that the loops can run: an attack, or training. Its fields are its settings."""

    # Part of every run's id. Raise it in the built-in class whose results change; raise this one
    # for a change to the shared code, such as the order of the images or the random keys.
    behavior_version: ClassVar[int] = 1
    uses_images: ClassVar[bool] = True  # if False, every batch is zeros, whatever data is given
    uses_gradients: ClassVar[bool] = True  # if False, the model need not be differentiable

    def with_defaults(self, classifier: Classifier, num_images: int) -> Self:
        """Return a copy with the settings filled in that depend on the model or the data."""
        return self

    def plan(self, classifier: Classifier, num_images: int) -> Plan:
        """Return the run's `Plan`: by default, five epochs in batches of 32."""
        batch_size = min(32, num_images)
        return Plan(batch_size, 5 * count_batches(num_images, batch_size))

    def init(self, key: Array, classifier: Classifier) -> Any:
        """Return the initial state, which is any pytree of arrays."""
        raise InputError(f"{type(self).__name__} must define init(key, classifier)")

    def step(
        self, key: Array, state: Any, classifier: Classifier, batch: Batch
    ) -> tuple[Any, Info]:
        """Learn from one batch, and return the next state and a dict of diagnostics."""
        raise InputError(f"{type(self).__name__} must define step(key, state, classifier, batch)")

    def validate(self, state: Any, fooling_rate: FoolingRate) -> tuple[Any, Any]:
        """Return the new state and a score. It is called every `Plan.validate_every` steps."""
        raise NotImplementedError

    def done(self, state: Any) -> Array | bool:
        """Return whether to stop before the plan's last step."""
        return False

    def start_restart(self, key: Array, classifier: Classifier, step: Array) -> Any:
        """Return the state of the restart that begins at `step`. `key` is the previous step's."""
        raise NotImplementedError

    def merge_restarts(self, states: Any, classifier: Classifier) -> Any:
        """Return the state after the last restart, from all their final states, stacked."""
        raise NotImplementedError


class Attack(Algorithm):
    """Subclass this, with `init` and `step`, and `fit`, `craft` and sweeps run it.

    Example:
        >>> import jax.numpy as jnp
        >>> from uapjax import Ball
        >>> class Brighten(Attack):
        ...     step_size: float = 0.01
        ...
        ...     def init(self, key, classifier):
        ...         return jnp.zeros(classifier.input_shape)
        ...
        ...     def step(self, key, delta, classifier, batch):
        ...         return self.ball.project(delta + self.step_size), {}
        >>> Brighten(Ball("linf", 0.1), step_size=0.02)
        Brighten(ball=Ball(norm='linf', radius=0.1), step_size=0.02)
    """

    ball: Threat
    """The allowed perturbations: a `Ball` or a `Patch`."""

    def delta(self, state: Any) -> Array:
        """Return the state's perturbation: by default its attribute `delta`, or the state."""
        return getattr(state, "delta", state)

    def validate(self, state: Any, fooling_rate: FoolingRate) -> tuple[Any, Any]:
        """Return the state and a score: by default, its fooling rate on all the fit images."""
        return state, fooling_rate(self.delta(state), True)

    def summary(self, state: Any, scores: Sequence[float]) -> dict[str, Any]:
        """Return JSON for the result's `meta`, from the last state and `validate`'s scores."""
        return {"validation_scores": list(scores)} if scores else {}

    def for_budget(self, gradients: int) -> Self:
        """Return a copy with the settings that suit a run that is stopped after `gradients`."""
        return self

    def for_warm_start(self) -> Self:
        """Return a copy with the settings that suit a run from `initial_delta`."""
        return self

    def with_delta(self, state: Any, classifier: Classifier, delta: Array) -> Any:
        """Return `state` with another perturbation. A run from `initial_delta` calls it."""
        if not hasattr(state, "delta"):
            if not hasattr(state, "shape"):
                name = type(self).__name__
                raise InputError(f"for initial_delta, {name} must define with_delta")
            return delta
        is_named_tuple = isinstance(state, tuple)
        return state._replace(delta=delta) if is_named_tuple else replace(state, delta=delta)

    def reset_schedule(self, state: Any, classifier: Classifier, step_count: Any) -> Any:
        """Return `state`, set up to run for `step_count` more steps. `with_restarts` calls it."""
        return state

    def vary_trial(self, state: Any, index: Array, is_challenger: Array) -> Any:
        """Return the state from which short run `index` of `with_restarts` begins."""
        return state
