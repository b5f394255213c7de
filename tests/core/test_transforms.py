"""Compare the transforms with Pillow and SciPy."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from uapjax import InputError
from uapjax.core.transforms import Blur, Brightness, Chain, Jpeg, Resize, Rotate, parse

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 2)


def make_smooth_images(shape):
    noise = np.random.default_rng(0).normal(size=(2, *shape))
    images = ndimage.gaussian_filter(noise, (0, 1.2, 1.2, 1))
    return np.uint8(np.clip(128 + 50 * images / images.std(), 0, 255))


@pytest.mark.parametrize(("shape", "quality"), [((32, 48, 3), 75), ((29, 27, 1), 30)])
def test_jpeg_real_equals_pillow_and_call_approximates_it(shape, quality):
    images = make_smooth_images(shape)
    jpeg = Jpeg(quality)
    buffer = io.BytesIO()
    Image.fromarray(images[1].squeeze()).save(buffer, "JPEG", quality=quality)
    real = np.asarray(jpeg.real(KEYS, images / np.float32(255)))
    np.testing.assert_array_equal(np.rint(255 * real[1]).squeeze(), Image.open(buffer))
    assert np.abs(jpeg(KEY, images) - real).mean() < 0.3 * np.abs(images / 255 - real).mean()


def test_resize_matches_pillow():
    image = np.float32(make_smooth_images((20, 28, 1))[0] / 255)
    halved = Image.fromarray(image[..., 0]).resize((14, 10), Image.Resampling.BILINEAR)
    expected = halved.resize((28, 20), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(Resize(0.5)(KEY, image[None])[0, ..., 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("transform", "reference"),
    [
        (Blur(1.5), lambda image, _: ndimage.gaussian_filter(image, (1.5, 1.5, 0))),
        (Blur(0.0), lambda image, _: image),
        (Rotate(40.0), lambda image, u: ndimage.rotate(image, 40 * u, reshape=False, order=1)),
        (Brightness(0.5), lambda image, u: np.clip(image * (1 + 0.5 * u), 0, 1)),
    ],
)
def test_transform_matches_reference_away_from_border(transform, reference):
    image = np.float32(make_smooth_images((24, 24, 3))[0] / 255)
    expected = reference(image, float(jax.random.uniform(KEY, (), jnp.float32, -1, 1)))
    interior = np.s_[7:-7, 7:-7]
    np.testing.assert_allclose(transform.one(KEY, image)[interior], expected[interior], atol=1e-4)


def make_inverting_chain():
    return Chain([Rotate(20.0), lambda key, x: 1 - x, "brightness:0.3+blur"])


def test_chain_real_and_each_use_same_random_draws():
    images = np.float32(make_smooth_images((16, 16, 3)) / 255)
    chain = make_inverting_chain()
    np.testing.assert_allclose(chain.real(KEYS, images), chain.each(KEYS, images), atol=1e-5)


def test_chain_with_jpeg_is_differentiable():
    images = np.float32(make_smooth_images((16, 16, 3)) / 255)
    chain = Chain([make_inverting_chain(), Resize(0.7), Jpeg(75)])
    gradient = jax.grad(lambda x: chain(KEY, x).mean())(images)
    assert -1.3 < gradient.sum() < -0.5


def test_parse_accepts_aliases_whitespace_and_defaults():
    assert parse(" JPG:60 ") == Jpeg(60)
    assert str(parse("blur:2, resize")) == "blur:2+resize:0.5"


def test_parse_keeps_separators_inside_file_path():
    loaded_names = []

    def load_function(name):
        loaded_names.append(name)
        return print

    parse(r"blur:0.5+my c++/a,b.py:flip+jpeg:75", load_function)
    assert loaded_names == ["my c++/a,b.py:flip"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("jpeg:0.75", "as in jpeg:75"),
        ("jpeg:101", "from 1 to 100"),
        ("resize:112", "factor"),
        ("blurr:1", "did you mean 'blur'"),
        ("blur:nan", "finite"),
        ("", "unknown transform"),
    ],
)
def test_parse_rejects_invalid_text(text, message):
    with pytest.raises(InputError, match=message):
        parse(text)
