"""The base class of transforms, and the adapter for a user's function."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from uapjax.core.pixels import convert_to_float
from uapjax.errors import InputError
from uapjax.pytree import PyTree, static


class Transform(PyTree):
    """A differentiable function `transform(key, images)` that keeps the shape (N, H, W, C).

    A subclass implements `one`. If that only approximates the real operation, the subclass also
    overrides `real`, which evaluation uses.

    Example:
        >>> class Invert(Transform):
        ...     def one(self, key, image):
        ...         return 1 - image
        >>> Invert()(jax.random.key(0), jnp.zeros((1, 1, 2, 1))).ravel().tolist()
        [1.0, 1.0]
    """

    def one(self, key: Array, image: Array) -> Array:
        """Transform one (H, W, C) image of floats."""
        raise NotImplementedError

    def __call__(self, key: Array, images: Any) -> Array:
        return self.each(jax.random.split(key, len(images)), images)

    @jax.jit
    def each(self, keys: Array, images: Any) -> Array:
        """Transform (N, H, W, C) `images`, given one key per image."""
        return self._validate_outputs(jax.vmap(self.one)(keys, convert_to_float(images)), images)

    def real(self, keys: Array, images: Any) -> Any:
        """As `each`, for evaluation. It is not traced, so it may call any library."""
        return self.each(keys, images)

    def apply_real(self, keys: Array, images: Any) -> Array:
        """Return the result of `real` as floats, after checking its shape and dtype."""
        return self._validate_outputs(self.real(keys, images), images)

    def apply_eagerly(self, keys: Array, images: Any) -> Array:
        """As `each`, but without tracing `one`."""
        outputs = np.stack(list(map(self.one, keys, convert_to_float(images))))
        return self._validate_outputs(outputs, images)

    def _validate_outputs(self, outputs: Any, images: Any) -> Array:
        """Return `outputs` as float32. uint8 pixels are scaled to [0, 1]."""
        outputs = jnp.asarray(outputs)
        if outputs.shape != images.shape:
            raise InputError(
                f"the transform {self} turns images of shape {images.shape} into "
                f"{outputs.shape}; it must return the model's input size"
            )
        return convert_to_float(outputs)

    def __str__(self) -> str:
        """Return the text that `parse` accepts, such as "jpeg:75"."""
        values = [getattr(self, field.name) for field in dataclasses.fields(self)]  # type: ignore[arg-type]
        tokens = [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
        return ":".join([type(self).__name__.lower(), *tokens])


class Function(Transform):
    """A user's `function(key, images)`, which is called on batches of one image."""

    function: Callable[[Array, Array], Array] = static()

    def one(self, key: Array, image: Array) -> Array:
        return self.function(key, image[None])[0]

    def real(self, keys: Array, images: Any) -> Any:
        """Fall back to eager calls if the function cannot be traced, as when it uses NumPy."""
        try:
            return self.each(keys, images)
        except Exception:  # each library raises its own error for a tracer
            return self.apply_eagerly(keys, images)

    def __str__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)
