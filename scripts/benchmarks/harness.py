"""Code that the benchmarks share: timers, inputs and the result file."""

import dataclasses
import functools
import json
import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import uapjax
from uapjax.models.names import HUB_NAMES
from uapjax.models.pretrained import download_hub_model
from uapjax.store import storage

Workload = Callable[[], Any]
RGB_BALL = uapjax.Ball("linf", 10 / 255)  # for ImageNet and CIFAR-10
MNIST_BALL = uapjax.Ball("linf", 0.3)
_CIFAR_MODELS = ("resnet20", "resnet32", "resnet56")
_DATASET_BY_MODEL = {"lenet": "mnist"} | dict.fromkeys(_CIFAR_MODELS, "cifar10")
_load_cached_model = functools.lru_cache(3)(uapjax.load_model)


def measure_time(workload: Workload) -> tuple[float, Any]:
    """Return the seconds until the result of `workload` is ready, and the result."""
    start = time.perf_counter()
    result = jax.block_until_ready(workload())
    return time.perf_counter() - start, result


def measure_warm_time(
    workload: Workload, warm_up: Workload | None = None
) -> tuple[float, float, Any]:
    """Return the seconds of `workload` without compilation, the compile seconds, and the result.

    `warm_up` is a cheaper workload that compiles the same program. It runs twice, and the
    difference between the two times is the compile time.
    """
    cold_seconds, _ = measure_time(warm_up or workload)
    seconds, result = measure_time(warm_up or workload)
    compile_seconds = max(cold_seconds - seconds, 0)
    if warm_up:
        seconds, result = measure_time(workload)
    return seconds, compile_seconds, result


def measure_min_times(workloads: Mapping[Any, Workload], round_count: int = 3) -> dict[Any, float]:
    """Return the minimum seconds of each workload over `round_count` rounds, after a warm-up round.

    The workloads are interleaved, so that a temporary slowdown of the machine affects all of them.
    """
    times: dict[Any, list[float]] = {name: [] for name in workloads}
    for _ in range(round_count + 1):
        for name, workload in workloads.items():
            times[name].append(measure_time(workload)[0])
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def measure_min_time(workload: Workload, round_count: int) -> float:
    """Return the minimum seconds of `workload` over `round_count` calls, after a warm-up call."""
    return measure_min_times({"workload": workload}, round_count)["workload"]


def find_best_batch_size(batch_sizes: Iterable[int], measure_cost: Callable[[int], float]) -> int:
    """Return the batch size of least cost. Stop after two consecutive sizes without improvement."""
    costs: dict[int, float] = {}
    for batch_size in batch_sizes:
        costs[batch_size] = measure_cost(batch_size)
        best_batch_size = min(costs, key=costs.__getitem__)
        if best_batch_size not in list(costs)[-2:]:
            break
    return best_batch_size


def has_large_inputs(classifier: uapjax.Classifier) -> bool:
    return classifier.input_shape[0] >= 128


def describe_hardware() -> str:
    device = jax.devices()[0]
    if device.platform == "cpu":
        return f"{os.cpu_count()} {platform.machine()} cores"
    return device.device_kind


@dataclasses.dataclass
class BenchmarkRun:
    """The inputs and the result rows of one run of one benchmark.

    Attributes:
        name: The benchmark's name on the command line.
        data_directory: `--data`.
        weights_directory: `--weights`; None to download the weights.
        output_directory: `--out`.
        model_overrides: `--models`; None for the benchmark's default models.
        rows: The results recorded so far.
    """

    name: str
    data_directory: Path
    weights_directory: Path | None
    output_directory: Path
    model_overrides: list[str] | None
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def get_model_names(self, *defaults: str) -> list[str]:
        return self.model_overrides or list(defaults)

    def resolve_model(self, model_name: str) -> str:
        """Return the argument of `uapjax.load_model` for `model_name`, downloading if necessary."""
        if model_name == "lenet":
            return f"lenet@{self.data_directory / 'mnist'}"
        if "+" in model_name:
            return "+".join(map(self.resolve_model, model_name.split("+")))
        if model_name in _CIFAR_MODELS:
            directory = self.weights_directory or self.data_directory / "cifar10/weights"
            return str(directory / f"{model_name}.th")
        if self.weights_directory:
            return str(self.weights_directory / model_name)
        return str(download_hub_model(HUB_NAMES.get(model_name, model_name)))

    def load_model(self, model_name: str) -> uapjax.Classifier:
        return _load_cached_model(self.resolve_model(model_name))

    def load_reader(
        self,
        model_name: str,
        *,
        held_out: bool = False,
        max_count: int | None = None,
        subdirectory: str | None = None,
    ) -> uapjax.Reader:
        """Return a new reader of the model's data set, or of `subdirectory` of `--data`."""
        imagenet_split = "imagenet/test" if held_out else "imagenet/fit"
        subdirectory = subdirectory or _DATASET_BY_MODEL.get(model_name, imagenet_split)
        data = uapjax.load_data(self.data_directory / subdirectory, held_out=held_out)
        reader = uapjax.Reader(data, self.load_model(model_name))
        return reader.subset(None if max_count is None else min(max_count, len(reader)))

    def load_images(
        self,
        model_name: str,
        max_count: int,
        *,
        held_out: bool = True,
        subdirectory: str | None = None,
    ) -> np.ndarray:
        """Return at most `max_count` images, as (N, H, W, C) floats in [0, 1]."""
        reader = self.load_reader(
            model_name, held_out=held_out, max_count=max_count, subdirectory=subdirectory
        )
        return reader.pixels(slice(None)) / np.float32(255)

    def load_repeated_images(self, model_name: str, image_count: int) -> np.ndarray:
        """Return exactly `image_count` images, with repeats if the data set has fewer."""
        images = self.load_images(model_name, image_count)
        return np.resize(images, (image_count, *images.shape[1:]))

    def record_row(self, **row: Any) -> None:
        """Print one result, with floats rounded to 4 digits, and rewrite the JSON result file."""
        for key, value in row.items():
            if isinstance(value, float | np.floating):
                row[key] = float(f"{value:.4g}")
        print(self.name, json.dumps(row), flush=True)
        self.rows.append(row)
        document = {"hardware": describe_hardware(), "jax": jax.__version__, "rows": self.rows}
        stem = "-".join([self.name, *(Path(name).name for name in self.model_overrides or ())])
        contents = storage.to_json(document, indent=1).encode()
        storage.Directory(self.output_directory).write(f"{stem}.json", contents)
