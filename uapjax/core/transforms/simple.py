"""Resizing, rotation, blur and brightness. They are differentiable, so need no approximation."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.ndimage import map_coordinates

from uapjax.core.threats import perturb
from uapjax.core.transforms.base import Transform
from uapjax.errors import check_range
from uapjax.pytree import static


def _sample_symmetric(key: Array, max_magnitude: float) -> Array:
    """Return a scalar that is uniform in [-max_magnitude, max_magnitude]."""
    return max_magnitude * jax.random.uniform(key, (), jnp.float32, -1, 1)


class Resize(Transform):
    """Scale each side by a factor and back again, bilinearly and with antialiasing.

    Attributes:
        factor: from 0.01 to 4.

    Example:
        >>> Resize(0.5)(jax.random.key(0), jnp.ones((1, 4, 4, 3))).shape
        (1, 4, 4, 3)
    """

    factor: float = static(default=0.5)

    def __post_init__(self) -> None:
        check_range("the factor of resizing", self.factor, 0.01, 4)

    def one(self, key: Array, image: Array) -> Array:
        scaled_size = [max(round(length * self.factor), 1) for length in image.shape[:2]]
        scaled = jax.image.resize(image, (*scaled_size, image.shape[2]), "bilinear")
        return jax.image.resize(scaled, image.shape, "bilinear")


class Rotate(Transform):
    """Rotate by a uniformly random angle. The corners become black.

    Attributes:
        degrees: the largest angle in either direction, up to 180.

    Example:
        >>> print(Rotate(15.0))
        rotate:15
    """

    degrees: float = 10.0

    def __post_init__(self) -> None:
        check_range("the degrees of rotation", self.degrees, high=180)

    def one(self, key: Array, image: Array) -> Array:
        angle = jnp.deg2rad(_sample_symmetric(key, self.degrees))
        center = (jnp.array(image.shape[:2], jnp.float32) - 1) / 2
        y, x = jnp.indices(image.shape[:2], jnp.float32) - center[:, None, None]
        source_coordinates = [
            center[0] + jnp.cos(angle) * y + jnp.sin(angle) * x,
            center[1] + jnp.cos(angle) * x - jnp.sin(angle) * y,
        ]
        return jax.vmap(
            lambda channel: map_coordinates(channel, source_coordinates, order=1),
            in_axes=2,
            out_axes=2,
        )(image)


class Blur(Transform):
    """Apply a Gaussian blur.

    Attributes:
        sigma: the standard deviation, in pixels.

    Example:
        >>> print(Blur(1.5))
        blur:1.5
    """

    sigma: float = 1.0

    def __post_init__(self) -> None:
        check_range("the blur's sigma", self.sigma)

    def one(self, key: Array, image: Array) -> Array:
        vertical, horizontal = map(self._build_blur_matrix, image.shape[:2])
        return jnp.einsum("ih,hwc,jw->ijc", vertical, image, horizontal, precision="highest")

    def _build_blur_matrix(self, length: int) -> Array:
        """Return the (length, length) matrix that blurs along one axis. Each row sums to 1."""
        positions = jnp.arange(length, dtype=jnp.float32) / jnp.maximum(self.sigma, 1e-3)
        return jax.nn.softmax(-0.5 * jnp.square(positions[:, None] - positions))


class Brightness(Transform):
    """Multiply by a uniformly random factor, and clip.

    Attributes:
        change: the factor is between 1 - change and 1 + change.

    Example:
        >>> print(Brightness(0.3))
        brightness:0.3
    """

    change: float = 0.2

    def __post_init__(self) -> None:
        check_range("the change of brightness", self.change, high=1)

    def one(self, key: Array, image: Array) -> Array:
        return perturb(image, _sample_symmetric(key, self.change) * image)
