"""A classifier whose outputs are random, such as one that adds noise to its input."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from uapjax.core.classifier import Classifier

_HASH_LEVELS = 255 * 256  # a pixel is rounded to these, so that its last bits do not matter


@dataclasses.dataclass(frozen=True)
class _KeyedApply:
    """Calls `function` on each image, with a key from the draw's index and the image's pixels."""

    function: Callable[[Any, Array, Array], Array]

    def __call__(self, params: tuple[Any, Array], images: Array) -> Array:
        weights, draw_index = params
        factors = np.random.default_rng(0).integers(2**32, size=images.shape[1:], dtype=np.uint32)

        def run_image(image: Array) -> Array:
            levels = jnp.round(jax.lax.stop_gradient(image) * _HASH_LEVELS).astype(jnp.int32)
            digest = (levels.astype(jnp.uint32) * factors).sum(dtype=jnp.uint32)
            key = jax.random.fold_in(jax.random.key(draw_index), digest)
            return self.function(weights, key, image[None])[0]

        return jax.vmap(run_image)(images)


class RandomizedClassifier(Classifier):
    """A classifier that takes a random key. Every distinct input gets an independent draw.

    An attack therefore averages over draws as its perturbation changes, and runs stay reproducible.

    Example:
        >>> def add_noise(params, key, images):
        ...     return images[:, 0, 0] + jax.random.normal(key, (3,))
        >>> classifier = RandomizedClassifier.from_function(add_noise, None, (1, 1, 3))
        >>> images = jnp.zeros((1, 1, 1, 3))
        >>> bool((classifier(images) == classifier.with_draw(1)(images)).any())
        False
    """

    @classmethod
    def from_function(  # type: ignore[override]
        cls,
        fn: Callable[[Any, Array, Array], Array],
        params: Any,
        input_shape: Sequence[int],
        **description: Any,
    ) -> Self:
        """Wrap a random JAX function.

        Args:
            fn: `fn(params, key, images)` maps (N, H, W, C) floats to (N, classes) logits.
            params: the weights, as any pytree of arrays.
            input_shape: (H, W, C).
            **description: as for `Classifier.from_function`.

        Returns:
            The classifier, at draw 0.
        """
        keyed_params = params, np.uint32(0)
        return super().from_function(_KeyedApply(fn), keyed_params, input_shape, **description)

    def with_draw(self, index: int) -> Self:
        """Return a copy whose randomness is independent of that of any other `index`."""
        return self.with_params((self.params[0], jnp.uint32(index)))
