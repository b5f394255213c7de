"""Batch sizes and loop lengths that suit a model and a device.

The `*_VALUES` constants count input values: images × height × width × channels.
"""

import functools
import math
import operator
import os
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from uapjax.backend.graph import PRODUCTS, walk_equations

# A CPU is fastest while a batch fits its cache.
_CPU_MAX_VALUES = 2**21
_CPU_MAX_ACTIVATION_BYTES = 2**27
_CPU_SMALL_BATCH_SIZE = 16  # `_CPU_MAX_ACTIVATION_BYTES` never reduces a batch below this
_CPU_MAX_GRADIENT_BYTES = 3 * 2**27
_CPU_SMALL_GRADIENT_VALUES = 2**18  # `_CPU_MAX_GRADIENT_BYTES` never reduces a batch below this
_CPU_MAX_CONCURRENCY = 16
_CPU_MAX_CONCURRENT_BYTES = 2**33
_CPU_MIN_BACKWARD_VALUES = 2**15  # a smaller backward pass is no faster

_ACCELERATOR_MAX_VALUES = 2**26
_ACCELERATOR_MIN_BACKWARD_VALUES = 2**22  # a smaller backward pass is no faster
_RESIDENT_MEMORY_FRACTION = 0.15  # for the fit images; concatenating them briefly takes twice that
_RESIDENT_CHUNK_VALUES = 2**28  # gathered for one call from images that are on the device
_MIN_INFERENCE_BATCH_COUNT = 128  # with fewer, a larger batch does not amortize its compilation
_MAX_BLOCK_LENGTH = 8  # a run computes and discards fewer steps than this at its end
_MAX_RESTART_STEPS = 2**12  # vmapped restarts save no checkpoint until they end

_MAX_VALUES_PER_CALL = 2**24  # transferred to a device
_MAX_IMAGES_PER_CALL = 4096
_ACTIVATION_MEMORY_FRACTION = 0.4
_COPIES_PER_ACTIVATION = 3  # a layer's output, its nonlinearity and its gradient


class Model(Protocol):
    """The attributes of a `Classifier` that determine its memory use."""

    @property
    def apply(self) -> Any: ...
    @property
    def params(self) -> Any: ...
    @property
    def input_shape(self) -> tuple[int, ...]: ...
    @property
    def precision(self) -> str: ...
    @property
    def accelerator_rewrite(self) -> bool: ...


class LoopPlan(Protocol):
    """The attributes of a `Plan` that determine how its steps are grouped."""

    @property
    def batch_size(self) -> int: ...
    @property
    def validate_every(self) -> int | None: ...
    @property
    def vmappable(self) -> bool: ...
    @property
    def restarts(self) -> int: ...
    @property
    def restart_steps(self) -> int: ...


def is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def get_device_memory() -> int:
    """Return the bytes that JAX may use on one accelerator."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**33)


def _floor_to_power_of_two(value: float) -> int:
    return 2 ** int(math.log2(max(value, 1)))


@functools.lru_cache(maxsize=32)
def _count_activations(treedef: Any, leaves: tuple[Any, ...], input_shape: tuple[int, ...]) -> int:
    image = jax.ShapeDtypeStruct((1, *input_shape), jnp.float32)
    program = jax.make_jaxpr(operator.call)(jax.tree.unflatten(treedef, leaves), image)
    products = [eqn for eqn in walk_equations(program.eqns) if eqn.primitive.name in PRODUCTS]
    activation_count = sum(eqn.outvars[0].aval.size for eqn in products)
    return activation_count or 100 * image.size  # an estimate for a model in a callback


def _estimate_image_capacity(model: Model, byte_count: int) -> float:
    """Return how many images' activations fit in `byte_count` bytes, with headroom."""
    leaves, treedef = jax.tree.flatten(jax.tree_util.Partial(model.apply, model.params))
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    activation_count = _count_activations(treedef, shapes, model.input_shape)
    item_size = 2 if model.accelerator_rewrite and model.precision == "fast" else 4
    bytes_per_image = item_size * _COPIES_PER_ACTIVATION * activation_count
    return _ACTIVATION_MEMORY_FRACTION * byte_count / bytes_per_image


def get_max_batch_size(model: Model) -> int:
    """Return the largest useful number of images in progress on one device."""
    image_size = math.prod(model.input_shape)
    if is_on_cpu():
        max_size = min(_CPU_MAX_VALUES / image_size, 256)
        if max_size > _CPU_SMALL_BATCH_SIZE:  # small images may still have large activations
            capacity = _estimate_image_capacity(model, _CPU_MAX_ACTIVATION_BYTES)
            max_size = min(max_size, max(capacity, _CPU_SMALL_BATCH_SIZE))
    else:
        capacity = _estimate_image_capacity(model, get_device_memory())
        max_size = min(_ACCELERATOR_MAX_VALUES / image_size, _MAX_IMAGES_PER_CALL, capacity)
    return max(1, int(max_size))


