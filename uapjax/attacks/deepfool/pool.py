"""DeepFool for a queue of images, in a fixed number of slots. A free slot takes the next image."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.attacks.deepfool.search import DeepFool
from uapjax.attacks.deepfool.state import DeepFoolResult, SearchState
from uapjax.backend.branching import select_tree
from uapjax.core.classifier import Classifier
from uapjax.core.pixels import convert_to_float


class _Pool(NamedTuple):
    states: SearchState  # a row for each slot
    image_indices: Array  # (slots,); at least `image_count` for an idle slot
    results: DeepFoolResult  # a row for each image


def _repeat_rows(tree: Any, row_count: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (row_count, *leaf.shape)), tree)


def solve_queue(
    settings: DeepFool, classifier: Classifier, images: Array, image_count: Array, slot_count: int
) -> DeepFoolResult:
    """Solve the first `image_count` of `images`, (N, H, W, C). The other rows cost no time."""
    initial_state = settings.init(classifier, convert_to_float(images[0]))

    def step_all_slots(pool: _Pool) -> _Pool:
        is_idle = pool.image_indices >= image_count
        slot_images = convert_to_float(images.at[pool.image_indices].get(mode="clip"))
        step = jax.vmap(partial(settings.step, classifier))
        states = step(slot_images, pool.states._replace(is_done=is_idle))

        is_finished = states.is_done & ~is_idle
        row_indices = jnp.where(is_finished, pool.image_indices, len(images))
        results = jax.tree.map(
            lambda rows, new: rows.at[row_indices].set(new, mode="drop"),
            pool.results,
            states.result,
        )
        next_indices = pool.image_indices.max() + is_finished.cumsum(dtype=jnp.int32)
        return _Pool(
            jax.vmap(select_tree, (0, None, 0))(is_finished, initial_state, states),
            jnp.where(is_finished, next_indices, pool.image_indices),
            results,
        )

    pool = _Pool(
        _repeat_rows(initial_state, slot_count),
        jnp.arange(slot_count, dtype=jnp.int32),
        _repeat_rows(initial_state.result, len(images)),
    )
    pool = lax.while_loop(lambda pool: pool.image_indices.min() < image_count, step_all_slots, pool)
    return pool.results
