"""`UniversalDeepFool` against ART, against a PyTorch loop, and against `FastUniversalDeepFool`."""

from functools import partial
from typing import Any

import jax
from benchmarks.harness import (
    MNIST_BALL,
    RGB_BALL,
    BenchmarkRun,
    has_large_inputs,
    measure_time,
    measure_warm_time,
)
from benchmarks.minimal import DEEPFOOL_VARIANTS, Variants

import uapjax
from uapjax.backend import sizing
from uapjax.run.evaluation import compute_fooling_rates

_GOAL = 0.75
_MAX_EPOCHS = 10
_SEEDS = range(3)


def _compare_epoch_with_art(
    run: BenchmarkRun,
    model_name: str,
    module: Any,
    image_count: int,
    ball: uapjax.Ball,
    variants: Variants,
) -> None:
    from benchmarks import peers

    classifier = run.load_model(model_name)
    images = run.load_images(model_name, image_count, held_out=False)
    test_reader = run.load_reader(model_name, held_out=True)
    record_row = partial(run.record_row, model=model_name, images=len(images))

    def compute_rate(perturbation: Any) -> float:
        return uapjax.evaluate(classifier, test_reader, perturbation, controls=False).fooling_rate

    peer_seconds, delta = measure_time(
        lambda: peers.run_art_epoch(module, images, ball.radius, classifier.num_classes)
    )
    record_row(who="ART", seconds=peer_seconds, held_out=compute_rate(delta))
    if jax.default_backend() != "cpu":
        block_size = sizing.get_device_batch_size(classifier, image_count // 8, passes=9)
        variants = variants | {"blocks": {"block_size": block_size}}
    craft = partial(uapjax.craft, classifier, images)
    for variant, settings in variants.items():
        attack = uapjax.UniversalDeepFool(ball, max_passes=1, **settings)
        # With max_steps=0, the same program is compiled, and only forward passes run.
        warm_up = partial(craft, attack.replace(max_steps=0))
        seconds, compile_seconds, perturbation = measure_warm_time(partial(craft, attack), warm_up)
        record_row(
            who=variant,
            seconds=seconds,
            compile_seconds=compile_seconds,
            held_out=compute_rate(perturbation),
            ratio=peer_seconds / seconds,
        )


def time_pretrained_models(run: BenchmarkRun) -> None:
    """Time one epoch over 200 images against ART."""
    from benchmarks import torch_models

    for model_name in run.get_model_names("resnet18"):
        module = torch_models.load_pretrained(run.resolve_model(model_name))
        _compare_epoch_with_art(run, model_name, module, 200, RGB_BALL, DEEPFOOL_VARIANTS)


def time_lenet(run: BenchmarkRun) -> None:
    """Time one epoch over 1,000 digits against ART, then measure the rates of complete runs."""
    from benchmarks import torch_models

    classifier = run.load_model("lenet")
    module = torch_models.build_lenet(classifier.params)
    _compare_epoch_with_art(run, "lenet", module, 1000, MNIST_BALL, {"exact": {}})

    fit_reader = run.load_reader("lenet")
    test_reader = run.load_reader("lenet", held_out=True)
    classic = uapjax.presets.classic(MNIST_BALL, gradients=len(fit_reader))
    for variant, image_count, attack in (
        ("the paper's algorithm, 10 passes", 1000, uapjax.UniversalDeepFool(MNIST_BALL)),
        ("the same with max_steps=2", 1000, uapjax.UniversalDeepFool(MNIST_BALL, max_steps=2)),
        ("classic recipe, 1 epoch", None, classic),
    ):
        perturbations = [
            uapjax.craft(classifier, fit_reader.subset(image_count, seed), attack, seed)
            for seed in _SEEDS
        ]
        rates = compute_fooling_rates(classifier, test_reader, perturbations)
        run.record_row(model="lenet", who=variant, held_out=rates)


def time_to_goal(run: BenchmarkRun) -> None:
    """Time uapjax, with compilation, and a PyTorch loop until they fool 75% of 1,000 fit images."""
    from benchmarks import torch_attacks, torch_models

    for model_name in run.get_model_names("resnet20"):
        classifier = run.load_model(model_name)
        images = run.load_images(model_name, 1000, held_out=False)
        test_reader = run.load_reader(model_name, held_out=True)
        run_peer = partial(
            torch_attacks.run_universal_deepfool,
            torch_models.load_pretrained(run.resolve_model(model_name)),
            torch_models.convert_to_tensor(images),
            RGB_BALL.radius,
            _GOAL,
            _MAX_EPOCHS,
        )
        peer_seconds, (delta, epoch_count) = measure_time(run_peer)
        perturbation = uapjax.Perturbation.of(delta[0].permute(1, 2, 0).cpu().numpy())
        run.record_row(
            model=model_name,
            who="PyTorch",
            seconds=peer_seconds,
            passes=epoch_count,
            held_out=compute_fooling_rates(classifier, test_reader, [perturbation])[0],
        )
        for variant, settings in DEEPFOOL_VARIANTS.items():
            attack = uapjax.UniversalDeepFool(RGB_BALL, _GOAL, _MAX_EPOCHS, **settings)
            seconds, perturbation = measure_time(partial(uapjax.craft, classifier, images, attack))
            run.record_row(
                model=model_name,
                who=variant,
                seconds=seconds,
                passes=len(perturbation.pass_rates),
                held_out=compute_fooling_rates(classifier, test_reader, [perturbation])[0],
                ratio=peer_seconds / seconds,
            )


def compare_fast_variant(run: BenchmarkRun) -> None:
    """Time both attacks on 2,000 fit images. `UniversalDeepFool` is too slow for large inputs."""
    for model_name in run.get_model_names("resnet20", "resnet18"):
        classifier = run.load_model(model_name)
        test_reader = run.load_reader(model_name, held_out=True)
        has_small_inputs = not has_large_inputs(classifier)
        attacks: dict[str, uapjax.Attack] = {"fast": uapjax.FastUniversalDeepFool(RGB_BALL)}
        if has_small_inputs:
            attacks["fast, 2,000 visits"] = uapjax.FastUniversalDeepFool(RGB_BALL, visits=2000)
            attacks["the paper's, screened, 5 passes"] = uapjax.UniversalDeepFool(
                RGB_BALL, max_passes=5, screen=True
            )
        for variant, attack in attacks.items():
            times = []
            perturbations = []
            for seed in _SEEDS:
                # A new reader has no cache, so decoding and clean predictions are timed.
                fit_reader = run.load_reader(model_name, max_count=2000)
                craft = partial(uapjax.craft, classifier, fit_reader, seed=seed, check=False)
                if has_small_inputs and seed == 0:
                    budget_field = "visits" if hasattr(attack, "visits") else "max_passes"
                    craft(attack.replace(**{budget_field: 1}))  # compiles the program
                seconds, perturbation = measure_time(partial(craft, attack))
                times.append(round(seconds, 1))
                perturbations.append(perturbation)
            run.record_row(
                model=model_name,
                who=variant,
                seconds=times,
                gradients=[perturbation.meta["gradients"] for perturbation in perturbations],
                held_out=compute_fooling_rates(classifier, test_reader, perturbations),
            )
