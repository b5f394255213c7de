"""Experiment 1: fooling rates on the fit and held-out images, for each model and both norms."""

import itertools

from uapjax.core.metrics import compute_grouped_statistics
from uapjax.research.presets import ExperimentConfig
from uapjax.research.reports import gallery, plots
from uapjax.research.study import Study, run_study
from uapjax.run.evaluation import sample_random_control


def run_experiment(study: Study[ExperimentConfig]) -> None:
    config = study.config
    overrides_by_norm = {config.settings.norm: {"eps": config.settings.eps}}
    overrides_by_norm.setdefault("l2", study.get_l2_overrides())

    rows = []
    perturbations_by_caption = {}
    for model, (norm, overrides) in itertools.product(study.models, overrides_by_norm.items()):
        label = study.get_label(model)
        perturbations = [study.craft(model, seed, **overrides) for seed in config.seeds]
        perturbations_by_caption[f"{label}\n{norm} {overrides['eps']}"] = perturbations[0]
        # The control is random noise with the same norms as the first seed's perturbation.
        random_rate = study.evaluate(sample_random_control(perturbations[0]), model).fooling_rate
        for seed, perturbation in zip(config.seeds, perturbations, strict=True):
            held_out_result = study.evaluate(perturbation, model)
            fit_result = study.evaluate(perturbation, model, study.get_fit_images(model, seed))
            unclipped_result = study.evaluate(perturbation, model, clip=False)
            rows.append(
                {
                    "model": label,
                    "norm": norm,
                    "eps": overrides["eps"],
                    "seed": seed,
                    "fit_rate": fit_result.fooling_rate,
                    "fooling_rate": held_out_result.fooling_rate,
                    "unclipped_rate": unclipped_result.fooling_rate,
                    "random_rate": random_rate,
                    "clean_accuracy": held_out_result.clean_accuracy,
                    "linf": perturbation.linf,
                    "l2": perturbation.l2,
                }
            )

    bar_rows = [
        {"model": row["model"], "series": f"{row['norm']}, {series}", "fooling_rate": row[column]}
        for row in rows
        for series, column in {"universal": "fooling_rate", "random": "random_rate"}.items()
    ]
    figure = plots.plot_bars(compute_grouped_statistics(bar_rows, "model", "series"))
    study.save(rows, figure, gallery=gallery.plot_patterns(perturbations_by_caption))


if __name__ == "__main__":
    run_study(run_experiment, ExperimentConfig, all_models=True)
