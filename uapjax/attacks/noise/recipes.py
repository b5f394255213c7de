"""The settings in which the restarts of `ProjectedNoise` differ, selected by a traced index."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
from jax import Array, lax

from uapjax.attacks.losses import Loss
from uapjax.attacks.noise.parameterization import Parameterization
from uapjax.attacks.noise.tiles import Tile
from uapjax.core.threats import Threat


class Recipe(NamedTuple):
    """A setting of `ProjectedNoise` that is not None replaces the field of the same name."""

    tile: int | Parameterization
    loss: str | Loss
    step_fraction: float
    max_amplification: float = 1.0
    success_set_point: float = 0.9  # the rate that the amplification keeps on the batches
    logit_std: float = 2.0  # of the clean logits, as the loss sees them
    augmentation_strength: float = 1.0  # of `random_view`
    score_bonus: float = 0.0  # positive for a recipe that is weak early and strong later
    learning_rate: float | Array | None = None  # follows from `step_fraction` and the threat

    @property
    def parameterization(self) -> Parameterization:
        return self.tile if isinstance(self.tile, Parameterization) else Tile(self.tile)

    def describe(self) -> tuple[tuple[str, Any], ...]:
        """Return the (name, JSON value) pairs that a result records."""
        tile = repr(self.tile) if isinstance(self.tile, Parameterization) else int(self.tile)
        loss = self.loss if isinstance(self.loss, str) else getattr(self.loss, "__name__", "custom")
        return ("tile", tile), ("loss", loss)


def select_value(index: Any, values: Sequence[Any]) -> Array:
    """Return `values[index]`. All the values are computed, so no device waits for a branch."""
    return lax.select_n(index, *(lax.convert_element_type(value, "float32") for value in values))


class ParameterizationChoice(Parameterization):
    """The parameters of all `options`, of which those at `index` make the perturbation."""

    options: tuple[Parameterization, ...]
    index: Array

    def encode(self, delta: Array) -> tuple[Any, ...]:
        return tuple(option.encode(delta) for option in self.options)

    def decode(self, params: tuple[Any, ...], shape: tuple[int, ...]) -> Array:
        pairs = zip(self.options, params, strict=True)
        deltas = [option.decode(part, shape) for option, part in pairs]
        chex.assert_shape(deltas, shape, custom_message="`decode` must return an array of `shape`")
        return select_value(self.index, deltas)

    def project(self, params: tuple[Any, ...], ball: Threat, shape: tuple[int, ...]) -> Any:
        pairs = zip(self.options, params, strict=True)
        return tuple(option.project(part, ball, shape) for option, part in pairs)
