"""Run the same workloads on this machine's accelerator and on its CPU, and compare the results."""

import multiprocessing
import os
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from uapjax.attacks.noise.attack import ProjectedNoise
from uapjax.attacks.synthetic import sample_dead_leaves
from uapjax.attacks.universal import UniversalDeepFool
from uapjax.backend import sizing
from uapjax.core.classifier import Classifier
from uapjax.core.pixels import convert_to_float
from uapjax.core.threats import Ball
from uapjax.data.load import load_data
from uapjax.data.reader import Reader
from uapjax.models.architectures.layers import make_conv, max_pool
from uapjax.models.architectures.resnet import BasicBlock
from uapjax.models.load import load_model
from uapjax.run import inference
from uapjax.run.crafting import craft
from uapjax.run.minimal import minimal_perturbations

_COMPARED_IMAGE_COUNT = 8
_ACCELERATOR_COPY_COUNT = 64  # copies of the compared images, so that there is enough work to time
_BALL = Ball("linf", 10 / 255)
# The largest relative errors that count as agreement.
_FLOAT32_LOGIT_TOLERANCE = 1e-3
_REDUCED_PRECISION_TOLERANCE = 0.1
# A ReLU that rounding flips changes a gradient by much more than it changes a logit. A forward
# pass in bfloat16 flips many: ResNet-50's gradient changes by 0.7, as it does in PyTorch.
_GRADIENT_TOLERANCES = {"float32": 0.05, "fast": 0.9}


class DeviceMeasurement(NamedTuple):
    """The result of one workload on one kind of device."""

    values: np.ndarray  # computed from the compared images
    tolerance: float
    images_per_second: float


class _SmallResNet(nnx.Module):
    """A residual network that is wide enough to run in bfloat16."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = make_conv(3, 64, 7, rngs, stride=2)
        self.block = BasicBlock(64, 128, 2, rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        features = max_pool(jax.nn.relu(self.stem(4 * images - 2)), 3, 2, 1)
        return self.head(self.block(features).mean(axis=(1, 2)))


def measure_workloads(model: str | None, data: str | None) -> dict[str, DeviceMeasurement]:
    """Run each workload on JAX's default devices.

    Long attacks amplify rounding errors, so the values are those of their first step on a few
    images. The throughput is measured on a longer run.
    """
    classifier = (
        Classifier.from_nnx(_SmallResNet(nnx.Rngs(0)), (64, 64, 3))
        if model is None
        else load_model(model)
    )
    images = _load_images(classifier, data)
    timed_images = np.tile(images, (1 if sizing.is_on_cpu() else _ACCELERATOR_COPY_COUNT, 1, 1, 1))
    fast_classifier = classifier.prepare("fast")
    batch = timed_images[: sizing.get_max_batch_size(classifier)]
    universal = UniversalDeepFool(_BALL, goal=0, max_passes=1)
    return {
        "logits": DeviceMeasurement(
            np.asarray(classifier(images)),
            _FLOAT32_LOGIT_TOLERANCE,
            _measure_throughput(
                lambda: inference.predict_all_rows(classifier, Reader(timed_images, classifier)),
                len(timed_images),
            ),
        ),
        "logits, bfloat16": DeviceMeasurement(
            np.asarray(fast_classifier(images)),
            2 * _REDUCED_PRECISION_TOLERANCE,
            _measure_throughput(lambda: np.asarray(fast_classifier(batch)), len(batch)),
        ),
        "DeepFool": _measure_deepfool(classifier, images, timed_images, screen=False),
        "DeepFool, screened": _measure_deepfool(classifier, images, timed_images, screen=True),
        "UniversalDeepFool": DeviceMeasurement(
            np.linalg.norm(craft(classifier, images[:1], universal, check=False).delta),
            _REDUCED_PRECISION_TOLERANCE,
            _measure_throughput(
                lambda: craft(classifier, timed_images, universal, check=False), len(timed_images)
            ),
        ),
        "ProjectedNoise, float32": _measure_noise(classifier, images, timed_images, "float32"),
        "ProjectedNoise": _measure_noise(classifier, images, timed_images, "fast"),
    }


def measure_workloads_on_cpu(model: str | None, data: str | None) -> dict[str, DeviceMeasurement]:
    """Run each workload in a CPU-only process: batch sizes and rewrites follow the devices."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _select_cpu) as executor:
        return executor.submit(measure_workloads, model, data).result()


