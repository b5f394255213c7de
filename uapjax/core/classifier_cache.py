"""Cache results that depend on a classifier, without hashing its weights."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from uapjax.core.classifier import Classifier


def cache_per_classifier[T](function: Callable[..., T]) -> Callable[..., T]:
    """Cache `function(classifier, *args)` by the classifier's identity, until it is collected."""
    cache: dict[tuple[Any, ...], T] = {}

    @functools.wraps(function)
    def call_cached(classifier: Classifier, *args: Any) -> T:
        key = (id(classifier), *args)
        if key not in cache:
            cache[key] = function(classifier, *args)
            weakref.finalize(classifier, cache.pop, key, None)
        return cache[key]

    return call_cached
