"""Gradient estimators: which images of a batch are differentiated, and at what perturbation."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.attacks.batch import Batch
from uapjax.attacks.noise.objective import ImageScores, Objective
from uapjax.errors import check_count, check_range
from uapjax.pytree import PyTree


class Estimate(NamedTuple):
    """What an estimator returns. Each field is over all devices.

    Attributes:
        gradient: of the mean loss, in the perturbation's shape.
        loss: the mean loss.
        fooling_rate: the mean success; with a target, the targeted rate.
        gradients: the number of images that were differentiated.
    """

    gradient: Array
    loss: Array
    fooling_rate: Array
    gradients: Array

    @classmethod
    def of(
        cls, gradient: Array, scores: ImageScores, scored_batch: Batch, gradient_batch: Batch
    ) -> Self:
        """Average `scores` over `scored_batch`, and count the images of `gradient_batch`."""
        return cls(
            gradient,
            scored_batch.mean(scores.loss).astype(jnp.float32),
            scored_batch.mean(scores.fooled).astype(jnp.float32),
            gradient_batch.total(gradient_batch.mask.sum()),
        )


class Minibatch(PyTree):
    """Differentiate every image of the batch. Subclass it for an estimator of your own."""

    shardable = True  # the batch may be split over devices

    def with_step_size(self, step_size: float | Array) -> Self:
        """Return a copy that knows the attack's learning rate, if it needs that."""
        return self

    def images(self, batch_size: int) -> int:
        """Return the number of images to load for one step."""
        return batch_size

    def gradients(self, batch_size: int) -> int:
        """Return the number of image gradients that one step takes."""
        return batch_size

    def estimate(
        self, key: Array, objective: Objective, delta: Array, batch: Batch, batch_size: int
    ) -> Estimate:
        """Return an `Estimate` at `delta`, from `objective.gradient` and `objective.scores`."""
        gradient, scores = objective.gradient(delta, batch)
        return Estimate.of(gradient, scores, batch, batch)


class NearestFirst(Minibatch):
    """Classify `factor` times the batch size, and differentiate the images nearest the boundary."""

    factor: int = 3

    def __post_init__(self) -> None:
        check_count("factor", self.factor)

    def images(self, batch_size: int) -> int:
        return self.factor * batch_size

    def estimate(
        self, key: Array, objective: Objective, delta: Array, batch: Batch, batch_size: int
    ) -> Estimate:
        scores = objective.scores(delta, batch)
        distances = jnp.where(batch.mask, scores.distance, jnp.inf)
        order = jnp.lexsort(batch.gather((batch.index, distances, ~batch.mask)))
        nearest = batch.take(order[:batch_size])
        gradient, _ = objective.gradient(delta, nearest)
        return Estimate.of(gradient, scores, batch, nearest)


class Aggregated(Minibatch):
    """Take sign steps on a copy of the perturbation, and return the mean of their gradients.

    Attributes:
        inner_step: the size of those steps; by default the attack's learning rate.
        inner_batch: the images in each, drawn from the batch.
        repeats: the gradients for each image of the batch.

    References:
        Liu et al., ICCV 2023: stochastic gradient aggregation (SGA).
    """

    inner_step: float | Array | None = None
    inner_batch: int = 10
    repeats: int = 4
    shardable = False

    def __post_init__(self) -> None:
        check_range("inner_step", 0 if self.inner_step is None else self.inner_step)
        check_count("inner_batch", self.inner_batch)
        check_count("repeats", self.repeats)

    def with_step_size(self, step_size: float | Array) -> Self:
        return self.replace(inner_step=step_size) if self.inner_step is None else self

    def gradients(self, batch_size: int) -> int:
        inner_size = min(self.inner_batch, batch_size)
        return self.repeats * batch_size // inner_size * inner_size

    def estimate(
        self, key: Array, objective: Objective, delta: Array, batch: Batch, batch_size: int
    ) -> Estimate:
        inner_size = min(self.inner_batch, batch_size)

        def take_inner_step(carry: tuple[Array, Array], key: Array) -> tuple[tuple, Estimate]:
            inner_delta, gradient_sum = carry
            priorities = jax.random.uniform(key, batch.mask.shape, jnp.float32)
            sample = batch.take(jnp.argsort(priorities - batch.mask)[:inner_size])
            gradient, scores = objective.gradient(inner_delta, sample)
            inner_delta = objective.ball.project(inner_delta - jnp.sign(gradient) * self.inner_step)  # type: ignore[operator]
            gradient_sum += gradient.astype(gradient_sum.dtype)
            return (inner_delta, gradient_sum), Estimate.of(jnp.zeros(()), scores, sample, sample)

        keys = jax.random.split(key, self.gradients(batch_size) // inner_size)
        (_, gradient_sum), inner = lax.scan(take_inner_step, (delta, jnp.zeros_like(delta)), keys)
        gradient = gradient_sum / len(keys)
        return Estimate(
            gradient, inner.loss.mean(), inner.fooling_rate.mean(), inner.gradients.sum()
        )


def list_estimators() -> dict[str, Minibatch]:
    return {"minibatch": Minibatch(), "nearest": NearestFirst(), "aggregated": Aggregated()}
