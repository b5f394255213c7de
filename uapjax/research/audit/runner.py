"""Run the audit's attacks, choose among them on validation images, and score the winner."""

import logging
import math
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from uapjax.backend import hosts
from uapjax.backend.straight_through import StraightThroughApply
from uapjax.core.classifier import Classifier
from uapjax.core.decisions import is_fooled
from uapjax.core.metrics import compute_wilson_interval
from uapjax.core.randomized import RandomizedClassifier
from uapjax.core.threats import Threat
from uapjax.data.reader import Reader
from uapjax.errors import InputError, check_seed
from uapjax.research.audit import protocol
from uapjax.research.audit.gradient_checks import check_gradient
from uapjax.research.audit.protocol import Access, Candidate, Trial
from uapjax.research.audit.result import FILE_NAMES, AuditResult
from uapjax.research.scores import evaluate_cached
from uapjax.run.crafting import craft_jobs, make_attack_job
from uapjax.run.evaluation import evaluate
from uapjax.run.labels import check_accuracy
from uapjax.run.results import Evaluation
from uapjax.run.state import DivergenceError
from uapjax.store import outputs, storage
from uapjax.store.checkpoints import find_run_directory
from uapjax.store.perturbation import FILE_NAME, Perturbation

log = logging.getLogger("uapjax")
_MIN_IMAGE_COUNT = 10
_VALIDATION_FRACTION = 0.2
# Another attack beats those on the gradient if it leads by this rate plus these standard errors.
_MIN_LEAD = 0.05
_LEAD_STANDARD_ERRORS = 3


class _Audit:
    """The images and the results of one audit in progress."""

    def __init__(
        self,
        classifier: Classifier,
        reader: Reader,
        seed: int,
        out: Any,
        progress: bool,
        check: bool,
    ) -> None:
        self.classifier = classifier
        self.seed = seed
        self.directory = None if out is None else storage.Directory(out)
        self.progress = progress
        self.check = check
        self.candidates: list[Candidate] = []
        self.problems: list[str] = []
        max_count = protocol.select_sizes(classifier.input_shape).max_validation_images
        validation_count = min(max_count, int(_VALIDATION_FRACTION * len(reader)))
        rows = np.random.default_rng(seed).permutation(len(reader))
        self.validation_images = reader.select(np.sort(rows[:validation_count]))
        self.fit_images = reader.select(np.sort(rows[validation_count:]))
        self.models = self._list_usable_models()

    def _list_usable_models(self) -> dict[Access, Classifier]:
        """Return the model for each kind of access, without those that have no gradient."""
        models: dict[Access, Classifier] = {"outputs": self.classifier}
        check = check_gradient(self.classifier, self.fit_images)
        self.problems += filter(None, [check.problem])
        if check.is_usable:
            models["gradient"] = self.classifier
        unmasked = self.classifier.replace(apply=StraightThroughApply(self.classifier.apply))
        if check_gradient(unmasked, self.fit_images, test_agreement=False).is_usable:
            models["straight-through"] = unmasked
        return models

    def evaluate(
        self, classifier: Classifier, images: Reader, perturbation: Perturbation, **options: Any
    ) -> Evaluation:
        options |= {"seed": self.seed, "progress": False}
        if self.directory is None:
            return evaluate(classifier, images, perturbation, **options)
        return evaluate_cached(
            self.directory / "scores", classifier, images, perturbation, **options
        )

    def add_candidate(self, name: str, access: Access, perturbation: Perturbation) -> None:
        validation = self.evaluate(
            self.classifier, self.validation_images, perturbation, controls=False, check=False
        )
        self.candidates.append(Candidate(name, access, perturbation, validation))
        if self.progress:
            log.info("%s: %.1f%% of the validation images", name, 100 * validation.fooling_rate)

    def run_trials(self, trials: Sequence[Trial], group_index: int) -> None:
        """Run `trials` side by side, unless the model lacks the gradient that they need."""
        if trials[0].access not in self.models:
            return
        jobs = []
        for index, trial in enumerate(trials):
            seed = int(np.random.SeedSequence([self.seed, group_index, index]).generate_state(1)[0])
            job = make_attack_job(
                self.models[trial.access],
                self.fit_images,
                trial.attack,
                seed,
                {"audit": protocol.PROTOCOL},
                trial.initial_delta,
            )
            if self.directory is not None:
                directory = find_run_directory(self.directory / "runs", job.identity, FILE_NAME)
                job.set_output_directory(directory, FILE_NAME)
            jobs.append(job)
        try:
            perturbations = craft_jobs(jobs, check=False, progress=self.progress, wait=True)
        except DivergenceError:
            self.problems.append(f"it became NaN during the attack {trials[0].name!r}")
            return
        for trial, perturbation in zip(trials, perturbations, strict=True):
            self.add_candidate(trial.name, trial.access, perturbation)

    def list_warnings(self) -> tuple[str, ...]:
        problems = [*self.problems, *filter(None, [_compare_with_gradient(self.candidates)])]
        return tuple(f"the model's gradient is masked: {problem}" for problem in problems)


