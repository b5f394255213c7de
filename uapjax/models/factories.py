"""Load a user's own architecture from `file.py:factory`, with or without a checkpoint."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from uapjax.core.adapters import split_nnx, wrap_linen
from uapjax.core.classifier import Classifier
from uapjax.core.encoder import Encoder
from uapjax.errors import InputError, check_choice
from uapjax.models.architectures.layers import Normalized
from uapjax.models.checkpoints import Checkpoint
from uapjax.models.timm_models import wrap_timm_module
from uapjax.models.user_code import import_object
from uapjax.models.weights import restore_torch_module, restore_tree

_DESCRIPTION_KEYS = ("input_shape", "mean", "std", "class_names", "preprocessing", "encoder")


class _NormalizedLinen(linen.Module):
    """The Linen counterpart of `Normalized`."""

    network: Any
    mean: tuple[float, ...]
    std: tuple[float, ...]
    call_kwargs: tuple[tuple[str, Any], ...]

    def __call__(self, images: Any) -> Any:
        normalized = (images - jnp.asarray(self.mean)) / jnp.asarray(self.std)
        return self.network(normalized, **dict(self.call_kwargs))


def _get_stored_normalization(checkpoint: Checkpoint | None) -> Sequence[tuple[float, ...]]:
    """Return the (mean, std) that `checkpoint` stores beside the restored weights, or ()."""
    normalization = checkpoint and checkpoint.normalization
    return (normalization.mean, normalization.std) if normalization else ()


# In the three functions below, `model_class` is `Classifier` or `Encoder`, and `normalization` is
# (mean, std) or empty.
def _wrap_linen_module(
    model_class: type[Classifier],
    module: Any,
    checkpoint: Checkpoint | None,
    normalization: Sequence[Any],
    **description: Any,
) -> Classifier:
    if checkpoint is None:
        raise InputError("a Linen module contains no weights; write file.py:factory@CHECKPOINT")
    apply = wrap_linen(module, {})
    images = jnp.zeros((1, *description["input_shape"]))
    abstract_variables = jax.eval_shape(
        lambda: apply.module.init(jax.random.key(0), images, **dict(apply.options))
    )
    variables = restore_tree(abstract_variables, checkpoint)
    normalization = normalization or _get_stored_normalization(checkpoint)
    if normalization:
        module = _NormalizedLinen(apply.module, *normalization, apply.options)  # type: ignore[call-arg, arg-type]
        variables = {collection: {"network": tree} for collection, tree in variables.items()}
    return model_class.from_linen(module, variables, **description)


def _wrap_nnx_module(
    model_class: type[Classifier],
    module: Any,
    checkpoint: Checkpoint | None,
    normalization: Sequence[Any],
    **description: Any,
) -> Classifier:
    apply, state = split_nnx(module, {})
    module = nnx.merge(apply.graph, restore_tree(state, checkpoint) if checkpoint else state)
    normalization = normalization or _get_stored_normalization(checkpoint)
    if normalization:
        module = Normalized(module, *normalization)
    return model_class.from_nnx(module, call_kwargs=dict(apply.options), **description)


def _wrap_torch_module(
    model_class: type[Classifier],
    module: Any,
    checkpoint: Checkpoint | None,
    normalization: Sequence[Any],
    **description: Any,
) -> Classifier:
    from uapjax.backend.pytorch.modules import NormalisedModule

    if checkpoint:
        restore_torch_module(module, checkpoint)
    normalization = normalization or _get_stored_normalization(checkpoint)
    if normalization:
        module = NormalisedModule(module, *normalization)
    return model_class.from_torch(module, **description)


def _pop_normalization(description: dict[str, Any]) -> list[tuple[float, ...]]:
    """Remove "mean" and "std" from `description` and return both, or [] if it has neither."""
    if "mean" not in description and "std" not in description:
        return []
    values = (description.pop("mean", 0), description.pop("std", 1))
    return [tuple(jnp.ravel(jnp.asarray(value, jnp.float32)).tolist()) for value in values]


def _restore_classifier(classifier: Classifier, checkpoint: Checkpoint) -> Classifier:
    if type(classifier.apply).__module__.startswith("uapjax.backend.pytorch"):
        raise InputError(
            "to load a checkpoint into a PyTorch module, the factory must "
            "return module, dict(input_shape=(H, W, C)), and not call from_torch"
        )
    params = restore_tree(classifier.params, checkpoint)
    if checkpoint.normalization:
        raise InputError(
            f"{checkpoint.path} contains a normaliser that the factory's Classifier lacks; "
            "return module, dict(input_shape=(H, W, C)) from the factory"
        )
    return classifier.with_params(params)


def _wrap_factory_result(
    result: Any, checkpoint: Checkpoint | None, use_torch: bool, reference: str
) -> Classifier:
    """Convert the `model` or `(model, description)` that the factory `reference` returned."""
    has_description = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
    model = result[0] if has_description else result
    description = dict(result[1]) if has_description else {}
    for key in description:
        check_choice("key of a model's description", key, _DESCRIPTION_KEYS)
    if isinstance(model, Classifier) and not description:
        return _restore_classifier(model, checkpoint) if checkpoint else model
    if hasattr(model, "pretrained_cfg"):  # a timm module
        if checkpoint:
            restore_torch_module(model, checkpoint)
        stored = dict(zip(("mean", "std"), _get_stored_normalization(checkpoint), strict=False))
        description = stored | description
        return wrap_timm_module(model, use_torch, **description)

    is_torch_module = "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
    if not (is_torch_module or isinstance(model, nnx.Module | linen.Module)):
        raise InputError(
            f"{reference} returned a {type(model).__name__}; return a Classifier, "
            "or an NNX, Linen or PyTorch module"
        )
    if "input_shape" not in description:
        raise InputError(
            f"{reference} must give the input_shape of its {type(model).__name__}: "
            "return model, dict(input_shape=(H, W, C), mean=..., std=...)"
        )
    normalization = _pop_normalization(description)
    model_class = Encoder if description.pop("encoder", False) else Classifier
    if isinstance(model, nnx.Module):
        return _wrap_nnx_module(model_class, model, checkpoint, normalization, **description)
    if isinstance(model, linen.Module):
        return _wrap_linen_module(model_class, model, checkpoint, normalization, **description)
    return _wrap_torch_module(
        model_class, model, checkpoint, normalization, translate=not use_torch, **description
    )


def load_factory(reference: str, checkpoint: Checkpoint | None, use_torch: bool) -> Classifier:
    """Call the factory `reference`, and load `checkpoint`, if any, into the model it returns."""
    with import_object(reference) as factory:
        return _wrap_factory_result(factory(), checkpoint, use_torch, reference)
