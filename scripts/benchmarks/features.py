"""The time per gradient of each variant of `ProjectedNoise`, against a PyTorch loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from benchmarks.harness import (
    RGB_BALL,
    BenchmarkRun,
    Workload,
    find_best_batch_size,
    measure_min_time,
    measure_min_times,
)

import uapjax

_IS_CPU = jax.default_backend() == "cpu"
_IMAGE_COUNT = 16 if _IS_CPU else 256
_GRADIENT_COUNT = 128 if _IS_CPU else 4096
_TOASTER_CLASS = 859


def _measure_seconds_per_gradient(run_peer: Callable[[int, int], Any], batch_size: int) -> float:
    gradient_count = max(2 * batch_size, 16)
    return measure_min_time(partial(run_peer, gradient_count, batch_size), 1) / gradient_count


def _time_feature(
    run: BenchmarkRun,
    model_name: str,
    feature: str,
    attack: uapjax.ProjectedNoise,
    run_attack: Callable[..., Any] = partial(uapjax.craft, check=False),
    **peer_options: Any,
) -> None:
    """Time `attack` at its default batch size and precision, and PyTorch at its best batch size.

    `peer_options` go to `torch_attacks.run_projected_noise`, which runs in float32 and bfloat16.
    """
    import torch
    from benchmarks import torch_attacks, torch_models

    classifier = run.load_model(model_name)
    images = run.load_images(model_name, _IMAGE_COUNT, subdirectory="imagenet/sharp")
    attack = attack.replace(gradients=_GRADIENT_COUNT)
    batch_sizes = [size for size in torch_models.BATCH_SIZES if 4 <= size <= _IMAGE_COUNT]
    workloads: dict[Any, Workload] = {"uapjax": partial(run_attack, classifier, images, attack)}
    for dtype in (torch.float32, torch.bfloat16):
        module = torch_models.load_pretrained(run.resolve_model(model_name))
        module.network.to(dtype)
        tensor = torch_models.convert_to_tensor(images)
        run_peer = partial(torch_attacks.run_projected_noise, module, tensor, **peer_options)
        measure_cost = partial(_measure_seconds_per_gradient, run_peer)
        batch_size = find_best_batch_size(batch_sizes, measure_cost)
        workloads[str(dtype), batch_size] = partial(run_peer, _GRADIENT_COUNT, batch_size)
    times = measure_min_times(workloads, 2)
    seconds = times.pop("uapjax")
    for (dtype_name, batch_size), peer_seconds in times.items():
        run.record_row(
            feature=feature,
            ms=1000 * seconds / _GRADIENT_COUNT,
            peer=dtype_name,
            peer_batch=batch_size,
            peer_ms=1000 * peer_seconds / _GRADIENT_COUNT,
            ratio=peer_seconds / seconds,
        )


def time_features(run: BenchmarkRun) -> None:
    from benchmarks.torch_transforms import apply_differentiable_jpeg, identity, sample_dead_leaves

    def run_fit(*arguments: Any) -> Any:
        return uapjax.fit(jax.random.key(0), *arguments)

    default = uapjax.ProjectedNoise(RGB_BALL)
    patch = uapjax.ProjectedNoise(uapjax.Patch(32), target=_TOASTER_CLASS)
    data_free = uapjax.DataFree(RGB_BALL)
    jpeg = default.replace(through="jpeg:75")
    for model_name in run.get_model_names("resnet18", "facebook/dinov2-small"):
        time_feature = partial(_time_feature, run, model_name)
        if isinstance(run.load_model(model_name), uapjax.Encoder):
            time_feature("encoder", default, should_relabel=True, is_encoder=True)
            continue
        time_feature("fit", default, run_fit)
        time_feature("patch", patch, augment=identity, patch_target=_TOASTER_CLASS)
        time_feature("data-free", data_free, augment=sample_dead_leaves, should_relabel=True)
        time_feature("through JPEG", jpeg, through=apply_differentiable_jpeg, should_relabel=True)
