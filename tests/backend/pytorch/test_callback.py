"""PyTorch modules that run through the callback, compared with PyTorch and with JAX."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import uapjax
from tests.helpers import make_random_images
from tests.models.reference import assert_matches
from uapjax import Ball, Classifier
from uapjax.store import digests

torch = pytest.importorskip("torch")
SHAPE = (6, 6, 3)


class ConvNet(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = torch.nn.Conv2d(3, 4, 3)
        self.dropout = torch.nn.Dropout()
        self.head = torch.nn.Linear(64, 5)

    def forward(self, x):
        return self.head(self.dropout(self.conv(4 * x - 2).tanh()).view(len(x), -1))


def make_callback_classifier(module):
    return Classifier.from_torch(module, input_shape=SHAPE, translate=False)


def make_jax_classifier(module):
    """Return a JAX implementation of `ConvNet` with the weights of `module`."""

    def apply(params, x):
        x = jax.lax.conv(4 * x.transpose(0, 3, 1, 2) - 2, params["conv.weight"], (1, 1), "VALID")
        x = jnp.tanh(x + params["conv.bias"][:, None, None])
        return x.reshape(len(x), -1) @ params["head.weight"].T + params["head.bias"]

    params = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    return Classifier.from_function(apply, params, SHAPE)


def test_callback_matches_pytorch_and_does_not_modify_the_module():
    module = ConvNet()
    classifier = make_callback_classifier(module)
    assert module.training
    assert module.conv.weight.requires_grad
    assert_matches(
        classifier, lambda x: module.eval()(x.contiguous()), make_random_images(3, SHAPE)
    )


def test_callback_digest_depends_on_the_weights():
    def compute_digest(seed):
        return digests.hash_classifier(make_callback_classifier(ConvNet(seed)))

    assert compute_digest(seed=0) == compute_digest(seed=0) != compute_digest(seed=1)


def test_callback_digest_ignores_identifiers_of_package_wrappers():
    from uapjax.backend.pytorch.modules import NormalisedModule

    class RenamedWrapper(torch.nn.Module):
        __module__ = NormalisedModule.__module__

        def __init__(self, network):
            super().__init__()
            self.network = network
            self.register_buffer("offset", torch.full((3, 1, 1), 0.5))
            self.register_buffer("scale", torch.full((3, 1, 1), 0.25))

        def forward(self, pixels):
            return self.network((pixels - self.offset) / self.scale)

    def compute_digest(module):
        return make_callback_classifier(module).architecture

    expected = compute_digest(NormalisedModule(ConvNet(), [0.5] * 3, [0.25] * 3))
    assert compute_digest(RenamedWrapper(ConvNet())) == expected
    assert compute_digest(NormalisedModule(ConvNet(), [0.5] * 3, [0.3] * 3)) != expected


def test_attacks_through_callback_match_jax_implementation():
    images = make_random_images(7, SHAPE)
    ball = Ball("l2", 0.5)

    def run_attacks(model):
        return [
            uapjax.minimal_perturbations(model, images).perturbation,
            uapjax.craft(model, images, uapjax.UniversalDeepFool(ball, max_passes=1)).delta,
            uapjax.craft(model, images, uapjax.ProjectedNoise(ball, gradients=20)).delta,
        ]

    actual_deltas = run_attacks(make_callback_classifier(ConvNet()))
    expected_deltas = run_attacks(make_jax_classifier(ConvNet()))
    for actual, expected in zip(actual_deltas, expected_deltas, strict=True):
        assert expected.any()
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_callback_on_one_core_does_not_deadlock():
    program = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, torch, uapjax
module = torch.nn.Sequential(torch.nn.AvgPool2d(112), torch.nn.Flatten(), torch.nn.Linear(12, 5))
model = uapjax.Classifier.from_torch(module, (224, 224, 3), translate=False)
gradient = jax.jit(jax.grad(lambda x: model(jax.numpy.sin(x)).sum()))
assert gradient(jax.numpy.ones((4, 224, 224, 3))).any()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
