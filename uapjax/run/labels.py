"""Map a data set's labels to a model's classes, and check that its accuracy is above chance."""

import logging
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from uapjax.core.classifier import Classifier
from uapjax.core.classifier_cache import cache_per_classifier
from uapjax.data.label_mapping import LabelMapping, list_label_mappings
from uapjax.data.reader import Reader
from uapjax.errors import InputError
from uapjax.run import inference, normalization_check

log = logging.getLogger("uapjax")

_SAMPLE_SIZES = (32, 256)  # the second sample is used only if the first is inconclusive
# Skill is the accuracy, rescaled so that chance level is 0 and perfect accuracy is 1.
_MIN_SKILL = 0.1
_TYPICAL_SKILL = 0.6
_P_VALUE = 0.005
_STRICT_P_VALUE = 1e-6
_SKIP_HINT = "or pass --no-check (check=False)"
_logged_warnings: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def resolve_true_classes(
    classifier: Classifier, reader: Reader, check: bool = True
) -> np.ndarray | None:
    """Return each image's true class as an index of the model's outputs, (len(reader),).

    Return None if there are no labels or, with a warning, if some label matches no class. With
    `check`, the model's predictions on a sample select among the possible label mappings, and an
    accuracy at chance level raises `InputError`.
    """
    mappings = _load_mappings(classifier, reader, log_failure=True)
    if not mappings:
        return None
    if check:
        _check_assumed_normalization(classifier, reader)
    selected_index = None
    for rows, is_final_sample in _draw_samples(len(reader)) if check else ():
        sampled = [mapping._replace(classes=mapping.classes[rows]) for mapping in mappings]
        selected_index = _select_mapping(classifier, reader.select(rows), sampled, is_final_sample)
        if selected_index is not None:
            break
    selected = mappings[selected_index or 0]
    if selected.is_shifted or selected is not mappings[0]:
        _warn_once(reader, f"note: the labels {selected.description}")
    return selected.classes.astype(np.int32)


def check_accuracy(classifier: Classifier, reader: Reader) -> None:
    """Run the check of `resolve_true_classes`, reading the labels of only a sample."""
    _check_assumed_normalization(classifier, reader)
    for rows, is_final_sample in _draw_samples(len(reader)):
        sample = reader.select(rows).preload_images()
        mappings = _load_mappings(classifier, sample, log_failure=False)
        if (
            not mappings
            or _select_mapping(classifier, sample, mappings, is_final_sample) is not None
        ):
            return


@cache_per_classifier
def _get_checked_decoders(classifier: Classifier) -> weakref.WeakSet[Any]:
    return weakref.WeakSet()


def _check_assumed_normalization(classifier: Classifier, reader: Reader) -> None:
    """Run the check once for each model and data set, if the images have labels."""
    checked_decoders = _get_checked_decoders(classifier)
    if not normalization_check.is_checkable(classifier) or reader.decoder in checked_decoders:
        return
    rows = np.random.default_rng(0).permutation(len(reader))[: normalization_check.SAMPLE_SIZE]
    sample = reader.select(rows).preload_images()
    for mapping in _load_mappings(classifier, sample, log_failure=False)[:1]:
        normalization_check.check_normalization(classifier, sample, mapping.classes)
    checked_decoders.add(reader.decoder)


def _draw_samples(image_count: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield the row indices of growing random samples, and whether each sample is the final one."""
    rows = np.random.default_rng(0).permutation(image_count)
    final_size = min(image_count, _SAMPLE_SIZES[-1])
    return ((rows[:size], size >= final_size) for size in _SAMPLE_SIZES)


def _warn_once(reader: Reader, message: str) -> None:
    logged_messages = _logged_warnings.setdefault(reader.decoder, set())
    if message not in logged_messages:
        logged_messages.add(message)
        log.warning("%s", message)


def _load_mappings(classifier: Classifier, reader: Reader, log_failure: bool) -> list[LabelMapping]:
    """Return the mappings that give every image a class, the most likely first."""
    labels = reader.read_dataset_labels() if classifier.has_classes else None
    if labels is None or labels.get_missing_mask().all():
        return []
    try:
        return list_label_mappings(labels, classifier.class_names, classifier.num_classes)
    except InputError as error:
        if log_failure:
            _warn_once(reader, f"no accuracy: {error}")
        return []


def _compute_binomial_tail(success_count: int, trial_count: int, probability: float) -> float:
    """Return the probability of at least `success_count` successes in `trial_count` trials."""
    from scipy.special import bdtrc

    return float(bdtrc(success_count - 1, trial_count, probability))


def _is_clearly_better(
    candidate: LabelMapping, default: LabelMapping, predictions: np.ndarray
) -> bool:
    """Return whether `predictions` clearly favour `candidate` where the two mappings differ."""
    is_different = candidate.classes != default.classes
    win_count = (candidate.classes == predictions)[is_different].sum()
    loss_count = (default.classes == predictions)[is_different].sum()
    return win_count > 3 * loss_count and win_count >= _MIN_SKILL * is_different.sum()


def _select_mapping(
    classifier: Classifier, sample: Reader, mappings: list[LabelMapping], is_final_sample: bool
) -> int | None:
    """Return the index of the entry of `mappings` that agrees with the predictions on `sample`.

    Return None if the binomial test is inconclusive. If `is_final_sample`, raise `InputError` when
    the accuracy is at chance level or the label offset is ambiguous.
    """
    predictions = inference.predict_all_rows(classifier, sample)[0]
    n = len(sample)
    correct_counts = [int((mapping.classes == predictions).sum()) for mapping in mappings]
    default_count = correct_counts[0]
    best_count = max(correct_counts)
    best_index = correct_counts.index(best_count)
    best = mappings[best_index]
    chance = 1 / classifier.num_classes
    min_count = (chance + _MIN_SKILL * (1 - chance)) * n
    p_value = _compute_binomial_tail(best_count, n, chance)

    is_above_chance = best_count >= min_count and p_value < _P_VALUE
    if is_above_chance and _is_clearly_better(best, mappings[0], predictions):
        # A model that always predicts one class can agree with labels that are mostly one class.
        shuffled_accuracy = np.mean(best.classes[:, None] == predictions)
        shuffled_p_value = _compute_binomial_tail(best_count, n, shuffled_accuracy)
        if p_value < _STRICT_P_VALUE and shuffled_p_value < _P_VALUE:
            return best_index
        if is_final_sample:
            raise InputError(
                f"the model gets {default_count} of {n} images right, but {best_count} if the "
                f"labels {best.description}; correct the labels, {_SKIP_HINT}"
            )
    elif default_count >= min_count:
        if is_final_sample or _compute_binomial_tail(default_count, n, chance) < _P_VALUE:
            return 0
    elif is_final_sample:
        typical_accuracy = chance + _TYPICAL_SKILL * (1 - chance)
        if 1 - _compute_binomial_tail(default_count + 1, n, typical_accuracy) >= _P_VALUE:
            return 0  # the sample is too small to rule out a typical model
        assumption = f" if the labels {mappings[0].description}" if mappings[0].is_shifted else ""
        raise InputError(
            f"clean accuracy is {default_count / n:.0%} on {n} images{assumption}, about chance; "
            f"check the weights, the normalisation and the order of the classes, {_SKIP_HINT}"
        )
    return None
