"""Experiment 5: a universal perturbation against five simpler directions, at equal L2 norms."""

import dataclasses

from uapjax import analysis
from uapjax.core.metrics import compute_grouped_statistics
from uapjax.research.presets import ExperimentConfig
from uapjax.research.reports import plots
from uapjax.research.study import Study, run_study
from uapjax.research.values import parse_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ExperimentConfig):
    scales: tuple[float, ...] = (0.25, 0.5, 0.75, 1, 1.5, 2)
    """The L2 norms to evaluate, as multiples of --l2-eps."""
    sum_images: int | None = None
    """The number of fit images for the baselines. Each image takes one DeepFool search."""


PRESETS = {
    "smoke": {"scales": (0.5, 1)},
    "cifar": {"scales": (0.25, 0.5, 1, 1.5, 2)},
    "imagenet-small": {"scales": (0.5, 1, 2), "held_out_images": 500, "sum_images": 250},
}


def run_experiment(study: Study[Config]) -> None:
    config = study.config
    classifier = study.get_classifier()
    held_out_images = study.get_held_out_images()
    norms = [scale * parse_number(config.l2_eps) for scale in config.scales]

    universal = [study.craft(seed=seed, **study.get_l2_overrides()) for seed in config.seeds]
    fit_images = study.get_fit_images().subset(config.sum_images)
    baselines = analysis.baseline_directions(
        classifier, fit_images, config.seeds, screen=study.is_screened
    )

    rows = []
    for name, directions in {"universal": universal, **baselines}.items():
        rates = analysis.rates_by_norm(
            classifier, held_out_images, directions, norms, compute_rates=study.compute_rates
        )
        for draw, draw_rates in enumerate(rates.tolist()):
            for scale, norm, rate in zip(config.scales, norms, draw_rates, strict=True):
                rows.append(
                    {
                        "direction": name,
                        "draw": draw,
                        "scale": scale,
                        "l2": norm,
                        "fooling_rate": rate,
                    }
                )

    curves = compute_grouped_statistics(rows, "direction", "l2")
    study.save(rows, plots.plot_curves({study.get_label(): curves}, x_label="L2 norm"))


if __name__ == "__main__":
    run_study(run_experiment, Config, PRESETS)
