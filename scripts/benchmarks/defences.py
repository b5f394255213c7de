"""Defences that only mask a model's gradient. Each maps a classifier to a defended one."""

import io
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

import uapjax


def wrap_model(model: Any, function: Callable[..., Any]) -> Any:
    """Return the classifier `function(network, images)`."""

    def apply(params: Any, images: Any) -> Any:
        return function(lambda x: model.apply(params, x), images)

    return uapjax.Classifier.from_function(apply, model.params, model.input_shape)


def quantize(model: Any) -> Any:
    return wrap_model(model, lambda network, x: network(jnp.round(x * 63) / 63))


def add_oscillation(model: Any) -> Any:
    return wrap_model(
        model, lambda network, x: network(jnp.round(x * 255) / 255 + 0.01 * jnp.sin(2000 * x))
    )


def scramble_gradient(model: Any) -> Any:
    scramble = jax.custom_vjp(lambda x: x)
    scramble.defvjp(lambda x: (x, None), lambda _, gradient: (-gradient[:, ::-1],))
    return wrap_model(model, lambda network, x: network(scramble(x)))


def saturate(model: Any) -> Any:
    return wrap_model(
        model, lambda network, x: jnp.log(jax.nn.softmax(1e4 * network(x)).clip(1e-6))
    )


def compress(model: Any) -> Any:
    """Pillow's JPEG at quality 90, which JAX cannot differentiate."""

    def compress_image(image: Any) -> Any:
        file = io.BytesIO()
        pixels = np.uint8(np.rint(np.clip(image, 0, 1) * 255))
        Image.fromarray(pixels.squeeze()).save(file, "JPEG", quality=90, subsampling=0)
        return np.asarray(Image.open(file), np.float32).reshape(image.shape) / 255

    def compress_images(images: Any) -> Any:
        rows = np.asarray(images).reshape(-1, *model.input_shape)
        return np.stack([compress_image(row) for row in rows]).reshape(images.shape)

    return wrap_model(
        model,
        lambda network, x: network(
            jax.pure_callback(compress_images, x, x, vmap_method="expand_dims")
        ),
    )


def add_noise(model: Any) -> Any:
    def apply(params: Any, key: Any, images: Any) -> Any:
        return model.apply(params, images + 0.02 * jax.random.normal(key, images.shape))

    return uapjax.RandomizedClassifier.from_function(apply, model.params, model.input_shape)


DEFENCES = {
    "none": lambda model: model,
    "quantisation": quantize,
    "high-frequency noise": add_oscillation,
    "wrong gradient": scramble_gradient,
    "saturation": saturate,
    "JPEG": compress,
    "input noise": add_noise,
}
