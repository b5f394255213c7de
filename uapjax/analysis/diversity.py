"""The similarity between perturbations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from uapjax.core.metrics import flatten_and_normalize


def cosine_matrix(perturbations: Sequence[Any]) -> np.ndarray:
    """Compute the absolute cosine similarity of each pair of perturbations.

    Args:
        perturbations: N arrays or `Perturbation` objects of one shape.

    Returns:
        A symmetric (N, N) array of values in [0, 1].

    Example:
        >>> cosine_matrix([np.array([1.0, 0.0]), np.array([-2.0, 0.0]), np.array([0.0, 3.0])])[0]
        array([1., 1., 0.], dtype=float32)

    References:
        Moosavi-Dezfooli et al., "Universal adversarial perturbations", CVPR 2017.
    """
    unit_vectors = flatten_and_normalize(perturbations)
    return np.minimum(np.abs(unit_vectors @ unit_vectors.T), 1)
