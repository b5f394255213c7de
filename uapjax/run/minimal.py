"""DeepFool for any number of images, in bounded memory and on all devices."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from uapjax.attacks.deepfool.pool import solve_queue
from uapjax.attacks.deepfool.search import DeepFool, DeepFoolResult
from uapjax.backend import sharding, sizing
from uapjax.backend.sharding import REPLICATED, SHARDED
from uapjax.core.classifier import Classifier
from uapjax.data.reader import Reader
from uapjax.run import inference
from uapjax.run.prefetch import map_concurrently
from uapjax.run.progress import make_progress_bar

# A device works on one image per slot, and refills the slots from a queue.
_MAX_IMAGES_PER_SLOT = 32  # in one call; slots are idle only at the end of the queue
_MIN_IMAGES_PER_SLOT = 8  # with fewer, most slots would wait for the slowest image
_CPU_QUEUE_VALUES = 2**16


def minimal_perturbations(
    classifier: Classifier, images: Any, *, progress: bool = False, **settings: Any
) -> DeepFoolResult:
    """Run `deepfool` on every image. Apart from the result, memory does not grow with their number.

    Args:
        classifier: the model.
        images: an (N, H, W, C) array or a source.
        progress: show a progress bar.
        **settings: the keyword arguments of `deepfool`.

    Returns:
        A `DeepFoolResult` of NumPy arrays: `perturbation` has shape (N, H, W, C), and the other
        fields have shape (N,).

    Example:
        >>> import numpy as np, uapjax
        >>> model = uapjax.Classifier.from_function(lambda _, x: x[:, 0, 0], None, (1, 1, 3))
        >>> images = np.float32([[0.6, 0.5, 0.1], [0.1, 0.5, 0.4]]).reshape(2, 1, 1, 3)
        >>> uapjax.minimal_perturbations(model, images).label.tolist()
        [1, 2]

    References:
        Moosavi-Dezfooli, Fawzi and Frossard, "DeepFool", CVPR 2016.
    """
    reader = Reader.of(images, classifier, keep=False)

    def solve_shard(row_indices: np.ndarray) -> dict[str, Any]:
        row_count = len(row_indices)
        columns: dict[str, np.ndarray] = {
            "perturbation": np.zeros((row_count, *reader.shape), np.float32),
            "label": np.zeros(row_count, np.int32),
            "steps": np.zeros(row_count, np.int32),
            "success": np.zeros(row_count, bool),
            "gradients": np.zeros(row_count, np.int32),
        }
        results = solve_rows(classifier, reader, row_indices, DeepFool(**settings), progress)
        for chunk_indices, result in results:
            for name, values in result._asdict().items():
                columns[name][np.searchsorted(row_indices, chunk_indices)] = values
        return columns

    return DeepFoolResult(**reader.map_rows(solve_shard))


def solve_rows(
    classifier: Classifier,
    reader: Reader,
    row_indices: np.ndarray,
    settings: DeepFool,
    show_progress: bool = False,
) -> Iterator[tuple[np.ndarray, DeepFoolResult]]:
    """Yield (row indices, results), one chunk at a time, using only this host's devices."""
    slot_count, queue_length = _get_queue_sizes(classifier, len(reader), settings)
    model = inference.replicate_classifier(classifier, settings.precision)
    mesh = sharding.get_local_mesh()

    def dispatch_chunk(chunk: inference.Chunk) -> DeepFoolResult:
        return solve_chunk(settings, model, chunk.pixels, chunk.counts, slot_count, mesh)

    chunks = inference.prefetch_chunks(reader, row_indices, queue_length)
    with make_progress_bar(len(row_indices), "DeepFool", show_progress) as progress_bar:
        for chunk, padded in map_concurrently(
            dispatch_chunk, chunks, sizing.get_max_concurrency(classifier)
        ):
            result = DeepFoolResult(*(field[chunk.slot_indices] for field in padded))
            is_invalid = np.logical_and(result.label < 0, result.steps == 0)
            inference.check_finite_logits(is_invalid, reader, chunk.rows)
            progress_bar.update(len(chunk.rows))
            yield chunk.rows, result


@partial(jax.jit, static_argnames=("slots", "mesh"))
def solve_chunk(
    settings: DeepFool, classifier: Classifier, pixels: Array, counts: Array, slots: int, mesh: Mesh
) -> DeepFoolResult:
    """Run DeepFool on the first `counts[i]` images of device `i`, `slots` images at a time."""

    def solve_on_device(settings: DeepFool, model: Classifier, pixels: Array, counts: Array) -> Any:
        return solve_queue(settings, model, pixels, counts[0], slots)

    run = sharding.map_over_devices(
        solve_on_device, mesh, (REPLICATED, REPLICATED, SHARDED, SHARDED), SHARDED
    )
    return run(settings, classifier, pixels, counts)


def _get_queue_sizes(
    classifier: Classifier, image_count: int, settings: DeepFool
) -> tuple[int, int]:
    """Return the number of slots and the queue length for one call on one device."""
    image_size = math.prod(classifier.input_shape)
    if sizing.is_on_cpu():  # no image waits for another, and short queues balance the threads
        return 1, min(_MAX_IMAGES_PER_SLOT, max(4, _CPU_QUEUE_VALUES // image_size))
    # All slots run their forward passes together, and an eighth of them their backward passes.
    pass_count = 1 if settings.screen else 1 + settings.candidates // 8
    min_slot_count = 2 * sizing.get_min_backward_batch_size(classifier) * jax.device_count()
    total_slot_count = min(image_count, max(image_count // _MIN_IMAGES_PER_SLOT, min_slot_count))
    slot_count = sizing.get_device_batch_size(classifier, total_slot_count, pass_count)
    bytes_per_image = 8 * image_size  # the image and its perturbation, in float32
    max_per_slot = int(sizing.get_max_resident_bytes() / 2 / bytes_per_image / slot_count)
    needed_per_slot = math.ceil(image_count / jax.device_count() / slot_count)
    needed_per_slot = 2 ** math.ceil(math.log2(needed_per_slot))
    return slot_count, slot_count * max(1, min(_MAX_IMAGES_PER_SLOT, max_per_slot, needed_per_slot))
