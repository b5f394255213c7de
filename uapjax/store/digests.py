"""Digests of settings, weights and code, from which a run's id is computed.

Built-in code is identified by its `behavior_version`, and users' code by its traced program.
No digest depends on the source text or on the private names of this package.
"""

import dataclasses
import enum
import functools
import hashlib
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uapjax.core.classifier import Classifier, run_model
from uapjax.core.classifier_cache import cache_per_classifier
from uapjax.store import programs

USER_CODE = "<custom>"  # prefix of the name of a user's class or function
_ALGORITHM_METHODS = ("init", "step", "plan", "delta", "validate", "done")
_GRADIENT_DIGITS = 3
NO_GRADIENT_ERRORS = (ValueError, NotImplementedError)  # that JAX raises for a missing rule


def hash_json(value: Any) -> str:
    """Return the digest of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def compute_run_id(identity: dict[str, Any]) -> str:
    """Return the 16-digit id of the run whose inputs are `identity`."""
    return hash_json(identity)[:16]


def convert_to_numpy(leaf: Any) -> np.ndarray:
    """Return `leaf` as a NumPy array. A PRNG key gives its key data."""
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return np.asarray(leaf)


def hash_arrays(tree: Any) -> str:
    """Return the digest of the dtypes, shapes and values of the leaves of `tree`."""
    digest = hashlib.sha256()
    for array in map(convert_to_numpy, jax.tree.leaves(tree)):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.ravel().view(np.uint8))
    return digest.hexdigest()[:32]


def hash_versions(versions: Iterable[int]) -> str:
    """Return the digest of the `behavior_version` values of the classes that some code consists of.

    Version 1 is omitted, so adding or splitting a class changes no digest, and an increment does.
    """
    return hash_json(sorted(version for version in versions if version != 1))


def iterate_versions(settings: Any) -> Iterator[int]:
    """Yield the `behavior_version` of each base class of `settings`, and those of its parts."""
    if dataclasses.is_dataclass(settings) and not isinstance(settings, type):
        yield from (vars(cls).get("behavior_version", 1) for cls in type(settings).__mro__)
        for field in dataclasses.fields(settings):
            yield from iterate_versions(getattr(settings, field.name))
    elif isinstance(settings, list | tuple):
        for part in settings:
            yield from iterate_versions(part)


def hash_program(program: Any) -> str:
    """Return the digest of a closed jaxpr and its constants. It may differ between JAX versions."""
    text, constants = programs.describe_program(program)
    return hash_json([text, hash_arrays(constants)])


def _get_image_type(classifier: Classifier) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, *classifier.input_shape), jnp.float32)


@cache_per_classifier
def has_host_callback(classifier: Classifier) -> bool:
    """Return whether the model runs code that JAX cannot trace, such as a PyTorch module."""
    program = run_model.trace(classifier, _get_image_type(classifier)).jaxpr
    return programs.has_callback(program.jaxpr)


def hash_behavior(classifier: Classifier, images: Any) -> str:
    """Return the digest of the model's outputs and input gradient for float `images`.

    The gradient is summarised in a few digits, since a GPU's backward pass is not deterministic.
    """
    model = classifier.disable_rewrite().replace(precision="float32")
    rng = np.random.default_rng(0)
    try:
        outputs, pullback = jax.vjp(model, jnp.asarray(images))
        (gradient,) = pullback(rng.standard_normal(outputs.shape, np.float32))
    except NO_GRADIENT_ERRORS:
        return hash_arrays(model(images))
    weights = rng.random(gradient.shape)
    sums = np.sum(np.abs(gradient) * weights), np.sum(np.maximum(gradient, 0) * weights)
    return hash_json([hash_arrays(outputs), *(f"{x:.{_GRADIENT_DIGITS}g}" for x in sums)])


def hash_architecture(classifier: Classifier) -> str:
    """Return `classifier.architecture` if it is set, else the digest of the forward pass."""
    return classifier.architecture or hash_program(
        jax.make_jaxpr(classifier.apply)(classifier.params, _get_image_type(classifier))
    )


@cache_per_classifier
def hash_classifier(classifier: Classifier) -> str:
    """Return the digest of a classifier's architecture and weights, and of any untraced code."""
    parts = [hash_architecture(classifier), hash_arrays(classifier.params)]
    if has_host_callback(classifier):
        images = np.random.default_rng(0).random((2, *classifier.input_shape), np.float32)
        parts.append(hash_behavior(classifier, images))
    return hash_json(parts)


@cache_per_classifier
def hash_model_code(classifier: Classifier) -> str:
    """Return `classifier.code_digest` if it is set, else the digest of the backward pass.

    This covers what `hash_classifier` omits: behavior versions and custom gradient rules.
    """
    if classifier.code_digest:
        return classifier.code_digest
    unoptimized = classifier.disable_rewrite().replace(precision="float32")

    def compute_gradient(model: Classifier, images: jax.Array) -> Any:
        outputs, pullback = jax.vjp(model, images)
        return pullback(outputs)

    try:
        return hash_program(
            jax.make_jaxpr(compute_gradient)(unoptimized, _get_image_type(classifier))
        )
    except NO_GRADIENT_ERRORS:  # evaluation and gradient-free attacks still work
        return "no gradient"


def describe_settings(value: Any) -> Any:
    """Return settings as JSON. Arrays and models become digests, and code becomes its name."""
    if isinstance(value, Classifier):
        return hash_json([hash_classifier(value), hash_model_code(value)])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {
            field.name: describe_settings(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if not field.metadata.get("neutral")
        }
        return {"name": _get_code_name(type(value))} | fields
    if isinstance(value, functools.partial):
        return describe_settings([value.func, value.args, value.keywords])
    if isinstance(value, dict):
        return {str(key): describe_settings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe_settings(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.item() if value.ndim == 0 else hash_arrays(value)
    if isinstance(value, enum.Enum | PurePath):
        return str(value)
    return value if isinstance(value, str | int | float | None) else _get_code_name(value)


def _get_code_name(code: Any) -> str:
    """Return the name of a class or function, prefixed with `USER_CODE` unless it is built in.

    Built-in code is importable from uapjax or optax by that name, and has no patched method.
    """
    module = getattr(code, "__module__", None) or ""
    name = getattr(code, "__name__", "")
    methods = (getattr(code, method) for method in _ALGORITHM_METHODS if hasattr(code, method))
    is_builtin = (
        module.partition(".")[0] in ("uapjax", "optax")
        and getattr(sys.modules[module], name, None) is code
        and all(getattr(method, "__module__", "").startswith("uapjax") for method in methods)
    )
    return name if is_builtin else USER_CODE + name
