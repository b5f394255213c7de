"""Stream a reader's images through a model, on all local devices."""

import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from uapjax.backend import sharding, sizing
from uapjax.backend.sharding import REPLICATED, SHARDED
from uapjax.core.classifier import Classifier
from uapjax.core.classifier_cache import cache_per_classifier
from uapjax.core.pixels import convert_to_float, convert_to_uint8
from uapjax.core.threats import Threat, derive_evaluation_keys
from uapjax.core.transforms import Transform
from uapjax.data.reader import Reader
from uapjax.errors import InputError
from uapjax.run import progress
from uapjax.run.prefetch import delay_by_one, prefetch


class EvaluationCondition(NamedTuple):
    """How images are changed before they reach the model.

    Attributes:
        delta: the perturbation.
        clip: keep the attacked images within [0, 1].
        is_rounded: round the attacked images to 8 bits.
        threat: puts `delta` on the images; by default, it adds it.
        through: a transform that follows the attack.
        seed: determines each image's keys for `threat` and for `through`.
    """

    delta: Any
    clip: bool = True
    is_rounded: bool = False
    threat: Threat = Threat()
    through: Transform | None = None
    seed: Any = 0

    def attack_images(self, keys: Any, pixels: Any) -> Array:
        """Apply everything but the transform. The flags may be traced, to share one program."""
        put = partial(self.threat.put, keys, convert_to_float(pixels), self.delta)
        images = jnp.where(self.clip, put(True), put(False))
        return jnp.where(self.is_rounded, convert_to_float(convert_to_uint8(images)), images)

    def compute_model_inputs(self, pixels: Any, image_indices: np.ndarray) -> np.ndarray:
        """Return the model's inputs for `pixels`, the images at `image_indices` of the data."""
        threat_keys, transform_keys = derive_evaluation_keys(self.seed, image_indices)
        images = _attack_images(self._replace(through=None), threat_keys, pixels)
        if self.through is not None:
            images = self.through.apply_real(transform_keys, images)
        return np.asarray(images)


_attack_images = jax.jit(EvaluationCondition.attack_images)
_CLEAN = EvaluationCondition(0, clip=False)


class Chunk(NamedTuple):
    """Images that are distributed round-robin over the local devices, and padded to one shape."""

    rows: np.ndarray  # (N,) the images' row indices in the reader
    pixels: Array  # (devices · capacity, H, W, C)
    counts: Array  # (devices,) the number of images on each device, without the padding
    slot_indices: np.ndarray  # (N,) each image's index in `pixels`


@cache_per_classifier
def replicate_classifier(classifier: Classifier, precision: str) -> Classifier:
    """Return the classifier, prepared for `precision` and replicated on the local devices."""
    return sharding.put_on_mesh(classifier.prepare(precision), sharding.get_local_mesh())


def prefetch_chunks(
    reader: Reader, row_indices: np.ndarray, capacity: int, record_fingerprints: bool = False
) -> Iterator[Chunk]:
    """Prefetch the images at `row_indices`, in chunks of at most `capacity` per device."""
    mesh = sharding.get_local_mesh()
    chunk_size = capacity * mesh.size

    def read_chunk(start: int) -> Chunk:
        rows = row_indices[start : start + chunk_size]
        pixels = reader.pixels(rows)
        if record_fingerprints:
            reader.record_fingerprints(rows, pixels)
        offsets, device_indices = np.divmod(np.arange(len(rows)), mesh.size)
        slot_indices = device_indices * capacity + offsets
        padded = np.zeros((chunk_size, *reader.shape), pixels.dtype)
        padded[slot_indices] = pixels
        counts = np.bincount(device_indices, minlength=mesh.size).astype(np.int32)
        device_pixels, device_counts = sharding.put_on_mesh((padded, counts), mesh, SHARDED)
        return Chunk(rows, device_pixels, device_counts, slot_indices)

    return prefetch(map(read_chunk, range(0, len(row_indices), chunk_size)))


def _allocate_summaries(classifier: Classifier, image_count: int) -> np.ndarray:
    """Return zeros like `classifier.summarize_outputs` of `image_count` images."""
    outputs = jax.ShapeDtypeStruct((image_count, classifier.num_classes), jnp.float32)
    template = jax.eval_shape(lambda outputs: classifier.summarize_outputs(outputs), outputs)
    return np.zeros(template.shape, template.dtype)


