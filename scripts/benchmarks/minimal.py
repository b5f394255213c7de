"""DeepFool against Foolbox, against SuperDeepFool, and under `vmap` against a Python loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks.harness import (
    BenchmarkRun,
    Workload,
    find_best_batch_size,
    has_large_inputs,
    measure_time,
    measure_warm_time,
)
from flax import linen, nnx

import uapjax
from uapjax.backend import sizing
from uapjax.models.architectures.small import LeNet

# The settings of DeepFool for each result row, by the row's name.
Variants = dict[str, dict[str, Any]]
DEEPFOOL_VARIANTS: Variants = {"exact": {}, "screened": {"screen": True}}
_CPU_IMAGE_COUNTS = {"resnet20": 256, "resnet18": 32, "resnet50": 16, "vgg16": 6, "vit": 4}


def _measure_deepfool(
    classifier: uapjax.Classifier, images: np.ndarray, **settings: Any
) -> dict[str, Any]:
    """Return the times and the result statistics of `minimal_perturbations` with `settings`."""
    solve = partial(uapjax.minimal_perturbations, classifier, images, **settings)
    seconds, compile_seconds, result = measure_warm_time(solve, partial(solve, max_steps=0))
    norms = np.linalg.norm(result.perturbation.reshape(len(images), -1), axis=1)
    return {
        "seconds": seconds,
        "compile_seconds": compile_seconds,
        "success": result.success.mean(),
        "mean_l2": norms.mean(),
        "median_l2": np.median(norms),
        "gradients": result.gradients.mean(),
    }


def _compare_with_foolbox(
    run: BenchmarkRun,
    model_name: str,
    classifier: uapjax.Classifier,
    module: Any,
    images: np.ndarray,
    peer_batch_size: int,
    variants: Variants,
) -> None:
    from benchmarks import peers

    run_peer = partial(peers.run_foolbox_deepfool, module, images, peer_batch_size)
    peer_seconds, (norms, successes) = measure_time(run_peer)
    record_row = partial(run.record_row, model=model_name, images=len(images))
    record_row(
        who="Foolbox",
        batch=peer_batch_size,
        seconds=peer_seconds,
        success=successes.mean(),
        mean_l2=norms.mean(),
    )
    for variant, settings in variants.items():
        measurements = _measure_deepfool(classifier, images, **settings)
        record_row(who=variant, **measurements, ratio=peer_seconds / measurements["seconds"])


def _find_foolbox_batch_size(module: Any, images: np.ndarray, batch_sizes: list[int]) -> int:
    from benchmarks import peers, torch_models

    def measure_seconds(batch_size: int) -> float:
        return measure_time(partial(peers.run_foolbox_deepfool, module, images, batch_size))[0]

    module(torch_models.convert_to_tensor(images[:1]))  # warm-up
    valid_sizes = [size for size in batch_sizes if size <= len(images)]
    return find_best_batch_size(valid_sizes, measure_seconds)


def time_pretrained_models(run: BenchmarkRun) -> None:
    from benchmarks import torch_models

    is_cpu = torch_models.DEVICE.type == "cpu"
    variants = {"exact, float32": {"precision": "float32"}} | DEEPFOOL_VARIANTS
    for model_name in run.get_model_names(*_CPU_IMAGE_COUNTS):
        classifier = run.load_model(model_name)
        module = torch_models.load_pretrained(run.resolve_model(model_name))
        if is_cpu:
            image_count = _CPU_IMAGE_COUNTS.get(model_name, 16)
        else:
            image_count = max(64, sizing.get_max_batch_size(classifier) // 2)
        subdirectory = "imagenet/sharp" if has_large_inputs(classifier) else None
        images = run.load_images(model_name, image_count, subdirectory=subdirectory)
        search_images = images[: max(2, len(images) // 4)] if is_cpu else images
        batch_size = _find_foolbox_batch_size(module, search_images, torch_models.BATCH_SIZES)
        _compare_with_foolbox(run, model_name, classifier, module, images, batch_size, variants)


def time_lenet(run: BenchmarkRun) -> None:
    """Time LeNet as a user's model: unmodified `nnx.Conv` layers, wrapped with `from_nnx`."""
    from benchmarks import torch_models

    state = run.load_model("lenet").params
    model = LeNet(nnx.Rngs(0))
    nnx.update(model, state)
    classifier = uapjax.Classifier.from_nnx(model, (28, 28, 1))
    module = torch_models.build_lenet(state)
    images = run.load_images("lenet", 1000)
    batch_size = _find_foolbox_batch_size(module, images, [32, 64, 125, 250, 500, 1000])
    _compare_with_foolbox(run, "lenet", classifier, module, images, batch_size, DEEPFOOL_VARIANTS)


