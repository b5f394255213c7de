"""Experiment 3: the spectrum of the boundary normals, and random vectors from their subspace."""

import dataclasses
import math

import numpy as np

from uapjax import analysis
from uapjax.core.metrics import compute_grouped_statistics
from uapjax.research.presets import ExperimentConfig
from uapjax.research.reports import plots
from uapjax.research.study import Study, run_study
from uapjax.research.values import parse_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ExperimentConfig):
    rank: int = 100
    """The number of leading singular vectors that span the subspace."""
    draws: int = 10
    """The number of random vectors from the subspace, and from the whole input space."""


PRESETS = {
    "smoke": {"rank": 8, "draws": 2},
    "mnist": {"rank": 20},
    "cifar": {"num_images": 3000},
    "imagenet-small": {"num_images": 1000, "draws": 3},
}


def compare_spectra(study: Study[Config]) -> analysis.Spectrum:
    """Save the singular values of the normals and of as many random vectors. Return the first."""
    classifier = study.get_classifier()
    normals = analysis.boundary_normals(
        classifier,
        study.get_fit_images(),
        store=study.output_directory / "normals",
        progress=True,
        screen=study.is_screened,
    )
    spectrum = analysis.spectrum(normals, study.config.rank)
    normal_count = sum(len(block) for block in normals)
    random_rows = analysis.random_unit_rows(normal_count, math.prod(classifier.input_shape))
    random_values = analysis.spectrum(random_rows).values

    value_pairs = zip(spectrum.values.tolist(), random_values.tolist(), strict=True)
    rows = [
        {"index": index, "normals": normal_value, "random": random_value}
        for index, (normal_value, random_value) in enumerate(value_pairs, start=1)
    ]
    spectra = {"boundary normals": spectrum.values, "random unit vectors": random_values}
    study.save(rows, plots.plot_spectra(spectra, title=study.get_label()))
    return spectrum


def compare_random_vectors(study: Study[Config], directions: np.ndarray) -> None:
    """Save the fooling rates of random vectors in the span of `directions`, and isotropic ones."""
    norm = parse_number(study.config.l2_eps)
    seeds = range(study.config.draws)
    input_size = directions.shape[1]
    vectors_by_name = {
        f"top {len(directions)} directions": [
            analysis.sample_subspace(directions, norm, seed) for seed in seeds
        ],
        # `random_unit_rows` returns blocks of rows: take the only row of the only block.
        "isotropic": [analysis.random_unit_rows(1, input_size, seed)[0][0] for seed in seeds],
    }

    rows = []
    for name, vectors in vectors_by_name.items():
        rates = analysis.rates_by_norm(
            study.get_classifier(),
            study.get_held_out_images(),
            vectors,
            norms=[norm],
            compute_rates=study.compute_rates,
        )
        for draw, rate in enumerate(rates[:, 0].tolist()):
            rows.append({"vector": name, "draw": draw, "l2": norm, "fooling_rate": rate})
    study.save(rows, plots.plot_bars(compute_grouped_statistics(rows, "vector")), suffix="_rates")


def run_experiment(study: Study[Config]) -> None:
    spectrum = compare_spectra(study)
    compare_random_vectors(study, spectrum.directions)


if __name__ == "__main__":
    run_study(run_experiment, Config, PRESETS)
