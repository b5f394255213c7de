"""Checkpoints as training scripts save them, loaded into built-in and user-defined networks."""

import argparse
import functools
import os
import pickle
import re
import types
import zipfile
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training import train_state

from tests.helpers import compute_relative_error, make_random_images
from tests.models.linen_reference import UvaNetwork, sample_variables
from uapjax import Encoder, InputError, load_model
from uapjax.models.checkpoints import WeightSelectionError
from uapjax.models.user_code import import_object

IMAGES = make_random_images(2, (32, 32, 3))
NORMALIZED_IMAGES = np.float32((IMAGES - 0.5) / [0.2, 0.3, 0.4])  # as DESCRIPTION specifies
USER_SOURCE = """
import uapjax
from flax import linen, nnx

DESCRIPTION = dict(input_shape=(32, 32, 3), mean=0.5, std=[0.2, 0.3, 0.4])

class NnxNet(nnx.Module):
    def __init__(self, seed=0, width=4):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(3, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, train):
        return self.dropout(self.layers[1](self.layers[0](x.mean((1, 2)))), deterministic=not train)

class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.BatchNorm(not train)(linen.Dense(4)(x.mean((1, 2))))

def make_torch():
    from torch import nn
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers), DESCRIPTION

make_nnx = lambda: (NnxNet(), DESCRIPTION)
make_wider_nnx = lambda: (NnxNet(width=5), DESCRIPTION)
make_encoder = lambda: (NnxNet(), DESCRIPTION | dict(encoder=True))
make_linen = lambda: (LinenNet(), DESCRIPTION)
make_classifier = lambda: uapjax.Classifier.from_nnx(NnxNet(), (32, 32, 3))
"""


@pytest.fixture(autouse=True)
def write_user_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("user.py").write_text(USER_SOURCE)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def resnet8(torch):
    """A CIFAR ResNet's `state` dict, exact in half precision, and its `logits` on IMAGES."""
    functional = torch.nn.functional
    generator = torch.Generator().manual_seed(0)
    state = {}

    def add_tensor(key, *shape, minimum=-0.5):
        state[key] = torch.randint(16, shape, generator=generator) / 16 + minimum
        return state[key]

    def apply_conv_and_norm(x, prefix, index, width, stride=1):
        kernel = add_tensor(f"{prefix}conv{index}.weight", width, x.shape[1], 3, 3)
        minimums = {"running_mean": -0.5, "running_var": 8, "weight": 0.5, "bias": 0}
        norm_tensors = [
            add_tensor(f"{prefix}bn{index}.{name}", width, minimum=minimum)
            for name, minimum in minimums.items()
        ]
        return functional.batch_norm(functional.conv2d(x, kernel, None, stride, 1), *norm_tensors)

    x = torch.tensor(np.float32((IMAGES - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]))
    x = apply_conv_and_norm(x.permute(0, 3, 1, 2), "", 1, 16).relu()
    for prefix, width, stride in (("layer1.0.", 16, 1), ("layer2.0.", 32, 2), ("layer3.0.", 64, 2)):
        hidden = apply_conv_and_norm(x, prefix, 1, width, stride).relu()
        padding = (width - x.shape[1]) // 2
        shortcut = functional.pad(x[:, :, ::stride, ::stride], (0, 0, 0, 0, padding, padding))
        x = (apply_conv_and_norm(hidden, prefix, 2, width) + shortcut).relu()
    logits = functional.linear(
        x.mean((2, 3)), add_tensor("linear.weight", 10, 64), add_tensor("linear.bias", 10)
    )
    return types.SimpleNamespace(state=state, logits=logits.numpy())


def add_prefix(prefix, state, convert=lambda tensor: tensor):
    return {prefix + key: convert(tensor) for key, tensor in state.items()}


# file name: a function from a state dict to the object that a training script saves
CHECKPOINT_LAYOUTS = {
    "plain.pt": lambda state: state,
    "half.bin": lambda state: add_prefix("_orig_mod.module.", state, lambda tensor: tensor.half()),
    "ckpt.pth": lambda state: {"net": add_prefix("module.", state), "acc": np.float64(0.9)},
    "best.pth.tar": lambda state: {
        "state_dict": add_prefix("", state, lambda tensor: tensor.bfloat16()),
        "args": argparse.Namespace(lr=0.1),
        "optimizer": {"state": add_prefix("", state, abs)},
    },
    "lightning.ckpt": lambda state: {
        "state_dict": add_prefix("model.", state) | {"criterion.weight": state["linear.bias"]},
        "callbacks": {"best": {"score": state["linear.bias"][0]}},
    },
    "counted.pth": lambda state: (
        state
        | dict.fromkeys(["total_ops", "layer1.0.total_params"], state["linear.bias"][:1].double())
    ),
    "duplicated": lambda state: {
        "model": add_prefix("model.", state) | add_prefix("attacker.model.", state)
    },
}


@pytest.mark.parametrize("name", CHECKPOINT_LAYOUTS)
def test_load_model_finds_weights_in_pytorch_layout(torch, resnet8, name):
    checkpoint = CHECKPOINT_LAYOUTS[name](resnet8.state)
    torch.save(checkpoint, name, _use_new_zipfile_serialization=name != "half.bin")
    assert compute_relative_error(load_model(name)(IMAGES), resnet8.logits) < 1e-5


