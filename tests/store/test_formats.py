import json

import numpy as np
import pytest
import safetensors.numpy
import scipy.io

import uapjax
from tests.helpers import make_random_affine_model, make_random_images
from uapjax import InputError, load_perturbation
from uapjax.store import storage

DELTA = np.random.default_rng(0).uniform(-0.04, 0.04, (6, 5, 3)).astype(np.float32)
WRITERS = {
    "npy": np.save,
    "npz": lambda path, array: np.savez(path, anything=array),
    "mat": lambda path, array: scipy.io.savemat(path, {"r": array, "eps": 10}),
    "safetensors": lambda path, array: safetensors.numpy.save_file({"v": array.copy()}, path),
}


def write_array(directory, file_format, array):
    path = directory / f"v.{file_format}"
    WRITERS[file_format](path, array)
    return path


@pytest.mark.parametrize("file_format", WRITERS)
@pytest.mark.parametrize("has_batch_axis", [False, True])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_load_perturbation_converts_layout_and_scale(tmp_path, file_format, has_batch_axis, axes):
    array = DELTA.transpose(axes)[None] if has_batch_axis else DELTA.transpose(axes)
    path = write_array(tmp_path, file_format, array)
    np.testing.assert_array_equal(load_perturbation(path).delta, DELTA)
    path = write_array(tmp_path, file_format, array * 255)
    with pytest.raises(InputError, match="--scale 255"):
        load_perturbation(path)
    np.testing.assert_allclose(load_perturbation(path, 255).delta, DELTA, atol=1e-7)


@pytest.mark.parametrize("file_format", WRITERS)
def test_load_perturbation_names_truncated_file(tmp_path, file_format):
    path = write_array(tmp_path, file_format, DELTA)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=f"v.{file_format}"):
        load_perturbation(path)


@pytest.mark.parametrize("file_format", ["npy", "npz"])
def test_load_perturbation_rejects_pickled_array(tmp_path, file_format):
    path = write_array(tmp_path, file_format, np.array([{}], object))
    with pytest.raises(InputError, match="plain"):
        load_perturbation(path)


def test_crafted_file_round_trips_and_newer_format_raises(tmp_path):
    attack = uapjax.UniversalDeepFool(uapjax.Ball("l2", 0.5))
    crafted = uapjax.craft(
        make_random_affine_model(), make_random_images(8), attack, 3, out=tmp_path
    )
    with np.load(tmp_path / "perturbation.npz") as file:
        assert {"delta", "meta", "history/loss"} <= set(file)
        delta = file["delta"]
        meta = json.loads(str(file["meta"]))
    assert meta["format"] == storage.FORMAT
    assert meta["seed"] == 3
    assert meta["ball"] == {"norm": "l2", "radius": 0.5}
    assert {"attack", "weights_digest", "data_digest"} <= set(meta)
    assert {"preprocessing", "precision", "versions"} <= set(meta)
    loaded = load_perturbation(tmp_path)
    assert loaded.ball == crafted.ball
    np.testing.assert_array_equal(loaded.delta, delta)
    np.testing.assert_array_equal(crafted.delta, delta)

    newer_meta = meta | {"format": storage.FORMAT + 1}
    np.savez(tmp_path / "newer.npz", delta=delta, meta=json.dumps(newer_meta))
    with pytest.raises(InputError, match="upgrade"):
        load_perturbation(tmp_path / "newer.npz")


def test_perturbation_is_recognized_by_content(tmp_path):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(DELTA).permute(2, 0, 1).contiguous()
    optimizer = {"state": {0: {"exp_avg": tensor * 2, "v": tensor * 3}}}
    for key, is_zip in (("uap", False), ("module.weight", True)):
        checkpoint = {"epoch": 3, "state_dict": {key: tensor}, "optimizer": optimizer}
        torch.save(checkpoint, tmp_path / "u.pth.tar", _use_new_zipfile_serialization=is_zip)
        np.testing.assert_array_equal(load_perturbation(tmp_path / "u.pth.tar").delta, DELTA)
    (tmp_path / "config.json").write_text("{}")
    safetensors.numpy.save_file({"uap": tensor.numpy() / 2}, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(load_perturbation(tmp_path).delta, DELTA / 2)
