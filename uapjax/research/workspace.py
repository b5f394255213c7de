"""Models and images that many runs share, so that each is loaded, checked and decoded once."""

import functools
from pathlib import Path
from typing import Any

from uapjax.data.load import load_data
from uapjax.data.reader import Reader
from uapjax.models.load import load_model
from uapjax.run.checks import check_gradients
from uapjax.run.labels import check_accuracy

_MAX_CACHED_MODELS = 8


class Workspace:
    """A cache of models, data sources and readers.

    Args:
        check: raise `InputError` if a model's accuracy on a data set is at chance level.
        root: the directory in which relative paths are searched first.

    Attributes:
        get_model: `load_model`, cached.
        get_source: `load_data`, cached.
    """

    def __init__(self, check: bool = True, root: Path | None = None) -> None:
        self.get_model = functools.lru_cache(_MAX_CACHED_MODELS)(
            functools.partial(load_model, root=root)
        )
        self.get_source = functools.cache(functools.partial(load_data, root=root))
        self._checks_accuracy = check
        self._readers: dict[Any, Reader] = {}
        self._checked_pairs: set[Any] = set()

    def get_reader(self, model: str, data: str, held_out: bool = False, **options: Any) -> Reader:
        """Return the images of `data`, preprocessed for `model`. `options` go to `load_data`.

        Models with the same input shape and preprocessing share one reader.
        """
        source = self.get_source(data, held_out=held_out, **options)
        classifier = self.get_model(model)
        key = (id(source), classifier.input_shape, classifier.preprocessing)
        if key not in self._readers:
            self._readers[key] = Reader(source, classifier)
        if (model, key) not in self._checked_pairs:
            if self._checks_accuracy:
                check_accuracy(classifier, self._readers[key])
            if not held_out:
                check_gradients(classifier, self._readers[key])
            self._checked_pairs.add((model, key))
        return self._readers[key]
