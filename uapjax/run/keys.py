"""The keys under which results are stored. A result is reused only if its key is equal.

Each key covers everything that its result depends on. Code that JAX cannot trace, such as a
PyTorch callback, is identified by its behaviour on real images in the key of a run, and makes a
score ineligible for reuse.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uapjax.attacks import steps
from uapjax.attacks.base import Algorithm, Batch
from uapjax.core.classifier import Classifier
from uapjax.core.pixels import convert_to_float
from uapjax.core.transforms import Transform
from uapjax.data.reader import Reader
from uapjax.errors import check_seed
from uapjax.store import digests, programs
from uapjax.store.perturbation import Perturbation

# Increase this when `evaluate` returns different results for the same inputs.
_SCORE_VERSION = 2
_PROBE_IMAGE_COUNT = 8


def compute_identity(
    classifier: Classifier, reader: Reader, settings: Any, seed: int
) -> dict[str, Any]:
    """Return a run's identity. `settings` is an algorithm with resolved defaults, or `DeepFool`."""
    check_seed(seed)
    description = digests.describe_settings(settings)
    code_digest = digests.hash_versions(digests.iterate_versions(settings))
    behaviors = []
    if digests.has_host_callback(classifier):
        behaviors.append(digests.hash_behavior(classifier, _read_probe_images(reader)))
    if digests.USER_CODE in str(description) and isinstance(settings, Algorithm):
        trace_digest, step_digests = _hash_algorithm(settings, classifier, reader)
        code_digest = digests.hash_json([code_digest, trace_digest])
        behaviors += step_digests
    target = getattr(settings, "target", None)
    optional_entries = {
        "behavior": behaviors and digests.hash_json(behaviors),
        "model_type": type(classifier) is not Classifier and type(classifier).__name__,
        "target_name": (
            target is not None
            and classifier.class_names
            and classifier.class_names[int(classifier.resolve_target(target))]
        ),
    }
    return {
        "attack": description,
        "attack_code": code_digest,
        "seed": int(seed),
        "weights_digest": digests.hash_classifier(classifier),
        "model_code": digests.hash_model_code(classifier),
        "data_digest": digests.hash_arrays(reader.compute_fingerprints()),
        "preprocessing": classifier.preprocessing.to_dict(),
        "input_shape": list(classifier.input_shape),
    } | {name: value for name, value in optional_entries.items() if value}


def compute_score_key(
    classifier: Classifier,
    reader: Reader,
    true_labels: np.ndarray | None,
    perturbation: Perturbation,
    through: Transform | None,
    **options: Any,
) -> str | None:
    """Return the key of an evaluation, or None if it runs code whose changes are undetectable.

    `options` are the further arguments of `evaluate` that affect its result.
    """
    code_digests = [
        _hash_threat(perturbation),
        _hash_transform(through, classifier.input_shape),
    ]
    if None in code_digests or digests.has_host_callback(classifier):
        return None
    return digests.hash_json(
        {
            "version": _SCORE_VERSION,
            "delta": digests.hash_arrays(perturbation.delta),
            "run": [perturbation.meta.get("run_id"), perturbation.target, perturbation.target_name],
            "model": hash_model(classifier, classifier.code_digest),
            "outputs": [type(classifier).__name__, classifier.class_names],
            "assumed_normalization": classifier.assumed_normalization,
            # An image's index in the source determines its random draws.
            "images": digests.hash_arrays([reader.compute_fingerprints(), reader.indices]),
            "labels": digests.hash_arrays(true_labels),
            "code": code_digests,
            **options,
        }
    )


def hash_model(classifier: Classifier, code_digest: str | None) -> str:
    """Return a digest of the weights and preprocessing of `classifier`, and of `code_digest`."""
    preprocessing = repr(classifier.preprocessing) + " padded" * classifier.preprocessing.pad
    return digests.hash_json([digests.hash_classifier(classifier), code_digest, preprocessing])


def _read_probe_images(reader: Reader, count: int = _PROBE_IMAGE_COUNT) -> jax.Array:
    """Return `count` images that are spread evenly over `reader`."""
    return convert_to_float(reader.pixels(np.linspace(0, len(reader) - 1, count).astype(int)))


def _hash_algorithm(
    algorithm: Any, classifier: Classifier, reader: Reader
) -> tuple[str, list[str]]:
    """Return the digest of the plan and the program of an algorithm that contains a user's code.

    If the program calls untraced code, also return the digest of one step on real images.
    """
    plan = algorithm.plan(classifier, len(reader))
    key = jax.random.key(0)

    def call_all_methods(algorithm: Any, model: Classifier, images: jax.Array) -> Any:
        state = steps.init_state(algorithm, key, model)
        state, info = steps.take_step(algorithm, key, 0, state, model, Batch.of(model, images))
        if plan.validate_every:
            state, info["score"] = algorithm.validate(state, lambda v, clip: (v + clip).mean())
        result = state if plan.trains else steps.get_final_delta(algorithm, state)
        return result, info, algorithm.done(state)

    model = classifier.disable_rewrite().prepare(plan.precision)
    images = jax.ShapeDtypeStruct((plan.batch_size, *classifier.input_shape), jnp.float32)
    program = jax.make_jaxpr(call_all_methods)(algorithm, model, images)
    trace_digest = digests.hash_json([repr(tuple(plan)), digests.hash_program(program)])
    if not programs.has_callback(program.jaxpr):
        return trace_digest, []
    results = call_all_methods(algorithm, model, _read_probe_images(reader, plan.batch_size))
    return trace_digest, [digests.hash_arrays(results)]


def _hash_threat(perturbation: Perturbation) -> str | None:
    """Return None for a user's threat, whose controls are computed in NumPy."""
    description = digests.describe_settings(perturbation.ball)
    return None if digests.USER_CODE in str(description) else digests.hash_json(description)


def _hash_transform(transform: Transform | None, shape: tuple[int, ...]) -> str | None:
    """Return None for a user's transform that JAX cannot trace in full."""
    description = digests.describe_settings(transform)
    if transform is None or digests.USER_CODE not in str(description):
        return digests.hash_json([description, list(digests.iterate_versions(transform))])
    keys = jax.random.split(jax.random.key(0), 1)
    try:
        program = jax.make_jaxpr(transform.apply_real)(keys, jnp.zeros((1, *shape), jnp.float32))
    except Exception:  # each library raises its own error for a tracer
        return None
    if programs.has_callback(program.jaxpr):
        return None
    return digests.hash_json([description, digests.hash_program(program)])
