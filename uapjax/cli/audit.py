"""`uapjax audit`."""

import dataclasses
import json
from typing import Literal

import uapjax
from uapjax.cli.inputs import Inputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Audit(Inputs):
    """Measure a model's robustness by a fixed protocol. The same command again resumes it."""

    held_out: str
    """The images to score on, in any form that --data takes."""
    out: str
    """The directory or bucket path for audit.json, audit.md and perturbation.npz."""
    eps: str | None = None
    """The radius of the ball, for pixels from 0 to 1: 0.3, or 10/255."""
    norm: Literal["linf", "l2", "l1"] = "linf"
    """The norm of the ball."""
    patch: int | None = None
    """In place of a radius: the side, in pixels, of a square that is pasted on each image."""
    held_out_split: str | None = None
    """As --split, for --held-out; by default test."""
    held_out_labels: str | None = None
    """As --labels, for --held-out."""
    json: bool = False
    """Print one JSON object, with rates from 0 to 1."""

    def run(self) -> None:
        from uapjax.backend.hosts import print_on_primary
        from uapjax.research.attack_factory import make_threat

        threat = make_threat(self.norm, self.eps, self.patch)
        test_data = uapjax.load_data(
            self.held_out,
            self.held_out_split,
            labels=self.held_out_labels,
            data_dir=self.data_dir,
            held_out=True,
        )
        classifier, fit_images = self.load_inputs(held_out=False)
        result = uapjax.audit_model(
            classifier,
            fit_images,
            test_data,
            threat,
            self.seed,
            self.out,
            progress=True,
            check=self.check,
        )
        print_on_primary(json.dumps(result.to_dict()) if self.json else result)