def compare_superdeepfool(run: BenchmarkRun) -> None:
    image_counts = {"resnet18": 32, "resnet50": 16, "lenet": 1000}
    for model_name in run.get_model_names(*image_counts):
        images = run.load_images(model_name, image_counts.get(model_name, 16))
        for refine in (0, 3):
            measurements = _measure_deepfool(run.load_model(model_name), images, refine=refine)
            run.record_row(model=model_name, images=len(images), refine=refine, **measurements)


class LinenResNet18(linen.Module):
    """ResNet-18 as Flax's examples write it."""

    @linen.compact
    def __call__(self, x: jax.Array, train: bool = True) -> jax.Array:
        def apply_conv_norm(x: jax.Array, channels: int, size: int, stride: int = 1) -> jax.Array:
            x = linen.Conv(channels, (size, size), stride, use_bias=False)(x)
            return linen.BatchNorm(use_running_average=not train)(x)

        x = linen.max_pool(linen.relu(apply_conv_norm(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for channels in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = 1 if channels == x.shape[-1] else 2
            residual = linen.relu(apply_conv_norm(x, channels, 3, stride))
            residual = apply_conv_norm(residual, channels, 3)
            shortcut = x if stride == 1 else apply_conv_norm(x, channels, 1, stride)
            x = linen.relu(residual + shortcut)
        return linen.Dense(1000)(x.mean(axis=(1, 2)))


def _make_python_loop(
    apply: Callable[..., jax.Array], variables: Any, images: jax.Array, step_count: int
) -> Workload:
    """Return a loop of jitted DeepFool steps with JAX's own gradients, and a final forward pass."""
    compute_logits = jax.jit(apply)

    @jax.jit
    @partial(jax.vmap, in_axes=(None, 0))
    def step(variables: Any, image: jax.Array) -> jax.Array:
        logits, pullback = jax.vjp(lambda x: apply(variables, x[None])[0], image)
        top_logits, classes = jax.lax.top_k(logits, 10)
        cotangents = jax.nn.one_hot(classes[1:], 1000) - jax.nn.one_hot(classes[0], 1000)
        (normals,) = jax.vmap(pullback)(cotangents)
        squared_norms = jnp.square(normals).sum(axis=(1, 2, 3))
        margins = top_logits[0] - top_logits[1:]
        nearest = jnp.argmin(margins / jnp.sqrt(squared_norms))
        return image + 1.02 * margins[nearest] / squared_norms[nearest] * normals[nearest]

    def run_steps() -> jax.Array:
        points = images
        for _ in range(step_count):
            points = step(variables, points)
        return compute_logits(variables, points)

    return run_steps


def time_under_vmap(run: BenchmarkRun) -> None:
    """Time `jit(vmap(deepfool))` against the same number of steps in a Python loop."""
    module = LinenResNet18()
    apply = partial(module.apply, train=False)
    images = jnp.asarray(run.load_images("resnet18", 4))
    variables = jax.jit(partial(module.init, train=False))(jax.random.key(0), images)
    classifier = uapjax.Classifier.from_linen(module, variables, (224, 224, 3))
    kernel = jax.jit(jax.vmap(partial(uapjax.deepfool, precision="float32"), (None, 0)))
    seconds, compile_seconds, result = measure_warm_time(partial(kernel, classifier, images))
    step_count = int(result.steps.max())
    loop_seconds, _, _ = measure_warm_time(_make_python_loop(apply, variables, images, step_count))
    run.record_row(
        images=len(images),
        steps=step_count,
        seconds=seconds,
        compile_seconds=compile_seconds,
        python_seconds=loop_seconds,
        ratio=loop_seconds / seconds,
    )
