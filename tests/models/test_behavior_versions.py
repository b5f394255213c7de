"""Pinned outputs of the built-in architectures.

A run id includes each architecture's `behavior_version`, and not its source. If a change to an
architecture alters its outputs, increment its `behavior_version` and then update its entries in
`PINS`. Otherwise a stored run would be resumed with a different model.
"""

import functools
import importlib
import inspect
import pkgutil

import jax
import numpy as np
import pytest
from flax import nnx

import uapjax.models
from tests.helpers import compute_relative_error
from uapjax import Classifier, Encoder, Preprocessing, ensemble
from uapjax.models import builtin
from uapjax.models.architectures import simplenn, small, vit
from uapjax.models.architectures.layers import Normalized
from uapjax.models.architectures.wrapping import wrap_builtin_model
from uapjax.models.ensembles import _EnsembleApply

MODULE_PREFIX = "uapjax.models."
CLASS_COUNT = 3
# Rounding differs by about 1e-6 between CPUs and JAX versions.
MAX_RELATIVE_ERROR = 1e-4

# name: (behavior_version, the flattened outputs for two images)
PINS = {
    "lenet": (1, [1.41377, -1.39269, -2.17703, 1.6662, -1.15012, -2.06952]),
    "fc": (1, [0.546214, -0.840501, -1.42877, 0.61824, -1.00626, -2.17267]),
    "strided": (1, [-0.416702, -0.0939366, -0.731031, 0.0829412, 0.0935491, -0.701361]),
    "cifar-resnet": (1, [-0.101611, 0.460336, 0.129944, -0.0385802, 0.390271, 0.151088]),
    "resnet": (1, [0.288519, -0.983557, -0.0874086, 0.196968, -1.10832, -0.018546]),
    "resnext": (1, [-4.3838, -1.68214, 0.418196, -4.90143, -1.80423, 0.828803]),
    "googlenet": (1, [-0.0878687, 0.39534, -0.0165599, -0.0798417, 0.416776, -0.00584412]),
    "vgg": (1, [1.99508, 0.828434, 0.274992, 2.02214, 0.822493, 0.214194]),
    "alexnet": (1, [-1.45096, -1.06795, -1.34908, -1.53602, -1.06358, -1.53503]),
    "uva-resnet": (1, [0.162489, 0.413565, 0.595208, 0.153402, 0.382314, 0.571653]),
    "uva-preactresnet": (1, [-0.271884, 0.496439, -0.0449342, -0.341428, 0.541439, 0.00513488]),
    "uva-densenet": (1, [-0.244525, -0.684473, 0.206632, -0.248947, -0.683898, 0.210722]),
    "uva-googlenet": (1, [-0.00337115, -0.0721731, 0.173113, 0.0439799, -0.10207, 0.205826]),
    "vit": (1, [-0.534508, -0.256235, -1.69587, -0.203873, 0.0639905, -1.53682]),
    "simplenn": (1, [-0.0257391, 1.12198, -0.713393, -0.218076, 1.11665, -0.410577]),
    "normalization": (1, [-0.0709597, -0.568692, 3.70623, 0.00136532, -1.03526, 2.28296]),
    "classifier-ensemble": (1, [0.253896, 0.297949, -0.123577, 0.581664, 0.739248, -0.509996]),
    "encoder-ensemble": (1, [0.295731, 0.495859, 0.467998, 0.3381, -0.575721, 0.0433404,
                             -0.5646, 0.120665, 0.338379, 0.467796, -0.5675, -0.106193]),
}  # fmt: skip


def make_images(image_shape):
    # Unlike `default_rng`, `RandomState` guarantees the same stream in every NumPy version.
    return np.random.RandomState(1).uniform(0, 1, (2, *image_shape)).astype(np.float32)


def sample_weight(random, path, leaf):
    """Return an array of `leaf.shape` that keeps the activations at about unit scale."""
    if leaf.ndim > 1:
        bound = np.sqrt(6 / np.prod(leaf.shape[:-1]))
        interval = (-bound, bound)
    elif path[-2].key in ("scale", "var", "std"):
        interval = (0.5, 1.0)
    else:
        interval = (-0.1, 0.1)
    return random.uniform(*interval, leaf.shape).astype(np.float32)


