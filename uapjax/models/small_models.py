"""Train one of the small networks at its first use, and load it from the cache after that."""

import math
from functools import partial
from typing import Any

from uapjax.core.classifier import Classifier
from uapjax.core.preprocessing import Preprocessing
from uapjax.data.load import load_data
from uapjax.data.reader import Reader
from uapjax.defence.training import Training
from uapjax.errors import InputError
from uapjax.models.architectures.small import SMALL_MODELS, initialize_network
from uapjax.models.architectures.wrapping import wrap_builtin_model
from uapjax.models.names import Root
from uapjax.run.training import train
from uapjax.store import storage

_MIN_TRAINING_IMAGES = 32_000  # summed over epochs, so a small dataset gets more epochs


def _build_untrained_model(name: str, class_names: tuple[str, ...] | None = None) -> Classifier:
    class_count = len(class_names) if class_names else 10
    network = initialize_network(partial(SMALL_MODELS[name], class_count=class_count))
    return wrap_builtin_model(network, (28, 28, 1), Preprocessing(squash=True), name, class_names)


def _get_class_names(source: Any, model: Classifier, data: str) -> tuple[str, ...] | None:
    """Return the labels of `source` as class names, or None if they are all digits from 0 to 9."""
    labels = Reader(source, model).read_dataset_labels()
    if labels is None or labels.get_missing_mask().all():
        raise InputError(f"{data} has no labels to train on")
    names = [str(value) for value in labels.values if value != -1]
    if all(name.isdecimal() for name in names):
        return None if max(map(int, names)) < 10 else tuple(sorted(names, key=int))
    if len(names) < 2:
        raise InputError(f"{data} has only the class {names[0]!r}; training requires at least two")
    return tuple(names)


def load_small_model(name: str, data: str, root: Root) -> Classifier:
    """Return `SMALL_MODELS[name]` trained on `data`, or on the bundled digits if that is empty."""
    source = load_data(data or "builtin:digits", root=root)
    model = _build_untrained_model(name)
    class_names = _get_class_names(source, model, data)
    if class_names:
        model = _build_untrained_model(name, class_names)
    epoch_count = max(2, math.ceil(_MIN_TRAINING_IMAGES / len(source)))
    training = Training(epochs=epoch_count, learning_rate=2e-3)
    return train(
        model, source, training, cache=storage.get_cache_directory() / "models", progress=True
    )
