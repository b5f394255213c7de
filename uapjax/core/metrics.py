"""Rates and summary statistics, computed from predictions with NumPy."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from uapjax.core.decisions import is_fooled

_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations
_QUERY_BATCH_SIZE = 1024  # rows of the similarity matrix that are in memory at once


def compute_fooling_rate(clean_labels: np.ndarray, attacked_labels: np.ndarray) -> float:
    """Return the fraction of predictions that changed."""
    return float(np.mean(is_fooled(clean_labels, attacked_labels)))


def compute_class_rates(
    clean: np.ndarray, attacked: np.ndarray, target: int | None, true_labels: np.ndarray | None
) -> dict[str, float | None]:
    """Return top-1 and top-5 rates by their names in `Evaluation`. A rate over no images is None.

    `clean` and `attacked` are each image's top classes, (N, K), best first.
    """
    clean_labels = clean[:, 0]
    attacked_labels = attacked[:, 0]
    masks = {"top5_fooling_rate": ~_is_among(clean_labels, attacked)}
    if target is not None:
        masks |= {
            "targeted_rate": (attacked_labels == target)[clean_labels != target],
            "top5_targeted_rate": _is_among(target, attacked)[clean_labels != target],
        }
    if true_labels is not None:
        is_correct = clean_labels == true_labels
        masks |= {
            "clean_accuracy": is_correct,
            "attacked_accuracy": attacked_labels == true_labels,
            "fooled_among_correct": is_fooled(clean_labels, attacked_labels)[is_correct],
            "top5_clean_accuracy": _is_among(true_labels, clean),
            "top5_attacked_accuracy": _is_among(true_labels, attacked),
        }
    return {name: float(mask.mean()) if mask.size else None for name, mask in masks.items()}


def _is_among(labels: Any, top_classes: np.ndarray) -> np.ndarray:
    return (top_classes == np.reshape(labels, (-1, 1))).any(axis=1)


def flatten_and_normalize(arrays: Any) -> np.ndarray:
    """Flatten each of `arrays` and scale it to an L2 norm of 1. An all-zero array stays zero."""
    rows = np.asarray(arrays, np.float32).reshape(len(arrays), -1)
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)


def compute_mean_cosine(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean cosine between corresponding rows of `first` and `second`."""
    return float((flatten_and_normalize(first) * flatten_and_normalize(second)).sum(axis=1).mean())


def find_nearest_neighbors(embeddings: np.ndarray, clean_embeddings: np.ndarray) -> np.ndarray:
    """Return for each image the index of the other image whose clean embedding is nearest to it.

    Nearness is measured by the cosine.
    """
    gallery = flatten_and_normalize(clean_embeddings)
    neighbors = []
    for start in range(0, len(embeddings), _QUERY_BATCH_SIZE):
        similarities = embeddings[start : start + _QUERY_BATCH_SIZE] @ gallery.T
        np.fill_diagonal(similarities[:, start:], -np.inf)
        neighbors.append(similarities.argmax(axis=1))
    return np.concatenate(neighbors)


def compute_wilson_interval(rate: float, n: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a `rate` over `n` trials. It is valid near 0 and 1.

    >>> [round(bound, 3) for bound in compute_wilson_interval(0.5, 100)]
    [0.404, 0.596]
    """
    center = (rate + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half_width = _Z * math.sqrt(rate * (1 - rate) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return max(0.0, min(rate, center - half_width)), min(1.0, max(rate, center + half_width))


class SummaryStatistics(NamedTuple):
    """The mean, the sample standard deviation (None for one value) and the number of values."""

    mean: float
    sd: float | None
    n: int

    def format_mean_and_sd(self, factor: float, digits: int) -> str:
        """Return "mean ± sd", multiplied by `factor` and with `digits` decimal places."""
        values = [value for value in (self.mean, self.sd) if value is not None]
        return " ± ".join(f"{factor * value:.{digits}f}" for value in values)


def compute_statistics(values: Sequence[float]) -> SummaryStatistics:
    """Return the summary statistics of `values`."""
    standard_deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return SummaryStatistics(float(np.mean(values)), standard_deviation, len(values))


def compute_grouped_statistics(
    rows: Iterable[Mapping[str, Any]], *keys: str, value: str = "fooling_rate"
) -> dict[Any, Any]:
    """Group `rows` by `keys`, and return the summary statistics of each group's `value` column.

    The result is a nested dict with one level per key.
    """
    groups = defaultdict(list)
    for row in rows:
        groups[row[keys[0]]].append(row)
    if len(keys) > 1:
        return {
            key: compute_grouped_statistics(group, *keys[1:], value=value)
            for key, group in groups.items()
        }
    return {key: compute_statistics([row[value] for row in group]) for key, group in groups.items()}
