"""Every attack at one budget of gradients, on the attacked model and in transfer to the others."""

import dataclasses
import itertools

from uapjax.core.metrics import compute_grouped_statistics
from uapjax.research.presets import ExperimentConfig
from uapjax.research.reports import plots
from uapjax.research.reports.pivot import make_pivot_table
from uapjax.research.settings import make_attack_settings
from uapjax.research.study import Study, run_study

IMAGE_ATTACKS = ("classic", "spgd", "sga", "df-uap", "cosine-uap", "fg-uap", "dm-uap", "tsc-uap")
DATA_FREE_ATTACKS = ("data-free", "gd-uap", "trm-uap", "psp-uap")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ExperimentConfig):
    attacks: tuple[str, ...] = (
        *("noise", "fast-deepfool", "deepfool"),
        *IMAGE_ATTACKS,
        *DATA_FREE_ATTACKS,
    )
    """The attacks to compare. One of your own is file.py:Name."""
    budgets: tuple[int, ...] = (6000,)
    """The numbers of gradients. Every attack runs at each."""
    sources: int = 1
    """Craft on this many of --models, from the first. All of --models are scored."""


PRESETS = {
    "smoke": {"attacks": ("noise", "spgd", "deepfool"), "budgets": (200,)},
    "cifar": {
        "held_out_images": 1000,
        "seeds": (0,),
        "settings": make_attack_settings("noise", "10/255"),
    },
    "imagenet-small": {
        "models": ("resnet18", "resnet34"),
        "budgets": (400,),
        "held_out_images": 250,
        "seeds": (0,),
        "settings": make_attack_settings("noise", "10/255"),
    },
}


def run_experiment(study: Study[Config]) -> None:
    config = study.config
    rows = []
    for source, budget, attack, seed in itertools.product(
        study.models[: config.sources], config.budgets, config.attacks, config.seeds
    ):
        perturbation = study.craft(source, seed, attack=attack, gradients=budget)
        for victim in study.models:
            rows.append(
                {
                    "model": study.get_label(source),
                    "gradients": budget,
                    "attack": attack,
                    "seed": seed,
                    "evaluated_on": study.get_label(victim),
                    "fooling_rate": study.evaluate(perturbation, victim).fooling_rate,
                }
            )

    white_box_rows = [row for row in rows if row["evaluated_on"] == row["model"]]
    if len(config.budgets) > 1:
        curves = compute_grouped_statistics(white_box_rows, "model", "attack", "gradients")
        figure = plots.plot_curves(curves, x_label="gradients")
    else:
        figure = plots.plot_bars(compute_grouped_statistics(white_box_rows, "model", "attack"))
    study.save(rows, figure, summary=make_pivot_table(rows, percent=True))


if __name__ == "__main__":
    run_study(run_experiment, Config, PRESETS, all_models=True)
