"""Conditionals that skip work under `vmap`, where `lax.cond` would evaluate both branches.

A "row" is one index of the mapped axis. A row is active if its `condition` is true.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_MAX_CHUNK_COUNT = 8


@jax.custom_batching.custom_vmap
def reduce_any_over_batch(condition: Array) -> Array:
    """Return `condition`; under `vmap`, return one unmapped value: whether any row is active."""
    return condition


@reduce_any_over_batch.def_vmap
def _reduce_rows(row_count: int, is_mapped: list[bool], conditions: Array) -> tuple[Array, bool]:
    return reduce_any_over_batch(conditions.any()), False


def select_tree[T](condition: Array, on_true: T, on_false: T) -> T:
    """Apply `jnp.where(condition, ...)` to each pair of leaves of two pytrees."""
    return jax.tree.map(partial(jnp.where, condition), on_true, on_false)


def compute_if[T](condition: Array, compute: Callable[[], T], default: T) -> T:
    """Return `compute()` if `condition` is true, and `default` otherwise.

    Under `vmap`, `compute` runs for all rows if any row is active, and is skipped if none is.
    """
    return lax.cond(
        reduce_any_over_batch(condition),
        lambda: select_tree(condition, compute(), default),
        lambda: default,
    )


def compute_in_active_rows[T](
    condition: Array, compute: Callable[[], T], default: T, min_rows: int
) -> T:
    """Like `compute_if`, but under `vmap` run `compute` only for the active rows.

    The active rows of the arrays that `compute` closes over are gathered into chunks. The chunk
    size is an eighth of the row count, and at least `min_rows`. The result is not differentiable.
    """
    program = jax.make_jaxpr(compute)()
    evaluate = partial(jax.core.eval_jaxpr, program.jaxpr)
    defaults, structure = jax.tree.flatten(default)

    def select_result(condition: Array, operands: list[Array], defaults: list[Array]) -> Any:
        return compute_if(condition, partial(evaluate, operands), defaults)

    def select_in_chunks(
        row_count: int, is_mapped: list[Any], conditions: Array, operands: Any, defaults: Any
    ) -> tuple[list[Array], list[bool]]:
        in_axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(is_mapped))
        condition_axis, operand_axes, default_axes = in_axes
        chunk_size = max(min_rows, row_count // _MAX_CHUNK_COUNT)
        if chunk_size >= row_count or condition_axis is None:
            select_all = jax.vmap(select_result, in_axes, axis_size=row_count)
            return select_all(conditions, operands, defaults), [True] * len(defaults)

        # Padding has the out-of-range index `row_count`, so its results are dropped.
        padded_count = row_count + -row_count % chunk_size
        (active_indices,) = jnp.nonzero(conditions, size=padded_count, fill_value=row_count)

        def update_chunk(chunk_index: Array, results: list[Array]) -> list[Array]:
            indices = lax.dynamic_slice_in_dim(active_indices, chunk_index * chunk_size, chunk_size)
            chunk = [
                operand if axis is None else jnp.take(operand, indices, axis=0, mode="clip")
                for operand, axis in zip(operands, operand_axes, strict=True)
            ]
            updates = jax.vmap(evaluate, (operand_axes,), axis_size=chunk_size)(chunk)
            return [
                result.at[indices].set(update, mode="drop")
                for result, update in zip(results, updates, strict=True)
            ]

        results = jax.vmap(list, (default_axes,), axis_size=row_count)(defaults)
        chunk_count = -(-conditions.sum() // chunk_size)
        return lax.fori_loop(0, chunk_count, update_chunk, results), [True] * len(defaults)

    select = jax.custom_batching.custom_vmap(select_result)
    select.def_vmap(select_in_chunks)
    return jax.tree.unflatten(structure, select(condition, list(program.consts), defaults))
