"""The score cache of sweeps and experiments: one file for each evaluation, named by its inputs."""

import logging
from typing import Any

from uapjax.core.classifier import Classifier
from uapjax.core.transforms import as_transform
from uapjax.data.reader import Reader
from uapjax.run.evaluation import evaluate
from uapjax.run.keys import compute_score_key
from uapjax.run.labels import resolve_true_classes
from uapjax.run.results import Evaluation
from uapjax.store import storage
from uapjax.store.perturbation import Perturbation

log = logging.getLogger("uapjax")


def evaluate_cached(
    directory: storage.Directory,
    classifier: Classifier,
    reader: Reader,
    perturbation: Any,
    clip: bool = True,
    through: Any = None,
    *,
    controls: bool = False,
    seed: int = 0,
    check: bool = True,
    progress: bool = True,
) -> Evaluation:
    """Return the result of `evaluate`, from `directory` if it was computed for the same inputs.

    A perturbation of another size is resized to the model's input. The remaining arguments are
    those of `evaluate`, but `controls` is off and `progress` is on by default.
    """
    shape = classifier.input_shape
    reader = Reader.of(reader, classifier)
    perturbation = Perturbation.of(perturbation, shape).resize_to(shape)
    through = None if through is None else as_transform(through)
    options: dict[str, Any] = {"clip": clip, "controls": controls, "seed": seed}
    true_labels = resolve_true_classes(classifier, reader, check)
    key = compute_score_key(classifier, reader, true_labels, perturbation, through, **options)
    file_name = f"score-{key}.npz"
    stored_bytes = directory.read(file_name) if key else None
    if stored_bytes:
        try:
            predictions, meta = storage.decode_npz(stored_bytes, f"{directory}/{file_name}")
            fields = meta["score"] | predictions
            fields["interval"] = tuple(fields["interval"])
            return Evaluation(
                **fields, class_names=classifier.class_names, threat=perturbation.ball
            )
        except storage.CorruptFileError as error:
            log.warning("%s; evaluating again", error)
    evaluation = evaluate(
        classifier, reader, perturbation, through=through, check=check, progress=progress, **options
    )
    if key:
        predictions = {"clean": evaluation.clean, "attacked": evaluation.attacked}
        directory.write(file_name, storage.encode_npz(predictions, {"score": evaluation.to_dict()}))
    return evaluation
