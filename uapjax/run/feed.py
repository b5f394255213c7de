"""The batches of a run, on its devices. Their order depends only on the seed and the epoch.

A chunk is the batches of consecutive steps, stacked along a leading axis.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from uapjax.attacks import steps
from uapjax.attacks.base import Batch, Plan, count_batches
from uapjax.backend import hosts, sharding, sizing
from uapjax.core.classifier import Classifier
from uapjax.core.pixels import convert_to_float
from uapjax.run import inference
from uapjax.run.jobs import Job
from uapjax.run.prefetch import prefetch

CHUNK_SPEC = PartitionSpec(None, sharding.AXIS)  # (step, image, ...)


@functools.lru_cache(maxsize=256)
def _get_key_data(seed: int) -> np.ndarray:
    return np.asarray(jax.random.key_data(jax.random.key(np.uint32(seed))))


@functools.lru_cache(maxsize=64)
def get_epoch_order(image_count: int, plan: Plan, seed: int, epoch_index: int) -> np.ndarray:
    """Return the (steps, batch_size) image indices of one epoch, with -1 for padding.

    An attack gets the same order as in `fit`. Training is shuffled by NumPy, because the weights
    of the built-in small models depend on that order.
    """
    order = steps.shuffle_epoch(_get_key_data(seed), epoch_index, image_count, plan)
    if plan.trains:
        unshuffled = np.sort(order.view(np.uint32), axis=0).view(np.int32)  # -1 sorts last
        return np.random.default_rng([seed, epoch_index]).permuted(unshuffled, axis=0)
    return order


@functools.partial(jax.jit, static_argnames="mesh")
def _take_on_devices(dataset: Any, flat_indices: Array, mesh: Mesh) -> Any:
    """Index each device's shard of `dataset` by (step, image), flattened. Out of range gives 0."""

    def take(dataset: Any, flat_indices: Array) -> Any:
        dataset = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), dataset)
        return jax.tree.map(lambda array: jnp.take(array, flat_indices, 0, fill_value=0), dataset)

    run = sharding.map_over_devices(take, mesh, (CHUNK_SPEC, CHUNK_SPEC), CHUNK_SPEC)
    return run(dataset, flat_indices)


@jax.jit
def _decode_outputs(classifier: Classifier, outputs: Array) -> Array:
    return classifier.decode_outputs(outputs)


