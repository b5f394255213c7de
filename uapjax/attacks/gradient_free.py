"""`ProjectedNoise` on finite differences, for a model whose gradient is missing or misleading."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from uapjax.attacks.batch import Batch
from uapjax.attacks.noise import tiles
from uapjax.attacks.noise.attack import ProjectedNoise
from uapjax.attacks.noise.defaults import Defaults, count_small_input_gradients, is_large_input
from uapjax.attacks.noise.estimators import Estimate, Minibatch
from uapjax.attacks.noise.objective import ImageScores, Objective
from uapjax.attacks.noise.recipes import Recipe
from uapjax.attacks.restarts import RestartState
from uapjax.backend import sizing
from uapjax.core.classifier import Classifier
from uapjax.errors import check_count, check_range
from uapjax.pytree import setting

_QUERIES_PER_DIFFERENCE = 2
_LARGE_INPUT_QUERIES = 20_000
_BATCH_SIZE = 16
_STEP_FRACTION = 0.15


class FiniteDifferences(Minibatch):
    """For each image, compare the loss at v + u and at v - u, for a random direction u.

    Attributes:
        step_fraction: the size of u, as a fraction of each pixel's budget.

    References:
        Ilyas et al., "Black-box adversarial attacks with limited queries and information",
        ICML 2018.
    """

    step_fraction: float = 0.5

    def __post_init__(self) -> None:
        check_range("step_fraction", self.step_fraction)

    def estimate(
        self, key: Array, objective: Objective, delta: Array, batch: Batch, batch_size: int
    ) -> Estimate:
        step_size = self.step_fraction * objective.ball.pixel_scale(delta.shape)
        parameterization = objective.parameterization

        def sample_direction(key: Array) -> Array:
            signs = jax.random.rademacher(key, delta.shape, jnp.float32)
            return parameterization.decode(parameterization.encode(signs), delta.shape)

        def differentiate_part(part: Batch) -> tuple[Array, ImageScores]:
            directions = jax.vmap(sample_direction)(part.keys(key))
            offsets = jnp.stack([step_size * directions, -step_size * directions])
            scores = jax.vmap(objective.score_deltas, (0, None))(delta + offsets, part)
            # The sign makes an image count the same however saturated the outputs are.
            signs = jnp.sign(jnp.nan_to_num(scores.loss[0] - scores.loss[1])) * part.mask
            mean_scores = jax.tree.map(lambda pair: pair.mean(axis=0, dtype=jnp.float32), scores)
            return jnp.einsum("b,b...->...", signs, directions), mean_scores

        max_part_size = sizing.get_max_batch_size(objective.classifier) // _QUERIES_PER_DIFFERENCE
        local_sum, scores = batch.in_parts(differentiate_part, max_part_size)
        estimate = Estimate.of(batch.total(local_sum) / batch_size, scores, batch, batch)
        return estimate._replace(gradients=jnp.int32(0))


class GradientFree(ProjectedNoise):
    """An attack that reads only the model's outputs, and never differentiates it.

    It has the settings of `ProjectedNoise`. Its restarts try tiles and blocks of several sizes,
    since finite differences need few parameters.

    Example:
        >>> from uapjax import Ball
        >>> GradientFree(Ball("linf", 0.3), queries=10_000).uses_gradients
        False
    """

    behavior_version: ClassVar[int] = 1
    uses_gradients = False
    queries: int | None = setting(None, budget=True)
    """The total number of attacked images to classify; by default twice gradients, if given."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("queries", 1 if self.queries is None else self.queries)

    def defaults(self, classifier: Classifier) -> dict[str, Any]:
        shape = classifier.input_shape
        queries = (
            _LARGE_INPUT_QUERIES
            if is_large_input(shape)
            else 5 * count_small_input_gradients(shape)
        )
        queries = queries if self.queries is None else self.queries
        return {
            "gradients": queries // _QUERIES_PER_DIFFERENCE,
            "batch_size": _BATCH_SIZE,
            "augment": False,
            "estimator": FiniteDifferences(),
        }

    def summary(self, state: RestartState, scores: Sequence[float]) -> dict[str, Any]:
        queries = _QUERIES_PER_DIFFERENCE * int(state.step) * int(self.batch_size or 0)
        return super().summary(state, scores) | {"queries": queries}

    def _select_task(self, classifier: Classifier) -> Defaults:
        task = super()._select_task(classifier)
        side = min(self.ball.delta_shape(classifier.input_shape)[:2])
        block_size = max(round(side / 14), 1)
        parameterizations: list[Any] = [
            4,
            tiles.Blocks(block_size),
            8,
            tiles.Blocks(2 * block_size),
        ]
        recipes = tuple(
            Recipe(parameterization, "log_odds", _STEP_FRACTION)
            for parameterization in parameterizations
        )
        return task._replace(recipes=recipes, challenger=None, max_trials=4, gradients_per_trial=1)
