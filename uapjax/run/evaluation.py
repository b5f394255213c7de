"""Evaluate a perturbation, together with two controls: its 8-bit form, and random noise."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from uapjax.attacks.fit import FitResult
from uapjax.core import metrics
from uapjax.core.classes import match_classes
from uapjax.core.classifier import Classifier
from uapjax.core.threats import Threat
from uapjax.core.transforms import as_transform
from uapjax.core.transforms.checks import check_transform
from uapjax.data.reader import Reader
from uapjax.errors import InputError, check_seed
from uapjax.run import inference
from uapjax.run.inference import EvaluationCondition
from uapjax.run.labels import resolve_true_classes
from uapjax.run.results import Evaluation
from uapjax.store.perturbation import Perturbation

log = logging.getLogger("uapjax")


def evaluate(
    classifier: Classifier,
    data: Any,
    perturbation: Any,
    *,
    target: int | str | None = None,
    through: Any = None,
    controls: bool = True,
    clip: bool = True,
    resize: bool = False,
    seed: int = 0,
    progress: bool = False,
    check: bool = True,
) -> Any:
    """Measure the fooling rate and related scores of a perturbation.

    The images are streamed, so memory use does not grow with their number.

    Args:
        classifier: the model.
        data: an (N, H, W, C) array, an (images, labels) pair, or a source. Accuracies need labels.
        perturbation: a `Perturbation`, or an array or tensor that `Perturbation.of` accepts;
            or a `FitResult`; or a stack of two or more arrays, as `vmap` of `fit` returns.
        target: the class for `targeted_rate`, by index or name; by default, this model's
            class that has the name of the attack's target.
        through: a transform for both clean and attacked images, with the same random draws.
        controls: also evaluate the 8-bit form and random noise, which doubles the time.
        clip: keep the attacked images within [0, 1].
        resize: resize a perturbation of another size to the model's, by nearest neighbour.
        seed: determines the random noise, a patch's positions and a transform's draws.
        progress: show a progress bar.
        check: raise `InputError` if the accuracy on the labels is at chance level.

    Returns:
        An `Evaluation`: the rates, and the (N,) clean and attacked predictions. For a stack, a list
        with one for each perturbation.

    Example:
        >>> classifier = Classifier.from_function(
        ...     lambda _, images: images.sum(axis=(1, 2, 3)) - 1, None, (1, 2, 1))
        >>> images = np.float32([[0.1, 0.2], [0.4, 0.5]]).reshape(2, 1, 2, 1)
        >>> evaluate(classifier, images, np.full((1, 2, 1), 0.1)).fooling_rate
        0.5
    """
    is_fit_result = isinstance(perturbation, FitResult)
    perturbation = np.asarray(perturbation.delta) if is_fit_result else perturbation
    if getattr(perturbation, "ndim", 0) > 3 and (is_fit_result or perturbation.shape[:-3] != (1,)):
        evaluate_one = partial(
            evaluate,
            classifier,
            Reader.of(data, classifier, keep=False),
            target=target,
            through=through,
            controls=controls,
            clip=clip,
            resize=resize,
            seed=seed,
            progress=progress,
            check=check,
        )
        return [evaluate_one(delta) for delta in perturbation]
    shape = classifier.input_shape
    perturbation = _match_input_shape(Perturbation.of(perturbation, shape), shape, resize)
    target = classifier.resolve_target(
        _find_own_target(classifier, perturbation) if target is None else target
    )
    check_seed(seed)
    through = None if through is None else as_transform(through)
    check_transform(through, shape)
    reader = Reader.of(data, classifier, keep=False)

    attack = EvaluationCondition(perturbation.delta, clip, False, perturbation.ball, through, seed)
    conditions = {}
    if through is not None:
        conditions["clean"] = attack._replace(delta=0.0, threat=Threat())
    conditions["attacked"] = attack
    if controls:
        levels = perturbation.levels
        conditions["rounded"] = attack._replace(delta=levels / 255, clip=True, is_rounded=True)
        conditions["random"] = attack._replace(
            delta=sample_random_control(perturbation, seed).delta
        )
    all_summaries = inference.compute_summaries(
        classifier,
        reader,
        list(conditions.values()),
        show_progress=progress,
        record_fingerprints=perturbation.fit_fingerprints is not None,
    )
    # A "clean" condition, for the transformed images, replaces the untransformed ones.
    summaries = dict(zip(["clean", *conditions], all_summaries, strict=True))
    all_labels = classifier.assign_labels(list(summaries.values()))
    labels = dict(zip(summaries, all_labels, strict=True))
    rates = {name: metrics.compute_fooling_rate(labels["clean"], labels[name]) for name in labels}

    return Evaluation(
        n=len(reader),
        fooling_rate=rates["attacked"],
        interval=metrics.compute_wilson_interval(rates["attacked"], len(reader)),
        rounded_fooling_rate=rates.get("rounded"),
        random_fooling_rate=rates.get("random"),
        target=target,
        overlap=_count_overlap(reader, perturbation),
        linf=perturbation.linf,
        l2=perturbation.l2,
        clean=labels["clean"],
        attacked=labels["attacked"],
        patch=perturbation.ball.get_sweep_settings().get("patch"),
        through=through and str(through),
        assumed_normalization=classifier.assumed_normalization,
        class_names=classifier.class_names,
        threat=perturbation.ball,
        **classifier.compute_scores(
            summaries, target, resolve_true_classes(classifier, reader, check)
        ),  # type: ignore[arg-type]
    )


def compute_fooling_rates(
    classifier: Classifier,
    data: Any,
    perturbations: Sequence[Any],
    progress: bool = False,
    clip: bool = True,
) -> list[float]:
    """Return the fooling rate of each of several arrays or perturbations, reading `data` once."""
    conditions = [
        EvaluationCondition(
            np.asarray(perturbation), clip, threat=getattr(perturbation, "ball", Threat())
        )
        for perturbation in perturbations
    ]
    reader = Reader.of(data, classifier, keep=False)
    summaries = inference.compute_summaries(classifier, reader, conditions, show_progress=progress)
    clean_labels, *attacked_labels = classifier.assign_labels(list(summaries))
    return [metrics.compute_fooling_rate(clean_labels, labels) for labels in attacked_labels]


def sample_random_control(perturbation: Perturbation, seed: int = 0) -> Perturbation:
    """Return a random perturbation of the same size; see `Threat.sample_control`."""
    threat = perturbation.ball
    return Perturbation(threat.sample_control(perturbation.delta, seed), threat)


def _find_own_target(classifier: Classifier, perturbation: Perturbation) -> int | None:
    """Return the class of `classifier` that `perturbation` was crafted to reach, if it has one."""
    target, name, class_names = (
        perturbation.target,
        perturbation.target_name,
        classifier.class_names,
    )
    if target is None or not classifier.has_classes:
        return None
    if name is None or class_names is None:
        return target
    index = int(match_classes((target + 1) * [name], class_names)[target])
    if index < 0:
        log.warning("no targeted rate: the model has no class %r; pass its --target", name)
    return None if index < 0 else index


def _match_input_shape(
    perturbation: Perturbation, input_shape: tuple[int, ...], allow_resize: bool
) -> Perturbation:
    matched = perturbation.resize_to(input_shape)
    if matched.delta.shape != perturbation.delta.shape and not allow_resize:
        raise InputError(
            f"the perturbation has shape {perturbation.delta.shape}, but the model takes "
            f"{input_shape}; to stretch it, pass --resize (resize=True), or load it with --patch "
            "(patch=True) if it is the pixels of a patch"
        )
    return matched


def _count_overlap(reader: Reader, perturbation: Perturbation) -> int | None:
    """Count the images that `perturbation` was fitted on, and log a warning if there are any."""
    if perturbation.fit_fingerprints is None:
        return None
    overlap_count = int(np.isin(reader.compute_fingerprints(), perturbation.fit_fingerprints).sum())
    if overlap_count:
        log.warning(
            "not held out: %d of these %d images overlap those that the perturbation was fitted on",
            overlap_count,
            len(reader),
        )
    return overlap_count
