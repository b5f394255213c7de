"""Train or fine-tune a classifier on the host loop, so that it resumes and uses all devices."""

from typing import Any

import jax
import numpy as np

from uapjax.backend import hosts
from uapjax.core.classifier import Classifier
from uapjax.core.weights import get_trainable_weights, replace_trainable_weights
from uapjax.defence.training import Training
from uapjax.errors import InputError
from uapjax.run.jobs import Job
from uapjax.run.loop import run_jobs
from uapjax.run.state import Callback, Run
from uapjax.store import storage
from uapjax.store.checkpoints import Stored, add_run_id, find_run_directory

_FILE_NAME = "weights.npz"


@hosts.propagate_errors()
def train(
    classifier: Classifier,
    data: Any,
    recipe: Training,
    seed: int = 0,
    *,
    cache: storage.Location | storage.Directory | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Classifier:
    """Train a copy of a classifier on labelled data.

    Args:
        classifier: the model, with its initial weights.
        data: an (images, labels) pair with shapes (N, H, W, C) and (N,), or a source with labels.
        recipe: the training settings.
        seed: determines the order of the images and all other randomness.
        cache: a directory in which the run is stored under its id, and from which it is resumed
            or reused. If another process is computing the same run, this one waits for it.
        callback: `callback(step, info)` is called on the host for each step, counted from 0.
        progress: show a progress bar.

    Returns:
        The classifier with the trained weights.

    Example:
        >>> import numpy as np, uapjax
        >>> weights = np.eye(3, dtype=np.float32)
        >>> model = uapjax.Classifier.from_function(lambda w, x: x[:, 0, 0] @ w, weights, (1, 1, 3))
        >>> data = weights.reshape(3, 1, 1, 3), np.arange(3)
        >>> uapjax.train(model, data, uapjax.Training(epochs=1)).params.shape
        (3, 3)
    """
    job = Job(classifier, data, recipe, seed)
    if job.true_labels is None:
        raise InputError("training needs labels that match the model's classes; `data` has none")
    if cache is not None:
        job.set_output_directory(find_run_directory(cache, job.identity, _FILE_NAME), _FILE_NAME)
    arrays, _ = run_jobs([job], _make_result, wait=True, callback=callback, progress=progress)[0]
    weights = jax.device_put([arrays[f"weights{index}"] for index in range(len(arrays))])
    return classifier.with_params(replace_trainable_weights(classifier.params, weights))


def _make_result(run: Run) -> Stored:
    weights = get_trainable_weights(run.get_local_state().params)
    arrays = {f"weights{index}": np.asarray(array) for index, array in enumerate(weights)}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise InputError("training diverged: a weight is NaN or infinite; lower the learning rate")
    return arrays, add_run_id(run.job.identity) if run.run_directory else {}
