"""Held-out fooling rates at a gradient budget: the default attack and its ablations."""

from functools import partial
from typing import Any

from benchmarks.harness import MNIST_BALL, RGB_BALL, BenchmarkRun, measure_time

import uapjax
from uapjax.attacks.noise.estimators import Minibatch
from uapjax.run.evaluation import compute_fooling_rates


class _Task:
    """One model, with its ball, fit images and test images."""

    def __init__(self, run: BenchmarkRun, model_name: str, test_count: int | None = None) -> None:
        self.run = run
        self.model_name = model_name
        self.classifier = run.load_model(model_name)
        self.ball = MNIST_BALL if model_name == "lenet" else RGB_BALL
        self.fit_reader = run.load_reader(model_name)
        self.test_reader = run.load_reader(model_name, held_out=True, max_count=test_count)

    def measure_attack(
        self,
        name: str,
        seed_count: int = 1,
        fit_count: int | None = None,
        **settings: Any,
    ) -> None:
        """Record the held-out rate of each seed, and the minimum time over the seeds."""
        attack = uapjax.ProjectedNoise(self.ball, **settings)
        times = []
        perturbations = []
        for seed in range(seed_count):
            fit_reader = self.fit_reader.subset(fit_count, seed)
            craft = partial(uapjax.craft, self.classifier, fit_reader, attack, seed, check=False)
            seconds, perturbation = measure_time(craft)
            times.append(seconds)
            perturbations.append(perturbation)
        self.run.record_row(
            model=self.model_name,
            attack=name,
            fit_images=len(fit_reader),
            gradients=perturbation.meta["gradients"],
            seconds=min(times),
            test_images=len(self.test_reader),
            held_out=compute_fooling_rates(self.classifier, self.test_reader, perturbations),
        )


def run_ablations(run: BenchmarkRun) -> None:
    """Measure the default attack with one component removed at a time."""
    for model_name in run.get_model_names("lenet", "resnet18"):
        ablations: dict[str, dict[str, Any]] = {
            "default": {},
            "cross-entropy": {"loss": "cross_entropy"},
            "constant step": {"schedule": "constant"},
            "true slope of the clip": {"smooth_clip": False},
        }
        if model_name == "lenet":
            task = _Task(run, model_name)
            budget = {}
            ablations["a gradient for every image"] = {"estimator": Minibatch()}
            ablations["one trial"] = {"trials": 1}
        else:
            task = _Task(run, model_name, 500)
            budget = {"fit_count": 32, "gradients": 400}
            ablations["no amplification"] = {"max_amplification": 1}
            ablations["no tile"] = {"tile": 0}
            ablations["no augmentation"] = {"augment": False}
        for name, overrides in ablations.items():
            task.measure_attack(name, seed_count=3, **budget, **overrides)
