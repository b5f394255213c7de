"""Wrap a built-in network as a `Classifier` that is identified by its `behavior_version`."""

from typing import Any

from uapjax.core.adapters import split_nnx
from uapjax.core.classifier import Classifier
from uapjax.core.preprocessing import Preprocessing
from uapjax.store import digests


def wrap_builtin_model(
    model: Any,
    input_shape: tuple[int, ...],
    preprocessing: Preprocessing,
    architecture: str | None,
    class_names: tuple[str, ...] | None = None,
) -> Classifier:
    """Wrap a built-in network, optionally inside `Normalized`, without checking its outputs.

    `code_digest` depends only on the `behavior_version` of the two modules.
    """
    network = getattr(model, "network", model)
    code_digest = digests.hash_versions([model.behavior_version, network.behavior_version])
    apply, params = split_nnx(model, {})
    return Classifier(
        apply, params, input_shape, class_names, preprocessing, architecture, code_digest
    )
