"""The interface of a threat model, with defaults for a perturbation that is added to the image."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from uapjax.core.pixels import check_units, convert_to_float, convert_to_uint8
from uapjax.errors import InputError
from uapjax.pytree import PyTree

type Shape = tuple[int, ...]

THREAT_CLASSES: dict[str, type["Threat"]] = {}  # every subclass that has been defined, by name


def perturb(images: ArrayLike, delta: ArrayLike, clip: bool = True) -> Array:
    """Add a perturbation to images.

    On a bound of the pixel range the gradient is 1, where `jnp.clip` gives ½. This matters for
    digits, most of whose pixels lie on a bound.

    Args:
        images: floats in [0, 1] or uint8, (..., H, W, C).
        delta: the perturbation, which broadcasts against `images`.
        clip: clip the sum to [0, 1].

    Returns:
        The attacked images as floats, (..., H, W, C).

    Example:
        >>> perturb(jnp.array([0.25, 0.75]), 0.5).tolist()
        [0.75, 1.0]
    """
    images = jnp.asarray(images)
    check_units(images, "`images`")
    attacked = jnp.add(convert_to_float(images) if images.dtype == jnp.uint8 else images, delta)
    if not clip:
        return attacked
    return jnp.where(attacked < 0, 0, jnp.where(attacked > 1, 1, attacked))


def derive_image_keys(key: Array, image_indices: ArrayLike) -> Array:
    """Return one key per image. It depends on the image's index in the data, not on its batch."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, image_indices)


def derive_evaluation_keys(seed: Any, image_indices: ArrayLike) -> tuple[Array, Array]:
    """Return the per-image keys for `Threat.put`, and those for a transform."""
    key = jax.random.key(seed)
    threat_keys = derive_image_keys(jax.random.fold_in(key, 0), image_indices)
    transform_keys = derive_image_keys(jax.random.fold_in(key, 1), image_indices)
    return threat_keys, transform_keys


