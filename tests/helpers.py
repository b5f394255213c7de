"""Small models with known answers."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from PIL import Image

import uapjax

ROOT = Path(__file__).parents[1]
WIDE_SHAPE = (8, 8, 3)


class WideNet(nnx.Module):
    """Three wide layers: a 3×3 convolution with batch norm, a 1×1, and a dense one on tokens."""

    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 64, (3, 3), rngs=rngs)
        self.conv = nnx.Conv(64, 64, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(64, rngs=rngs)
        self.point = nnx.Conv(64, 64, (1, 1), rngs=rngs)
        self.tokens = nnx.Linear(64, 80, rngs=rngs)
        self.head = nnx.Linear(64 * 80, 5, rngs=rngs)

    def __call__(self, x):
        x = self.point(nnx.tanh(self.norm(self.conv(self.stem(x - 0.5)))))
        return self.head(self.tokens(x.reshape(len(x), 64, 64)).reshape(len(x), -1))


def apply_affine(params, images):
    weights, bias = params
    return images.reshape(len(images), -1) @ weights + bias


def make_affine_model(weights, bias, shape=(1, 2, 1), **description):
    params = np.float32(weights), np.float32(bias)
    return uapjax.Classifier.from_function(apply_affine, params, shape, **description)


def make_two_class_model(scale=1.0):
    """Class 1 is predicted where 3·x₁ + 4·x₂ > 4.5."""
    return make_affine_model(np.array([[0, 3], [0, 4]]) * scale, np.array([0, -4.5]) * scale)


def make_three_class_model():
    """From (0.5, 0.5), class 1 has the higher logit, but class 2 has the nearer boundary."""
    return make_affine_model([[0, 1, 0], [0, 0, 10]], [0, -0.8, -6])


def make_two_pixel_images(*pairs):
    return np.float32(pairs).reshape(-1, 1, 2, 1)


def make_random_affine_model(seed=0, shape=(4, 4, 1), classes=5):
    weights = np.random.default_rng(seed).normal(size=(np.prod(shape), classes))
    return make_affine_model(weights, -0.5 * weights.sum(axis=0), shape)


def make_random_images(image_count, shape=(4, 4, 1), seed=0):
    return np.random.default_rng(seed).uniform(0.3, 0.7, (image_count, *shape)).astype(np.float32)


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.squeeze(pixels)).save(path, **options)
    return path


@contextlib.contextmanager
def record_compilations():
    """Yield a list that gains an entry whenever JAX lowers a program."""
    compilations = []

    def record_event(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            compilations.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def start_process(*args, devices=1, cwd=ROOT):
    """Start a Python process on virtual CPU devices."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment["PYTHONPATH"] = str(ROOT)
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(
        command, env=environment, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def wait_for_process(process, timeout=150):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, stderr[-3000:]
    return stdout
