"""Backward-pass differentiable approximation (BPDA) of a function that has no useful gradient."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array, lax

from uapjax.core.pixels import convert_to_float


def with_surrogate_gradient(
    function: Callable[..., Array], surrogate: Callable[..., Array] | None = None
) -> Callable[..., Array]:
    """Return a function with the values of `function` and the derivatives of `surrogate`.

    Args:
        function: a JAX function whose last argument is the images, such as `function(images)` or
            a transform's `function(key, images)`.
        surrogate: a differentiable approximation with the same arguments. None stands for the
            identity on the images, which gives the straight-through gradient.

    Returns:
        A function with the same arguments.

    Example:
        >>> import jax
        >>> value, gradient = jax.value_and_grad(with_surrogate_gradient(jax.numpy.round))(0.7)
        >>> float(value), float(gradient)
        (1.0, 1.0)

    References:
        Athalye, Carlini and Wagner, "Obfuscated gradients give a false sense of security",
        ICML 2018.
    """

    @functools.wraps(function)
    def call_with_surrogate(*args: Any) -> Array:
        approximation = args[-1] if surrogate is None else surrogate(*args)
        value = convert_to_float(function(*lax.stop_gradient(args)))
        return lax.stop_gradient(value) + (approximation - lax.stop_gradient(approximation))

    return call_with_surrogate