class Threat(PyTree):
    """The set of allowed perturbations, and how one is put on an image.

    Attacks, evaluation, storage and reports use only these methods. The defaults describe a
    perturbation `delta` that has the image's shape and is added to it. To be evaluated, a subclass
    overrides what differs from that. To be attacked, it also implements `project`, `sample` and
    `pixel_scale`. Every `shape` argument is the (H, W, C) of an image.
    """

    _example = 'uapjax.Ball("linf", 10 / 255)'
    # Overrides of `ProjectedNoise`'s defaults, by the names in `attacks.noise.defaults.Defaults`.
    # A multiple of a perturbation has no meaning for most threats.
    attack_defaults: ClassVar[Mapping[str, Any]] = {"max_amplification": 1.0}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        THREAT_CLASSES[cls.__name__] = cls

    # Shapes

    def check_fits(self, shape: Shape) -> None:
        """Raise `InputError` if the threat is invalid for images of `shape`."""

    def check_delta(self, delta: np.ndarray) -> None:
        """Raise `InputError` if `delta` is not in this threat's units."""

    def validate_delta(self, delta: Any, shape: Shape, name: str) -> None:
        """Raise `InputError` if the argument `name` does not suit `shape`. It may be traced."""
        if np.shape(delta) != self.delta_shape(shape):
            raise InputError(
                f"{name} must have shape {self.delta_shape(shape)}, not {np.shape(delta)}"
            )
        if not isinstance(delta, jax.core.Tracer) and not np.abs(np.asarray(delta)).max() <= 1:
            raise InputError(
                f"{name} reaches {np.abs(np.asarray(delta)).max():g}, but pixels run from 0 to 1"
            )

    def delta_shape(self, shape: Shape) -> Shape:
        """Return the shape of a perturbation for images of `shape`."""
        return shape

    def get_image_shape(self, delta_shape: Shape, preferred_shape: Shape) -> Shape:
        """Return the image shape for a perturbation: `preferred_shape` if any size is possible."""
        return delta_shape

    def resize(self, delta: np.ndarray, shape: Shape) -> tuple[np.ndarray, "Threat"]:
        """Return `delta` and its threat, adapted to images of `shape`."""
        self.check_fits(shape)
        if delta.shape != self.delta_shape(shape):
            raise InputError(f"{self} cannot resize a perturbation of {delta.shape} to {shape}")
        return delta, self

    # Attacks

    def project(self, delta: ArrayLike) -> Array:
        """Return the allowed perturbation that is nearest to `delta`."""
        raise NotImplementedError

    def sample(self, key: Array, shape: Shape) -> Array:
        """Return a random perturbation for images of `shape`."""
        raise NotImplementedError

    def pixel_scale(self, shape: Shape) -> float | Array:
        """Return how far each pixel can move. Step sizes are fractions of it."""
        raise NotImplementedError

    def sample_initial(self, key: Array, shape: Shape, scale: float) -> Array:
        """Return the perturbation that an attack starts from: by default, a random one."""
        return self.sample(key, shape)

    def restrict(self, fraction: float) -> "Threat":
        """Return the threat for `fraction` of a perturbation's values, such as one tile."""
        return self

    def pull_back(
        self, keys: Array, images: Array, delta: Array, gradients: Array, clip: bool, smoothing: Any
    ) -> Array:
        """Return the gradient for `delta`, given `gradients` for the result of `put`."""
        _, pullback = jax.vjp(lambda delta: self.put(keys, images, delta, clip), delta)
        return pullback(gradients)[0]

    # Applying a perturbation

    def put(self, keys: Array, images: Any, delta: Any, clip: bool = True) -> Array:
        """Return (N, H, W, C) float `images` with `delta` applied. `keys` has one key per image."""
        return perturb(images, delta, clip)

    @property
    def is_additive(self) -> bool:
        """Whether `put` is plain addition, which evaluation fuses with the model's forward pass."""
        return type(self).put is Threat.put

    def put_levels(self, keys: Array, images: Any, levels: np.ndarray) -> Array:
        """As `put`, for uint8 `images` and the result of `quantize`."""
        return convert_to_uint8(
            self.put(keys, convert_to_float(images), convert_to_float(levels / 255))
        )

    def apply(self, images: np.ndarray, delta: np.ndarray, seed: int) -> np.ndarray:
        """Apply `delta` to (..., H, W, C) `images`, with the keys that `evaluate` uses for `seed`.

        If `images` is uint8, `delta` is the result of `quantize`.
        """
        self.check_fits(images.shape[-3:])
        batch = images.reshape(-1, *images.shape[-3:])
        keys, _ = derive_evaluation_keys(seed, np.arange(len(batch)))
        put = self.put_levels if images.dtype == np.uint8 else self.put
        return np.asarray(put(keys, batch, delta)).reshape(images.shape)

    def quantize(self, delta: np.ndarray) -> np.ndarray:
        """Return `delta` in grey levels (multiples of 1/255), rounded to int16."""
        return np.rint(delta.astype(np.float64) * 255).astype(np.int16)

    def sample_control(self, delta: np.ndarray, seed: int) -> np.ndarray:
        """Return the random perturbation that `evaluate` compares with `delta`.

        By default it has `delta`'s magnitudes, shuffled and with random signs, and so its norms.
        """
        rng = np.random.default_rng(seed)
        signs = rng.choice(np.array([-1, 1], np.float32), delta.shape)
        return signs * rng.permutation(np.abs(delta).ravel()).reshape(delta.shape)

    # Storage and display

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON that a file stores. Arrays and tuples are restored as lists."""
        values = dataclasses.asdict(self)  # type: ignore[call-overload]
        fields = {name: np.asarray(value).tolist() for name, value in values.items()}
        return {"class": type(self).__name__} | fields

    def get_sweep_settings(self) -> dict[str, Any]:
        """Return the keys of a sweep file that select this threat, if there are any."""
        return {}

    def get_report_columns(self) -> dict[str, Any]:
        """Return the `norm` and `eps` columns of a sweep's report."""
        return self.get_sweep_settings()

    def describe_size(self, linf: float, l2: float) -> str:
        """Return the size of a perturbation that has these norms, as text."""
        return f"linf {linf:.3g} ({255 * linf:.3g}/255), l2 {l2:.3g}"

    def describe_size_briefly(self, linf: float, l2: float) -> str:
        """As `describe_size`, for a caption."""
        return f"linf {linf:.2g}, l2 {l2:.3g}"

    def render(self, delta: np.ndarray) -> np.ndarray:
        """Return `delta` as an image in [0, 1], at full contrast and with zero as mid-grey."""
        return 0.5 + delta / (2 * float(np.abs(delta).max()) or 1)
