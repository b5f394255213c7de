"""The images of one step, and reductions over the devices that share them."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.core.classifier import Classifier
from uapjax.core.pixels import convert_to_float
from uapjax.core.threats import derive_image_keys
from uapjax.pytree import PyTree, static


class Batch(PyTree):
    """The images of one step; on several devices, this device's shard of them.

    Attributes:
        images: (B, H, W, C), floats in [0, 1].
        labels: (B,), the clean predictions; for an encoder, (B, size) clean embeddings.
        mask: (B,), False for padding.
        index: (B,), each image's index in the data.
        axis: the mesh axis that the batch is split over, if any.
        outputs: (B, classes), the clean logits or embeddings; None unless `Plan.uses_outputs`.

    Example:
        >>> batch = Batch(jnp.zeros((3, 1, 1, 1)), jnp.zeros(3), jnp.arange(3) < 2, jnp.arange(3))
        >>> float(batch.mean(jnp.array([1.0, 2.0, 99.0])))
        1.5
    """

    images: Array
    labels: Array
    mask: Array
    index: Array
    axis: str | None = static(default=None)
    outputs: Array | None = None

    @classmethod
    def of(cls, classifier: Classifier, images: Any, labels: Any = None) -> Self:
        """Return `images` with their clean predictions and outputs, or else with `labels`."""
        images = convert_to_float(classifier.validate_images(images))
        outputs = None
        if labels is None:
            outputs = lax.stop_gradient(classifier(images))
            labels = classifier.decode_outputs(outputs)
        index = jnp.arange(len(images), dtype=jnp.int32)
        return cls(images, jnp.asarray(labels), index >= 0, index, outputs=outputs)

    def total(self, value: Any) -> Any:
        """Sum a pytree over the devices that share the batch."""
        return value if self.axis is None else lax.psum(value, self.axis)

    def mean(self, values: Array) -> Array:
        """Return the mean of (B,) values over all devices, without the padding."""
        total, image_count = self.total((jnp.where(self.mask, values, 0).sum(), self.mask.sum()))
        return total / jnp.maximum(image_count, 1)

    def keys(self, key: Array) -> Array:
        """Return a key for each image, (B,), that does not depend on how the batch is split."""
        return derive_image_keys(key, self.index)

    def gather(self, arrays: Any) -> Any:
        """Concatenate per-image arrays from all the devices that share the batch."""
        return arrays if self.axis is None else lax.all_gather(arrays, self.axis, tiled=True)

    def take(self, row_indices: Array) -> Self:
        """Return rows of the gathered batch, split over the devices again. Only they are sent."""
        if self.axis is None:
            return jax.tree.map(lambda array: jnp.asarray(array)[row_indices], self)
        padding = -len(row_indices) % lax.axis_size(self.axis)
        padded_indices = jnp.pad(row_indices, (0, padding), constant_values=-1)
        device_indices, local_indices = jnp.divmod(padded_indices, len(self.mask))
        is_local = device_indices == lax.axis_index(self.axis)

        def scatter_rows(array: Array) -> Array:
            local_rows = jax.vmap(jnp.where, (0, 0, None))(is_local, array[local_indices], 0)
            return lax.psum_scatter(local_rows, self.axis, tiled=True).astype(array.dtype)

        return jax.tree.map(scatter_rows, self)

    def in_parts(self, function: Callable[[Self], tuple[Any, Any]], most: int) -> tuple[Any, Any]:
        """Run `function` on equal parts of at most `most` images, one after another.

        `function` returns a pytree of sums over its part, and a pytree with a row for each image.
        This returns the same pair for the whole batch.
        """
        image_count = len(self.mask)
        part_count = -(-image_count // max(most, 1))
        if part_count == 1:
            return function(self)

        def split_rows(array: Array) -> Array:
            padding = [(0, -image_count % part_count)] + [(0, 0)] * (array.ndim - 1)
            return jnp.pad(array, padding).reshape(part_count, -1, *array.shape[1:])

        sums, rows = lax.map(function, jax.tree.map(split_rows, self))
        return (
            jax.tree.map(lambda leaf: leaf.sum(axis=0, dtype=leaf.dtype), sums),
            jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:image_count], rows),
        )