def run_network(build, image_shape):
    """Return the class of `build(rngs)`, and its outputs with seeded weights."""
    network = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
    graph, abstract_state = nnx.split(network)
    sample = functools.partial(sample_weight, np.random.RandomState(0))
    state = jax.tree.map_with_path(sample, abstract_state)
    forward = jax.jit(lambda state, images: nnx.merge(graph, state)(images))
    with jax.default_matmul_precision("highest"):
        return type(network), forward(state, make_images(image_shape))


def run_small_network(name):
    return run_network(lambda rngs: small.SMALL_MODELS[name](rngs, CLASS_COUNT), (28, 28, 1))


def run_checkpoint_network(name, shapes, image_size=16, flattened_size=None):
    """Run the architecture `name` as it is built for a checkpoint whose tensors have `shapes`.

    If `flattened_size` is set, small layers replace the 100 million weights of `network.dense`.
    """
    tensors = {key: np.zeros(shape) for key, shape in shapes.items()}

    def build(rngs):
        network = builtin.ARCHITECTURES[name].build(tensors, rngs)
        if flattened_size:
            sizes = [(flattened_size, 16), (16, 16), (16, CLASS_COUNT)]
            network.dense = nnx.List([nnx.Linear(*pair, rngs=rngs) for pair in sizes])
        return network

    return run_network(build, (image_size, image_size, 3))


def run_resnet(name, depths, extra_shapes, image_size):
    shapes = {
        f"layer{stage}.{index}.conv1.weight": 1
        for stage, depth in enumerate(depths, 1)
        for index in range(depth)
    }
    return run_checkpoint_network(name, shapes | extra_shapes, image_size)


def run_uva_network(name, widths):
    widths = widths | {"Conv_0": 4, "Dense_0": CLASS_COUNT}
    return run_checkpoint_network(name, {f"{key}.kernel": width for key, width in widths.items()})


def run_uva_resnet(name, block_name):
    layers = {"0.Conv_0": 4, "1.Conv_0": 8, "1.Conv_2": 8}
    return run_uva_network(name, {f"{block_name}_{key}": width for key, width in layers.items()})


def build_vit(rngs):
    config = {
        "hidden_size": 8,
        "intermediate_size": 12,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "image_size": 8,
        "patch_size": 4,
    }
    return vit.ViT(config, {"classifier.weight": np.zeros(CLASS_COUNT)}, rngs)


def build_simplenn(rngs):
    def describe_conv(*shape, **fields):
        return {"type": "conv", "filters": np.zeros(shape), "biases": np.zeros(shape[3])} | fields

    layers = [
        describe_conv(3, 3, 3, 8, stride=2, pad=[0, 1, 0, 1]),
        {"type": "relu"},
        {"type": "lrn", "param": [4, 2, 0.1, 0.75]},
        {"type": "pool", "pool": 3, "stride": 2, "pad": 1},
        describe_conv(3, 3, 4, 6, pad=2, dilate=2),
        {"type": "pool", "method": "avg", "pool": 2, "stride": 2, "pad": 1},
        describe_conv(3, 3, 6, CLASS_COUNT),
    ]
    return simplenn.SimpleNN(layers, "net.mat")


def build_normalized_lenet(rngs):
    return Normalized(small.LeNet(rngs, CLASS_COUNT), [0.0], [1.0])


def apply_linear(weights, images):
    return images.reshape(len(images), -1) @ weights


def make_linear_model(model_class, image_size, output_count):
    weights = np.random.RandomState(image_size).uniform(-1, 1, (image_size**2, output_count))
    return model_class.from_function(apply_linear, weights, (image_size, image_size, 1))


def run_ensemble(model_class, output_count):
    model = ensemble([make_linear_model(model_class, size, output_count) for size in (4, 6, 3)])
    return type(model.apply), model(make_images((4, 4, 1)))


