"""A user's transform gives a right result, or an error whose advice works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from uapjax.transforms import Transform

import uapjax
from tests.helpers import make_random_affine_model, make_random_images, make_two_class_model
from uapjax import Ball, InputError, ProjectedNoise, evaluate, with_surrogate_gradient

MODEL = make_random_affine_model()
IMAGES = np.uint8(make_random_images(60) * 255)
DELTA = np.float32(np.random.default_rng(1).choice([-20, 20], (4, 4, 1)) / 255)


def round_to_uint8(key, images):
    return jnp.rint(images * 255).astype(jnp.uint8)


def copy_with_pillow(key, images):
    image = Image.fromarray(np.uint8(np.rint(images[0, ..., 0] * 255)))
    return np.asarray(image)[None, ..., None]


class RealUint8(Transform):
    def real(self, keys, images):
        return np.uint8(np.rint(np.asarray(images) * 255))


@pytest.mark.parametrize(
    "through", [round_to_uint8, copy_with_pillow, RealUint8(), [copy_with_pillow, "resize:1"]]
)
def test_evaluate_scales_uint8_output(through):
    expected = evaluate(MODEL, IMAGES, DELTA, controls=False)
    actual = evaluate(MODEL, IMAGES, DELTA, through=through, controls=False)
    np.testing.assert_array_equal(
        [actual.clean, actual.attacked], [expected.clean, expected.attacked]
    )


def add_rare_noise(key, images):
    rng = np.random.default_rng()
    return images + (rng.random() < 0.3) * rng.random()


@pytest.mark.parametrize(
    ("through", "message"),
    [
        (lambda key, images: images[:, :1], "input size"),
        (lambda key, images: np.asarray(images).mean(1, keepdims=True), "input size"),
        (lambda key, images: np.asarray(images)[0], "input size"),
        (lambda key, images: images * 255, "divide by 255"),
        (lambda key, images: (images * 255).astype(jnp.int32), "divide by 255"),
        (lambda key, images: images + np.random.normal(0, 0.1, images.shape), "from its key"),
        (lambda key, images: np.asarray(images) + np.random.random() / 10, "from its key"),
        (["jpeg", add_rare_noise], "from its key"),
    ],
)
def test_evaluate_rejects_invalid_transform(through, message):
    with pytest.raises(InputError, match=message):
        evaluate(MODEL, IMAGES, DELTA, through=through)


def test_numpy_noise_from_key_gives_zero_rate_for_zero_perturbation():
    def add_noise(key, images):
        rng = np.random.default_rng(np.array(jax.random.key_data(key)))
        return images + rng.normal(0, 0.2, images.shape)

    result = evaluate(MODEL, IMAGES, 0 * DELTA, through=add_noise, controls=False)
    assert result.fooling_rate == 0
    assert (result.clean != MODEL(IMAGES).argmax(1)).any()


def quantize(key, images):
    return jnp.round(images * 64) / 64


def run_attack(run, through):
    images = np.full((4, 1, 2, 1), 0.5, np.float32)
    attack = ProjectedNoise(Ball("linf", 0.25), gradients=16, through=through)
    if run is uapjax.craft:
        return run(make_two_class_model(), images, attack).delta
    return jax.jit(lambda key: run(key, make_two_class_model(), images, attack).delta)(
        jax.random.key(0)
    )


@pytest.mark.parametrize("run", [uapjax.craft, uapjax.fit])
def test_attack_rejects_zero_gradient_and_accepts_surrogate(run):
    for through in (quantize, ["brightness", round_to_uint8]):
        with pytest.raises(InputError, match=r"is zero.*with_surrogate_gradient"):
            run_attack(run, through)
    np.testing.assert_allclose(run_attack(run, with_surrogate_gradient(quantize)), 0.25)


def test_attack_rejects_numpy_function_and_accepts_it_as_real_operation():
    with pytest.raises(InputError, match="cannot differentiate"):
        run_attack(uapjax.craft, copy_with_pillow)

    class Approximated(RealUint8):
        def one(self, key, image):
            return image

    np.testing.assert_allclose(run_attack(uapjax.craft, Approximated()), 0.25)


def test_surrogate_gradient_has_value_of_function_and_derivative_of_surrogate():
    function = with_surrogate_gradient(jnp.floor, jnp.sin)
    value, derivative = jax.value_and_grad(function)(2.5)
    assert (value, derivative) == (2, pytest.approx(np.cos(2.5)))
