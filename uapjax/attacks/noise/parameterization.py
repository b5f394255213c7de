"""The map from the parameters that an optimiser updates to a perturbation."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from uapjax.core.threats import Threat
from uapjax.errors import InputError
from uapjax.pytree import PyTree


class Parameterization(PyTree):
    """Subclass this, with `encode` and `decode`, and pass it as `ProjectedNoise`'s `tile`.

    Example:
        >>> class Grey(Parameterization):
        ...     def encode(self, delta):
        ...         return delta.mean(axis=2, keepdims=True)
        ...
        ...     def decode(self, params, shape):
        ...         return jnp.broadcast_to(params, shape)
        >>> Grey().decode(Grey().encode(jnp.ones((8, 8, 3))), (8, 8, 3)).shape
        (8, 8, 3)
    """

    def encode(self, delta: Array) -> Any:
        """Return the parameters, a real or complex pytree, that decode to about `delta`."""
        raise InputError(f"{type(self).__name__} must define encode(delta)")

    def decode(self, params: Any, shape: tuple[int, ...]) -> Array:
        """Return the perturbation, an array of `shape`. It must be differentiable."""
        raise InputError(f"{type(self).__name__} must define decode(params, shape)")

    def project(self, params: Any, ball: Threat, shape: tuple[int, ...]) -> Any:
        """Return parameters whose perturbation is in `ball`, or near it. It follows every step."""
        return self.encode(ball.project(self.decode(params, shape)))

    def pull_back(self, params: Any, gradient: Array) -> Any:
        """Return the gradient for `params`, given the `gradient` for their perturbation."""
        _, pullback = jax.vjp(lambda params: self.decode(params, gradient.shape), params)
        # For complex parameters, the direction of steepest ascent is the conjugate of JAX's.
        return jax.tree.map(jnp.conj, pullback(gradient)[0])
