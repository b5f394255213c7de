"""The compiled part of the host loop: a range of steps of one run, or of several under `vmap`."""

from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from uapjax.attacks import steps
from uapjax.attacks.base import Algorithm, Batch
from uapjax.backend import sharding
from uapjax.backend.branching import select_tree
from uapjax.backend.sharding import REPLICATED
from uapjax.core.classifier import Classifier
from uapjax.core.pixels import convert_to_float
from uapjax.run.feed import CHUNK_SPEC


class StepRange(NamedTuple):
    """A request for one step on each of the batches `start` to `stop - 1` of a chunk."""

    algorithm: Algorithm
    seed: Any
    state: Any
    first_step: Any  # the step index of the chunk's first batch
    start: Any
    stop: Any


class LoopState(NamedTuple):
    batch_index: Array  # of the next batch in the chunk; ends below `stop` if the algorithm is done
    state: Any
    infos: dict[str, Array]  # one row per batch of the chunk


def _run_step_range(
    classifier: Classifier,
    include_arrays: bool,
    block_length: int,
    step_range: StepRange,
    chunk: Batch,
) -> LoopState:
    algorithm = step_range.algorithm

    def take_step(batch_index: Array, state: Any) -> tuple[Any, dict[str, Array]]:
        batch = jax.tree.map(
            lambda leaf: lax.dynamic_index_in_dim(leaf, batch_index, keepdims=False), chunk
        )
        key = jax.random.key(step_range.seed)
        step_index = step_range.first_step + batch_index
        state, info = steps.take_step(algorithm, key, step_index, state, classifier, batch)
        return state, info if include_arrays else steps.select_scalars(info)

    def run_step(carry: LoopState) -> LoopState:
        state, info = take_step(carry.batch_index, carry.state)
        infos = jax.tree.map(
            lambda rows, row: rows.at[carry.batch_index].set(row), carry.infos, info
        )
        return LoopState(carry.batch_index + 1, state, infos)

    def is_active(carry: LoopState) -> Array:
        return (carry.batch_index < step_range.stop) & jnp.logical_not(algorithm.done(carry.state))

    def run_masked_step(_: Array, carry: LoopState) -> LoopState:
        return select_tree(is_active(carry), run_step(carry), carry)

    # A GPU waits for the host to read a loop's condition, unless the trip count is static.
    run_block = partial(lax.fori_loop, 0, block_length, run_masked_step)
    _, info = jax.eval_shape(take_step, step_range.start, step_range.state)
    infos = jax.tree.map(lambda leaf: jnp.zeros((len(chunk.mask), *leaf.shape), leaf.dtype), info)
    body = run_step if block_length == 1 else run_block
    return lax.while_loop(is_active, body, LoopState(step_range.start, step_range.state, infos))


@partial(jax.jit, static_argnames=("mesh", "include_arrays", "block_length"))
def run_steps(
    classifier: Classifier,
    step_ranges: list[StepRange],
    chunks: list[Batch],
    mesh: Mesh,
    include_arrays: bool,
    block_length: int,
) -> list[LoopState]:
    """Run each run's step range on its chunk of batches, and return each run's final loop state.

    Unless `include_arrays`, only the scalars of each step's `info` are returned. Steps run in
    blocks of `block_length`; those past a run's `stop` are discarded.
    """

    def run_on_device(
        classifier: Classifier, step_ranges: list[StepRange], chunks: list[Batch]
    ) -> list[LoopState]:
        run_range = partial(_run_step_range, classifier, include_arrays, block_length)
        if len(chunks) == 1:
            return [run_range(step_ranges[0], chunks[0])]
        if len({chunk.images.dtype for chunk in chunks}) > 1:  # `jnp.stack` would not scale uint8
            chunks = [chunk.replace(images=convert_to_float(chunk.images)) for chunk in chunks]
        inputs = zip(step_ranges, chunks, strict=True)
        results = jax.vmap(run_range)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *inputs))
        return [jax.tree.map(itemgetter(index), results) for index in range(len(chunks))]

    run = sharding.map_over_devices(
        run_on_device, mesh, (REPLICATED, REPLICATED, CHUNK_SPEC), REPLICATED
    )
    return run(classifier, step_ranges, chunks)
