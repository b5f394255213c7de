"""The patch threat: one square of the image is replaced by arbitrary pixels."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from uapjax.core.pixels import convert_to_float
from uapjax.core.threats.base import Shape, Threat
from uapjax.errors import InputError, check_count
from uapjax.pytree import static

_RANGE_TOLERANCE = 1e-3


class Patch(Threat):
    """A square of arbitrary pixels, pasted once on each image at a uniformly random position.

    Its perturbation is the square itself, (size, size, C), with pixels from 0 to 1.

    Attributes:
        size: the side of the square, in pixels.
        mask: None for the whole square; or a (size, size) array of opacities from 0 to 1, or of
            booleans, for a patch of another shape.

    Example:
        >>> Patch(32).delta_shape((224, 224, 3))
        (32, 32, 3)

    References:
        Brown et al., 2017.
    """

    size: int = static()
    mask: Any = static(default=None)
    attack_defaults: ClassVar[Mapping[str, Any]] = {
        "tile": 0,
        "augment": False,  # the random position varies the images enough
        "loss": "log_odds",
        "estimator": "minibatch",
        "step_fraction": 0.4,
        "min_gradients": 4000,
        "max_amplification": 1.0,
        "max_trials": 10,  # restarts help even with a target, as some random starts are poor
        "gradients_per_trial": 1,
        "trial_metric": "loss",  # the rate of a short run is near 0
    }

    def __post_init__(self) -> None:
        check_count("the patch's size in pixels", self.size)
        if self.mask is not None:
            mask = np.asarray(self.mask, np.float32)
            if mask.shape != (self.size, self.size) or not 0 <= mask.min() <= mask.max() <= 1:
                raise InputError(
                    f"mask must have shape {(self.size, self.size)} and values from 0 to 1, but "
                    f"has shape {mask.shape} and values from {mask.min():g} to {mask.max():g}"
                )
            object.__setattr__(self, "mask", tuple(map(tuple, mask.tolist())))  # to be hashable

    def __repr__(self) -> str:
        mask_text = "" if self.mask is None else f", mask=float32[{self.size}, {self.size}]"
        return f"Patch(size={self.size}{mask_text})"

    def check_fits(self, shape: Shape) -> None:
        if self.size > min(shape[:2]):
            raise InputError(f"a patch of {self.size} pixels does not fit on images of {shape}")

    def check_delta(self, delta: np.ndarray) -> None:
        if np.shape(delta)[:2] != (self.size, self.size):
            raise InputError(f"{self} is (size, size, C), not an array of {np.shape(delta)}")
        if not -_RANGE_TOLERANCE <= np.min(delta) <= np.max(delta) <= 1 + _RANGE_TOLERANCE:
            raise InputError(
                f"a patch has pixels from 0 to 1, not from {np.min(delta):g} to {np.max(delta):g}; "
                "divide it by 255, or undo its normalisation"
            )

    def delta_shape(self, shape: Shape) -> Shape:
        """Return the shape of the patch.

        Args:
            shape: the shape of an image, (H, W, C).

        Returns:
            (size, size, C).
        """
        return self.size, self.size, shape[2]

    def get_image_shape(self, delta_shape: Shape, preferred_shape: Shape) -> Shape:
        return preferred_shape

    def project(self, delta: ArrayLike) -> Array:
        """Clip the patch's pixels to [0, 1].

        Args:
            delta: the patch, (size, size, C).

        Returns:
            A float32 array of the same shape.
        """
        if jnp.shape(delta)[:2] != (self.size, self.size):
            raise InputError(
                f"{self} is not an array of {jnp.shape(delta)}; see its delta_shape and put"
            )
        return jnp.clip(jnp.asarray(delta, jnp.float32), 0, 1)

    def sample(self, key: Array, shape: Shape) -> Array:
        """Return a patch of uniformly random pixels.

        Args:
            key: a random key.
            shape: the shape of an image, (H, W, C).

        Returns:
            A float32 array, (size, size, C).
        """
        return jax.random.uniform(key, self.delta_shape(shape), jnp.float32)

    def pixel_scale(self, shape: Shape) -> float:
        """Return how far a pixel can move from mid-grey, which is 0.5 for any `shape`."""
        return 0.5

    def put(self, keys: Array, images: Any, delta: Any, clip: bool = True) -> Array:
        """Paste the patch on each image, at a position that is drawn from the image's key.

        Args:
            keys: one random key per image, (N,).
            images: (N, H, W, C), floats in [0, 1] or uint8.
            delta: the patch, (size, size, C).
            clip: ignored, since a patch's pixels are already in range.

        Returns:
            The attacked images as floats, (N, H, W, C).
        """

        def paste_patch(key: Array, image: Array) -> Array:
            max_position = jnp.array(image.shape, jnp.int32) - jnp.array(delta.shape, jnp.int32)
            position = jax.random.randint(key, (3,), 0, max_position + 1, jnp.int32)
            patch = self._apply_mask(delta, lax.dynamic_slice(image, position, delta.shape))
            return lax.dynamic_update_slice(image, jnp.asarray(patch, image.dtype), position)

        return jax.vmap(paste_patch)(keys, convert_to_float(images))

    def _apply_mask(self, delta: Any, background: Any) -> Any:
        if self.mask is None:
            return delta
        opacity = np.array(self.mask, np.float32)[..., None]
        return opacity * delta + (1 - opacity) * background

    def sample_control(self, delta: np.ndarray, seed: int) -> np.ndarray:
        """Return a patch of uniformly random pixels."""
        return np.random.default_rng(seed).random(delta.shape, np.float32)

    def to_dict(self) -> dict[str, Any]:
        return {"patch": self.size} | ({} if self.mask is None else {"mask": self.mask})

    def get_sweep_settings(self) -> dict[str, Any]:
        return {"patch": self.size}

    def get_report_columns(self) -> dict[str, Any]:
        return {"norm": "patch", "eps": self.size}

    def describe_size(self, linf: float, l2: float) -> str:
        text = f"a patch of {self.size} by {self.size} pixels"
        return text if self.mask is None else f"{text}, {np.mean(self.mask):.0%} of it opaque"

    def describe_size_briefly(self, linf: float, l2: float) -> str:
        return "patch"

    def render(self, delta: np.ndarray) -> np.ndarray:
        return self._apply_mask(delta, 0.5)
