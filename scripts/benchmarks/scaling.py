"""Time and peak memory against the number of images. Each measurement runs in a new process."""

import multiprocessing
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from benchmarks.harness import MNIST_BALL, RGB_BALL, BenchmarkRun, measure_min_times, measure_time

import uapjax
from uapjax import analysis
from uapjax.analysis import normals
from uapjax.backend import sizing
from uapjax.store import storage

# The smaller of the two image counts of each task. The larger is ten times as many.
_IMAGE_COUNTS = {
    "lenet": {"craft": 6000, "evaluate": 6000, "minimal_perturbations": 300},
    "resnet18": {"craft": 120, "evaluate": 100, "minimal_perturbations": 6},
}


def _measure_with_peak_memory(measure_seconds: Callable[[], float]) -> tuple[float, float]:
    seconds = measure_seconds()
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _measure_in_subprocess(
    measure_seconds: Callable[..., float], *args: Any
) -> tuple[float, float]:
    """Return `measure_seconds(*args)` from a new process, and that process's peak memory in GiB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_measure_with_peak_memory, partial(measure_seconds, *args)).result()


class _CyclicSource:
    """A source of `length` items that cycles through `source`, and decodes on every read."""

    thread_safe = True

    def __init__(self, source: Any, length: int) -> None:
        self.source = source
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.source[index % len(self.source)]


def _measure_task_seconds(run: BenchmarkRun, model_name: str, task: str, image_count: int) -> float:
    classifier = run.load_model(model_name)
    source = run.load_reader(model_name).source
    ball = MNIST_BALL if model_name == "lenet" else RGB_BALL

    def run_task(image_count: int) -> Any:
        data = _CyclicSource(source, image_count)
        if task == "craft":
            attack = uapjax.ProjectedNoise(ball, gradients=image_count // 3)
            return uapjax.craft(classifier, data, attack)
        if task == "evaluate":
            delta = ball.sample(jax.random.key(0), classifier.input_shape)
            return uapjax.evaluate(classifier, data, delta, controls=False)
        return uapjax.minimal_perturbations(classifier, data)

    run_task(min(image_count, 2 * sizing.get_max_batch_size(classifier)))  # warm-up
    return measure_time(partial(run_task, image_count))[0]


def _record_scaling(
    run: BenchmarkRun, model_name: str, task: str, image_count: int, **baselines: float
) -> None:
    """Measure `task` on `image_count` images and on ten times as many.

    Each of `baselines` is in seconds per image, and adds a column: the larger run's time over it.
    """
    measure_task = partial(_measure_in_subprocess, _measure_task_seconds, run, model_name, task)
    large_count = 10 * image_count
    small_seconds, small_peak_gib = measure_task(image_count)
    large_seconds, large_peak_gib = measure_task(large_count)
    run.record_row(
        model=model_name,
        task=task,
        images=[image_count, large_count],
        seconds=[round(small_seconds, 2), round(large_seconds, 2)],
        peak_gib=[round(small_peak_gib, 2), round(large_peak_gib, 2)],
        time_ratio=large_seconds / small_seconds,
        memory_ratio=large_peak_gib / small_peak_gib,
        **{name: large_seconds / large_count / seconds for name, seconds in baselines.items()},
    )


def measure_scaling(run: BenchmarkRun) -> None:
    for model_name in run.get_model_names(*_IMAGE_COUNTS):
        for task, image_count in _IMAGE_COUNTS.get(model_name, _IMAGE_COUNTS["resnet18"]).items():
            _record_scaling(run, model_name, task, image_count)


def time_evaluation(run: BenchmarkRun) -> None:
    """Time `evaluate` on JPEG files, against two forward passes on decoded arrays."""
    map_forward_pass = jax.jit(lambda classifier, batches: jax.lax.map(classifier, batches))
    for model_name in run.get_model_names("resnet50"):
        classifier = run.load_model(model_name)
        batch_size = sizing.get_device_batch_size(classifier, 1000)
        images = run.load_images(model_name, 8 * batch_size)
        batches = jax.device_put(images.reshape(8, batch_size, *classifier.input_shape))
        workloads = {
            "time_over_bare_plain": partial(map_forward_pass, classifier, batches),
            "time_over_bare_prepared": partial(map_forward_pass, classifier.prepare(), batches),
        }
        times = measure_min_times(workloads)
        baselines = {name: 2 * seconds / len(images) for name, seconds in times.items()}
        _record_scaling(run, model_name, "evaluate", 1000, **baselines)


def _measure_svd_seconds(row_count: int, column_count: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        rows = analysis.random_unit_rows(row_count, column_count)
        blocks = normals.store_blocks(storage.Directory(directory), len(rows), rows.__getitem__)
        seconds, spectrum = measure_time(partial(analysis.spectrum, blocks, 100))
    np.testing.assert_allclose(np.square(spectrum.values).sum(), row_count, rtol=1e-4)
    return seconds


def time_svd(run: BenchmarkRun) -> None:
    shape = [10_000, 224 * 224 * 3]
    seconds, peak_gib = _measure_in_subprocess(_measure_svd_seconds, *shape)
    run.record_row(shape=shape, seconds=seconds, peak_gib=peak_gib)
