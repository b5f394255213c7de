import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import uapjax
from tests.helpers import apply_affine, make_random_images
from uapjax import Ball, Encoder, InputError, ProjectedNoise, craft, evaluate

WEIGHTS = np.float32(np.random.default_rng(0).normal(size=(16, 6)))
HEAD = np.float32(np.random.default_rng(1).normal(size=(6, 3)))
IMAGES = make_random_images(60)
BALL = Ball("linf", 0.1)


def make_encoder():
    return Encoder.from_function(apply_affine, (WEIGHTS, -0.5 * WEIGHTS.sum(0)), (4, 4, 1))


def embed_images(images):
    return (images.reshape(len(images), -1) - 0.5) @ WEIGHTS


def test_projected_noise_on_encoder_reaches_largest_angle_in_ball():
    """From (0.6, 0.8), a ball of radius 0.15 reaches an angle whose sine is 0.15."""
    encoder = Encoder.from_function(apply_affine, (np.eye(2), np.zeros(2)), (1, 2, 1))
    image = np.float32([0.6, 0.8]).reshape(1, 1, 2, 1)
    result = uapjax.fit(jax.random.key(0), encoder, image, ProjectedNoise(Ball("l2", 0.15)))
    assert result.history["loss"][-1] == pytest.approx((1 - 0.15**2) ** 0.5, abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"augment": True, "tile": 2, "trials": 10}])
def test_evaluate_on_encoder_matches_scipy(settings):
    perturbation = craft(make_encoder(), IMAGES[:20], ProjectedNoise(BALL, **settings))
    result = evaluate(make_encoder(), IMAGES[20:], perturbation)
    clean = embed_images(IMAGES[20:])
    clean_distances = cdist(clean, clean, "cosine")
    attacked_distances = cdist(embed_images(IMAGES[20:] + perturbation.delta), clean, "cosine")
    assert result.cosine == pytest.approx(1 - attacked_distances.diagonal().mean(), abs=1e-5)
    self_penalty = 9 * np.eye(40)
    clean_neighbors = (clean_distances + self_penalty).argmin(axis=1)
    attacked_neighbors = (attacked_distances + self_penalty).argmin(axis=1)
    assert result.fooling_rate == np.mean(clean_neighbors != attacked_neighbors)
    assert result.cosine < result.random_cosine
    assert "nearest neighbour" in str(result)


@pytest.mark.parametrize("image_count", [1, 2])
def test_evaluate_on_encoder_rejects_fewer_than_three_images(image_count):
    with pytest.raises(InputError, match="3 images or more"):
        evaluate(make_encoder(), IMAGES[:image_count], np.zeros((4, 4, 1)))


def test_evaluate_on_encoder_ignores_stored_target():
    targeted = uapjax.Perturbation(IMAGES[0] / 10, BALL, {"attack": {"target": 1}})
    assert evaluate(make_encoder(), IMAGES[20:], targeted).target is None


def test_with_head_applies_linear_layer():
    actual = make_encoder().with_head(HEAD, 1)(IMAGES)
    np.testing.assert_allclose(actual, embed_images(IMAGES) @ HEAD + 1, atol=1e-5)


def test_zero_shot_returns_scaled_cosines():
    cosines = 1 - cdist(embed_images(IMAGES), HEAD.T, "cosine")
    np.testing.assert_allclose(make_encoder().zero_shot(HEAD.T)(IMAGES), 100 * cosines, atol=1e-3)


def test_with_head_and_zero_shot_reject_transposed_weights():
    with pytest.raises(InputError, match=r"\(6, classes\), not \(3, 6\)"):
        make_encoder().with_head(HEAD.T)
    with pytest.raises(InputError, match=r"\(classes, 6\), not \(6, 3\)"):
        make_encoder().zero_shot(HEAD)


@pytest.mark.parametrize(
    "run_attack",
    [
        lambda: uapjax.deepfool(make_encoder(), IMAGES[0]),
        lambda: craft(make_encoder(), IMAGES, uapjax.UniversalDeepFool(BALL)),
        lambda: craft(make_encoder(), IMAGES, ProjectedNoise(BALL, target=1)),
    ],
)
def test_attack_that_needs_classes_rejects_encoder(run_attack):
    with pytest.raises(InputError, match="with_head"):
        run_attack()


def test_cli_and_sweep_on_encoder_report_same_cosine(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", images=IMAGES, labels=np.arange(60))
    inputs = {"model": "tests.core.test_encoder:make_encoder", "data": "x.npz"}
    flags = ["--model", inputs["model"], "--data", inputs["data"]]
    status, _, stderr = cli("craft", *flags, "--eps", 0.1, "--out", "run")
    assert status == 0, stderr
    _, stdout, _ = cli("evaluate", "run", *flags)
    uapjax.sweep(inputs | {"held_out": "x.npz", "eps": 0.1}, "grid")
    assert uapjax.report("grid").rows[0]["cosine"] in stdout
