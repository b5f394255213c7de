"""Load a classifier or an encoder by its name or path."""

import logging
import re
from pathlib import Path

from uapjax.core.classifier import Classifier
from uapjax.core.normalization import Normalization, parse_normalization
from uapjax.errors import InputError
from uapjax.models import builtin, formats, pretrained
from uapjax.models.checkpoints import Checkpoint, WeightSelectionError
from uapjax.models.ensembles import ensemble
from uapjax.models.factories import load_factory
from uapjax.models.names import ModelSpec, Root, parse_model_name
from uapjax.models.small_models import load_small_model
from uapjax.models.timm_models import load_timm_checkpoint
from uapjax.models.weights import Tensors, count_tensors

log = logging.getLogger("uapjax")

# timm's anti-aliased ResNets have the same tensor keys and shapes as standard ones.
# (number of blocks, width of the first block, input size of the head): the variants
_ANTIALIASED_VARIANTS = {
    (8, 64, 512): ["resnetblur18"],
    (16, 64, 2048): ["resnetblur50", "resnetaa50"],
}


def _detect_antialiased_variant(path: Path, tensors: Tensors) -> str | None:
    """Return the anti-aliased ResNet that `tensors` fit and `path` or its directory is named for.

    Log a warning if `tensors` fit one and neither name identifies the architecture.
    """
    block_count = count_tensors(tensors, r"layer\d\.\d+\.conv1\.weight")
    sizes = (block_count, len(tensors["layer1.0.conv1.weight"]), tensors["fc.weight"].shape[1])
    variants = _ANTIALIASED_VARIANTS.get(sizes)
    if variants is None:
        return None
    for name in (path.name, path.absolute().parent.name):
        normalized_name = re.sub(r"[_-]", "", name.lower())
        for variant in variants:
            if variant in normalized_name:
                return variant
        if re.match(r"(?!.*(blur|alias)).*resnet(18|50)", normalized_name):
            return None
    log.warning(
        "%s is loaded as a standard ResNet, but %s has the same tensors; to load that, write %s@%s",
        path,
        " or ".join(variants),
        variants[0],
        path,
    )
    return None


def _load_checkpoint(checkpoint: Checkpoint, normalization: Normalization | None) -> Classifier:
    """Load a checkpoint that has no configuration, detecting the architecture from its tensors."""
    path = checkpoint.path
    try:
        name, tensors = builtin.detect_architecture(checkpoint)
        spec = builtin.ARCHITECTURES[name]
        input_spec = spec.input_spec.with_normalization(normalization or checkpoint.normalization)
        classifier = builtin.build_classifier(
            name, spec.build, tensors, input_spec, spec.class_names, path
        )
    except WeightSelectionError:
        raise  # The architecture was detected, so the hint below does not apply.
    except InputError as error:
        raise InputError(
            f"{error}. Specify its architecture: file.py:factory@{path} or TIMM_NAME@{path}"
        ) from error
    variant = _detect_antialiased_variant(path, tensors) if name == "resnet" else None
    if variant:
        return load_timm_checkpoint(variant, checkpoint, normalization)
    is_known = normalization or checkpoint.normalization
    return classifier if is_known else builtin.mark_assumed(classifier, input_spec)


def _is_matconvnet_file(path: Path) -> bool:
    return path.is_file() and formats.detect_file_format(path) == "matlab"


def _load_member(spec: ModelSpec, root: Root, default_normalization: str | None) -> Classifier:
    target_type, target, source, selector, use_torch, normalization_text = spec
    normalization_text = normalization_text or default_normalization or ""
    normalization = parse_normalization(normalization_text) if normalization_text else None
    if target_type == "timm":
        checkpoint = Checkpoint(Path(source), selector)
        return load_timm_checkpoint(target, checkpoint, normalization, use_torch)
    path = Path(target)
    is_bare_checkpoint = target_type == "path" and not (
        use_torch or pretrained.find_pretrained_weights(path) or _is_matconvnet_file(path)
    )
    if is_bare_checkpoint:
        return _load_checkpoint(Checkpoint(path, selector), normalization)
    if normalization:
        raise InputError(f"{target} specifies its own normalisation; omit {normalization_text!r}")
    if target_type == "factory":
        return load_factory(
            target, Checkpoint(Path(source), selector) if source else None, use_torch
        )
    path = pretrained.download_hub_model(target) if target_type == "hub" else path
    weights_path = None if target_type == "small" else pretrained.find_pretrained_weights(path)
    if weights_path:
        return pretrained.load_pretrained_model(weights_path, use_torch, selector)
    if use_torch:
        raise InputError(
            f"{target} has no PyTorch module to run; omit torch:, or specify the architecture"
        )
    if target_type == "small":
        return load_small_model(target, source, root)
    if _is_matconvnet_file(path):
        from uapjax.models.matconvnet import load_matconvnet

        return load_matconvnet(path)
    return _load_checkpoint(Checkpoint(path, selector), None)  # a hub model with no architecture


def load_model(
    name: str | Path, root: Root = None, *, normalization: str | None = None
) -> Classifier:
    """Load a classifier or an encoder, with its preprocessing and class names.

    Args:
        name: a short name ("lenet", "resnet18"), a small network and its training data
            ("lenet@DATA"), a hub name ("timm/resnet18.a1_in1k"), a checkpoint file or directory,
            "file.py:factory", an architecture and its weights ("file.py:factory@CHECKPOINT"),
            or several of these joined by "+" for an ensemble. With the prefix "torch:", PyTorch
            runs the model. A `Path` is always treated as a path.
        root: the directory in which relative paths in `name` are searched, before the working
            directory.
        normalization: the input normalisation of a checkpoint that has no configuration: "none",
            "imagenet" or another name, or "MEAN:STD". A member of `name` may also end with
            "#normalization=...".

    Returns:
        A `Classifier` that maps (N, H, W, C) pixels in [0, 1] to (N, classes) logits, or an
        `Encoder` that maps them to (N, size) embeddings.

    Raises:
        InputError: `name` is unknown or ambiguous, or its files do not match the architecture.

    Example:
        >>> classifier = load_model("resnet18")  # doctest: +SKIP
        >>> classifier.input_shape  # doctest: +SKIP
        (224, 224, 3)
    """
    members = [_load_member(spec, root, normalization) for spec in parse_model_name(name, root)]
    return members[0] if len(members) == 1 else ensemble(members)
