"""Iterators that overlap work on the host with work on the device."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax


def prefetch[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, computing the next one in a thread while the caller uses the current one."""
    iterator = iter(items)
    with ThreadPoolExecutor(1, "uapjax-prefetch") as executor:
        future = executor.submit(next, iterator, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, iterator, None)
            yield item


def delay_by_one[T](items: Iterable[T]) -> Iterator[T]:
    """Yield each item after the next is dispatched, so the device works while one is fetched."""
    sentinel: Any = None
    return (item for item, _ in itertools.pairwise(itertools.chain(items, [sentinel])))


def map_concurrently[T](
    dispatch: Callable[[T], Any], items: Iterable[T], thread_count: int
) -> Iterator[tuple[T, Any]]:
    """Yield `(item, jax.device_get(dispatch(item)))` for each item, in order.

    JAX runs one thread's calls sequentially, and different threads' calls concurrently.
    """
    dispatch_lock = threading.Lock()  # so that `dispatch` is compiled only once

    def process_item(item: T) -> tuple[T, Any]:
        with dispatch_lock:
            result = dispatch(item)
        return item, jax.device_get(result)

    executor = ThreadPoolExecutor(thread_count, "uapjax-call")
    futures = collections.deque[Any]()
    try:
        for item in items:
            futures.append(executor.submit(process_item, item))
            if len(futures) >= 2 * thread_count:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)
    finally:
        executor.shutdown(cancel_futures=True)
