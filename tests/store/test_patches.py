"""Patches as other tools store them, and patches with a mask."""

import re

import jax
import numpy as np
import pytest

import uapjax
from tests.helpers import save_image
from uapjax import InputError, Patch, Perturbation, load_perturbation
from uapjax.core.normalization import NORMALIZATIONS

PIXELS = np.random.default_rng(0).random((32, 32, 3)).round().astype(np.float32)  # 1/8 are black
PIXELS[[0, -1], [0, -1]] = 1
IS_IN_DISC = np.hypot(*np.mgrid[-15.5:16, -15.5:16]) < 16


def save_array(directory, array):
    np.save(directory / "patch.npy", np.float32(array).transpose(2, 0, 1))
    return directory / "patch.npy"


@pytest.mark.parametrize("name", ["imagenet", "inception", "clip"])
def test_normalized_patch_is_restored_by_following_advice(tmp_path, name):
    normalization = NORMALIZATIONS[name]
    path = save_array(tmp_path, (PIXELS - normalization.mean) / normalization.std)
    with pytest.raises(InputError, match=f"--std {name}") as error:
        load_perturbation(path, patch=True)
    for suggestion in re.findall(r"--std ([\w-]+)", str(error.value)):
        assert load_perturbation(path, std=suggestion, patch=True).patch == Patch(32)
    np.testing.assert_allclose(
        load_perturbation(path, std=name, patch=True).delta, PIXELS, atol=1e-6
    )


def test_patch_with_numeric_std_requires_mean(tmp_path):
    path = save_array(tmp_path, (PIXELS - 0.5) / 0.25)
    with pytest.raises(InputError, match=r"--std 0\.5:0\.25"):
        load_perturbation(path, std=0.25, patch=True)
    np.testing.assert_allclose(load_perturbation(path, std="0.5:0.25", patch=True).delta, PIXELS)


def test_patch_before_tanh_is_restored_by_following_advice(tmp_path):
    values = PIXELS * 4.7 - 2.5
    path = save_array(tmp_path, values)
    with pytest.raises(InputError, match="--tanh") as error:
        load_perturbation(path, patch=True)
    assert "--std" not in str(error.value)
    actual = load_perturbation(path, patch=True, tanh=True).delta
    np.testing.assert_allclose(actual, (np.tanh(values) + 1) / 2, atol=1e-6)


@pytest.mark.parametrize("canvas_side", [40, 224])
@pytest.mark.parametrize("form", ["square", "rectangle", "disc", "normalised"])
def test_patch_on_canvas_pastes_only_its_own_pixels(tmp_path, form, canvas_side):
    mask = {"disc": IS_IN_DISC, "rectangle": np.arange(32)[:, None] < 20}.get(form, True)
    mask = np.broadcast_to(mask, (32, 32))
    pixels = PIXELS * 0.8 + 0.1 if form == "disc" else PIXELS
    canvas = np.zeros((canvas_side, canvas_side, 3))
    canvas[5:37, 8:40] = mask[..., None] * (2 * pixels - 1 if form == "normalised" else pixels)
    std = "inception" if form == "normalised" else None
    patch = load_perturbation(save_array(tmp_path, canvas), patch=True, std=std)
    patch.save(tmp_path / "stored.npz")
    attacked = load_perturbation(tmp_path / "stored.npz").apply(np.full((32, 32, 3), 0.5, "f"))
    np.testing.assert_allclose(attacked, np.where(mask[..., None], pixels, 0.5), atol=1e-6)


def test_canvas_without_patch_flag_is_rejected(tmp_path):
    path = save_array(tmp_path, np.pad(PIXELS, [(96, 96), (96, 96), (0, 0)]))
    with pytest.raises(InputError, match="--patch"):
        load_perturbation(path)
    assert load_perturbation(path, std=1).linf == 1


def test_masked_patch_has_gradient_only_inside_mask():
    patch = Patch(32, IS_IN_DISC)
    keys = jax.random.split(jax.random.key(0), 2)
    gradient = jax.grad(lambda delta: patch.put(keys, np.zeros((2, 40, 50, 3)), delta).sum())(
        PIXELS
    )
    np.testing.assert_array_equal(gradient[..., 0], 2 * IS_IN_DISC)
    with pytest.raises(InputError, match="mask must have shape"):
        Patch(16, IS_IN_DISC)


def test_apply_with_bare_patch_names_both_sizes_and_works_with_flag(cli, tmp_path):
    photograph = save_image(tmp_path / "a.png", np.full((230, 300, 3), 128, np.uint8))
    args = ["apply", save_array(tmp_path, PIXELS), photograph, "--out", tmp_path / "out"]
    status, _, error = cli(*args)
    assert status == 2
    assert re.search("32 by 32.*230 by 300.*--patch", error)
    assert re.search(r"\(32, 32, 3\).*\(28, 28, 1\)", cli(*args, "--model", "lenet")[2])
    assert cli(*args, "--patch")[0] == 0
    attacked = np.asarray(uapjax.load_data(tmp_path / "out")[0])
    assert (attacked != 128).sum() == PIXELS.size


def test_patch_on_uint8_images_equals_patch_on_floats():
    images = np.random.default_rng(0).integers(256, size=(2, 40, 40, 3), dtype=np.uint8)
    patch = Perturbation(PIXELS * 0.6, Patch(32, IS_IN_DISC))
    np.testing.assert_array_equal(patch.apply(images), np.rint(255 * patch.apply(images / 255)))


@pytest.mark.parametrize("delta", [PIXELS * 255, np.uint8(PIXELS * 255), PIXELS - 0.5, PIXELS.T])
def test_patch_in_other_units_or_layout_is_rejected(delta):
    with pytest.raises(InputError, match=r"from 0 to 1|size, size, C"):
        Perturbation(delta, Patch(32))
