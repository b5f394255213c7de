"""Validate a user's transform on test images, before an attack or an evaluation relies on it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from uapjax.core.pixels import check_units
from uapjax.core.transforms.base import Function, Transform
from uapjax.core.transforms.chain import Chain
from uapjax.errors import InputError

_REPEAT_COUNT = 64  # a transform may act with a small probability
_GRADIENT_IMAGE_COUNT = 8
_REPEAT_TOLERANCE = 1e-4  # a GPU's rounding may vary between calls


def check_transform(
    transform: Transform | None, shape: tuple[int, ...], needs_gradient: bool = False
) -> None:
    """Raise `InputError` if a user's transform has a wrong output, randomness or gradient.

    `shape` is the (H, W, C) of an image. A transform whose settings are traced is not checked.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(transform)):
        return
    for part in _iterate_user_parts(transform):
        with jax.core.eval_context():
            keys = jax.random.split(jax.random.key(0), _GRADIENT_IMAGE_COUNT)
            images = jnp.asarray(np.random.default_rng(0).random((len(keys), *shape), np.float32))
            _check_outputs(part, _select_uncompiled(part, needs_gradient), keys[:1], images[:1])
            if needs_gradient:
                _check_gradient(part, keys, images)


def _iterate_user_parts(transform: Transform | None) -> Iterator[Transform]:
    if isinstance(transform, Chain):
        for part in transform.parts:
            yield from _iterate_user_parts(part)
    elif transform is not None:
        is_builtin = type(transform).__module__.startswith("uapjax.")
        if isinstance(transform, Function) or not is_builtin:
            yield transform


def _select_uncompiled(transform: Transform, needs_gradient: bool) -> Callable[..., Any]:
    """Return the code that will run, without `jit`, which would freeze one random draw."""
    if needs_gradient or type(transform).real in (Transform.real, Function.real):
        return transform.apply_eagerly
    return transform.apply_real


def _check_outputs(
    transform: Transform, apply: Callable[..., Any], keys: Array, images: Array
) -> None:
    expected = np.asarray(apply(keys, images))
    check_units(expected, f"the output of the transform {transform}")
    for _ in range(_REPEAT_COUNT):
        if not np.allclose(apply(keys, images), expected, atol=_REPEAT_TOLERANCE, equal_nan=True):
            raise InputError(
                f"the transform {transform} gives different results for one key, so clean and "
                "attacked images would get different draws; take all randomness from its key, "
                "with jax.random or with np.random.default_rng(np.array(jax.random.key_data(key)))"
            )


def _check_gradient(transform: Transform, keys: Array, images: Array) -> None:
    try:
        outputs, pullback = jax.vjp(lambda images: transform.each(keys, images), images)
        (gradient,) = pullback(outputs + images)
    except InputError:
        raise
    except Exception as error:  # the eager call succeeded, so the cause is the tracing
        raise InputError(
            f"JAX cannot differentiate the transform {transform} ({type(error).__name__}); write "
            "it with jax.numpy, or subclass uapjax.transforms.Transform with a differentiable "
            "`one` and with this code as `real`"
        ) from error
    is_finite = np.isfinite(gradient).all()
    if not (is_finite and gradient.any()):
        raise InputError(
            f"the gradient of the transform {transform} is {'zero' if is_finite else 'not finite'},"
            " so an attack cannot follow it; wrap the function as "
            "uapjax.with_surrogate_gradient(function)"
        )