def compare_measurements(
    measurements: dict[str, DeviceMeasurement], cpu_measurements: dict[str, DeviceMeasurement]
) -> list[dict[str, Any]]:
    """Return a table row for each workload."""
    rows = []
    for workload, actual in measurements.items():
        expected = cpu_measurements[workload]
        expected_norm = max(float(np.linalg.norm(expected.values)), 1e-30)
        relative_error = np.linalg.norm(actual.values - expected.values) / expected_norm
        rows.append(
            {
                "workload": workload,
                "agrees": "yes" if relative_error <= actual.tolerance else "NO",
                "relative error": f"{relative_error:.1e}",
                "limit": f"{actual.tolerance:.0e}",
                "images per second": f"{actual.images_per_second:,.1f}",
                "on the CPU": f"{expected.images_per_second:,.1f}",
            }
        )
    return rows


def _load_images(classifier: Classifier, data: str | None) -> np.ndarray:
    """Return the first images of `data`, or synthetic images if it is None."""
    if data is not None:
        pixels = Reader(load_data(data), classifier).pixels(slice(_COMPARED_IMAGE_COUNT))
        return np.asarray(convert_to_float(pixels))
    generate = jax.jit(jax.vmap(lambda key: sample_dead_leaves(key, classifier.input_shape)))
    return np.asarray(generate(jax.random.split(jax.random.key(0), _COMPARED_IMAGE_COUNT)))


def _measure_throughput(workload: Callable[[], Any], image_count: int) -> float:
    """Return the images per second of a second call. The first call compiles."""
    return image_count / timeit.timeit(workload, setup=workload, number=1)


def _measure_deepfool(
    classifier: Classifier, images: np.ndarray, timed_images: np.ndarray, screen: bool
) -> DeviceMeasurement:
    """The values are the L2 norms of the minimal perturbations, and 0 where DeepFool fails."""
    result = minimal_perturbations(classifier, images, screen=screen)
    norms = np.linalg.norm(result.perturbation.reshape(len(images), -1), axis=1)
    throughput = _measure_throughput(
        lambda: minimal_perturbations(classifier, timed_images, screen=screen), len(timed_images)
    )
    return DeviceMeasurement(
        np.where(result.success, norms, 0), _REDUCED_PRECISION_TOLERANCE, throughput
    )


def _measure_noise(
    classifier: Classifier, images: np.ndarray, timed_images: np.ndarray, precision: str
) -> DeviceMeasurement:
    """The values are one SGD step of `ProjectedNoise`, which is proportional to the gradient."""
    gradient_count = 32 * len(timed_images)
    default_attack = ProjectedNoise(_BALL).with_defaults(classifier, len(timed_images))
    timed_attack = default_attack.replace(gradients=gradient_count, precision=precision)
    one_step_attack = timed_attack.replace(
        ball=Ball("linf", 1),
        optimizer=optax.sgd,
        loss="smooth",  # it starts from zero, so the result is the step alone
        gradients=len(images),
        batch_size=len(images),
        trials=1,
        learning_rate=1e-3,
        smooth_clip=False,
    )
    return DeviceMeasurement(
        craft(classifier, images, one_step_attack, check=False).delta,
        _GRADIENT_TOLERANCES[precision],
        _measure_throughput(
            lambda: craft(classifier, timed_images, timed_attack, check=False), gradient_count
        ),
    )


def _select_cpu() -> None:
    os.environ["UAPJAX_ACCELERATOR_REWRITE"] = "0"
    jax.config.update("jax_platforms", "cpu")