def get_max_gradient_batch_size(model: Model) -> int:
    """Return the largest useful number of images in one backward pass."""
    if not is_on_cpu():
        return get_max_batch_size(model)
    min_size = math.ceil(_CPU_SMALL_GRADIENT_VALUES / math.prod(model.input_shape))
    capacity = int(_estimate_image_capacity(model, _CPU_MAX_GRADIENT_BYTES))
    return min(get_max_batch_size(model), max(min_size, capacity))


def get_max_candidate_count(model: Model) -> int:
    """Return the largest useful number of backward passes that share one forward pass."""
    max_values = _CPU_MAX_VALUES if is_on_cpu() else _ACCELERATOR_MAX_VALUES
    return max(1, max_values // math.prod(model.input_shape))


def get_max_concurrency(model: Model) -> int:
    """Return how many independent calls to run concurrently. Small layers use few CPU cores."""
    if not is_on_cpu():
        return 2  # one runs while the result of the other is fetched
    if model.params is None:  # a PyTorch callback stores the graph of one call only
        return 1
    capacity = _estimate_image_capacity(model, _CPU_MAX_CONCURRENT_BYTES) / get_max_candidate_count(
        model
    )
    return min(os.cpu_count() or 1, _CPU_MAX_CONCURRENCY, max(2, int(capacity)))


def get_device_batch_size(model: Model, image_count: int, passes: int = 1) -> int:
    """Return the batch size per device for `image_count` images with `passes` concurrent passes."""
    max_useful_size = 2 * math.ceil(image_count / jax.device_count()) - 1
    return _floor_to_power_of_two(min(get_max_batch_size(model) / passes, max_useful_size))


def get_batches_per_call(model: Model, device_batch_size: int) -> int:
    """Return how many batches to transfer at a time, to amortize dispatch and allocation."""
    image_count = min(_MAX_VALUES_PER_CALL / math.prod(model.input_shape), _MAX_IMAGES_PER_CALL)
    return _floor_to_power_of_two(min(image_count / device_batch_size, 256))


def get_min_backward_batch_size(model: Model) -> int:
    """Return the smallest number of backward passes that saturates a device."""
    min_values = _CPU_MIN_BACKWARD_VALUES if is_on_cpu() else _ACCELERATOR_MIN_BACKWARD_VALUES
    return _floor_to_power_of_two(min_values / math.prod(model.input_shape))


def get_max_resident_bytes() -> float:
    """Return how many bytes of fit images may stay on one accelerator."""
    return _RESIDENT_MEMORY_FRACTION * get_device_memory()


def get_resident_chunk_length(model: Model, device_batch_size: int) -> int:
    """Return the number of steps in one call, when the images are already on the device."""
    step_count = _RESIDENT_CHUNK_VALUES / math.prod(model.input_shape) / device_batch_size
    return _floor_to_power_of_two(min(step_count * min(1, get_device_memory() / 2**36), 256))


def get_block_length(model: Model, plan: LoopPlan, chunk_length: int) -> int:
    """Return the number of steps between two evaluations of the loop condition.

    `chunk_length` is the number of batches that one call receives.
    """
    is_short_step = plan.batch_size * math.prod(model.input_shape) <= _MAX_VALUES_PER_CALL
    if is_on_cpu() or not (plan.vmappable and is_short_step) or plan.validate_every:
        return 1
    return min(_MAX_BLOCK_LENGTH, chunk_length)


def should_vmap_restarts(model: Model, plan: LoopPlan, runs_per_device: float) -> bool:
    """Return whether to run the restarts of `plan` under `vmap`, to saturate an accelerator."""
    if is_on_cpu() or plan.restarts < 2 or not 0 < plan.restart_steps <= _MAX_RESTART_STEPS:
        return False
    image_count = runs_per_device * plan.restarts * plan.batch_size
    return not plan.validate_every and image_count <= get_max_batch_size(model)


def get_inference_batch_size(model: Model, image_count: int) -> int:
    """Return the batch size per device for classifying `image_count` images.

    On an accelerator, all small jobs get the same size, and so share one compiled program.
    """
    if is_on_cpu():
        return get_device_batch_size(model, image_count)
    min_image_count = 2 * get_min_backward_batch_size(model) * jax.device_count()
    return get_device_batch_size(
        model, max(image_count // _MIN_INFERENCE_BATCH_COUNT, min_image_count)
    )