def _compare_with_gradient(candidates: Sequence[Candidate]) -> str | None:
    """Describe an attack that clearly beats all those that follow the model's own gradient."""
    white_box = [c for c in candidates if c.access == "gradient"]
    others = [c for c in candidates if c.access in ("outputs", "straight-through")]
    if not white_box or not others:
        return None
    best_white_box = protocol.find_best(white_box).validation
    best_other = protocol.find_best(others)
    differences = is_fooled(best_white_box.clean, best_other.validation.attacked).astype(float)
    differences -= is_fooled(best_white_box.clean, best_white_box.attacked)
    standard_error = differences.std() / math.sqrt(len(differences))
    if differences.mean() <= _MIN_LEAD + _LEAD_STANDARD_ERRORS * standard_error:
        return None
    return (
        f"attacks that follow it fool {best_white_box.fooling_rate:.1%}, but "
        f"{best_other.name!r} fools {best_other.validation.fooling_rate:.1%} without it"
    )


def _make_row(candidate: Candidate) -> dict[str, Any]:
    return {
        "attack": candidate.name,
        "access": candidate.access,
        "validation_fooling_rate": candidate.validation.fooling_rate,
        "gradients": candidate.perturbation.meta.get("gradients", 0),
        "queries": candidate.perturbation.meta.get("queries", 0),
    }


def _score_winner(audit: _Audit, test_images: Reader) -> AuditResult:
    winner = protocol.find_best(audit.candidates)
    models = [audit.classifier]
    if isinstance(audit.classifier, RandomizedClassifier):
        models = list(map(audit.classifier.with_draw, range(protocol.DRAW_COUNT)))
    # The check also selects among the ways to match the labels to the model's classes.
    evaluations = [
        audit.evaluate(
            model, test_images, winner.perturbation, controls=model is models[0], check=audit.check
        )
        for model in models
    ]

    def compute_mean(name: str) -> Any:
        values = [getattr(evaluation, name) for evaluation in evaluations]
        present_values = [value for value in values if value is not None]
        return statistics.fmean(present_values) if present_values else None

    n = len(test_images)
    accuracy = compute_mean("attacked_accuracy")
    return AuditResult(
        protocol=protocol.PROTOCOL,
        n=n,
        fooling_rate=compute_mean("fooling_rate"),
        interval=compute_wilson_interval(compute_mean("fooling_rate"), n),
        robust_accuracy=accuracy,
        robust_accuracy_interval=None if accuracy is None else compute_wilson_interval(accuracy, n),
        clean_accuracy=compute_mean("clean_accuracy"),
        random_fooling_rate=compute_mean("random_fooling_rate"),
        draws=len(models),
        attack=winner.name,
        perturbation=winner.perturbation,
        rows=tuple(map(_make_row, audit.candidates)),
        warnings=audit.list_warnings(),
        assumed_normalization=audit.classifier.assumed_normalization,
    )


@hosts.propagate_errors()
def audit_model(
    classifier: Classifier,
    fit_data: Any,
    test_data: Any,
    ball: Threat,
    seed: int = 0,
    out: storage.Location | None = None,
    *,
    progress: bool = False,
    check: bool = True,
) -> AuditResult:
    """Measure a model's robustness to universal perturbations, by a fixed protocol of attacks.

    Some of the attacks need no gradient, so the rate holds for a model that masks its gradient.

    Args:
        classifier: the model, with any defence inside it.
        fit_data: the images to fit on, and to choose among the attacks on; at least 10.
        test_data: the held-out images, on which only the chosen perturbation is scored.
        ball: the threat, such as a `Ball` or a `Patch`.
        seed: determines all randomness.
        out: a directory or bucket path for audit.json, audit.md, perturbation.npz and the runs.
            Repeating the call resumes the audit there.
        progress: show each attack's progress and validation rate.
        check: raise `InputError` if the accuracy on the labels is at chance level.

    Returns:
        An `AuditResult`. Print it for a summary.

    Example:
        >>> print(audit_model(classifier, fit, test, Ball("linf", 10 / 255)))  # doctest: +SKIP
    """
    classifier.require_classes("an audit")
    check_seed(seed)
    if not isinstance(ball, Threat):
        raise InputError(f"ball must be like {Threat._example} or uapjax.Patch(32), not {ball!r}")
    ball.check_fits(classifier.input_shape)
    fit_images = Reader.of(fit_data, classifier)
    test_images = Reader.of(test_data, classifier, keep=False)
    if len(fit_images) < _MIN_IMAGE_COUNT:
        raise InputError(f"an audit needs {_MIN_IMAGE_COUNT} fit images, not {len(fit_images)}")
    test_images.pixels([0])  # invalid images raise now, and not after the attacks
    if check:
        check_accuracy(classifier, test_images)
    if out is not None:
        outputs.check_overwrite(storage.Directory(out), dict.fromkeys(FILE_NAMES, b""))

    audit = _Audit(classifier, fit_images, seed, out, progress, check)
    noise = np.asarray(ball.project(ball.sample(jax.random.key(seed), classifier.input_shape)))
    audit.add_candidate("random noise", "none", Perturbation(noise.clip(-1, 1), ball))
    groups = protocol.iterate_trials(classifier, ball, lambda: audit.candidates)
    for group_index, trials in enumerate(groups):
        audit.run_trials(trials, group_index)
    result = _score_winner(audit, test_images)
    if audit.directory is not None:
        with audit.directory.acquire_lock(wait=True):
            outputs.write_outputs(audit.directory, result.to_files())
    return result
