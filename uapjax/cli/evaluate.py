"""`uapjax evaluate`."""

import dataclasses
import json
import types

from uapjax.cli.inputs import Inputs
from uapjax.cli.perturbation_file import PerturbationFile


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate(Inputs, PerturbationFile):
    """Score a perturbation on held-out images."""

    target: str | None = None
    """Also report the fraction of images sent to this class, given by its index or name."""
    through: str | None = None
    """Score after a transform: jpeg:75, resize:0.5, rotate:10, blur:1, brightness:0.2, or A+B."""
    per_class: bool = False
    """Also report each class's fooling rate, and the fraction of fooled images sent to it."""
    controls: bool = True
    """Also score the 8-bit form and random noise: four forward passes an image in place of two."""
    resize: bool = False
    """Resize a perturbation of another size to the model's input."""
    clip: bool = True
    """Clip the attacked images to the range from 0 to 1."""
    json: bool = False
    """Print one JSON object, with rates from 0 to 1."""

    def run(self) -> None:
        from uapjax.backend.hosts import print_on_primary
        from uapjax.core.transforms import parse
        from uapjax.research.attack_factory import load_reference
        from uapjax.research.reports.tables import Table
        from uapjax.research.values import convert_value
        from uapjax.run.evaluation import evaluate

        perturbation = self.load_perturbation()
        through = self.through and parse(self.through, load_reference)
        evaluation = evaluate(
            *self.load_inputs(held_out=True),
            perturbation,
            target=convert_value("target", self.target, [int, str, types.NoneType]),
            through=through,
            controls=self.controls,
            clip=self.clip,
            resize=self.resize,
            seed=self.seed,
            progress=True,
            check=self.check,
        )
        fooling_rates = evaluation.per_class
        destinations = evaluation.destinations
        class_rows = [
            {
                "class": label,
                "name": evaluation.name(label),
                "fooling_rate": fooling_rates.get(label),
                "share_of_fooled": destinations.get(label, 0.0),
            }
            for label in sorted(fooling_rates | destinations)
            if self.per_class and evaluation.cosine is None  # an encoder has no classes
        ]
        if self.json:
            extra_fields = {"classes": class_rows} if class_rows else {}
            print_on_primary(json.dumps(evaluation.to_dict() | extra_fields))
        else:
            print_on_primary(f"{evaluation}\n\n{Table(class_rows)}" if class_rows else evaluation)
