"""`map_concurrently` gives the results of sequential calls."""

import itertools

import jax.numpy as jnp
import pytest

from uapjax.run.prefetch import map_concurrently


@pytest.mark.parametrize("thread_count", [1, 3])
def test_map_concurrently_yields_results_in_order(thread_count):
    results = map_concurrently(lambda size: jnp.arange(size).sum(), range(9), thread_count)
    assert list(results) == [(size, size * (size - 1) // 2) for size in range(9)]


def test_map_concurrently_with_infinite_input_reads_bounded_number_ahead():
    items = itertools.count()
    assert next(map_concurrently(jnp.asarray, items, 2)) == (0, 0)
    assert next(items) <= 4


def test_map_concurrently_propagates_exception():
    with pytest.raises(ZeroDivisionError):
        list(map_concurrently(lambda divisor: 1 / divisor, [2, 1, 0, 3], 2))
