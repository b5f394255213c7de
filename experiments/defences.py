"""A table of attacks against defences. Each perturbation is crafted for the defended model."""

import dataclasses
import itertools
from typing import Any

import uapjax
from uapjax import analysis
from uapjax.core.metrics import compute_grouped_statistics
from uapjax.core.transforms import Transform
from uapjax.research.attack_factory import load_reference
from uapjax.research.presets import ExperimentConfig
from uapjax.research.reports import plots
from uapjax.research.reports.tables import Table
from uapjax.research.study import Study, run_study


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ExperimentConfig):
    attacks: tuple[str, ...] = ("fast-deepfool", "noise", "data-free")
    """The attacks, named as for --attack."""
    defences: tuple[str, ...] = ("none", "jpeg:75", "blur:1", "resize:0.5", "adversarial-training")
    """The defences: none, adversarial-training, or transforms named as for --through."""
    budget: int | None = None
    """The number of gradient evaluations, for each attack that has the setting `gradients`."""
    adversarial_epochs: int = 5
    """The number of epochs of adversarial training."""
    adversarial_rate: float = 1e-4
    """The learning rate of adversarial training."""


PRESETS = {
    "smoke": {"attacks": ("noise",), "defences": ("none", "jpeg:75"), "budget": 200},
    "mnist": {"adversarial_epochs": 10, "adversarial_rate": 2e-3},
    "cifar": {"adversarial_epochs": 8, "adversarial_rate": 3e-4, "budget": 4000, "seeds": (0,)},
    "imagenet-small": {"defences": ("none", "jpeg:75", "blur:1"), "budget": 400, "seeds": (0,)},
}


def build_defence(study: Study[Config], defence: str) -> tuple[uapjax.Classifier, Transform | None]:
    """Return the defended classifier, and the transform that its input passes through."""
    if defence == "none":
        return study.get_classifier(), None
    if defence == "adversarial-training":
        config = study.config
        classifier = analysis.adversarial_training(
            study.get_classifier(),
            study.get_all_fit_images(),
            study.build_attack().ball,
            uapjax.Training(config.adversarial_epochs, learning_rate=config.adversarial_rate),
            cache=study.output_directory / "models",
            progress=True,
        )
        return classifier, None
    return study.get_classifier(), uapjax.transforms.parse(defence, load_reference)


def get_attack_variants(
    study: Study[Config], attack_name: str, transform: Transform | None
) -> dict[str, dict[str, Any]]:
    """Return the overrides of the attack, and of its variant that is adapted to `transform`."""
    attack = study.build_attack(attack_name)
    overrides: dict[str, Any] = {"attack": attack_name}
    if hasattr(attack, "gradients"):
        overrides["gradients"] = study.config.budget
    variants = {attack_name: overrides}
    if transform and hasattr(attack, "through"):
        variants[f"{attack_name}, adapted"] = overrides | {"through": transform}
    return variants


def build_summary(rows: list[dict[str, Any]]) -> Table:
    """Return a table of percentages with a row for each defence and a column for each attack."""
    accuracies = {row["defence"]: row["clean_accuracy"] for row in rows}
    summary_rows = []
    for defence, rates in compute_grouped_statistics(rows, "defence", "attack").items():
        accuracy = accuracies[defence]  # None if the images have no labels
        summary_rows.append(
            {
                "defence": defence,
                "clean accuracy": None if accuracy is None else f"{100 * accuracy:.1f}",
                **{attack: rate.format_mean_and_sd(100, 1) for attack, rate in rates.items()},
            }
        )
    return Table(summary_rows)


def run_experiment(study: Study[Config]) -> None:
    config = study.config
    rows = []
    for defence in config.defences:
        classifier, transform = build_defence(study, defence)
        for attack_name, seed in itertools.product(config.attacks, config.seeds):
            for variant, overrides in get_attack_variants(study, attack_name, transform).items():
                perturbation = study.craft(classifier, seed, **overrides)
                result = study.evaluate(perturbation, classifier, through=transform)
                rows.append(
                    {
                        "defence": defence,
                        "attack": variant,
                        "seed": seed,
                        "fooling_rate": result.fooling_rate,
                        "clean_accuracy": result.clean_accuracy,
                        "attacked_accuracy": result.attacked_accuracy,
                    }
                )

    figure = plots.plot_bars(compute_grouped_statistics(rows, "defence", "attack"))
    study.save(rows, figure, summary=build_summary(rows))


if __name__ == "__main__":
    run_study(run_experiment, Config, PRESETS)
