"""Experiment 2: the fooling rate of each model's perturbation on every other model."""

import itertools
from typing import Any

import numpy as np

from uapjax import analysis
from uapjax.core.metrics import compute_grouped_statistics
from uapjax.research.presets import ExperimentConfig
from uapjax.research.reports import plots
from uapjax.research.settings import make_attack_settings
from uapjax.research.study import Study, run_study
from uapjax.run.evaluation import sample_random_control

PRESETS = {
    "imagenet-small": {
        "models": ("resnet18", "resnet50", "vgg16", "vit"),
        "settings": make_attack_settings("fast-deepfool", "10/255", visits=300),
        "seeds": (0,),
        "held_out_images": 200,
    }
}


def plot_transfer_matrix(rows: list[dict[str, Any]], seed_count: int) -> plots.Figure:
    cells = compute_grouped_statistics(rows, "crafted_on", "evaluated_on")
    means = np.array([[cell.mean for cell in row.values()] for row in cells.values()])
    deviations = np.array([[cell.sd for cell in row.values()] for row in cells.values()])
    return plots.plot_matrix(
        means,
        names=list(cells),
        title="held-out fooling rate (%)",
        x_label="evaluated on",
        y_label="crafted on",
        standard_deviations=deviations if seed_count > 1 else None,
    )


def run_experiment(study: Study[ExperimentConfig]) -> None:
    seeds = study.config.seeds
    perturbations = {
        (model, seed): study.craft(model, seed)
        for model, seed in itertools.product(study.models, seeds)
    }
    rates = analysis.transfer_matrix(
        list(perturbations.values()),
        [study.get_classifier(model) for model in study.models],
        study.get_held_out_images(),
        progress=True,
        compute_rates=study.compute_rates,
    )
    # A model's control is random noise with the same norms as its own first perturbation.
    random_rates = {
        model: study.evaluate(
            sample_random_control(perturbations[model, seeds[0]]), model
        ).fooling_rate
        for model in study.models
    }

    rows = []
    for row_index, ((source_model, seed), perturbation) in enumerate(perturbations.items()):
        for column_index, target_model in enumerate(study.models):
            rows.append(
                {
                    "crafted_on": study.get_label(source_model),
                    "seed": seed,
                    "linf": perturbation.linf,
                    "l2": perturbation.l2,
                    "evaluated_on": study.get_label(target_model),
                    "fooling_rate": float(rates[row_index, column_index]),
                    "random_rate": random_rates[target_model],
                }
            )
    study.save(rows, plot_transfer_matrix(rows, seed_count=len(set(seeds))))


if __name__ == "__main__":
    run_study(run_experiment, ExperimentConfig, PRESETS, all_models=True)
