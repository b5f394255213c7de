"""The backgrounds and the rescaling of GD-UAP, TRM-UAP and PSP-UAP."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from uapjax.attacks.base import Batch, Info
from uapjax.attacks.data_free import DataFree
from uapjax.attacks.noise.estimators import Estimate, Minibatch
from uapjax.attacks.noise.objective import Objective
from uapjax.attacks.restarts import RestartState
from uapjax.backend.branching import select_tree
from uapjax.core.classifier import Classifier
from uapjax.core.transforms import Rotate, Transform

_RESCALE_INTERVAL = 200  # steps
_NOISE_STD = 0.25
_MAX_CUT_COUNT = 8  # on each axis of a jigsaw
_MIN_CROP_AREA = 0.08


def sample_gaussian(key: Array, image: Array) -> Array:
    """Return Gaussian noise around mid-grey, in the shape of `image`."""
    return jnp.clip(0.5 + _NOISE_STD * jax.random.normal(key, image.shape, jnp.float32), 0, 1)


def sample_jigsaw(key: Array, image: Array) -> Array:
    """Return a grid with random cuts on each axis and a random colour in each cell."""
    count_key, cut_key, color_key = jax.random.split(key, 3)
    is_used = jnp.arange(_MAX_CUT_COUNT) <= jax.random.randint(count_key, (), 0, _MAX_CUT_COUNT)
    cuts = jnp.where(is_used, jax.random.uniform(cut_key, (2, _MAX_CUT_COUNT)), 1)
    rows, columns = (
        (jnp.arange(size)[:, None] > size * axis_cuts).sum(axis=1)
        for size, axis_cuts in zip(image.shape[:2], cuts, strict=True)
    )
    color_shape = (_MAX_CUT_COUNT + 1, _MAX_CUT_COUNT + 1, image.shape[2])
    return jax.random.uniform(color_key, color_shape, jnp.float32)[rows][:, columns]


class ActivationMaximization(DataFree):
    """`DataFree` that halves v, at intervals, if most of it is stuck at the bound."""

    behavior_version: ClassVar[int] = 1

    def step(
        self, key: Array, state: RestartState, classifier: Classifier, batch: Batch
    ) -> tuple[RestartState, Info]:
        new_state, info = super().step(key, state, classifier, batch)
        is_stuck = (new_state.delta == state.delta).mean() > 0.5
        has_time_to_recover = new_state.step + _RESCALE_INTERVAL <= state.step_count
        is_due = (new_state.step % _RESCALE_INTERVAL == 0) & has_time_to_recover
        halved_state = self.with_delta(new_state, classifier, new_state.delta / 2)
        return select_tree(is_due & is_stuck, halved_state, new_state), info


class _RandomCopy(Transform):
    """One of: a rotation within 6°, a gain of 0.8 to 4, or a swap of 2×2 random blocks."""

    def one(self, key: Array, image: Array) -> Array:
        choice_key, key = jax.random.split(key)
        shifts = jax.random.randint(key, (2,), 0, jnp.array(image.shape[:2]))
        copies = [
            Rotate(6.0).one(key, image),
            image * jax.random.uniform(key, (), jnp.float32, 0.8, 4),
            jnp.roll(image, shifts, (0, 1)),
        ]
        return jax.lax.select_n(jax.random.randint(choice_key, (), 0, 3, jnp.int32), *copies)


def _crop_randomly(key: Array, image: Array) -> Array:
    """Return a crop of 8 to 100% of the area, resized to the image's shape."""
    area, top, left = jax.random.uniform(key, (3,), jnp.float32)
    zoom = jax.lax.rsqrt(_MIN_CROP_AREA + (1 - _MIN_CROP_AREA) * area)
    offsets = (1 - zoom) * jnp.stack([top * image.shape[0], left * image.shape[1]])
    scales = jnp.stack([zoom, zoom])
    return jax.image.scale_and_translate(image, image.shape, (0, 1), scales, offsets, "linear")


class PseudoSemanticPrior(Minibatch):
    """Differentiate on random crops of the attacked background, each after a random transform."""

    def estimate(
        self, key: Array, objective: Objective, delta: Array, batch: Batch, batch_size: int
    ) -> Estimate:
        attacked_images = objective.ball.put(batch.keys(objective.key), batch.images, delta)
        images = jax.vmap(_crop_randomly)(batch.keys(key), attacked_images)
        objective = objective.replace(through=objective.through or _RandomCopy())
        outputs = objective.compute_outputs(images, batch)
        labels = objective.classifier.decode_outputs(outputs)
        batch = batch.replace(images=images, labels=labels, outputs=outputs)
        estimate: Any = super().estimate(key, objective, delta, batch, batch_size)
        # The authors' loss normalises the images' weights over the batch.
        norm = jnp.linalg.norm(estimate.gradient.ravel())
        return estimate._replace(gradient=estimate.gradient / jnp.where(norm > 0, norm, 1))
