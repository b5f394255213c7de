"""Craft perturbations on the host loop, and record their provenance."""

import base64
import contextlib
import functools
import logging
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import jax

from uapjax import __version__
from uapjax.attacks import steps
from uapjax.attacks.base import Attack
from uapjax.backend import hosts
from uapjax.core.classifier import Classifier
from uapjax.errors import InputError
from uapjax.run.checks import check_gradients
from uapjax.run.curves import CurveWriter
from uapjax.run.jobs import Job
from uapjax.run.labels import check_accuracy
from uapjax.run.loop import run_jobs
from uapjax.run.normalization_check import NormalizationError
from uapjax.run.state import Callback, Run, broadcast_delta
from uapjax.run.weak_result_check import warn_if_near_random
from uapjax.store import storage
from uapjax.store.checkpoints import Stored, add_run_id
from uapjax.store.perturbation import FILE_NAME, Perturbation

log = logging.getLogger("uapjax")


@hosts.propagate_errors()
def craft(
    classifier: Classifier,
    data: Any,
    attack: Attack,
    seed: int = 0,
    *,
    initial_delta: Any = None,
    out: storage.Location | storage.Directory | None = None,
    notes: dict[str, Any] | None = None,
    callback: Callback | None = None,
    tensorboard: storage.Location | None = None,
    progress: bool = False,
    checkpoint_seconds: float = 60,
    check: bool = True,
) -> Perturbation:
    """Fit one universal perturbation to `data`. Labels are not needed.

    Args:
        classifier: the model.
        data: the images to fit on, as an (N, H, W, C) array or a source; None for `DataFree`.
        attack: `ProjectedNoise`, `UniversalDeepFool`, or any other `Attack`.
        seed: determines the order of the images and all other randomness.
        initial_delta: an array or a `Perturbation` to start from. It is projected onto the ball.
        out: a directory or bucket path for checkpoints and `perturbation.npz`. Repeating the call
            resumes or reuses the run there; a different run raises `InputError`.
        notes: JSON values to store in the result's `meta`.
        callback: `callback(step, info)` is called on the host for each step, counted from 0.
        tensorboard: a directory for the history as TensorBoard curves.
        progress: show a progress bar; without a terminal, print a line every 30 seconds.
        checkpoint_seconds: the interval between two checkpoints in `out`.
        check: first check the model's gradient, and its accuracy if the data has labels; and warn
            if the result is hardly stronger than random noise.

    Returns:
        The `Perturbation`, whose `delta` has shape (H, W, C).

    Example:
        >>> import numpy as np, uapjax
        >>> model = uapjax.Classifier.from_function(lambda _, x: x[:, 0, 0], None, (2, 2, 3))
        >>> images = np.random.default_rng(0).random((8, 2, 2, 3), np.float32)
        >>> attack = uapjax.ProjectedNoise(uapjax.Ball("linf", 0.1), gradients=8)
        >>> uapjax.craft(model, images, attack).delta.shape
        (2, 2, 3)
    """
    job = make_attack_job(classifier, data, attack, seed, notes, initial_delta)
    if out is not None:
        job.set_output_directory(out, FILE_NAME)
    if tensorboard is not None:
        job.curve_writer = CurveWriter(tensorboard)
    (perturbation,) = craft_jobs(
        [job], check, callback=callback, progress=progress, checkpoint_seconds=checkpoint_seconds
    )
    if check:
        warn_if_near_random(job, perturbation)
    return perturbation


def make_attack_job(
    classifier: Classifier,
    data: Any,
    attack: Attack,
    seed: int = 0,
    notes: dict[str, Any] | None = None,
    initial_delta: Any = None,
) -> Job:
    """Validate `attack` for `classifier`, and return the job that runs it."""
    steps.check_task(attack, classifier)
    return Job(classifier, data, attack, seed, notes, initial_delta)


def craft_jobs(jobs: Sequence[Job], check: bool = True, **options: Any) -> list[Perturbation]:
    """Run jobs on one model in one vmapped program. Images, seeds and float settings may differ."""
    with contextlib.ExitStack() as writers:
        for job in jobs:
            if job.curve_writer:
                writers.callback(job.curve_writer.close)
        results = run_jobs(jobs, _make_result, check_job=_check_model if check else None, **options)
        perturbations = [
            Perturbation.from_stored(arrays, meta, FILE_NAME) for arrays, meta in results
        ]
        for job, perturbation in zip(jobs, perturbations, strict=True):
            if job.curve_writer:  # a reused run has written nothing yet
                stride = perturbation.meta.get("history_stride", 1)
                job.curve_writer.write_history(perturbation.history, stride)
    return perturbations


def _check_model(job: Job) -> None:
    """Raise for an unusable model. Only warn of low accuracy, since crafting uses no labels."""
    if job.algorithm.uses_gradients:
        check_gradients(job.classifier, job.reader)
    try:
        with hosts.propagate_errors():
            check_accuracy(job.classifier, job.reader)
    except NormalizationError:
        raise
    except InputError as error:
        log.warning("%s", error)


@functools.cache
def _get_package_versions() -> dict[str, str]:
    dependencies = ("jax", "jaxlib", "flax", "optax", "numpy", "pillow")
    return {"uapjax": __version__} | {name: metadata.version(name) for name in dependencies}


def _make_result(run: Run) -> Stored:
    job = run.job
    state = run.get_local_state()
    fingerprints = job.reader.compute_fingerprints().astype("<u8")
    if not job.algorithm.uses_images:
        fingerprints = fingerprints[:0]
    delta = broadcast_delta(steps.get_final_delta(run.algorithm, state))
    meta = {
        **job.notes,
        **job.algorithm.summary(state, run.scores),
        **add_run_id(job.identity),
        "assumed_normalization": job.classifier.assumed_normalization,
        "format": storage.FORMAT,
        "num_images": len(fingerprints),
        "fit_fingerprints": base64.b64encode(fingerprints.tobytes()).decode(),
        "steps": run.step,
        "history_stride": run.history.stride,
        "gradients": run.gradient_count,
        "precision": job.plan.precision,
        "backend": jax.default_backend(),
        "versions": _get_package_versions(),
    }
    return Perturbation(delta, job.algorithm.ball, meta, run.history.columns).to_stored()
