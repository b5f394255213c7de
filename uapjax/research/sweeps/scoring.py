"""Score a cell's perturbation, and record the scores in the cell's result.json for reports."""

import logging
import math
from typing import Any

import numpy as np

from uapjax.core.classifier import Classifier
from uapjax.data.reader import Reader
from uapjax.research.reports.results import RESULT_FILE_NAME
from uapjax.research.scores import evaluate_cached
from uapjax.research.sweeps.cells import Cell
from uapjax.research.sweeps.isolation import try_call
from uapjax.research.workspace import Workspace
from uapjax.run.jobs import Job
from uapjax.run.keys import hash_model
from uapjax.run.labels import resolve_true_classes
from uapjax.store import digests, migrations, storage
from uapjax.store.perturbation import Perturbation

log = logging.getLogger("uapjax")
_DIGEST_IMAGE_COUNT = 4096  # images that identify a data set of which only subsets are used

type Score = dict[str, Any]


def get_fit_reader(workspace: Workspace, cell: Cell) -> Reader:
    """Return the full data set from which the cell's fit images are drawn."""
    return workspace.get_reader(
        cell.model, str(cell.data), data_dir=cell.data_dir, split=cell.split, labels=cell.labels
    )


def score_cell(
    workspace: Workspace,
    cell: Cell,
    job: Job,
    perturbation: Perturbation,
    directory: storage.Directory,
) -> list[Score]:
    """Return the scores on the cell's model and on each of `transfer_to`, and record them.

    If one model fails, the other scores are recorded before its error is raised.
    """
    with directory.acquire_lock():
        stored_bytes = directory.read(RESULT_FILE_NAME)
        record: dict[str, Any] = {
            "cell": cell.get_config(),
            "origin": _hash_origin(workspace, cell, job),
            "gradients": perturbation.meta["gradients"],
            "scores": _parse_scores(stored_bytes, f"{directory}/{RESULT_FILE_NAME}"),
        }
        results: list[Any] = [
            try_call(_add_score, record["scores"], workspace, cell, model, perturbation, directory)
            for model in dict.fromkeys((cell.model, *cell.transfer_to))
        ]
        errors = [result for result in results if isinstance(result, Exception)]
        record_bytes = storage.to_json(record, indent=1).encode()
        if len(errors) < len(results) and record_bytes != stored_bytes:
            directory.write(RESULT_FILE_NAME, record_bytes)
    if errors:
        raise errors[-1]
    return results


def _add_score(
    scores: list[Score],
    workspace: Workspace,
    cell: Cell,
    model: str,
    perturbation: Perturbation,
    directory: storage.Directory,
) -> Score:
    """Return the score on `model`, and put it in `scores` in place of any that it supersedes."""
    classifier = workspace.get_model(model)
    full_reader = workspace.get_reader(
        model,
        cell.held_out,
        held_out=True,
        data_dir=cell.data_dir,
        split=cell.held_out_split,
        labels=cell.held_out_labels,
    )
    reader = full_reader.subset(cell.held_out_images, 0)
    evaluation = evaluate_cached(
        directory,
        classifier,
        reader,
        perturbation,
        through=cell.through,
        controls=True,
        seed=cell.seed,
        check=cell.check,
        progress=False,
    )
    conditions = {
        "evaluated_on": model,
        "held_out": cell.held_out,
        "held_out_split": cell.held_out_split,
        "n": evaluation.n,
        "origin": {
            "weights": hash_model(classifier, classifier.code_digest),
            "data": _hash_data(full_reader, reader),
        },
        "through": evaluation.through,
    }
    new_score = {
        "key": digests.hash_json(conditions),
        **conditions,
        "labels_digest": digests.hash_arrays(resolve_true_classes(classifier, reader, cell.check)),
        **evaluation.to_dict(),
    }
    # The labels are not a condition, so a score with corrected labels supersedes the old one.
    equivalents = [conditions, *_list_legacy_forms(conditions, classifier, reader, perturbation)]
    scores[:] = [
        score for score in scores if not any(form.items() <= score.items() for form in equivalents)
    ]
    scores.append(new_score)
    return new_score


def _list_legacy_forms(
    conditions: Score, classifier: Classifier, reader: Reader, perturbation: Perturbation
) -> list[Score]:
    """Return the entries by which formats 1 and 2 identified a score under `conditions`."""
    format_1_inputs = [
        perturbation.meta["run_id"],
        conditions["evaluated_on"],
        digests.hash_classifier(classifier),
        digests.hash_arrays(reader.compute_fingerprints()),
        repr(classifier.preprocessing),
    ]
    format_2_forms = [
        conditions | {"origin": conditions["origin"] | {"weights": hash_model(classifier, code)}}
        for code in migrations.get_legacy_model_codes(classifier.code_digest)
    ]
    if conditions["through"]:  # format 1 had no transforms
        return format_2_forms
    return [{"key": digests.hash_json(format_1_inputs)}, *format_2_forms]


def _parse_scores(stored_bytes: bytes | None, path: str) -> list[Score]:
    """Return the scores in a result.json, or none if it is missing or corrupt."""
    try:
        return [] if stored_bytes is None else storage.from_json(stored_bytes, path)["scores"]
    except storage.CorruptFileError as error:
        log.warning("%s; scoring the cell again", error)
        return []


def _hash_origin(workspace: Workspace, cell: Cell, job: Job) -> dict[str, str]:
    """Return digests of the weights, data and code that the cell's names referred to.

    A report averages only over cells that agree on them.
    """
    defaults = {
        name: value
        for name, value in digests.describe_settings(cell.attack).items()
        if name not in ("ball", *cell.overrides)
    }
    objects = [
        value for value in cell.overrides.values() if not isinstance(value, str | int | float)
    ]
    model = [job.identity[key] for key in ("weights_digest", "model_code", "preprocessing")]
    return {
        "weights": digests.hash_json(model),
        "data": _hash_data(get_fit_reader(workspace, cell), job.reader) if cell.data else "",
        "code": digests.hash_json(
            [job.identity["attack_code"], defaults, digests.describe_settings(objects)]
        ),
    }


def _hash_data(full_reader: Reader, subset: Reader) -> str:
    """Return a digest of a data set that is the same for the subsets of all seeds."""
    image_count = len(full_reader)
    stride = 1 if len(subset) == image_count else math.ceil(image_count / _DIGEST_IMAGE_COUNT)
    return digests.hash_arrays(
        full_reader.select(np.arange(0, image_count, stride)).compute_fingerprints()
    )
