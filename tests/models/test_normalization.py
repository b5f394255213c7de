"""The normalisation of a bare checkpoint is stated, can be set, and is checked against labels."""

import json
import re

import numpy as np
import pytest

import uapjax
from tests.helpers import compute_relative_error
from uapjax import InputError, load_model
from uapjax.core.normalization import NORMALIZATIONS, parse_normalization


@pytest.fixture(scope="module")
def weights(real_data):
    return real_data / "cifar10/weights/resnet20.th"


@pytest.fixture(scope="module")
def test_set(real_data):
    arrays = np.load(real_data / "cifar10/test.npz")
    return arrays["images"][:100], arrays["labels"][:100]


@pytest.mark.parametrize("text", [*NORMALIZATIONS, "0.4,0.5,0.6:0.25"])
def test_normalization_text_round_trips(text):
    assert str(parse_normalization(text)) == text


@pytest.mark.parametrize(
    "text", ["", "imagnet", "0.5", "0.5:0", "1,2:1", "128:64", "0:1:2", "0:nan"]
)
def test_invalid_normalization_is_rejected(text):
    with pytest.raises(InputError, match="MEAN:STD"):
        parse_normalization(text)


def test_explicit_normalization_replaces_assumed_one(weights, test_set):
    images = test_set[0][:2] / np.float32(255)
    assumed = load_model(weights)
    explicit = load_model(f"{weights}#normalization=0.4,0.5,0.6:0.5")
    assert (assumed.assumed_normalization, explicit.assumed_normalization) == ("imagenet", None)
    imagenet = NORMALIZATIONS["imagenet"]
    inputs = np.float32((images - [0.4, 0.5, 0.6]) / 0.5 * imagenet.std + imagenet.mean)
    assert compute_relative_error(explicit(images), assumed(inputs)) < 1e-4
    assert uapjax.ensemble([explicit, assumed]).assumed_normalization == "imagenet"
    with pytest.raises(InputError, match="its own normalisation"):
        load_model("lenet", normalization="none")


def test_wrong_assumption_is_detected_and_advice_works(cli, weights, test_set, tmp_path):
    """The first convolution absorbs the normalisation, so that the network expects plain pixels."""
    from uapjax.data.torch_files import read_torch

    state = read_torch(weights, "weights")["state_dict"]
    imagenet = NORMALIZATIONS["imagenet"]
    kernel = state["module.conv1.weight"] / np.reshape(imagenet.std, (3, 1, 1))
    state["module.conv1.weight"] = kernel
    state["module.bn1.running_mean"] += kernel.sum(axis=(2, 3)) @ imagenet.mean
    np.savez(tmp_path / "w.npz", **state)
    np.savez(tmp_path / "test.npz", images=test_set[0], labels=test_set[1])
    np.save(tmp_path / "v.npy", np.zeros((32, 32, 3)))
    args = ["evaluate", tmp_path / "v.npy", "--data", tmp_path / "test.npz", "--json", "--model"]
    status, _, error = cli(*args, tmp_path / "w.npz")
    assert status == 2
    flags = re.search(r"--normalization \w+", error)[0].split()
    result = json.loads(cli(*args, tmp_path / "w.npz", *flags)[1])
    assert flags[1] == "none"
    assert result["clean_accuracy"] > 0.8
    assert result["assumed_normalization"] is None
    attack = uapjax.ProjectedNoise(uapjax.Ball("linf", 0.03), gradients=4)
    with pytest.raises(InputError, match="normalization=none"):
        uapjax.craft(load_model(tmp_path / "w.npz"), test_set, attack)


def test_every_result_names_assumed_normalization(weights, test_set, tmp_path):
    np.savez(tmp_path / "x.npz", images=test_set[0], labels=test_set[1])
    data = {"data": tmp_path / "x.npz", "held_out": tmp_path / "x.npz"}
    config = {"model": str(weights), "eps": 0.03, "gradients": 4, **data}
    (result,) = uapjax.sweep(config, tmp_path / "out")
    perturbation = uapjax.load_perturbation(result.folder)
    assert perturbation.meta["assumed_normalization"] == "imagenet"
    assert uapjax.report(tmp_path / "out").rows[0]["assumed normalization"] == "imagenet"
    assert "imagenet" in str(uapjax.evaluate(load_model(weights), test_set, perturbation))
