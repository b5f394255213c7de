"""Experiment 4: the held-out fooling rate against the number of fit images."""

import dataclasses
import itertools

from uapjax.core.metrics import compute_grouped_statistics
from uapjax.research.presets import ExperimentConfig
from uapjax.research.reports import plots
from uapjax.research.study import Study, run_study


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ExperimentConfig):
    sizes: tuple[int, ...] = (500, 1000, 2000, 4000)
    """The numbers of fit images."""
    most_visits: int | None = None
    """The limit on epochs × fit images in a run, which lowers the epochs for large sizes."""


PRESETS = {
    "smoke": {"sizes": (16, 32)},
    "mnist": {"sizes": (10, 30, 100, 300, 1000)},
    "cifar": {"sizes": (10, 30, 100, 500, 2000, 10_000), "most_visits": 30_000},
    "imagenet-small": {"sizes": (1, 4, 16, 125, 2000)},
}


def run_experiment(study: Study[Config]) -> None:
    config = study.config
    rows = []
    for image_count, seed in itertools.product(config.sizes, config.seeds):
        fit_images = study.get_all_fit_images().subset(image_count, seed)
        max_epochs = max(config.most_visits // image_count, 1) if config.most_visits else None
        overrides = study.get_epoch_overrides(max_epochs)
        perturbation = study.craft(seed=seed, images=fit_images, **overrides)
        rows.append(
            {
                "fit_images": image_count,
                "seed": seed,
                "fooling_rate": study.evaluate(perturbation).fooling_rate,
                "linf": perturbation.linf,
                "l2": perturbation.l2,
            }
        )

    curves = {config.settings.attack: compute_grouped_statistics(rows, "fit_images")}
    study.save(rows, plots.plot_curves({study.get_label(): curves}, x_label="fit images"))


if __name__ == "__main__":
    run_study(run_experiment, Config, PRESETS)