class Feed:
    """Produces a job's chunks. On an accelerator, a data set that fits is copied there only once.

    `run_count` runs share the device memory that is reserved for such copies.
    """

    def __init__(self, job: Job, mesh: Mesh, run_count: int = 1) -> None:
        self.job = job
        self.mesh = mesh
        self._run_count = run_count
        self._steps_per_epoch = count_batches(len(job.reader), job.plan.batch_size)
        self._device_batch_size = math.ceil(job.plan.batch_size / mesh.size)
        self._streamed_length = sizing.get_batches_per_call(job.classifier, self._device_batch_size)

    @property
    def chunk_length(self) -> int:
        """The number of steps in each chunk."""
        if self._resident_dataset is None:
            return self._streamed_length
        return sizing.get_resident_chunk_length(self.job.classifier, self._device_batch_size)

    def iterate_chunks(self, start: int, stop: int) -> Iterator[tuple[range, Batch]]:
        """Yield (step indices, chunk) for the steps `start` to `stop - 1`. The last is padded."""
        length = self.chunk_length
        spans = [range(first, first + length) for first in range(start, stop, length)]
        chunk_indices = (self._get_image_indices(span, stop) for span in spans)
        if self._resident_dataset is None:
            chunks = self._read_chunks(chunk_indices)
        else:
            chunks = ((indices, self._take_resident(indices)) for indices in chunk_indices)
        axis = sharding.AXIS if self.mesh.size > 1 else None
        for span, (indices, (pixels, labels, outputs)) in zip(spans, chunks, strict=True):
            mask, device_indices = sharding.put_on_mesh(
                (indices >= 0, indices), self.mesh, CHUNK_SPEC
            )
            yield span, Batch(pixels, labels, mask, device_indices, axis, outputs)

    def _get_image_indices(self, span: range, stop: int) -> np.ndarray:
        job = self.job
        indices = np.full((len(span), job.plan.batch_size), -1, np.int32)
        for row, step in enumerate(range(span.start, min(span.stop, stop))):
            epoch_index, batch_index = divmod(step, self._steps_per_epoch)
            indices[row] = get_epoch_order(len(job.reader), job.plan, job.seed, epoch_index)[
                batch_index
            ]
        return self._select_local_columns(indices)

    def _select_local_columns(self, indices: np.ndarray) -> np.ndarray:
        """Return this host's columns of (steps, batch) indices, padded to its devices with -1."""
        if self.job.plan.sharded:
            indices = indices[:, hosts.get_local_indices(indices.shape[1])]
        width = self._device_batch_size * len(self.mesh.local_devices)
        return np.pad(indices, ((0, 0), (0, width - indices.shape[1])), constant_values=-1)

    def _put_padded(self, values: np.ndarray, indices: np.ndarray) -> Array:
        """Put one value per image on the devices, with zeros where `indices` is -1."""
        padded = np.zeros((*indices.shape, *values.shape[1:]), values.dtype)
        padded[indices >= 0] = values
        return sharding.put_on_mesh(padded, self.mesh, CHUNK_SPEC)

    def _read_pixels(self, indices: np.ndarray) -> tuple[np.ndarray, Array]:
        return indices, self._put_padded(self.job.reader.pixels(indices[indices >= 0]), indices)

    def _read_labels(self, indices: np.ndarray) -> tuple[Array, Array | None]:
        """Return the true labels for training, or the clean predictions; and any clean outputs."""
        job = self.job
        row_indices = indices[indices >= 0]
        if job.true_labels is not None:
            return self._put_padded(job.true_labels[row_indices], indices), None
        if job.plan.uses_outputs:
            rows = inference.compute_clean_outputs(
                job.classifier, job.reader, row_indices, indices.size
            )
            # Padding to the chunk's size first compiles one program for every chunk.
            padded_rows = np.pad(rows, ((0, indices.size - len(rows)), (0, 0)))
            labels = np.asarray(_decode_outputs(job.classifier, padded_rows))[: len(rows)]
            return self._put_padded(labels, indices), self._put_padded(rows, indices)
        predictions = inference.predict_rows(
            job.classifier, job.reader, row_indices, typical_row_count=indices.size
        )
        return self._put_padded(predictions[0], indices), None

    def _read_chunks(self, chunk_indices: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield each array of indices with its (pixels, labels, outputs), reading ahead."""
        for indices, pixels in prefetch(map(self._read_pixels, chunk_indices)):
            yield indices, (pixels, *self._read_labels(indices))

    @functools.cached_property
    def _resident_dataset(self) -> Any:
        """The (pixels, labels, outputs) of one unshuffled epoch; None if it is streamed."""
        job = self.job
        if sizing.is_on_cpu() or job.plan.steps <= self._steps_per_epoch:
            return None
        # All hosts must make the same decision, so several hosts assume float32 pixels.
        item_size = 4 if hosts.is_multi_host() else job.reader.pixels([0]).itemsize
        image_count = self._steps_per_epoch * self._device_batch_size
        byte_count = image_count * math.prod(job.reader.shape) * item_size
        if byte_count * self._run_count > sizing.get_max_resident_bytes():
            return None
        chunk_count = math.ceil(self._steps_per_epoch / self._streamed_length)
        rows = np.arange(chunk_count * self._streamed_length * job.plan.batch_size, dtype=np.int32)
        order = np.where(rows < len(job.reader), rows, -1).reshape(-1, job.plan.batch_size)
        chunks = self._read_chunks(np.split(self._select_local_columns(order), chunk_count))
        pixels, *predictions = zip(*(arrays for _, arrays in chunks), strict=True)
        if len({array.dtype for array in pixels}) > 1:
            pixels = tuple(map(convert_to_float, pixels))
        return jax.tree.map(
            lambda *parts: jnp.concatenate(parts), *zip(pixels, *predictions, strict=True)
        )

    def _take_resident(self, indices: np.ndarray) -> Any:
        """Return the (pixels, labels, outputs) at `indices` from `_resident_dataset`."""
        rows, columns = np.divmod(indices, self.job.plan.batch_size)
        if self.job.plan.sharded:  # an image stays in its column, and so on its device
            columns = np.arange(indices.shape[1], dtype=np.int32) % self._device_batch_size
        rows = np.where(indices >= 0, rows, len(self._resident_dataset[0]))
        positions = sharding.put_on_mesh(
            rows * self._device_batch_size + columns, self.mesh, CHUNK_SPEC
        )
        return _take_on_devices(self._resident_dataset, positions, self.mesh)
