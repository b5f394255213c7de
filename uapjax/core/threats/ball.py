"""The norm-bounded threat: every pixel may change, but the perturbation's norm is limited."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from uapjax.core.threats.base import Shape, Threat, perturb
from uapjax.errors import InputError, check_choice, check_range
from uapjax.pytree import static

ORDERS = {"linf": math.inf, "l2": 2, "l1": 1}
_LEVEL_TOLERANCE = 1e-4  # in grey levels: a float32 radius of 10/255 must allow level 10


class Ball(Threat):
    """All perturbations v with ‖v‖ ≤ radius, in units where pixels run from 0 to 1.

    Attributes:
        norm: "linf", "l2" or "l1".
        radius: the bound on the norm, such as 10 / 255.

    Example:
        >>> Ball("l2", 1.0).project(jnp.array([3.0, 4.0]))
        Array([0.6, 0.8], dtype=float32)
    """

    norm: str = static()
    radius: float | Array
    attack_defaults: ClassVar[Mapping[str, Any]] = {}

    def __post_init__(self) -> None:
        check_choice("norm", self.norm, ORDERS)
        check_range("the radius", self.radius)
        if isinstance(self.radius, numbers.Real):
            object.__setattr__(self, "radius", float(self.radius))
            if self.norm == "linf":  # the only norm whose limit does not depend on the shape
                self.check_fits((1, 1, 1))

    def check_fits(self, shape: Shape) -> None:
        """Raise `InputError` if the radius exceeds the pixel range, as one in 0-255 units does."""
        if isinstance(self.radius, jax.core.Tracer):
            return
        radius = float(self.radius)
        if radius > self._compute_norm_of_ones(shape):
            raise InputError(
                f"an {self.norm} radius of {radius:g} is more than the whole range of the pixels, "
                f"which run from 0 to 1; did you mean {radius:g}/255?"
            )

    def measure(self, delta: ArrayLike) -> Array:
        """Return the norm of one perturbation.

        Args:
            delta: an array of any shape.

        Returns:
            A scalar.
        """
        return jnp.linalg.norm(jnp.ravel(delta), ORDERS[self.norm])

    def project(self, delta: ArrayLike) -> Array:
        """Return the point of the ball that is nearest to `delta`.

        Args:
            delta: an array of any shape.

        Returns:
            A float32 array of the same shape.
        """
        delta = jnp.asarray(delta, jnp.float32)
        radius = jnp.float32(self.radius)
        if self.norm == "linf":
            return jnp.clip(delta, -radius, radius)
        if self.norm == "l1":  # the rescaling below corrects the rounding error of this projection
            positive_radius = jnp.maximum(radius, jnp.finfo(jnp.float32).tiny)
            delta = optax.projections.projection_l1_ball(delta, positive_radius).astype(jnp.float32)
        is_zero = ~jnp.any(delta)  # where the norm has no derivative
        delta_norm = self.measure(jnp.where(is_zero, 1, delta))
        is_inside = is_zero | (delta_norm <= radius)
        return jnp.where(is_inside, 1, radius / jnp.where(is_inside, 1, delta_norm)) * delta

    def sample(self, key: Array, shape: Shape) -> Array:
        """Return a random point of the surface: random signs for L∞, uniform for L2 and L1.

        Args:
            key: a random key.
            shape: the shape of an image, (H, W, C).

        Returns:
            A float32 array of that shape.
        """
        if self.norm == "linf":
            is_positive = jax.random.bernoulli(key, jnp.float32(0.5), shape)
            return jnp.where(is_positive, 1, -1) * jnp.float32(self.radius)
        distribution = jax.random.normal if self.norm == "l2" else jax.random.laplace
        direction = distribution(key, shape, jnp.float32)
        return direction * (self.radius / self.measure(direction))

    def pixel_scale(self, shape: Shape) -> float | Array:
        """Return how far each pixel moves when the radius is spread evenly over the image.

        Args:
            shape: the shape of an image, (H, W, C).

        Returns:
            A scalar.
        """
        return self.radius / self._compute_norm_of_ones(shape)

    def sample_initial(self, key: Array, shape: Shape, scale: float) -> Array:
        """Return random noise at `scale` times the radius."""
        return scale * self.sample(key, shape) if scale else jnp.zeros(shape, jnp.float32)

    def restrict(self, fraction: float) -> "Ball":
        return Ball(self.norm, self.radius * fraction ** (1 / ORDERS[self.norm]))

    def pull_back(
        self, keys: Array, images: Array, delta: Array, gradients: Array, clip: bool, smoothing: Any
    ) -> Array:
        """Return the gradient for `delta`, given `gradients` for the result of `put`.

        The clip's true slope is 0 on a black pixel once v < 0, so v could never turn positive.
        Unless `smoothing` is None, the slope is averaged over that fraction of the ball.
        """
        slope: Array | float
        if not clip:
            slope = 1.0
        elif smoothing is None:
            slope = perturb(images, delta) == images + delta
        else:
            half_width = jnp.maximum(smoothing * self.pixel_scale(delta.shape), 1e-4)
            center = images + delta * (1 - smoothing if self.norm == "linf" else 1)
            slope = (perturb(center, half_width) - perturb(center, -half_width)) / (2 * half_width)
        return (gradients * slope).sum(axis=0)

    def apply(self, images: np.ndarray, delta: np.ndarray, seed: int) -> np.ndarray:
        """Add and clip in NumPy, which needs no compilation and no device memory."""
        if images.dtype == np.uint8:
            return np.clip(images + delta, 0, 255).astype(np.uint8)
        return np.clip(images + delta, 0, 1)

    def quantize(self, delta: np.ndarray) -> np.ndarray:
        """Return the int16 grey levels that are nearest to `delta` and inside the ball."""
        exact = delta.astype(np.float64) * 255
        rounded = np.rint(exact)
        radius = float(self.radius) * 255 + _LEVEL_TOLERANCE
        if self.norm == "linf":
            return np.clip(rounded, -int(radius), int(radius)).astype(np.int16)
        # Truncate towards zero. Then round instead, largest error first, until the norm is used up.
        power = ORDERS[self.norm]
        levels = np.trunc(exact)
        indices = np.argsort(-np.abs(exact - levels), axis=None, kind="stable")
        costs = (np.abs(rounded) ** power - np.abs(levels) ** power).ravel()[indices]
        indices = indices[costs.cumsum() <= radius**power - (np.abs(levels) ** power).sum()]
        levels.flat[indices] = rounded.flat[indices]
        return levels.astype(np.int16)

    def resize(self, delta: np.ndarray, shape: Shape) -> tuple[np.ndarray, "Ball"]:
        """Resample `delta` by nearest neighbour, and scale the radius to keep `pixel_scale`."""
        row_indices = _compute_nearest_indices(delta.shape[0], shape[0])
        column_indices = _compute_nearest_indices(delta.shape[1], shape[1])
        radius = self.pixel_scale(delta.shape) / Ball(self.norm, 1).pixel_scale(shape)
        ball = Ball(self.norm, float(radius))
        return np.asarray(ball.project(delta[row_indices][:, column_indices])), ball

    def to_dict(self) -> dict[str, Any]:
        return {"norm": self.norm, "radius": float(self.radius)}

    def get_sweep_settings(self) -> dict[str, Any]:
        return {"norm": self.norm, "eps": float(self.radius)}

    def _compute_norm_of_ones(self, shape: Shape) -> float:
        return math.prod(shape) ** (1 / ORDERS[self.norm])


def _compute_nearest_indices(old_length: int, new_length: int) -> np.ndarray:
    """Return the index of the old pixel that contains the centre of each new pixel."""
    return (2 * np.arange(new_length) + 1) * old_length // (2 * new_length)
