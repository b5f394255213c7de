"""The result of an evaluation, and its text form."""

import dataclasses
import html
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from uapjax.core.classes import get_short_class_name
from uapjax.core.decisions import is_fooled
from uapjax.core.threats import Threat
from uapjax.pytree import format_repr

_MAX_PRINTED_DESTINATIONS = 3


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Evaluation:
    """The scores of a perturbation. Rates are in [0, 1], and a field that does not apply is None.

    An encoder's prediction is an image's nearest neighbour among the others' clean embeddings.

    Attributes:
        n: the number of images.
        fooling_rate: the fraction of predictions that changed.
        interval: its 95% Wilson interval.
        rounded_fooling_rate: the fooling rate with the attacked images rounded to 8 bits.
        random_fooling_rate: the fooling rate of random noise of the same size.
        clean_accuracy: the accuracy on the clean images.
        attacked_accuracy: the accuracy on the attacked images.
        fooled_among_correct: the fooling rate among the correctly classified clean images.
        target: the class that `targeted_rate` refers to.
        targeted_rate: the fraction sent to `target`, of the images with another clean prediction.
        overlap: the number of these images that the perturbation was fitted on.
        linf: the L∞ norm of the perturbation, or of a patch's own pixels.
        l2: likewise, the L2 norm.
        cosine: for an encoder, the mean cosine between clean and attacked embeddings.
        random_cosine: the same for random noise.
        clean: the clean predictions, (n,).
        attacked: the attacked predictions, (n,).
        top5_fooling_rate: the fraction whose clean prediction is not in the attacked top five.
        top5_targeted_rate: as `targeted_rate`, for `target` anywhere in the top five.
        top5_clean_accuracy: the top-5 accuracy on the clean images.
        top5_attacked_accuracy: the top-5 accuracy on the attacked images.
        patch: the side of a patch.
        through: the transform that clean and attacked images passed through.
        assumed_normalization: the normalisation that was assumed for a bare checkpoint.
        class_names: the model's class names.
        threat: the perturbation's threat.
    """

    n: int
    fooling_rate: float
    interval: tuple[float, float]
    rounded_fooling_rate: float | None
    random_fooling_rate: float | None
    clean_accuracy: float | None = None
    attacked_accuracy: float | None = None
    fooled_among_correct: float | None = None
    target: int | None
    targeted_rate: float | None = None
    overlap: int | None
    linf: float
    l2: float
    cosine: float | None = None
    random_cosine: float | None = None
    clean: np.ndarray = dataclasses.field(repr=False, compare=False)
    attacked: np.ndarray = dataclasses.field(repr=False, compare=False)
    top5_fooling_rate: float | None = None
    top5_targeted_rate: float | None = None
    top5_clean_accuracy: float | None = None
    top5_attacked_accuracy: float | None = None
    patch: int | None = None
    through: str | None = None
    assumed_normalization: str | None = None
    class_names: Sequence[str] | None = dataclasses.field(default=None, repr=False, compare=False)
    threat: Threat = dataclasses.field(default=Threat(), repr=False, compare=False)

    @property
    def per_class(self) -> dict[int, float]:
        """The fooling rate among the images of each clean prediction."""
        image_counts = np.bincount(self.clean)
        fooled_counts = np.bincount(self.clean, is_fooled(self.clean, self.attacked))
        labels = np.flatnonzero(image_counts).tolist()
        return {label: float(fooled_counts[label] / image_counts[label]) for label in labels}

    @property
    def destinations(self) -> dict[int, float]:
        """The fraction of the fooled images that is sent to each class, largest first."""
        counts = Counter(self.attacked[is_fooled(self.clean, self.attacked)].tolist())
        return {label: count / counts.total() for label, count in counts.most_common()}

    def name(self, label: int) -> str:
        """Return the name of a class, or its index as text if the classes have no names."""
        return get_short_class_name(self.class_names, label)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON, except the predictions, `class_names` and `threat`."""
        fields = dataclasses.fields(self)
        return {field.name: getattr(self, field.name) for field in fields if field.repr}

    def __repr__(self) -> str:
        names = ("n", "fooling_rate", "cosine", "clean_accuracy", "linf", "l2")
        values = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return format_repr(Evaluation, values)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def __str__(self) -> str:
        low, high = self.interval
        headline = (
            f"{self.fooling_rate:6.1%}  (95% interval {low:.1%} to {high:.1%}, n = {self.n:,})"
        )
        destinations = ", ".join(
            f"{self.name(label)} ({fraction:.0%})"
            for label, fraction in list(self.destinations.items())[:_MAX_PRINTED_DESTINATIONS]
        )
        has_cosine = self.cosine is not None  # the labels are then indices of neighbours
        rows = [
            ("nearest neighbour changed" if has_cosine else "fooling rate", headline, ""),
            ("  rounded to 8 bits", self.rounded_fooling_rate, "6.1%"),
            ("  random noise, same size", self.random_fooling_rate, "6.1%"),
            ("  among correct images", self.fooled_among_correct, "6.1%"),
            ("  out of the top 5", self.top5_fooling_rate, "6.1%"),
            (f"sent to class {self.target}", self.targeted_rate, "6.1%"),
            ("  in the top 5", self.top5_targeted_rate, "6.1%"),
            ("clean accuracy", self.clean_accuracy, "6.1%"),
            ("attacked accuracy", self.attacked_accuracy, "6.1%"),
            ("  top 5", self.top5_attacked_accuracy, "6.1%"),
            ("cosine with the clean", self.cosine, "6.3f"),
            ("  random noise, same size", self.random_cosine, "6.3f"),
            ("fooled images become", None if has_cosine else destinations, ""),
            ("through", self.through, ""),
            ("assumed normalisation", self.assumed_normalization, ""),
            ("size", self.threat.describe_size(self.linf, self.l2), ""),
        ]
        return "\n".join(
            f"{title:26}{value:{spec}}" for title, value, spec in rows if value not in (None, "")
        )
