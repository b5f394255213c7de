"""A job and its identity: everything that its result depends on. Equal identities are reused."""

import functools
from typing import Any

from uapjax.attacks import steps
from uapjax.core.classifier import Classifier
from uapjax.data.reader import Reader
from uapjax.errors import check_count
from uapjax.run.curves import CurveWriter
from uapjax.run.keys import compute_identity
from uapjax.run.labels import resolve_true_classes
from uapjax.store import digests, storage
from uapjax.store.checkpoints import RunDirectory


class Job:
    """An algorithm, a model, images and a seed. The constructor validates and resolves them.

    `notes` are JSON values for the result's `meta`. They are not part of the identity.
    """

    def __init__(
        self,
        classifier: Classifier,
        data: Any,
        algorithm: Any,
        seed: int = 0,
        notes: dict[str, Any] | None = None,
        initial_delta: Any = None,
    ) -> None:
        self.classifier = classifier
        self.reader = Reader.of(steps.resolve_images(algorithm, classifier, data), classifier)
        self.seed = seed
        algorithm, self.initial_delta = steps.resolve_warm_start(
            algorithm, classifier, initial_delta
        )
        self.algorithm, self.plan = steps.resolve_plan(
            algorithm, classifier, len(self.reader), self.initial_delta
        )
        check_count("plan.batch_size", self.plan.batch_size)
        check_count("plan.steps", self.plan.steps)
        self.true_labels = (
            resolve_true_classes(classifier, self.reader, False) if self.plan.trains else None
        )
        self.run_directory: RunDirectory | None = None
        self.curve_writer: CurveWriter | None = None
        self.callback_keywords: dict[str, Any] = {}
        self.notes = notes or {}

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        identity = compute_identity(self.classifier, self.reader, self.algorithm, self.seed)
        if self.true_labels is not None:
            identity["labels_digest"] = digests.hash_arrays(self.true_labels)
        if self.initial_delta is not None:
            identity["initial_delta"] = digests.hash_arrays(self.initial_delta)
        return identity

    def set_output_directory(self, location: Any, result_name: str) -> RunDirectory:
        """Store this job's checkpoints, and its result as `result_name`, in `location`."""
        self.run_directory = RunDirectory(storage.Directory(location), self.identity, result_name)
        return self.run_directory
