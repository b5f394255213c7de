"""Experiment 8: the paper's fine-tuning, compared with universal adversarial training.

Each model is evaluated with new perturbations that are crafted for its own weights.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import uapjax
from uapjax import analysis
from uapjax.core.metrics import compute_grouped_statistics
from uapjax.research.presets import ExperimentConfig
from uapjax.research.reports import plots
from uapjax.research.settings import make_attack_settings
from uapjax.research.study import Study, run_study


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ExperimentConfig):
    rounds: int = 3
    """The number of rounds of fine-tuning."""
    pool: int = 10
    """The number of perturbations in each round."""
    pool_passes: int | None = None
    """The maximum number of epochs for crafting each of those perturbations."""
    epochs: int = 5
    """The number of training epochs in each round."""
    train_images: int | None = None
    """The number of images of --data to fine-tune on; None for all."""
    train_rate: float = 1e-4
    """Adam's learning rate in fine-tuning."""
    adversarial_epochs: int = 5
    """The number of epochs of adversarial training, which uses all of --data."""
    adversarial_rate: float = 1e-4
    """Adam's learning rate in adversarial training."""
    noise_gradients: int | None = None
    """The number of gradient evaluations of the `noise` attack, which also attacks each model."""


PRESETS = {
    "smoke": {
        "rounds": 1,
        "pool": 2,
        "epochs": 1,
        "train_images": 128,
        "adversarial_epochs": 1,
        "noise_gradients": 256,
    },
    "mnist": {
        "seeds": (0,),
        "rounds": 2,
        "train_images": 5000,
        "adversarial_epochs": 10,
        "adversarial_rate": 2e-3,
    },
    "cifar": {
        "settings": make_attack_settings("deepfool", "10/255", max_passes=4, screen=True),
        "rounds": 2,
        "pool_passes": 2,
        "train_images": 3000,
        "adversarial_epochs": 8,
        "adversarial_rate": 3e-4,
        "noise_gradients": 8000,
    },
    "imagenet-small": {
        "settings": make_attack_settings("fast-deepfool", "10/255", visits=300),
        "seeds": (0,),
        "held_out_images": 300,
        "rounds": 1,
        "pool": 5,
        "epochs": 1,
        "train_images": 400,
        "train_rate": 1e-5,
        "adversarial_epochs": 1,
        "adversarial_rate": 1e-5,
        "noise_gradients": 400,
    },
}


def train_models(study: Study[Config]) -> Iterator[tuple[str, uapjax.Classifier]]:
    """Yield the name and the classifier of the undefended model, and of each defended model."""
    config = study.config
    undefended = study.get_classifier()
    yield "undefended", undefended

    fine_tuned = analysis.finetune_rounds(
        undefended,
        study.get_all_fit_images().subset(config.train_images),
        craft=functools.partial(study.craft, **study.get_epoch_overrides(config.pool_passes)),
        rounds=config.rounds,
        pool=config.pool,
        recipe=uapjax.Training(config.epochs, learning_rate=config.train_rate),
        cache=study.output_directory / "models",
        progress=True,
    )
    for round_number, classifier in enumerate(fine_tuned, start=1):
        yield f"fine-tuned, round {round_number}", classifier

    adversarially_trained = analysis.adversarial_training(
        undefended,
        study.get_all_fit_images(),
        study.build_attack().ball,
        recipe=uapjax.Training(config.adversarial_epochs, learning_rate=config.adversarial_rate),
        cache=study.output_directory / "models",
        progress=True,
    )
    yield "adversarial training", adversarially_trained


def run_experiment(study: Study[Config]) -> None:
    config = study.config
    attacks = {config.settings.attack: {}, "noise": {"gradients": config.noise_gradients}}
    rows = []
    for name, classifier in train_models(study):
        for (attack, overrides), seed in itertools.product(attacks.items(), config.seeds):
            perturbation = study.craft(classifier, seed, attack=attack, **overrides)
            result = study.evaluate(perturbation, classifier)
            rows.append(
                {
                    "model": name,
                    "attack": attack,
                    "seed": seed,
                    "fooling_rate": result.fooling_rate,
                    "clean_accuracy": result.clean_accuracy,
                    "attacked_accuracy": result.attacked_accuracy,
                }
            )

    accuracies = {row["model"]: row["clean_accuracy"] for row in rows}
    bars = {
        f"{name} ({accuracies[name]:.1%} accurate)": rates
        for name, rates in compute_grouped_statistics(rows, "model", "attack").items()
    }
    study.save(rows, plots.plot_bars(bars, x_label="fooled by a fresh attack (%)"))


if __name__ == "__main__":
    run_study(run_experiment, Config, PRESETS)
