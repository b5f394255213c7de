"""Simple directions to compare with a universal perturbation, and their rates at equal L2 norms."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from uapjax.attacks.deepfool.search import DeepFool
from uapjax.core.classifier import Classifier
from uapjax.core.metrics import flatten_and_normalize
from uapjax.core.pixels import convert_to_float
from uapjax.core.threats import Ball
from uapjax.data.reader import Reader
from uapjax.run.checks import compute_input_gradient
from uapjax.run.evaluation import compute_fooling_rates
from uapjax.run.minimal import solve_rows
from uapjax.store.perturbation import Perturbation


def baseline_directions(
    classifier: Classifier, data: Any, seeds: Sequence[int] = (0,), **deepfool: Any
) -> dict[str, list[np.ndarray]]:
    """Compute the five directions that the paper compares with a universal perturbation.

    Args:
        classifier: The model.
        data: The images, as an array, a source or a `Reader`.
        seeds: Each seed selects one image, and draws one random direction.
        **deepfool: Keyword arguments of `uapjax.deepfool`.

    Returns:
        Lists of unscaled (H, W, C) arrays. "one image, DeepFool", "one image, FGSM" and "random"
        have one array for each seed; "sum of DeepFool" and "data mean" have one in all.

    Example:
        >>> model = Classifier.from_function(lambda _, x: x[:, 0, :, 0], None, (1, 2, 1))
        >>> images = np.float32([[0.5, 0.4], [0.9, 0.2]]).reshape(2, 1, 2, 1)
        >>> baseline_directions(model, images)["one image, FGSM"][0].ravel()
        array([-1.,  1.], dtype=float32)

    References:
        Moosavi-Dezfooli et al., "Universal adversarial perturbations", CVPR 2017.
    """
    reader = Reader.of(data, classifier)
    selected_indices = [int(np.random.default_rng(seed).integers(len(reader))) for seed in seeds]

    def sum_shard(shard_indices: np.ndarray) -> np.ndarray:
        """Stack the DeepFool sum, the mean image, and each selected image's perturbation."""
        sums = np.zeros((2 + len(seeds), *reader.shape))
        for indices, result in solve_rows(classifier, reader, shard_indices, DeepFool(**deepfool)):
            sums[0] += result.perturbation[result.success].sum(axis=0)
            sums[1] += np.asarray(convert_to_float(reader.pixels(indices))).sum(axis=0) / len(
                reader
            )
            seed_indices, result_indices = np.nonzero(np.equal.outer(selected_indices, indices))
            sums[2 + seed_indices] = result.perturbation[result_indices]
        return sums

    deepfool_sum, mean_image, *single_perturbations = np.sum(reader.map_shards(sum_shard), axis=0)
    return {
        "one image, DeepFool": [delta.astype(np.float32) for delta in single_perturbations],
        # FGSM is the sign of the cross-entropy's gradient. That of the log-odds is a positive
        # multiple of it, and does not underflow to zero for a confident prediction.
        "one image, FGSM": [
            np.sign(compute_input_gradient(classifier, image[None])[0][0])
            for image in reader.pixels(selected_indices)
        ],
        "sum of DeepFool": [deepfool_sum],
        "random": [np.random.default_rng(seed).normal(size=reader.shape) for seed in seeds],
        "data mean": [mean_image],
    }


def at_l2_norm(direction: Any, norm: float) -> Perturbation:
    """Scale a direction to an L2 norm.

    Args:
        direction: An (H, W, C) array or a `Perturbation`. An array of zeros stays zero.
        norm: The L2 norm of the result.

    Returns:
        The scaled (H, W, C) perturbation, in the L2 ball of radius `norm`.

    Example:
        >>> at_l2_norm(np.ones((2, 2, 1)), norm=0.5).delta.ravel()
        array([0.25, 0.25, 0.25, 0.25], dtype=float32)
    """
    array = np.asarray(direction)
    return Perturbation(
        norm * flatten_and_normalize([array]).reshape(array.shape), Ball("l2", norm)
    )


def rates_by_norm(
    classifier: Classifier,
    data: Any,
    directions: Sequence[Any],
    norms: Sequence[float],
    *,
    compute_rates: Callable[..., Sequence[float]] = compute_fooling_rates,
) -> np.ndarray:
    """Compute the fooling rate of each direction, scaled to each L2 norm.

    Args:
        classifier: The model.
        data: The images, as an array, a source or a `Reader`.
        directions: D arrays of shape (H, W, C) or (H·W·C,), or `Perturbation` objects.
        norms: N L2 norms.
        compute_rates: `(classifier, data, perturbations) -> rates`. The experiment scripts pass a
            function that caches the rates on disk.

    Returns:
        The (D, N) fooling rates.

    Example:
        >>> model = Classifier.from_function(lambda _, x: x[:, 0, :, 0], None, (1, 2, 1))
        >>> images = np.float32([[0.5, 0.4], [0.9, 0.2]]).reshape(2, 1, 2, 1)
        >>> rates_by_norm(model, images, [np.array([-1, 1])], norms=[0.01, 0.1, 1])
        array([[0. , 0.5, 1. ]])

    References:
        Moosavi-Dezfooli et al., "Universal adversarial perturbations", CVPR 2017.
    """
    arrays = np.reshape(np.asarray(directions), (-1, *classifier.input_shape))
    perturbations = [at_l2_norm(array, norm) for array in arrays for norm in norms]
    return np.reshape(compute_rates(classifier, data, perturbations), (len(arrays), len(norms)))
