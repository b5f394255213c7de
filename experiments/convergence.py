"""The paper's algorithm and its faster variant: the final rates, and the rate after each epoch."""

import itertools

from uapjax.core.metrics import compute_grouped_statistics
from uapjax.research.presets import ExperimentConfig
from uapjax.research.reports import plots
from uapjax.research.settings import make_attack_settings
from uapjax.research.study import Study, run_study

PRESETS = {
    "imagenet-small": {
        "settings": make_attack_settings("deepfool", "10/255", screen=True),
        "seeds": (0,),
    }
}


def run_experiment(study: Study[ExperimentConfig]) -> None:
    attacks = dict.fromkeys([study.config.settings.attack, "fast-deepfool"])  # without duplicates
    rows = []
    epoch_rows = []
    for attack, seed in itertools.product(attacks, study.config.seeds):
        perturbation = study.craft(seed=seed, attack=attack)
        fit_images = study.get_fit_images(seed=seed)
        rows.append(
            {
                "attack": attack,
                "seed": seed,
                "gradients": perturbation.meta["gradients"],
                "fit_rate": study.evaluate(perturbation, images=fit_images).fooling_rate,
                "fooling_rate": study.evaluate(perturbation).fooling_rate,
                "unclipped_rate": study.evaluate(perturbation, clip=False).fooling_rate,
                "l2": perturbation.l2,
            }
        )
        for epoch, rate in enumerate(perturbation.pass_rates, start=1):
            epoch_rows.append({"attack": attack, "seed": seed, "pass": epoch, "fooling_rate": rate})

    clipped = compute_grouped_statistics(rows, "attack", value="fooling_rate")
    unclipped = compute_grouped_statistics(rows, "attack", value="unclipped_rate")
    bars = {name: {"clipped": clipped[name], "unclipped": unclipped[name]} for name in attacks}
    study.save(rows, plots.plot_bars(bars))

    if epoch_rows:  # only an attack with a goal records its rate after each epoch
        panels = {study.get_label(): compute_grouped_statistics(epoch_rows, "attack", "pass")}
        figure = plots.plot_curves(panels, x_label="pass", y_label="fit images fooled (%)")
        study.save(epoch_rows, figure, suffix="_passes")


if __name__ == "__main__":
    run_study(run_experiment, ExperimentConfig, PRESETS)
