import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import uapjax
from tests.helpers import make_random_affine_model, make_random_images
from uapjax import InputError, Perturbation, load_perturbation
from uapjax.run.evaluation import sample_random_control

STD = np.float32([0.229, 0.224, 0.225])
DELTA = np.float32(np.random.default_rng(0).normal(0, 10, (16, 16, 3)).clip(-10, 10) / 255)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("bgr", [False, True])
def test_load_perturbation_in_normalized_units_requires_std(tmp_path, dtype, bgr):
    path = tmp_path / "v.npy"
    normalized = (DELTA / STD).astype(dtype)
    np.save(path, normalized[..., ::-1] if bgr else normalized)
    expected_flags = "--std imagenet --bgr" if bgr else "--std imagenet"
    with pytest.raises(InputError, match=f"10/255.*{expected_flags},"):
        load_perturbation(path)
    for std in ("imagenet", "0.229,0.224,0.225", STD):
        perturbation = load_perturbation(path, std=std, bgr=bgr)
        np.testing.assert_allclose(perturbation.delta, DELTA, atol=4e-5)
        assert np.abs(perturbation.levels).max(axis=(0, 1)).tolist() == [10] * 3


def test_load_perturbation_with_unknown_normalization_requires_std(tmp_path):
    path = tmp_path / "v.npy"
    np.save(path, DELTA / [0.3, 0.2, 0.25])
    with pytest.raises(InputError, match="--std R,G,B"):
        load_perturbation(path)
    assert load_perturbation(path, std=1).linf == pytest.approx(50 / 255)


def test_perturbation_of_rejects_normalized_array():
    with pytest.raises(InputError, match="deviations of imagenet"):
        Perturbation.of(DELTA / STD)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize("max_level", [2, 4, 8, 10, 12, 16])
def test_perturbation_from_half_precision_keeps_grey_levels(tmp_path, dtype, max_level):
    path = tmp_path / "v.safetensors"
    rounded = (DELTA * max_level / 10).astype(dtype)
    safetensors.numpy.save_file({"v": rounded}, path)
    for perturbation in (load_perturbation(path), Perturbation.of(rounded)):
        assert perturbation.levels.max() == max_level
        assert perturbation.linf == pytest.approx(max_level / 255)


def test_load_perturbation_finds_tensor_in_pytorch_file(tmp_path):
    torch = pytest.importorskip("torch")
    tensor = torch.nn.Parameter(torch.tensor(DELTA).permute(2, 0, 1)[None])
    checkpoint = {"epoch": 3, "state_dict": {"module.uap": tensor, "w": torch.eye(3)}}
    for stored in (tensor, checkpoint):
        torch.save(stored, tmp_path / "v.pth")
        np.testing.assert_array_equal(load_perturbation(tmp_path / "v.pth").delta, DELTA)


@given(st.integers(0, 99), st.floats(0.05, 1))
def test_random_control_keeps_magnitudes_and_is_uncorrelated(seed, density):
    delta = DELTA * (np.random.default_rng(seed).random(DELTA.shape) < density)
    control = sample_random_control(Perturbation.from_delta(delta), seed).delta
    np.testing.assert_array_equal(np.sort(np.abs(control), None), np.sort(np.abs(delta), None))
    assert abs(np.vdot(control, delta)) < 0.3 * np.vdot(delta, delta)


SMALL_PERTURBATION = Perturbation(np.full((4, 4, 1), 3 / 255, np.float32), uapjax.Ball("linf", 0.3))


def test_evaluation_text_gives_measured_size_not_radius():
    result = uapjax.evaluate(make_random_affine_model(), make_random_images(5), SMALL_PERTURBATION)
    assert "(3/255), l2 0.0471" in str(result)


def test_apply_rejects_floats_in_0_to_255_units():
    with pytest.raises(InputError, match="divide by 255"):
        SMALL_PERTURBATION.apply(make_random_images(5) * 255)
