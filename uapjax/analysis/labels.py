"""The label graph: the class to which a perturbation moves the images of each class."""

from collections import Counter
from typing import NamedTuple

import numpy as np


class Edge(NamedTuple):
    """An edge of the label graph.

    Attributes:
        source: The class that is predicted for the clean images.
        target: The class that is predicted for most of them under attack.
        images: The number of images of the `source` class that were counted.
        share: The fraction of those images that is predicted as `target`.
    """

    source: int
    target: int
    images: int
    share: float


def label_graph(clean: np.ndarray, attacked: np.ndarray, among_fooled: bool = False) -> list[Edge]:
    """Find the edges i → j where more than half of the images of class i become another class j.

    Args:
        clean: The (N,) labels that are predicted for the clean images.
        attacked: The (N,) labels that are predicted for the attacked images.
        among_fooled: Count only the images whose label changed. Use it for a weak perturbation.

    Returns:
        The edges, sorted by source class.

    Example:
        >>> label_graph(clean=np.array([0, 0, 1]), attacked=np.array([2, 2, 1]))
        [Edge(source=0, target=2, images=2, share=1.0)]

    References:
        Moosavi-Dezfooli et al., "Universal adversarial perturbations", CVPR 2017.
    """
    if among_fooled:
        is_fooled = clean != attacked
        return label_graph(clean[is_fooled], attacked[is_fooled])
    class_sizes = Counter(clean.tolist())
    pair_counts = Counter(zip(clean.tolist(), attacked.tolist(), strict=True))
    return [
        Edge(source, target, class_sizes[source], pair_count / class_sizes[source])
        for (source, target), pair_count in sorted(pair_counts.items())
        if source != target and 2 * pair_count > class_sizes[source]
    ]
