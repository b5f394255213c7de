"""The default attack on a GPU: its step time, its command's total time, and its fooling rates."""

import tempfile
from functools import partial

import numpy as np
from benchmarks.commands import run_craft
from benchmarks.harness import RGB_BALL, BenchmarkRun, has_large_inputs, measure_min_time

import uapjax
from uapjax.run.evaluation import compute_fooling_rates

_MODELS = ("resnet18", "resnet50", "vit")
_PEER_STEP_COUNT = 32
_SEEDS = range(5)


def time_default_steps(run: BenchmarkRun) -> None:
    """Time a complete default `craft` on decoded images, against only its steps in PyTorch."""
    import torch
    from benchmarks import torch_attacks, torch_models

    for model_name in run.get_model_names(*_MODELS):
        classifier = run.load_model(model_name)
        pixels = run.load_reader(model_name, subdirectory="imagenet/sharp").pixels(slice(None))
        attack = uapjax.ProjectedNoise(RGB_BALL).with_defaults(classifier, len(pixels))
        reader = uapjax.Reader(pixels, classifier)
        craft = partial(uapjax.craft, classifier, reader, attack, check=False)
        ms_per_step = 1000 * measure_min_time(craft, 1) / attack.gradients * attack.batch_size

        images = torch_models.convert_to_tensor(pixels / np.float32(255))
        for dtype in (torch.float32, torch.bfloat16):
            module = torch_models.load_pretrained(run.resolve_model(model_name))
            module.network.to(dtype)
            is_compiled = dtype == torch.bfloat16
            peer = torch_attacks.DefaultAttack(module, images, attack.batch_size, is_compiled)
            run_peer = partial(peer.run_steps, _PEER_STEP_COUNT, RGB_BALL.radius)
            peer_ms_per_step = 1000 * measure_min_time(run_peer, 2) / _PEER_STEP_COUNT
            run.record_row(
                model=model_name,
                batch=attack.batch_size,
                ms_a_step=ms_per_step,
                peer="torch.compile, bfloat16" if is_compiled else "eager, float32",
                peer_ms_a_step=peer_ms_per_step,
                ratio=peer_ms_per_step / ms_per_step,
            )


def time_default_command(run: BenchmarkRun) -> None:
    """Time `uapjax craft` with default settings, from the start of the process to its exit."""
    for model_name in run.get_model_names("resnet50"):
        inputs = (run.resolve_model(model_name), run.data_directory / "imagenet/fit")
        with tempfile.TemporaryDirectory() as directory:
            for seed, cache_state in enumerate(("cold", "warm", "warm")):
                flags = ("--eps", "10/255", "--seed", seed)
                seconds, _ = run_craft(
                    *inputs, f"{directory}/{seed}", *flags, UAPJAX_CACHE=f"{directory}/cache"
                )
                run.record_row(model=model_name, cache=cache_state, seconds=seconds)


def compare_precisions(run: BenchmarkRun) -> None:
    """Measure the default attack's held-out rate for each seed, in bfloat16 and in float32."""
    for model_name in run.get_model_names("resnet20", *_MODELS):
        classifier = run.load_model(model_name).replace(accelerator_rewrite=True)
        fit_reader = run.load_reader(model_name)
        subdirectory = "imagenet/sharp" if has_large_inputs(classifier) else None
        test_reader = run.load_reader(model_name, held_out=True, subdirectory=subdirectory)
        for precision in ("fast", "float32"):
            attack = uapjax.ProjectedNoise(RGB_BALL, precision=precision)
            perturbations = [
                uapjax.craft(classifier, fit_reader, attack, seed, check=False) for seed in _SEEDS
            ]
            rates = compute_fooling_rates(classifier, test_reader, perturbations)
            run.record_row(model=model_name, precision=precision, rates=rates, mean=np.mean(rates))