def test_load_model_reads_tensors_saved_on_gpu(torch, resnet8):
    torch.save(resnet8.state, "cpu.pth")
    with zipfile.ZipFile("cpu.pth") as source, zipfile.ZipFile("gpu.pth", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:1"))
    assert b"cuda:1" in Path("gpu.pth").read_bytes()
    assert compute_relative_error(load_model("gpu.pth")(IMAGES), resnet8.logits) < 1e-5


@pytest.mark.parametrize("is_nested", [True, False])
def test_checkpoint_with_moving_average_requires_selector(torch, resnet8, is_nested):
    state = resnet8.state
    average = add_prefix("module.", state | {"linear.bias": state["linear.bias"] + 1})
    flat_state = add_prefix("model.", state) | add_prefix("ema.", average)
    torch.save({"model": state, "ema": average} if is_nested else flat_state, "w.pth")
    for name in ("w.pth", "w.pth#unknown"):
        with pytest.raises(WeightSelectionError, match=r"write w\.pth#model or w\.pth#ema$"):
            load_model(name)
    assert compute_relative_error(load_model("w.pth#model")(IMAGES), resnet8.logits) < 1e-5
    assert compute_relative_error(load_model("w.pth#ema")(IMAGES), resnet8.logits + 1) < 1e-5


def test_checkpoint_with_1001_classes_has_background_class_first(torch, resnet8):
    head = {"linear.weight": torch.zeros(1001, 64), "linear.bias": torch.zeros(1001)}
    torch.save(resnet8.state | head, "w.pth")
    assert load_model("w.pth").class_names[1].startswith("tench")


def test_mismatched_checkpoint_error_lists_keys_and_shapes(torch, resnet8):
    state = add_prefix("1.", resnet8.state) | {"0.mean": torch.zeros(3)}
    state["1.layer1.0.conv2.weight"] = torch.zeros(16, 8, 3, 3)
    del state["1.bn1.bias"]
    torch.save(state, "w.pth")
    with pytest.raises(InputError) as error_info:
        load_model("w.pth")
    for expected_text in (
        "layer1.0.conv2.weight is (16, 8, 3, 3), not (16, 16, 3, 3)",
        "missing: bn1.bias (16,)",
        "unexpected: 0.mean (3,)",
        "file.py:factory@w.pth",
    ):
        assert expected_text in str(error_info.value)


class CreatesDirectoryWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_load_model_rejects_pickled_code_without_running_it(torch, resnet8):
    payload = CreatesDirectoryWhenUnpickled()
    torch.save({"state_dict": resnet8.state, "extra": payload}, "zipped.pth")
    Path("pickled.pth").write_bytes(pickle.dumps(payload, 2))
    for name in ("zipped.pth", "pickled.pth", "user.py:make_torch@zipped.pth"):
        with pytest.raises(InputError, match="run code"):
            load_model(name)
    assert not Path("executed").exists()


@pytest.mark.parametrize("content", [b"", b"text", b"\x82\xa6params", b"\x10" + b"\0" * 7 + b"{"])
def test_load_model_rejects_corrupt_file(content):
    Path("w.ckpt").write_bytes(content)
    with pytest.raises(InputError, match=r"w\.ckpt is not a"):
        load_model("w.ckpt")


def test_load_model_rejects_small_file_that_expands_to_huge_tree(torch):
    torch.save(functools.reduce(lambda inner, _: [inner] * 3000, range(9), []), "w.pth")
    with pytest.raises(InputError, match="entries"):
        load_model("w.pth")


class TrainState(train_state.TrainState):
    batch_stats: dict


def test_load_model_reads_train_state_from_msgpack_and_orbax(caplog):
    import orbax.checkpoint as orbax

    network = UvaNetwork("resnet")
    variables = sample_variables(network, IMAGES)
    state = TrainState.create(apply_fn=network.apply, tx=optax.sgd(1, 0.9), **variables)
    Path("variables").write_bytes(serialization.to_bytes(variables))
    Path("state.msgpack").write_bytes(serialization.to_bytes(state))
    with orbax.CheckpointManager(Path("r@n+1#a?").absolute()) as manager:
        manager.save(9, args=orbax.args.StandardSave(jax.tree.map(np.zeros_like, variables)))
        manager.save(10, args=orbax.args.StandardSave({"model": state, "rate": 0.1, "none": None}))
    expected = load_model("variables")(IMAGES)
    for name in ("state.msgpack", "r@n+1#a?", "r@n+1#a?/10", "r@n+1#a?/10/default"):
        np.testing.assert_array_equal(load_model(name)(IMAGES), expected)
    assert "loading the last, 10" in caplog.text


@pytest.mark.parametrize("file_format", ["msgpack", "orbax"])
def test_nnx_factory_restores_checkpoint(file_format):
    import orbax.checkpoint as orbax

    with import_object("user.py:NnxNet") as network_class:
        network = network_class(seed=1)
    network(NORMALIZED_IMAGES, train=True)  # updates the batch statistics
    if file_format == "orbax":
        with orbax.StandardCheckpointer() as checkpointer:
            checkpointer.save(Path("saved").absolute(), nnx.state(network))
    else:
        state = nnx.to_pure_dict(nnx.state(network, (nnx.Param, nnx.BatchStat)))
        Path("saved").write_bytes(serialization.to_bytes({"model": state, "step": np.ones(1)}))
    network.eval()
    for factory, inputs in (("make_nnx", NORMALIZED_IMAGES), ("make_classifier", IMAGES)):
        classifier = load_model(f"user.py:{factory}@saved")
        assert compute_relative_error(classifier(IMAGES), network(inputs, train=False)) < 1e-5
    assert isinstance(load_model("user.py:make_encoder@saved"), Encoder)
    with pytest.raises(InputError, match=re.escape("layers.0.kernel is (3, 4), not (3, 5)")):
        load_model("user.py:make_wider_nnx@saved")
    with pytest.raises(InputError, match="input_shape"):
        load_model("user.py:NnxNet@saved")


def test_linen_factory_restores_selected_moving_average():
    with import_object("user.py:LinenNet") as network_class:
        network = network_class()
    variables = jax.tree.map(lambda x: x + 0.1, network.init(jax.random.key(0), IMAGES, False))
    average = jax.tree.map(lambda x: x * 2, variables["params"])
    Path("w").write_bytes(serialization.to_bytes(variables | {"ema_params": average}))
    expected = network.apply(variables | {"params": average}, NORMALIZED_IMAGES, False)
    assert (
        compute_relative_error(load_model("user.py:make_linen@w#ema_params")(IMAGES), expected)
        < 1e-5
    )
    with pytest.raises(WeightSelectionError, match="w#params"):
        load_model("user.py:make_linen@w")


def test_pytorch_factory_restores_checkpoint(torch):
    with import_object("user.py:make_torch") as make_torch:
        module, _ = make_torch()
    inputs = torch.tensor(NORMALIZED_IMAGES).permute(0, 3, 1, 2)
    module(inputs)  # updates the batch statistics
    torch.save({"model": add_prefix("module.", module.state_dict()), "epoch": 3}, "w.pth")
    expected = module.eval()(inputs).detach().numpy()
    for prefix in ("", "torch:"):
        classifier = load_model(f"{prefix}user.py:make_torch@w.pth")
        assert compute_relative_error(classifier(IMAGES), expected) < 1e-5
        assert ("callback" in str(jax.make_jaxpr(classifier)(IMAGES))) == bool(prefix)


@pytest.mark.parametrize(
    ("prefixes", "normalizer_keys", "scale"),
    [
        (["model."], ["normalize.{}"], 1),
        (["1."], ["0.{}"], 255),
        (
            ["module.model.", "module.attacker.model."],
            ["module.normalizer.new_{}", "module.attacker.normalize.new_{}"],
            1,
        ),
    ],
)
def test_stored_normalizer_is_used(torch, resnet8, prefixes, normalizer_keys, scale):
    """It undoes the images' rescaling, so the network sees the inputs of `resnet8.logits`."""
    values = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    state = {
        key.format(name): torch.tensor(values[name]).reshape(3, 1, 1) * scale / 2
        for key in normalizer_keys
        for name in values
    }
    for prefix in prefixes:
        state |= add_prefix(prefix, resnet8.state)
    torch.save({"model": state, "epoch": 1}, "w.pt")
    classifier = load_model("w.pt")
    assert classifier.assumed_normalization is None
    assert compute_relative_error(classifier(IMAGES / 2), resnet8.logits) < 1e-5


def test_stored_normalizer_applies_to_factory_without_one(torch):
    Path("plain.py").write_text(USER_SOURCE.replace(", mean=0.5, std=[0.2, 0.3, 0.4]", ""))
    with import_object("user.py:make_torch") as factory:
        module = factory()[0].eval()
    normalizer = {
        "normalize.mean": torch.tensor([0.5]),
        "normalize.std": torch.tensor([0.2, 0.3, 0.4]),
    }
    torch.save(add_prefix("model.", module.state_dict()) | normalizer, "w.pt")
    expected = module(torch.tensor(NORMALIZED_IMAGES).permute(0, 3, 1, 2)).detach().numpy()
    assert (
        compute_relative_error(load_model("torch:plain.py:make_torch@w.pt")(IMAGES), expected)
        < 1e-5
    )


@pytest.mark.parametrize("device_count", [1, 4])
def test_flax_state_with_device_axis_loads(device_count):
    with import_object("user.py:LinenNet") as network_class:
        network = network_class()
    variables = network.init(jax.random.key(0), IMAGES, train=False)
    replicated = jax.tree.map(lambda x: np.stack(device_count * [x]), variables | {"step": 7})
    Path("w.ckpt").write_bytes(serialization.msgpack_serialize(replicated))
    expected = network.apply(variables, NORMALIZED_IMAGES, train=False)
    assert compute_relative_error(load_model("user.py:make_linen@w.ckpt")(IMAGES), expected) < 1e-5
