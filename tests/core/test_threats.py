import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import uapjax
from tests.helpers import make_random_affine_model, make_random_images
from uapjax import Ball, InputError, Perturbation, perturb
from uapjax.core.threats import Threat
from uapjax.core.threats.base import THREAT_CLASSES

NORMS = ["linf", "l2", "l1"]


@pytest.mark.parametrize(
    ("norm", "radius", "point", "expected"),
    [
        ("l2", 1, (3, 4), (0.6, 0.8)),
        ("l2", 1, (0.3, 0.4), (0.3, 0.4)),
        ("l2", 1, (0, 0), (0, 0)),
        ("l1", 2, (3, 1), (2, 0)),
        ("linf", 0.5, (3, -0.2), (0.5, -0.2)),
        *((norm, 0, point, (0, 0)) for norm in NORMS for point in ((0, 0), (1, 2))),
    ],
)
def test_ball_project_matches_known_values(norm, radius, point, expected):
    np.testing.assert_allclose(Ball(norm, radius).project(np.float32(point)), expected, atol=1e-6)


@given(st.sampled_from(NORMS), st.floats(0.01, 1), st.integers(0, 1000))
def test_ball_project_returns_nearest_point(norm, radius, seed):
    ball = Ball(norm, radius)
    point = np.random.default_rng(seed).normal(size=12)
    projection = ball.project(point)
    surface_point = ball.sample(jax.random.key(seed), (12,))
    assert ball.measure(projection) <= radius * (1 + 1e-5)
    assert ball.measure(surface_point) == pytest.approx(radius, rel=1e-5)
    assert np.dot(point - projection, surface_point - projection) <= 1e-4


def test_ball_rejects_radius_in_0_to_255_units():
    with pytest.raises(InputError, match="10/255"):
        Ball("linf", 10)
    with pytest.raises(InputError, match="2000/255"):
        Ball("l2", 2000).check_fits((224, 224, 3))
    Ball("l2", 7.84).check_fits((224, 224, 3))


@pytest.mark.parametrize("arguments", [("l3", 1), ("l2", -1), ("l2", float("nan")), ("l2", "1")])
def test_ball_rejects_invalid_norm_or_radius(arguments):
    with pytest.raises(InputError):
        Ball(*arguments)


def test_ball_accepts_traced_radius():
    radii = np.float32([0.1, 0.2])
    maxima = jax.vmap(lambda radius: Ball("linf", radius).project(np.ones(2)).max())(radii)
    np.testing.assert_allclose(maxima, [0.1, 0.2])


def test_perturb_gradient_on_pixel_bound_is_one():
    gradient = jax.grad(lambda v: perturb(np.float32([0, 1, 1]), v).sum())(np.float32([0, 0, 0.1]))
    np.testing.assert_array_equal(gradient, [1, 1, 0])


class Banner(Threat):
    """A user's threat, which replaces the top rows of the image."""

    height: int = uapjax.static()

    def delta_shape(self, shape):
        return self.height, *shape[1:]

    def get_image_shape(self, delta_shape, preferred_shape):
        return preferred_shape

    def put(self, keys, images, delta, clip=True):
        return jax.numpy.asarray(images).at[:, : self.height].set(delta)

    def sample_control(self, delta, seed):
        return np.random.default_rng(seed).random(delta.shape, np.float32)

    def describe_size(self, linf, l2):
        return f"{self.height} rows"


class Additive(Threat):
    """A user's threat that keeps every default."""


BANNER = Perturbation(np.float32([0, 1, 1, 0, 1, 0, 0, 1]).reshape(2, 4, 1), Banner(2))


def test_evaluate_with_user_threat_calls_its_methods():
    classifier = make_random_affine_model()
    images = make_random_images(40)
    clean_labels = classifier(images).argmax(axis=1)

    def predict_with_banner(delta):
        attacked = images.copy()
        attacked[:, :2] = delta
        return classifier(attacked).argmax(axis=1)

    result = uapjax.evaluate(classifier, images, BANNER, seed=3)
    np.testing.assert_array_equal(result.attacked, predict_with_banner(BANNER.delta))
    control_labels = predict_with_banner(Banner(2).sample_control(BANNER.delta, 3))
    assert result.random_fooling_rate == pytest.approx(np.mean(control_labels != clean_labels))
    assert result.rounded_fooling_rate > 0
    assert "2 rows" in str(result)


def test_evaluate_with_default_user_threat_matches_ball():
    delta = np.float32(np.sign(make_random_images(1, seed=1)[0] - 0.5) * 20 / 255)
    arguments = (make_random_affine_model(), make_random_images(40))
    expected = uapjax.evaluate(*arguments, Perturbation(delta, Ball("linf", 20 / 255)))
    assert uapjax.evaluate(*arguments, Perturbation(delta, Additive())) == expected


def test_evaluate_with_user_threat_rejects_other_input_size():
    with pytest.raises(InputError, match="cannot resize"):
        uapjax.evaluate(
            make_random_affine_model(0, (6, 6, 1)), make_random_images(2, (6, 6, 1)), BANNER
        )


def test_apply_with_user_threat_keeps_uint8():
    attacked = BANNER.apply(np.full((3, 4, 1), 7, np.uint8))
    assert attacked.dtype == np.uint8
    assert attacked[..., 0].tolist() == [[0, 255, 255, 0], [255, 0, 0, 255], [7, 7, 7, 7]]


def test_load_perturbation_restores_user_threat_only_if_defined(tmp_path, monkeypatch):
    BANNER.save(tmp_path / "banner.npz")
    assert uapjax.load_perturbation(tmp_path / "banner.npz").ball == Banner(2)
    monkeypatch.delitem(THREAT_CLASSES, "Banner")
    with pytest.raises(InputError, match=r"import it first.*'Banner'"):
        uapjax.load_perturbation(tmp_path / "banner.npz")


def test_perturb_scales_uint8_images_and_rejects_floats_up_to_255():
    images = np.uint8([0, 51, 255])
    np.testing.assert_allclose(perturb(images, 0.1), [0.1, 0.3, 1], rtol=1e-6)
    np.testing.assert_allclose(jax.jit(perturb)(images, 0), images / 255)
    with pytest.raises(InputError, match="divide by 255"):
        perturb(np.float32(images), 0)
