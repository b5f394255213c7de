"""What `fit` and `craft` share: the order of the images, and how a run starts, steps and ends."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from uapjax.attacks.base import Algorithm, Attack, Batch, Plan, count_batches
from uapjax.core.classifier import Classifier
from uapjax.core.pixels import convert_to_float
from uapjax.core.transforms import Transform
from uapjax.core.transforms.checks import check_transform
from uapjax.errors import InputError

_DUMMY_IMAGE_COUNT = 2**20  # large enough not to limit any batch size


def _hash_bits(bits: Any) -> Any:
    """Apply MurmurHash3's finaliser, a bijection on uint32."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * bits.dtype.type(factor)
    return bits ^ bits >> 16


def shuffle_epoch(key_bits: Any, epoch: Any, image_count: int, plan: Plan) -> Any:
    """Return the image indices of one epoch, (steps, batch size), with -1 for padding.

    It sorts by a hash, so NumPy on the host and JAX inside `fit` give the same order. A sharded
    plan shuffles each column separately, so that an image always goes to the same host.
    """
    xp = key_bits.__array_namespace__()
    batch_size = plan.batch_size
    indices = xp.arange(count_batches(image_count, batch_size) * batch_size, dtype=xp.int32)
    key_hash = _hash_bits(_hash_bits(key_bits[:1] + 1) ^ key_bits[-1:])
    salt = _hash_bits(key_hash + xp.asarray(epoch, dtype=xp.uint32))
    ranks = _hash_bits(_hash_bits(indices.astype(xp.uint32) + salt) ^ salt)
    if plan.sharded:
        row_indices = xp.argsort(ranks.reshape(-1, batch_size), axis=0).astype(xp.int32)
        order = row_indices * batch_size + indices[:batch_size]
    else:
        shuffled = xp.argsort(ranks[:image_count]).astype(xp.int32)
        order = xp.concatenate([shuffled, indices[image_count:]])
    return xp.where(order < image_count, order, -1).reshape(-1, batch_size)


def check_attack(attack: Any) -> None:
    if not isinstance(attack, Attack):
        raise InputError(
            "attack must be an instance of uapjax.Attack, such as "
            f'ProjectedNoise(Ball("linf", 10 / 255)), not {attack!r}'
        )


def check_task(attack: Any, classifier: Classifier) -> None:
    """Raise `InputError` unless the attack's threat and transform suit the classifier's input."""
    check_attack(attack)
    attack.ball.check_fits(classifier.input_shape)
    through = getattr(attack, "through", None)
    if isinstance(through, Transform):
        check_transform(through, classifier.input_shape, needs_gradient=True)


def resolve_images(algorithm: Algorithm, classifier: Classifier, images: Any) -> Any:
    """Return `images`; or one batch of zeros, for an algorithm that uses none."""
    if not algorithm.uses_images:
        batch_size = algorithm.plan(classifier, _DUMMY_IMAGE_COUNT).batch_size
        return np.zeros((batch_size, *classifier.input_shape), np.uint8)
    if images is None:
        name = type(algorithm).__name__
        raise InputError(f"{name} needs images to fit on; the data-free attack, DataFree, does not")
    return images


def resolve_warm_start(algorithm: Any, classifier: Classifier, delta: Any) -> tuple[Any, Any]:
    """Return the settings for a run from `delta`, and `delta` as a float32 array or None."""
    if delta is None:
        return algorithm, None
    delta = getattr(delta, "delta", delta)
    algorithm.ball.validate_delta(delta, classifier.input_shape, "initial_delta")
    return algorithm.for_warm_start(), jnp.asarray(delta, jnp.float32)


def resolve_plan(
    algorithm: Any, classifier: Classifier, image_count: int, initial_delta: Any = None
) -> tuple[Any, Plan]:
    """Return the algorithm with its defaults filled in, and its plan."""
    algorithm = algorithm.with_defaults(classifier, image_count)
    plan = algorithm.plan(classifier, image_count)
    # Restarts that run side by side would all ignore `initial_delta`.
    return algorithm, plan if initial_delta is None else plan._replace(restarts=1)


def _remove_weak_types(state: Any) -> Any:
    """A resumed state has no weak types, and must run the same compiled code."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)


@jax.jit
def init_state(
    algorithm: Algorithm, key: Array, classifier: Classifier, initial_delta: Array | None = None
) -> Any:
    state = algorithm.init(jax.random.fold_in(key, 0), classifier)
    if isinstance(algorithm, Attack):
        if initial_delta is not None:
            state = algorithm.with_delta(state, classifier, algorithm.ball.project(initial_delta))
        delta = jax.eval_shape(algorithm.delta, state)
        if getattr(delta, "ndim", None) != 3:
            raise InputError(
                f"the perturbation of {type(algorithm).__name__}'s state must be an (H, W, C) "
                f"array, not {getattr(delta, 'shape', type(delta).__name__)}; "
                "change `init`, or override `delta(state)`"
            )
    return _remove_weak_types(state)


@jax.jit
def start_restart(algorithm: Algorithm, key: Array, classifier: Classifier, step: Array) -> Any:
    state = algorithm.start_restart(jax.random.fold_in(key, step), classifier, step)
    return _remove_weak_types(state)


@jax.jit
def merge_restarts(algorithm: Algorithm, states: Any, classifier: Classifier) -> Any:
    return _remove_weak_types(algorithm.merge_restarts(states, classifier))


def _restore_width(new_leaf: Any, old_leaf: Array) -> Any:
    """Cast `new_leaf` to `old_leaf`'s width. With `jax_enable_x64`, arithmetic widens it."""
    is_same_category = any(
        all(jnp.issubdtype(jnp.result_type(leaf), category) for leaf in (new_leaf, old_leaf))
        for category in (jnp.floating, jnp.integer)
    )
    return jnp.asarray(new_leaf, old_leaf.dtype) if is_same_category else new_leaf


def call_step(algorithm: Algorithm, *args: Any) -> tuple[Any, Any]:
    """Return `algorithm.step(*args)`, after checking that it is a pair."""
    result = algorithm.step(*args)
    if type(result) is not tuple or len(result) != 2:
        raise InputError(f"{type(algorithm).__name__}.step must return (state, info)")
    return result


@jax.jit
def take_step(
    algorithm: Algorithm, key: Array, step: Array, state: Any, model: Classifier, batch: Batch
) -> tuple[Any, dict[str, Array]]:
    """Take a run's `step`, counted from 0. Return the state, and `info` as a flat dict."""
    batch = batch.replace(images=convert_to_float(batch.images))
    new_state, info = call_step(algorithm, jax.random.fold_in(key, step + 1), state, model, batch)
    flat_info = {
        jax.tree_util.keystr(path, simple=True, separator="/") or "info": jnp.asarray(value)
        for path, value in jax.tree.leaves_with_path(info)
        if not isinstance(value, str)
    }
    return jax.tree.map(_restore_width, new_state, state), flat_info


def select_scalars(info: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in info.items() if value.ndim == 0}


@jax.jit
def get_final_delta(attack: Attack, state: Any) -> Array:
    delta = attack.ball.project(attack.delta(state))
    # Beyond ±1 a clipped pixel moves no further, and the array would appear to be in other units.
    return delta if getattr(attack, "clip", True) is False else jnp.clip(delta, -1, 1)
