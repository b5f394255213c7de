"""The flags that name a model and its images."""

import dataclasses
from typing import TYPE_CHECKING

import uapjax
from uapjax.errors import InputError
from uapjax.research.settings import Cluster

if TYPE_CHECKING:
    from uapjax.core.classifier import Classifier
    from uapjax.data.reader import Reader


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    """The flags that `audit`, `craft` and `evaluate` share."""

    model: str
    """lenet, resnet18, a hub name, a directory, a file, or module:factory; A+B is an ensemble."""
    normalization: str | None = None
    """For a bare checkpoint, its input normalisation: none, imagenet, cifar10, or MEAN:STD."""
    data: str | None = None
    """A directory of images, a data set's path (idx, npz, CIFAR, CSV), digits, or tfds:NAME."""
    split: str | None = None
    """For data that has splits. By default train for craft, and test for evaluate."""
    labels: str | None = None
    """A CSV with the columns filename and label, or a text file with a name and a label a line."""
    data_dir: str | None = None
    """The data directory of TFDS."""
    num_images: int | None = None
    """Use a seeded, class-balanced subset of this size."""
    seed: int = 0
    """The seed of the subset and of all other randomness."""
    check: bool = True
    """Stop if the clean accuracy is at chance level."""
    cluster: Cluster = Cluster()

    def load_model(self) -> "Classifier":
        return uapjax.load_model(self.model, normalization=self.normalization)

    def load_inputs(self, held_out: bool) -> tuple["Classifier", "Reader"]:
        """Return the model, and its fit images or its held-out images."""
        from uapjax.run.labels import check_accuracy

        if self.data is None:
            raise InputError("the flag --data is required")
        source = uapjax.load_data(
            self.data, self.split, labels=self.labels, data_dir=self.data_dir, held_out=held_out
        )
        classifier = self.load_model()
        reader = uapjax.Reader(source, classifier, keep=not held_out).subset(
            self.num_images, self.seed
        )
        if self.check:
            check_accuracy(classifier, reader)
        return classifier, reader
