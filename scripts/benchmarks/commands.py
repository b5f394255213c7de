"""The wall-clock time of complete commands, each in a subprocess."""

import itertools
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import BenchmarkRun, measure_time

import uapjax
from uapjax.run.evaluation import compute_fooling_rates

_TARGET_RATE = 0.9
_GRADIENTS_TO_TARGET_RATE = 200
_MAX_PEER_GRADIENTS = 5120


class _Snapshot(NamedTuple):
    gradient_count: int
    seconds: float
    perturbation: uapjax.Perturbation


def _run_python(*arguments: Any, **environment: str) -> tuple[float, str]:
    """Run Python with extra `environment` variables. Return the seconds and the standard error."""
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | environment
    seconds, process = measure_time(
        lambda: subprocess.run(command, env=env, check=True, capture_output=True, text=True)
    )
    return seconds, process.stderr


def run_craft(
    model: Any, data: Any, output_directory: Any, *flags: Any, **environment: str
) -> tuple[float, str]:
    """Run `uapjax craft`. Return the seconds and the standard error."""
    required_flags = ("--model", model, "--data", data, "--out", output_directory)
    return _run_python("-m", "uapjax", "craft", *required_flags, *flags, **environment)


def time_start_up(run: BenchmarkRun) -> None:
    """Time `--help`, and a one-step `craft` with a cold and then a warm compile cache."""
    help_seconds = min(_run_python("-m", "uapjax", "--help")[0] for _ in range(5))
    run.record_row(command="uapjax --help", seconds=help_seconds)
    inputs = (run.resolve_model("resnet18"), run.data_directory / "imagenet/fit")
    with tempfile.TemporaryDirectory() as directory:
        environment = {"UAPJAX_CACHE": f"{directory}/cache", "JAX_EXPLAIN_CACHE_MISSES": "1"}
        for seed, eps in enumerate(("10/255", "8/255")):
            flags = ("--eps", eps, "--seed", seed, "--gradients", 4, "--num-images", 64)
            seconds, stderr = run_craft(*inputs, f"{directory}/{seed}", *flags, **environment)
            run.record_row(
                command=f"craft, one step, run {seed + 1}",
                seconds=seconds,
                compilations=stderr.count("PERSISTENT COMPILATION CACHE MISS"),
            )


def time_sweep(run: BenchmarkRun) -> None:
    """Time one sweep against a `craft` command for each cell, both with a warm compile cache.

    The sweep also evaluates each cell, which the commands do not.
    """
    radii = [round(0.05 * multiple, 2) for multiple in range(1, 9)]
    seeds = [0, 1, 2, 3]
    gradient_count = 2000
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "sweep.toml")
        config_path.write_text(
            'model = "lenet"\ndata = "digits"\nheld_out = "digits"\n'
            f"eps = {radii}\nseed = {seeds}\ngradients = {gradient_count}"
        )

        def time_craft(eps: float, seed: int) -> float:
            flags = ("--eps", eps, "--seed", seed, "--gradients", gradient_count)
            return run_craft("lenet", "digits", f"{directory}/{eps}-{seed}", *flags)[0]

        sweep_arguments = ("-m", "uapjax", "sweep", config_path, "--out")
        # These two fill the compile cache.
        time_craft(0.3, 99)
        _run_python(*sweep_arguments, f"{directory}/warm")

        sweep_seconds, _ = _run_python(*sweep_arguments, f"{directory}/sweep")
        craft_seconds = sum(time_craft(eps, seed) for eps, seed in itertools.product(radii, seeds))
    run.record_row(
        cells=len(radii) * len(seeds),
        gradients=gradient_count,
        sweep_seconds=sweep_seconds,
        craft_seconds=craft_seconds,
        ratio=craft_seconds / sweep_seconds,
    )


def _run_torch_classic(
    inputs: tuple[Any, Any], dtype_name: str, batch_size: int, max_gradients: int
) -> list[_Snapshot]:
    """Run torch_classic.py on `inputs`, a model and a data directory. Return its snapshots."""
    script = Path(__file__).with_name("torch_classic.py")
    snapshots = []
    with tempfile.TemporaryDirectory() as directory:
        arguments = (*inputs, directory, dtype_name, batch_size, max_gradients)
        _run_python(script, *arguments, PYTHONPATH=str(script.parents[1]))
        for path in sorted(Path(directory).iterdir()):
            gradient_count, seconds = path.stem.split("-")
            perturbation = uapjax.load_perturbation(path)
            snapshots.append(_Snapshot(int(gradient_count), float(seconds), perturbation))
    return snapshots


def time_to_target_rate(run: BenchmarkRun) -> None:
    """Time `uapjax craft` and the classic recipe in PyTorch to a held-out rate of 90%.

    PyTorch's time is that of its first snapshot to reach the rate. Evaluation is not timed.
    """
    classifier = run.load_model("resnet18")
    test_reader = run.load_reader("resnet18", held_out=True)
    inputs = (run.resolve_model("resnet18"), run.data_directory / "imagenet/fit")

    def compute_rate(perturbation: uapjax.Perturbation) -> float:
        return compute_fooling_rates(classifier, test_reader, [perturbation])[0]

    def time_dtype(dtype_name: str) -> float:
        return _run_torch_classic(inputs, dtype_name, 32, 512)[-1].seconds

    dtype_name = min(("float32", "bfloat16"), key=time_dtype)
    peer_seconds = math.inf  # Only a lower bound, if no snapshot reaches the rate.
    for batch_size in (16, 32):
        for snapshot in _run_torch_classic(inputs, dtype_name, batch_size, _MAX_PEER_GRADIENTS):
            rate = compute_rate(snapshot.perturbation)
            if rate >= _TARGET_RATE or snapshot.seconds > peer_seconds:
                break
        peer_seconds = min(peer_seconds, snapshot.seconds)
        run.record_row(
            who=f"PyTorch, {dtype_name}, batch {batch_size}",
            gradients=snapshot.gradient_count,
            seconds=snapshot.seconds,
            held_out=rate,
        )

    with tempfile.TemporaryDirectory() as directory:
        for seed, cache_state in enumerate(("cold", "warm", "warm")):
            output_directory = f"{directory}/{seed}"
            flags = ("--eps", "10/255", "--gradients", _GRADIENTS_TO_TARGET_RATE, "--seed", seed)
            seconds, _ = run_craft(
                *inputs, output_directory, *flags, UAPJAX_CACHE=f"{directory}/cache"
            )
            rate = compute_rate(uapjax.load_perturbation(output_directory))
            run.record_row(
                who=f"uapjax, {cache_state} cache",
                gradients=_GRADIENTS_TO_TARGET_RATE,
                seconds=seconds,
                held_out=rate,
                ratio=peer_seconds / seconds if rate >= _TARGET_RATE else None,
            )
