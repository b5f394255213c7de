"""The time of an input gradient, and of a step of `ProjectedNoise`, against PyTorch."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks.harness import (
    RGB_BALL,
    BenchmarkRun,
    Workload,
    measure_min_time,
    measure_min_times,
)

import uapjax
from uapjax.backend import sizing

_PRECISIONS = ("float32", "mixed")
_BATCH_COUNTS = {"resnet18": 4, "resnet50": 2}  # at the largest batch size; 1 for other models


def compute_input_gradient(classifier: uapjax.Classifier, images: jax.Array) -> jax.Array:
    return jax.grad(lambda x: classifier(x)[:, 0].sum())(images)


@jax.jit
def map_input_gradient(classifier: uapjax.Classifier, batches: jax.Array) -> jax.Array:
    """Differentiate (K, B, H, W, C) `batches` in one loop on the device, as the attacks do."""
    return jax.lax.map(partial(compute_input_gradient, classifier), batches)


def split_batches(images: np.ndarray, batch_size: int) -> jax.Array:
    """Return `images` on the device, with shape (K, batch_size, H, W, C)."""
    return jnp.asarray(images.reshape(-1, batch_size, *images.shape[1:]))


def get_best_time(
    times: dict[tuple[str, int], float], variant: str, image_count: int
) -> tuple[float, int]:
    """Return the minimum milliseconds per image of `variant`, and the batch size that gave it."""
    return min(
        (1000 * seconds / image_count, batch_size)
        for (name, batch_size), seconds in times.items()
        if name == variant
    )


def _list_batch_sizes(classifier: uapjax.Classifier) -> list[int]:
    """Return 1, an intermediate batch size, and the largest that uapjax selects on this device."""
    max_batch_size = sizing.get_device_batch_size(classifier, 2**20)
    divisor = 2 if jax.default_backend() == "cpu" else 4
    return sorted({1, max(1, max_batch_size // divisor), max_batch_size})


def _measure_matmul_throughput() -> float:
    """Return the FLOP/s of a 2048 x 2048 float32 matrix product."""
    matrix = jnp.ones((2048, 2048))
    matmul = jax.jit(partial(jnp.matmul, precision="highest"))
    return 2 * 2048**3 / measure_min_time(partial(matmul, matrix, matrix), 5)


def time_input_gradient(run: BenchmarkRun) -> None:
    """Time a forward pass with its input gradient, with each side at its best batch size."""
    from benchmarks import torch_models
    from torch.utils.flop_counter import FlopCounterMode

    for model_name in run.get_model_names("resnet18", "resnet50", "vgg16", "vit"):
        classifier = run.load_model(model_name)
        module = torch_models.load_pretrained(run.resolve_model(model_name))
        batch_sizes = _list_batch_sizes(classifier)
        prepared = {precision: classifier.prepare(precision) for precision in _PRECISIONS}
        image_count = batch_sizes[-1] * _BATCH_COUNTS.get(model_name, 1)
        images = run.load_repeated_images(model_name, image_count)
        tensor = torch_models.convert_to_tensor(images)
        workloads: dict[Any, Workload] = {}
        for batch_size in batch_sizes:
            batches = split_batches(images, batch_size)
            for precision, model in prepared.items():
                workloads[precision, batch_size] = partial(map_input_gradient, model, batches)
            workloads["PyTorch", batch_size] = partial(
                torch_models.compute_input_gradients, module, tensor, batch_size
            )
        with torch_models.disable_tf32():
            times = measure_min_times(workloads, 2)

        with FlopCounterMode(display=False) as counter:
            module(tensor[:1])
        flops_per_gradient = 2 * counter.get_total_flops()
        matmul_throughput = _measure_matmul_throughput()
        torch_ms, torch_batch_size = get_best_time(times, "PyTorch", image_count)
        for precision in _PRECISIONS:
            ms, batch_size = get_best_time(times, precision, image_count)
            run.record_row(
                model=model_name,
                precision=precision,
                ms=ms,
                batch=batch_size,
                torch_ms=torch_ms,
                torch_batch=torch_batch_size,
                ratio=torch_ms / ms,
                ratio_at_batch_1=times["PyTorch", 1] / times[precision, 1],
                matrix_gflops=matmul_throughput / 1e9,
                share_of_matrix_rate=flops_per_gradient / (ms / 1000) / matmul_throughput,
            )


def _run_torch_classic_epoch(module: Any, images: Any, labels: Any, batch_size: int) -> None:
    from benchmarks import peers, torch_models

    recipe = peers.ClassicRecipe(module, (*images.shape[2:], 3), RGB_BALL.radius)
    for batch in zip(images.split(batch_size), labels.split(batch_size), strict=True):
        recipe.step(*batch)
    torch_models.synchronize_device()


def time_classic_steps(run: BenchmarkRun) -> None:
    """Time the classic recipe in float32, through `uapjax.craft` and so with its host loop."""
    import torch
    from benchmarks import torch_models

    for model_name in run.get_model_names("resnet18"):
        classifier = run.load_model(model_name)
        module = torch_models.load_pretrained(run.resolve_model(model_name))
        gradient_batch_sizes = _list_batch_sizes(classifier)
        batch_sizes = [*gradient_batch_sizes[1:], 2 * gradient_batch_sizes[-1]]
        images = run.load_repeated_images(model_name, 8 * batch_sizes[-1])
        reader = uapjax.Reader(images, classifier)
        tensor = torch_models.convert_to_tensor(images)
        labels = torch_models.predict_labels(module, tensor, batch_sizes[0])
        peer_modules = {"PyTorch": module}
        if torch_models.DEVICE.type == "cuda":
            peer_modules["torch.compile"] = torch.compile(module)

        workloads: dict[Any, Workload] = {}
        for batch_size in batch_sizes:
            attack = uapjax.presets.classic(
                RGB_BALL, batch_size=batch_size, gradients=len(images), precision="float32"
            )
            workloads["uapjax", batch_size] = partial(
                uapjax.craft, classifier, reader, attack, check=False
            )
            for peer_name, peer_module in peer_modules.items():
                workloads[peer_name, batch_size] = partial(
                    _run_torch_classic_epoch, peer_module, tensor, labels, batch_size
                )
        with torch_models.disable_tf32():
            times = measure_min_times(workloads, 2)

        ms, batch_size = get_best_time(times, "uapjax", len(images))
        for peer_name in peer_modules:
            peer_ms, peer_batch_size = get_best_time(times, peer_name, len(images))
            run.record_row(
                model=model_name,
                ms=ms,
                batch=batch_size,
                peer=peer_name,
                peer_ms=peer_ms,
                peer_batch=peer_batch_size,
                ratio=peer_ms / ms,
            )


def time_torch_bridge(run: BenchmarkRun) -> None:
    """Time the PyTorch callback against the same module called directly. Below 1 is slower."""
    from benchmarks import torch_models

    default_models = ("timm/mobilenetv3_small_100.lamb_in1k", "timm/inception_v3.tv_in1k")
    for model_name in run.get_model_names(*default_models):
        model_directory = run.resolve_model(model_name)
        classifier = uapjax.load_model(f"torch:{model_directory}")
        module = torch_models.load_pretrained(model_directory)
        images = run.load_images(model_name, 16)
        tensor = torch_models.convert_to_tensor(images)
        workloads = {
            "bridge": partial(map_input_gradient, classifier, split_batches(images, 8)),
            "direct": partial(torch_models.compute_input_gradients, module, tensor, 8),
        }
        times = measure_min_times(workloads)
        run.record_row(
            model=model_name,
            ms=1000 * times["bridge"] / len(images),
            ratio=times["direct"] / times["bridge"],
        )
