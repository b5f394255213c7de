"""Lower each device program for GPUs and TPUs, and inspect its StableHLO."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import uapjax
from uapjax import Ball, presets
from uapjax.attacks.deepfool.search import DeepFool
from uapjax.backend import sharding
from uapjax.defence.adversaries import PerturbationPool, UniversalAdversary
from uapjax.run import inference, minimal

BALL = Ball("l2", 0.5)
SHAPE = (8, 8, 3)
IMAGES = jnp.zeros((4, *SHAPE))
IMAGE_COUNTS = jnp.array([4])
ALGORITHMS = {
    "noise": uapjax.ProjectedNoise(BALL, tile=4, augment=True),
    "sga": presets.sga(Ball("l1", 1), batch_size=4),
    "sequential": uapjax.UniversalDeepFool(BALL),
    "blocks": uapjax.UniversalDeepFool(BALL, block_size=4),
    "fine-tuning": uapjax.Training(adversary=PerturbationPool(IMAGES), num_images=4),
    "adversarial training": uapjax.Training(adversary=UniversalAdversary(BALL), num_images=4),
}


class ConvNet(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 4, (3, 3), rngs=rngs)
        self.head = nnx.Linear(64, 5, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.max_pool(self.conv(x), (2, 2), (2, 2)).reshape(len(x), -1))


def make_step_function(algorithm):
    def run_step(model, images):
        key = jax.random.key(0)
        batch = uapjax.Batch(images, jnp.arange(4), jnp.ones(4, bool), jnp.arange(4))
        return algorithm.step(key, algorithm.init(key, model), model, batch)[0]

    return run_step


def make_mesh():
    return sharding.make_mesh(jax.devices()[:1])


PROGRAMS = {
    "deepfool": jax.vmap(uapjax.deepfool, (None, 0)),
    "screened": lambda model, x: uapjax.deepfool(model, x[0], "linf", screen=True, refine=1),
    "fit": lambda model, x: uapjax.fit(jax.random.key(0), model, x, ALGORITHMS["noise"]).delta,
    "pool": lambda model, x: minimal.solve_chunk(
        DeepFool(), model, x, IMAGE_COUNTS, 2, make_mesh()
    ),
    "classify": lambda model, x: inference.classify_chunk(
        model, inference.EvaluationCondition(x[0]), x, IMAGE_COUNTS, 2, make_mesh()
    ),
} | {name: make_step_function(algorithm) for name, algorithm in ALGORITHMS.items()}


@pytest.fixture(scope="module")
def model():
    return uapjax.Classifier.from_nnx(ConvNet(nnx.Rngs(0)), SHAPE)


def lower_to_text(function, platform):
    jitted_function = jax.jit(lambda x: jax.tree.leaves(function(x)))
    return jax.export.export(jitted_function, platforms=[platform])(IMAGES).mlir_module()


def has_cpu_rewrite(model):
    gradient = jax.grad(lambda x: model.prepare("fast")(x).sum())
    return "optimization_barrier" in lower_to_text(gradient, "cpu")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_accelerator_lowering_has_full_precision_and_no_cpu_rewrite(model, name, platform):
    text = lower_to_text(lambda x: PROGRAMS[name](model, x), platform)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert len(products) >= 2
    assert all(line.count("HIGHEST") == 2 for line in products)
    assert "optimization_barrier" not in text
    assert "callback" not in text


def test_cpu_rewrite_is_disabled_by_field_or_environment_variable(model, monkeypatch):
    assert has_cpu_rewrite(model) == (jax.default_backend() == "cpu")
    assert not has_cpu_rewrite(model.replace(cpu_rewrite=False))
    monkeypatch.setenv("UAPJAX_CPU_REWRITE", "0")
    assert not has_cpu_rewrite(uapjax.Classifier.from_nnx(ConvNet(nnx.Rngs(0)), SHAPE))
