"""The default attack's held-out rate for each model and threat model."""

import functools

from benchmarks.harness import MNIST_BALL, RGB_BALL, BenchmarkRun, has_large_inputs, measure_time

import uapjax
from uapjax import ProjectedNoise

_TARGETS = ("toaster", "goldfish", "school bus", "lipstick", "pineapple")
_TIMM_VIT = "timm/vit_{}_patch16_224.augreg_in21k_ft_in1k"
_IMAGENET_MODELS = (
    "resnet18",
    "vgg16",
    "timm/convnext_tiny.fb_in1k",
    "timm/deit_small_patch16_224.fb_in1k",
    "microsoft/swin-tiny-patch4-window7-224",
    "vit",
)
_LOGIT_SCALES = (1, 0.001, 1000)
# The budgets are explicit, since the default ones are larger on an accelerator.
_LARGE_INPUT_ATTACK = ProjectedNoise(RGB_BALL, gradients=5000)
_SMALL_INPUT_ATTACKS = {
    "lenet": ProjectedNoise(MNIST_BALL, gradients=20_000),
    "resnet20": ProjectedNoise(RGB_BALL, gradients=20_000),
}


def _scale_logits(classifier: uapjax.Classifier, scale: float) -> uapjax.Classifier:
    return classifier.replace(apply=lambda params, x: scale * (classifier.apply(params, x) + 3))


class _Evaluator:
    """Crafts on all the fit images, and scores on each held-out set. Readers are shared."""

    def __init__(self, run: BenchmarkRun) -> None:
        self.run = run
        self.load_reader = functools.lru_cache(4)(run.load_reader)

    def measure_attack(
        self,
        model_name: str,
        attack: ProjectedNoise,
        seed: int = 0,
        victim_name: str | None = None,
        logit_scale: float = 1,
    ) -> None:
        """Craft one perturbation, and record a row for each held-out set.

        Args:
            model_name: The model to craft on.
            attack: The attack. Its time includes whatever is not yet decoded or compiled.
            seed: The seed of `craft`.
            victim_name: The model to evaluate on; by default `model_name`.
            logit_scale: Unless it is 1, the attack sees the logits shifted and multiplied by it.
        """
        classifier = self.run.load_model(model_name)
        if logit_scale != 1:
            classifier = _scale_logits(classifier, logit_scale)
        fit_reader = self.load_reader(model_name)
        seconds, perturbation = measure_time(
            lambda: uapjax.craft(classifier, fit_reader, attack, seed, check=False)
        )
        victim_name = victim_name or model_name
        victim = self.run.load_model(victim_name)
        subdirectories = ["imagenet/test", "imagenet/sharp"] if has_large_inputs(victim) else [None]
        for subdirectory in subdirectories:
            reader = self.load_reader(victim_name, held_out=True, subdirectory=subdirectory)
            result = uapjax.evaluate(
                victim, reader, perturbation, through=attack.through, controls=False
            )
            self.run.record_row(
                model=model_name,
                attack=repr(attack),
                seed=seed,
                logit_scale=logit_scale,
                scored_on=f"{victim_name}, {subdirectory or 'test'}",
                rate=result.fooling_rate if attack.target is None else result.targeted_rate,
                recipe=perturbation.meta["recipe"],
                favoured=result.name(next(iter(result.destinations), 0)),
                gradients=perturbation.meta["gradients"],
                seconds=seconds,
            )


def measure_default(run: BenchmarkRun) -> None:
    evaluator = _Evaluator(run)
    for model_name in run.get_model_names(*_IMAGENET_MODELS):
        for seed in range(5 if model_name == "resnet18" else 1):
            evaluator.measure_attack(model_name, _LARGE_INPUT_ATTACK, seed)


def measure_logit_scales(run: BenchmarkRun) -> None:
    evaluator = _Evaluator(run)
    for model_name in run.get_model_names(*_SMALL_INPUT_ATTACKS):
        attack = _SMALL_INPUT_ATTACKS.get(model_name, _LARGE_INPUT_ATTACK)
        for logit_scale in _LOGIT_SCALES:
            evaluator.measure_attack(model_name, attack, logit_scale=logit_scale)


def measure_budgets(run: BenchmarkRun) -> None:
    evaluator = _Evaluator(run)
    for model_name in run.get_model_names("lenet", "resnet18", _TIMM_VIT.format("tiny")):
        attack = _SMALL_INPUT_ATTACKS.get(model_name, _LARGE_INPUT_ATTACK)
        for gradient_count in (320, 1250, 5000, 20_000):
            evaluator.measure_attack(model_name, attack.replace(gradients=gradient_count))


def measure_targeted(run: BenchmarkRun) -> None:
    evaluator = _Evaluator(run)
    for model_name in run.get_model_names("timm/resnet50.tv_in1k"):
        for target in _TARGETS:
            attack = ProjectedNoise(RGB_BALL, target=target, gradients=8000)
            evaluator.measure_attack(model_name, attack)


def measure_transfer(run: BenchmarkRun) -> None:
    evaluator = _Evaluator(run)
    evaluator.measure_attack("resnet18+resnet50", _LARGE_INPUT_ATTACK, victim_name="vgg16")
    members = f"resnet18+resnet50+{_TIMM_VIT.format('small')}"
    evaluator.measure_attack(members, _LARGE_INPUT_ATTACK, victim_name="vit")


def measure_patches(run: BenchmarkRun) -> None:
    evaluator = _Evaluator(run)
    for model_name in run.get_model_names("resnet18"):
        for size in (32, 48, 64):
            for target in _TARGETS:
                attack = ProjectedNoise(uapjax.Patch(size), target=target, gradients=4000)
                evaluator.measure_attack(model_name, attack)


def measure_data_free(run: BenchmarkRun) -> None:
    evaluator = _Evaluator(run)
    for model_name in run.get_model_names("resnet18", "vgg16"):
        evaluator.measure_attack(model_name, uapjax.DataFree(RGB_BALL, gradients=5000))


def measure_through_jpeg(run: BenchmarkRun) -> None:
    evaluator = _Evaluator(run)
    for model_name in run.get_model_names("resnet18"):
        evaluator.measure_attack(model_name, _LARGE_INPUT_ATTACK.replace(through="jpeg:75"))