@partial(jax.jit, static_argnames=("batch_size", "mesh", "is_summarized"))
def classify_chunk(
    classifier: Classifier,
    condition: EvaluationCondition,
    pixels: Array,
    counts: Array,
    batch_size: int,
    mesh: Mesh,
    is_summarized: bool = True,
) -> Array:
    """Return a chunk's output summaries, or whole outputs, under an additive `condition`.

    Each device runs `batch_size` images at a time, and skips batches that contain only padding.
    """
    chex.assert_shape(counts, (mesh.size,))

    def classify_shard(
        model: Classifier, attack: EvaluationCondition, shard: Array, count: Array
    ) -> Array:
        def classify_batch(batch_index: Array, results: Array) -> Array:
            start = batch_index * batch_size
            images = attack.attack_images(None, lax.dynamic_slice_in_dim(shard, start, batch_size))
            return lax.dynamic_update_slice_in_dim(results, summarize(model(images)), start, 0)

        summarize = model.summarize_outputs if is_summarized else jnp.asarray
        zeros = jnp.zeros_like(summarize(jnp.zeros((len(shard), model.num_classes), jnp.float32)))
        return lax.fori_loop(0, -(-count[0] // batch_size), classify_batch, zeros)

    sharded = sharding.map_over_devices(
        classify_shard, mesh, (REPLICATED, REPLICATED, SHARDED, SHARDED), SHARDED
    )
    return sharded(classifier, condition, pixels, counts)


def _dispatch_chunk(
    classifier: Classifier,
    reader: Reader,
    chunk: Chunk,
    condition: EvaluationCondition,
    batch_size: int,
    is_summarized: bool = True,
) -> Array:
    """Start `classify_chunk` asynchronously. All conditions share one compiled program."""
    mesh = sharding.get_local_mesh()
    pixels = chunk.pixels
    # `classify_chunk` can only add. For any other change, the inputs are computed first.
    if condition.through is not None or not condition.threat.is_additive:
        inputs = np.zeros(pixels.shape, np.float32)
        inputs[chunk.slot_indices] = condition.compute_model_inputs(
            np.asarray(pixels)[chunk.slot_indices], reader.indices[chunk.rows]
        )
        pixels = sharding.put_on_mesh(inputs, mesh, SHARDED)
        condition = _CLEAN
    delta = np.broadcast_to(np.float32(condition.delta), reader.shape)
    addition = EvaluationCondition(delta, condition.clip, condition.is_rounded)
    model = replicate_classifier(classifier, "float32")
    return classify_chunk(model, addition, pixels, chunk.counts, batch_size, mesh, is_summarized)


def check_finite_logits(is_invalid: np.ndarray, reader: Reader, row_indices: Any) -> None:
    """Raise `InputError`, naming the image, if `is_invalid` is set for any of `row_indices`."""
    if is_invalid.any():
        name = reader.name(row_indices[is_invalid.argmax()])
        raise InputError(f"the model's logits are NaN or infinite for {name}")


@cache_per_classifier
def _get_clean_caches(classifier: Classifier) -> weakref.WeakKeyDictionary[Any, Any]:
    """Return `(is_cached, clean_summaries)` by data set. Both are indexed as the source is."""
    return weakref.WeakKeyDictionary()


def _get_chunk_sizes(
    classifier: Classifier, reader: Reader, typical_row_count: int | None
) -> tuple[int, int]:
    """Return the images that a device runs at once, and those in its part of a chunk."""
    max_batch_size = min(len(reader), typical_row_count or len(reader))
    batch_size = sizing.get_inference_batch_size(classifier, max_batch_size)
    return batch_size, batch_size * sizing.get_batches_per_call(classifier, batch_size)


@cache_per_classifier
def _get_output_caches(classifier: Classifier) -> weakref.WeakKeyDictionary[Any, Any]:
    """Return, by data set, a dict from a source's index to that image's clean outputs."""
    return weakref.WeakKeyDictionary()


def compute_clean_outputs(
    classifier: Classifier, reader: Reader, row_indices: np.ndarray, typical_row_count: int
) -> np.ndarray:
    """Return the cached outputs of some clean images, (len(row_indices), classes).

    Only the calling process does any work. `typical_row_count` is as for `predict_rows`.
    """
    cache = _get_output_caches(classifier).setdefault(reader.decoder, {})
    source_indices = reader.indices[row_indices].tolist()
    pending_rows = np.unique(row_indices[[index not in cache for index in source_indices]])
    batch_size, capacity = _get_chunk_sizes(classifier, reader, typical_row_count)
    for chunk in prefetch_chunks(reader, pending_rows, capacity):
        result = _dispatch_chunk(classifier, reader, chunk, _CLEAN, batch_size, is_summarized=False)
        outputs = np.asarray(result)[chunk.slot_indices]
        # A logit of -∞ masks a class, and is valid.
        check_finite_logits(~np.isfinite(outputs.max(axis=1)), reader, chunk.rows)
        cache.update(zip(reader.indices[chunk.rows].tolist(), outputs, strict=True))
    outputs = np.array([cache[index] for index in source_indices], np.float32)
    return outputs.reshape(len(row_indices), classifier.num_classes)


def _summarize_rows(
    classifier: Classifier,
    reader: Reader,
    row_indices: np.ndarray,
    conditions: Sequence[EvaluationCondition],
    show_progress: bool = False,
    record_fingerprints: bool = False,
    typical_row_count: int | None = None,
) -> np.ndarray:
    """Return (1 + len(conditions), len(row_indices), K) output summaries, the clean ones first."""
    caches = _get_clean_caches(classifier)
    if reader.decoder not in caches:
        size = len(reader.source)
        caches[reader.decoder] = np.zeros(size, bool), _allocate_summaries(classifier, size)
    is_cached, clean_summaries = caches[reader.decoder]
    source_indices = reader.indices[row_indices]
    pending_rows = row_indices if conditions else np.unique(row_indices[~is_cached[source_indices]])
    batch_size, capacity = _get_chunk_sizes(classifier, reader, typical_row_count)

    def dispatch_chunks() -> Iterator[tuple[Chunk, int, Array]]:
        """Yield each chunk, the index of a condition (0 for clean), and the pending result."""
        for chunk in prefetch_chunks(reader, pending_rows, capacity, record_fingerprints):
            for index, condition in enumerate([_CLEAN, *conditions]):
                if index > 0 or not is_cached[reader.indices[chunk.rows]].all():
                    result = _dispatch_chunk(classifier, reader, chunk, condition, batch_size)
                    yield chunk, index, result

    attacked_parts = [[clean_summaries[:0]] for _ in conditions]
    if len(pending_rows):
        with progress.make_progress_bar(
            len(pending_rows), "classifying", show_progress
        ) as progress_bar:
            for chunk, condition_index, result in delay_by_one(dispatch_chunks()):
                summaries = np.asarray(result)[chunk.slot_indices]
                check_finite_logits(classifier.is_invalid(summaries), reader, chunk.rows)
                if condition_index == 0:
                    clean_summaries[reader.indices[chunk.rows]] = summaries
                    is_cached[reader.indices[chunk.rows]] = True
                else:
                    attacked_parts[condition_index - 1].append(summaries)
                progress_bar.update(len(chunk.rows) if condition_index == len(conditions) else 0)
    return np.stack([clean_summaries[source_indices], *map(np.concatenate, attacked_parts)])


def compute_summaries(
    classifier: Classifier,
    reader: Reader,
    conditions: Sequence[EvaluationCondition] = (),
    **options: Any,
) -> np.ndarray:
    """Return `classifier.summarize_outputs` of every image, (1 + len(conditions), len(reader), K).

    The clean images come first, and are cached. `options` are as for `_summarize_rows`.
    """
    summaries_by_row = reader.map_rows(
        lambda rows: _summarize_rows(classifier, reader, rows, conditions, **options).swapaxes(0, 1)
    )
    return summaries_by_row.swapaxes(0, 1)


def predict_all_rows(classifier: Classifier, reader: Reader) -> np.ndarray:
    """Return the clean decision for every image, (1, len(reader), ...)."""
    return classifier.get_decisions(compute_summaries(classifier, reader))


def predict_rows(
    classifier: Classifier,
    reader: Reader,
    row_indices: np.ndarray,
    conditions: Sequence[EvaluationCondition] = (),
    typical_row_count: int | None = None,
) -> np.ndarray:
    """Return the decisions for some images, (1 + len(conditions), len(row_indices), ...).

    The clean decisions come first. Only the calling process does any work. A caller that requests
    a few rows at a time passes their typical number, which then limits the padding.
    """
    summaries = _summarize_rows(
        classifier, reader, row_indices, conditions, typical_row_count=typical_row_count
    )
    return classifier.get_decisions(summaries)
