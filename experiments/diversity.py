"""Experiment 7: the similarity of perturbations from different shuffles of the same images."""

import itertools

from uapjax import analysis
from uapjax.research.presets import ExperimentConfig
from uapjax.research.reports import gallery, plots
from uapjax.research.study import Study, run_study

PRESETS = {
    "mnist": {"seeds": (0, 1, 2, 3, 4)},
    "cifar": {"seeds": (0, 1, 2, 3, 4)},
    "imagenet-small": {"seeds": (0, 1, 2)},
    "paper": {"seeds": (0, 1, 2, 3, 4)},
}


def run_experiment(study: Study[ExperimentConfig]) -> None:
    seeds = study.config.seeds
    fit_images = study.get_fit_images()  # the same for all seeds, which change only the order
    perturbations = [study.craft(seed=seed, images=fit_images) for seed in seeds]
    rates = [study.evaluate(perturbation).fooling_rate for perturbation in perturbations]
    cosines = analysis.cosine_matrix(perturbations)

    rows = [
        {"seed": seeds[i], "other_seed": seeds[j], "absolute_cosine": float(cosines[i, j])}
        for i, j in itertools.combinations(range(len(seeds)), 2)
    ]
    figure = plots.plot_matrix(
        cosines,
        names=[str(seed) for seed in seeds],
        title="absolute cosine",
        x_label="seed",
        y_label="seed",
        percent=False,
    )
    perturbations_by_caption = {
        f"seed {seed}\n{rate:.1%} fooled": perturbation
        for seed, rate, perturbation in zip(seeds, rates, perturbations, strict=True)
    }
    study.save(
        rows, figure, gallery=gallery.plot_patterns(perturbations_by_caption), fooling_rates=rates
    )


if __name__ == "__main__":
    run_study(run_experiment, ExperimentConfig, PRESETS)
