"""The transfer of perturbations from one model to another."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from uapjax.core.classifier import Classifier
from uapjax.run.evaluation import compute_fooling_rates
from uapjax.store.perturbation import Perturbation


def transfer_matrix(
    perturbations: Sequence[Any],
    classifiers: Sequence[Classifier],
    data: Any,
    progress: bool = False,
    *,
    compute_rates: Callable[..., Sequence[float]] = compute_fooling_rates,
) -> np.ndarray:
    """Compute the fooling rate of each perturbation on each classifier.

    Args:
        perturbations: P arrays of shape (H, W, C) or `Perturbation` objects. Each is resized to a
            classifier's input by nearest neighbour if the sizes differ.
        classifiers: M classifiers. Each reads `data` through its own preprocessing.
        data: The images, as an array, a source or a `Reader`.
        progress: Show a progress bar.
        compute_rates: `(classifier, data, perturbations, progress) -> rates`. The experiment
            scripts pass a function that caches the rates on disk.

    Returns:
        The (P, M) fooling rates.

    Example:
        >>> model = Classifier.from_function(lambda _, x: x[:, 0, :, 0], None, (1, 2, 1))
        >>> images = np.float32([[0.5, 0.4], [0.9, 0.2]]).reshape(2, 1, 2, 1)
        >>> transfer_matrix([np.float32([[[-0.1], [0.1]]])], [model], images)
        array([[0.5]])

    References:
        Moosavi-Dezfooli et al., "Universal adversarial perturbations", CVPR 2017.
    """
    columns = []
    for classifier in classifiers:
        resized = [
            Perturbation.of(perturbation).resize_to(classifier.input_shape)
            for perturbation in perturbations
        ]
        columns.append(compute_rates(classifier, data, resized, progress))
    return np.array(columns).T