# name: a function that returns (the class that declares `behavior_version`, its outputs)
CASES = {
    "lenet": lambda: run_small_network("lenet"),
    "fc": lambda: run_small_network("fc"),
    "strided": lambda: run_small_network("strided"),
    "cifar-resnet": lambda: run_resnet(
        "cifar-resnet", (1, 2, 1), {"conv1.weight": 4, "linear.weight": CLASS_COUNT}, 16
    ),
    "resnet": lambda: run_resnet("resnet", (1, 2, 1, 1), {"fc.weight": CLASS_COUNT}, 40),
    "resnext": lambda: run_resnet(
        "resnet",
        (2, 1, 1, 1),
        {"layer1.0.conv2.weight": (128, 4), "layer1.0.conv3.weight": 1, "fc.weight": CLASS_COUNT},
        40,
    ),
    "googlenet": lambda: run_checkpoint_network("googlenet", {"fc.weight": CLASS_COUNT}, 48),
    "vgg": lambda: run_checkpoint_network(
        "vgg",
        {f"features.{index}.weight": 1 for index in range(8)} | {"dense.2.weight": CLASS_COUNT},
        image_size=64,
        flattened_size=512 * 2 * 2,
    ),
    "alexnet": lambda: run_checkpoint_network(
        "alexnet", {"dense.2.weight": CLASS_COUNT}, image_size=95, flattened_size=256 * 2 * 2
    ),
    "uva-resnet": lambda: run_uva_resnet("uva-resnet", "ResNetBlock"),
    "uva-preactresnet": lambda: run_uva_resnet("uva-preactresnet", "PreActResNetBlock"),
    "uva-densenet": lambda: run_uva_network(
        "uva-densenet",
        {
            f"DenseBlock_{block}.DenseLayer_{layer}.Conv_{conv}": 6 - 2 * conv
            for block, layer, conv in np.ndindex(2, 2, 2)
        },
    ),
    "uva-googlenet": lambda: run_uva_network(
        "uva-googlenet",
        {f"InceptionBlock_{block}.Conv_{conv}": 3 + conv for block, conv in np.ndindex(6, 6)},
    ),
    "vit": lambda: run_network(build_vit, (8, 8, 3)),
    "simplenn": lambda: run_network(build_simplenn, (16, 16, 3)),
    "normalization": lambda: run_network(build_normalized_lenet, (28, 28, 1)),
    "classifier-ensemble": lambda: run_ensemble(Classifier, CLASS_COUNT),
    "encoder-ensemble": lambda: run_ensemble(Encoder, 2),
}


@functools.cache
def run_case(name):
    return CASES[name]()


@pytest.mark.parametrize("name", CASES)
def test_architecture_outputs_match_pin_of_its_behavior_version(name):
    architecture_class, outputs = run_case(name)
    pinned_version, pinned_outputs = PINS[name]
    outputs = np.ravel(outputs)
    new_pin = ", ".join(f"{value:.6g}" for value in outputs)
    assert vars(architecture_class)["behavior_version"] == pinned_version, (
        f"set PINS[{name!r}] to ({architecture_class.behavior_version}, [{new_pin}])"
    )
    assert compute_relative_error(outputs, pinned_outputs) < MAX_RELATIVE_ERROR, (
        f"the outputs changed: increment {architecture_class.__name__}.behavior_version"
    )


def test_every_architecture_has_a_pin():
    assert {*builtin.ARCHITECTURES, *small.SMALL_MODELS} <= PINS.keys() == CASES.keys()
    module_names = {
        info.name for info in pkgutil.walk_packages(uapjax.models.__path__, MODULE_PREFIX)
    }
    module_names.remove(f"{MODULE_PREFIX}towers")  # requires torch
    versioned_classes = {
        cls
        for name in module_names
        for _, cls in inspect.getmembers(importlib.import_module(name), inspect.isclass)
        if cls.__module__ == name and hasattr(cls, "behavior_version")
    }
    assert versioned_classes == {run_case(name)[0] for name in CASES}


def wrap_normalized(network_class):
    network = small.initialize_network(network_class)
    model = Normalized(network, [0.0], [1.0])
    return wrap_builtin_model(model, (28, 28, 1), Preprocessing(), "strided")


def test_code_digest_ignores_class_name():
    class RenamedNet(small.StridedNet):
        pass

    assert wrap_normalized(RenamedNet).code_digest == wrap_normalized(small.StridedNet).code_digest


@pytest.mark.parametrize("versioned_class", [small.StridedNet, Normalized, _EnsembleApply])
def test_code_digest_changes_with_behavior_version(monkeypatch, versioned_class):
    original_digest = ensemble([wrap_normalized(small.StridedNet)]).code_digest
    monkeypatch.setattr(versioned_class, "behavior_version", versioned_class.behavior_version + 1)
    assert ensemble([wrap_normalized(small.StridedNet)]).code_digest != original_digest
