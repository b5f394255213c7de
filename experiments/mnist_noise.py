"""The `classic` attack: the effect of its penalty, radius and target, and of training on it."""

import dataclasses
import itertools

import uapjax
from uapjax.core.classes import get_short_class_name
from uapjax.core.metrics import compute_grouped_statistics
from uapjax.defence.adversaries import PerturbationPool
from uapjax.research.presets import ExperimentConfig
from uapjax.research.reports import gallery, plots
from uapjax.research.settings import make_attack_settings
from uapjax.research.study import Study, run_study
from uapjax.research.values import parse_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ExperimentConfig):
    targets: tuple[int, ...] = tuple(range(10))
    """The target classes to evaluate, after the untargeted attack."""
    penalties: tuple[float, ...] = (0, 0.01, 0.02, 0.04, 0.08)
    """The weights of the squared L2 norm to evaluate."""
    scales: tuple[float, ...] = (1 / 3, 2 / 3, 1, 4 / 3, 5 / 3)
    """The radii to evaluate, as multiples of --eps."""
    train_images: int | None = None
    """The number of images of --data to train on; None for all."""
    train_rate: float = 1e-3
    """Adam's learning rate in training on the perturbation."""


PRESETS = {
    "smoke": {
        "settings": make_attack_settings("classic", "0.3", gradients=256),
        "targets": (3, 8),
        "penalties": (0, 0.01),
        "scales": (0.5, 1),
        "train_images": 128,
    },
    "mnist": {
        "settings": make_attack_settings("classic", "0.3", gradients=12_800),
        "num_images": None,
        "train_images": 20_000,
    },
    "cifar": {
        "settings": make_attack_settings("classic", "10/255", gradients=2560),
        "num_images": None,
        "penalties": (0, 0.01, 0.1),
        "scales": (0.5, 1, 1.5),
        "train_images": 5000,
        "train_rate": 1e-4,
    },
    "imagenet-small": {
        "settings": make_attack_settings("classic", "10/255", gradients=256),
        "seeds": (0,),
        "held_out_images": 300,
        "targets": (109,),
        "penalties": (0, 0.01),
        "scales": (0.5, 1),
        "train_images": 128,
        "train_rate": 1e-5,
    },
    "paper": {"settings": make_attack_settings("classic", "10/255", gradients=20_000)},
}


def vary_penalty_and_radius(study: Study[Config]) -> None:
    config = study.config
    radii = [round(scale * parse_number(config.settings.eps), 6) for scale in config.scales]
    rows = []
    for setting, values in {"penalty": config.penalties, "eps": radii}.items():
        for value, seed in itertools.product(values, config.seeds):
            result = study.evaluate(study.craft(seed=seed, **{setting: value}))
            rows.append(
                {
                    "setting": setting,
                    "value": value,
                    "seed": seed,
                    "fooling_rate": result.fooling_rate,
                    "l2": result.l2,
                }
            )

    curves = compute_grouped_statistics(rows, "setting", "value")
    panels = {
        "by penalty": {config.settings.attack: curves["penalty"]},
        "by radius": {config.settings.attack: curves["eps"]},
    }
    study.save(rows, plots.plot_curves(panels, x_label=["weight of the squared L2 norm", "radius"]))


def vary_target(study: Study[Config]) -> None:
    class_names = study.get_classifier().class_names
    rows = []
    perturbations_by_goal = {}
    for target, seed in itertools.product((None, *study.config.targets), study.config.seeds):
        perturbation = study.craft(seed=seed, target=target)
        result = study.evaluate(perturbation)
        if target is None:
            goal = "untargeted"
            success_rate = result.fooling_rate
        else:
            goal = f"to {get_short_class_name(class_names, target)}"
            success_rate = result.targeted_rate
        rows.append({"goal": goal, "seed": seed, "success_rate": success_rate})
        perturbations_by_goal.setdefault(goal, perturbation)  # the gallery shows the first seed

    rates = compute_grouped_statistics(rows, "goal", value="success_rate")
    figure = plots.plot_bars(rates, x_label="held-out success rate (%)")
    study.save(
        rows, figure, suffix="_targets", gallery=gallery.plot_patterns(perturbations_by_goal)
    )


def train_on_perturbation(study: Study[Config]) -> None:
    """Train for one epoch on one perturbation, and attack with it and with a new one."""
    config = study.config
    perturbation = study.craft(seed=config.seeds[0], target=None)
    adversary = PerturbationPool(perturbation.delta[None], levels=1)
    trained = uapjax.train(
        study.get_classifier(),
        study.get_all_fit_images().subset(config.train_images),
        uapjax.Training(epochs=1, learning_rate=config.train_rate, adversary=adversary),
        cache=study.output_directory / "models",
        progress=True,
    )
    results = {
        "before training": study.evaluate(perturbation),
        "trained on the noise, the same noise": study.evaluate(perturbation, trained),
        "trained on the noise, fresh noise": study.evaluate(study.craft(trained), trained),
    }

    rows = [
        {"case": case, "fooling_rate": result.fooling_rate, "clean_accuracy": result.clean_accuracy}
        for case, result in results.items()
    ]
    study.save(rows, plots.plot_bars(compute_grouped_statistics(rows, "case")), suffix="_training")


def run_experiment(study: Study[Config]) -> None:
    vary_penalty_and_radius(study)
    vary_target(study)
    train_on_perturbation(study)


if __name__ == "__main__":
    run_study(run_experiment, Config, PRESETS)
