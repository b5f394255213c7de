"""Detect from labelled images that the normalisation assumed for a bare checkpoint is wrong."""

import numpy as np
from jax import Array

from uapjax.core.classifier import Classifier
from uapjax.core.normalization import NORMALIZATIONS, Normalization
from uapjax.core.transforms import Transform
from uapjax.data.reader import Reader
from uapjax.errors import InputError
from uapjax.run import inference

SAMPLE_SIZE = 256
# The others in `NORMALIZATIONS` are too close to one of these to change the accuracy much.
_CANDIDATE_NAMES = ("none", "inception", "imagenet", "cifar10-per-image")
_P_VALUE = 0.002
_MIN_ACCURACY_GAIN = 0.05


class NormalizationError(InputError):
    """The model is clearly more accurate with another normalisation than the assumed one."""


class _Renormalize(Transform):
    """Changes pixels so that the assumed normalisation has the effect of another one."""

    scale: np.ndarray
    shift: np.ndarray

    @classmethod
    def between(cls, assumed: Normalization, candidate: Normalization) -> "_Renormalize":
        scale = np.divide(assumed.std, candidate.std)
        shift = assumed.mean - scale * candidate.mean
        return cls(np.broadcast_to(scale, 3).astype("f4"), np.broadcast_to(shift, 3).astype("f4"))

    def one(self, key: Array, image: Array) -> Array:
        return image * self.scale + self.shift


def is_checkable(classifier: Classifier) -> bool:
    """Return whether `classifier` is one RGB network with an assumed normalisation."""
    assumed, *other_members = classifier.assumed_normalizations
    return assumed is not None and not other_members and classifier.input_shape[2] == 3


def check_normalization(classifier: Classifier, sample: Reader, true_classes: np.ndarray) -> None:
    """Raise `NormalizationError` if a sign test on `sample` favours a common normalisation."""
    from scipy.special import bdtrc

    (assumed,) = classifier.assumed_normalizations
    assert assumed is not None
    is_correct = inference.predict_all_rows(classifier, sample)[0] == true_classes

    def count_correct(name: str, is_selected: np.ndarray) -> int:
        through = _Renormalize.between(assumed, NORMALIZATIONS[name])
        condition = inference.EvaluationCondition(0.0, clip=False, through=through)
        rows = np.flatnonzero(is_selected)
        predictions = sample.select(rows).map_rows(
            lambda indices: inference.predict_rows(classifier, sample, rows[indices], [condition])[
                1
            ]
        )
        return int((predictions == true_classes[rows]).sum())

    def is_significant(win_count: int, loss_count: int) -> bool:
        has_gain = win_count - loss_count >= _MIN_ACCURACY_GAIN * len(sample)
        return has_gain and bdtrc(win_count - 1, win_count + loss_count, 0.5) < _P_VALUE

    # A candidate can win only on the images that are wrong now, so those are classified first.
    if not is_significant(int((~is_correct).sum()), 0):
        return
    names = [name for name in _CANDIDATE_NAMES if NORMALIZATIONS[name] != assumed]
    win_count, name = max((count_correct(name, ~is_correct), name) for name in names)
    if not is_significant(win_count, 0):
        return
    kept_count = count_correct(name, is_correct) if is_correct.any() else 0
    if is_significant(win_count, int(is_correct.sum()) - kept_count):
        raise NormalizationError(
            f"the checkpoint records no normalisation, and the model gets {is_correct.sum()} of "
            f"{len(sample)} images right with the assumed one, {assumed}, but "
            f"{win_count + kept_count} with {name}; pass the one that it was trained with, as in "
            f"--normalization {name}, or end the model's name with #normalization={name}"
        )
