"""Load timm's models, each with the preprocessing that its configuration specifies."""

import math
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from uapjax.core.classes import resolve_class_names
from uapjax.core.classifier import Classifier
from uapjax.core.encoder import Encoder
from uapjax.core.normalization import Normalization
from uapjax.core.preprocessing import Preprocessing
from uapjax.errors import InputError, check_choice, make_missing_extra_error
from uapjax.models.builtin import InputSpec, load_builtin_model, mark_assumed
from uapjax.models.checkpoints import Checkpoint
from uapjax.models.weights import restore_torch_module

# Only these are built in. Other variants can have the same tensors but compute another function.
_BUILTIN_ARCHITECTURE = re.compile(
    r"resnet(18|34|50|101|152)|wide_resnet(50|101)_2|resnext(50|101)_(32|64)x\d+d|vgg1[1369]"
)
_DEFAULT_MODEL_ARGS = {"global_pool": "avg", "in_chans": 3}
# For the image tower of a contrastive model, `num_classes` is the size of its embedding.
_CONTRASTIVE_MODEL = re.compile(r"(?!.*_ft_in).*(clip|_pe_core|_mci)")
_EMBEDDING_SIZES = (256, 384, 512, 640, 768, 1024, 1152, 1280, 1536)


def _import_timm(architecture: str) -> Any:
    """Return the `timm` module. Raise `InputError` if it is missing or has no `architecture`."""
    try:
        import timm
    except ImportError as error:
        raise make_missing_extra_error(f"the architecture {architecture}", "torch") from error
    if not timm.is_model(architecture):
        closest_names = get_close_matches(architecture, timm.list_models(), n=5, cutoff=0)
        check_choice("timm architecture", architecture, closest_names)
    return timm


def _get_input_spec(config: Mapping[str, Any], resolution: str = "") -> InputSpec:
    """Return the training input, or with `resolution="test"` that of timm's reported accuracy."""
    if resolution:
        check_choice("size", resolution, ["test"])
        overrides = {key: config.get(f"test_{key}") for key in ("input_size", "crop_pct")}
        config = {**config, **{key: value for key, value in overrides.items() if value}}
    channel_count, height, width = config["input_size"]
    crop_mode = config.get("crop_mode") or "center"
    check_choice("crop mode", crop_mode, ["center", "squash"])
    crop_fraction = config.get("crop_pct") or 0.875
    resize = (math.floor(height / crop_fraction), math.floor(width / crop_fraction))
    preprocessing = Preprocessing(
        resize[0] if resize[0] == resize[1] else resize,
        config["interpolation"],
        squash=crop_mode == "squash",
        pad=crop_fraction > 1,
    )
    return InputSpec((height, width, channel_count), preprocessing, config["mean"], config["std"])


def _get_class_names(config: Mapping[str, Any], class_count: int) -> Sequence[str]:
    """Return the names in `config`. A class that a dictionary omits is named by its index."""
    names = config.get("label_names") or config.get("labels") or ()
    if isinstance(names, Mapping):
        return [names.get(str(index), names.get(index, str(index))) for index in range(class_count)]
    return names


def wrap_timm_module(
    module: Any, use_torch: bool = False, resolution: str = "", **description: Any
) -> Classifier:
    """Wrap a timm `module` with its normalization. One that has no head becomes an `Encoder`.

    `description` comes from a user's factory, and overrides the module's configuration.
    """
    import timm

    from uapjax.backend.pytorch.modules import NormalisedModule

    # The resolved values account for the `img_size` and `in_chans` that the module was built with.
    config = dict(module.pretrained_cfg) | timm.data.resolve_input_data_config(module)
    input_spec = _get_input_spec(config, resolution)
    class_count = module.num_classes
    class_names = _get_class_names(config, class_count)
    is_contrastive = (
        _CONTRASTIVE_MODEL.match(f"{config.get('architecture')}.{config.get('tag')}")
        and class_count in _EMBEDDING_SIZES
        and not class_names
    )
    is_encoder = description.pop("encoder", not class_count or is_contrastive)
    normalized_module = NormalisedModule(
        module, description.pop("mean", input_spec.mean), description.pop("std", input_spec.std)
    )
    defaults: dict[str, Any] = {
        "input_shape": input_spec.shape,
        "preprocessing": (
            Preprocessing() if "input_shape" in description else input_spec.preprocessing
        ),
        "class_names": None
        if is_encoder
        else resolve_class_names(class_names, max(2, class_count)),
    }
    return (Encoder if is_encoder else Classifier).from_torch(
        normalized_module, translate=not use_torch, **defaults | description
    )


def load_timm_checkpoint(
    name: str, checkpoint: Checkpoint, normalization: Normalization | None, use_torch: bool = False
) -> Classifier:
    """Load `checkpoint` into the timm architecture `name`, with the checkpoint's class count."""
    timm = _import_timm(name)
    try:
        config = timm.get_pretrained_cfg(name).to_dict()
    except (RuntimeError, AttributeError) as error:
        raise InputError(f"timm has no configuration for {name}: {error}") from error
    head = config["classifier"]
    head_suffix = f".{head[0] if isinstance(head, list | tuple) else head}.weight"
    head_sizes = (
        len(array)
        for key, array in checkpoint.arrays.items()
        if f".{key}".replace("/", ".").endswith(head_suffix)
    )
    class_count = next(head_sizes, 0)  # A head under another key is then reported as unexpected.
    module = timm.create_model(name, num_classes=class_count)
    restore_torch_module(module, checkpoint)
    normalization = normalization or checkpoint.normalization
    input_spec = _get_input_spec(config).with_normalization(normalization)
    if _BUILTIN_ARCHITECTURE.fullmatch(name.partition(".")[0]) and class_count and not use_torch:
        classifier = load_builtin_model(checkpoint, input_spec)
    else:
        classifier = wrap_timm_module(module, use_torch, mean=input_spec.mean, std=input_spec.std)
    return classifier if normalization else mark_assumed(classifier, input_spec)


def _create_pretrained_module(name: str, checkpoint: Checkpoint) -> Any:
    """Return the timm module `name` with the configuration that is stored with `checkpoint`."""
    timm = _import_timm(name)
    import torch
    from timm.models._hub import load_model_config_from_path

    directory = checkpoint.path.parent
    try:
        config, _, model_args = load_model_config_from_path(directory)
        state = {key: torch.tensor(array) for key, array in checkpoint.get_tensors(()).items()}
        # timm must load `state`, and no file that the configuration names.
        config |= {"state_dict": state, "source": "", "file": None, "custom_load": False}
        model_args = {key: value for key, value in model_args.items() if key != "checkpoint_path"}
        module = timm.create_model(name, pretrained=True, pretrained_cfg=config, **model_args)
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        reason = " ".join(str(error).split())[:600]
        raise InputError(f"timm cannot load {directory}: {reason}") from error
    module.pretrained_cfg.pop("state_dict", None)
    return module


def load_timm_model(
    weights_path: Path, config: dict[str, Any], use_torch: bool, resolution: str
) -> Classifier:
    """Load the weights and the `config` that timm's `save_for_hf` writes."""
    checkpoint = Checkpoint(weights_path)
    head_bias = checkpoint.arrays.get("fc.bias", checkpoint.arrays.get("head.fc.bias"))
    model_args = config.get("model_args") or {}
    is_builtin = _BUILTIN_ARCHITECTURE.fullmatch(config["architecture"]) and all(
        _DEFAULT_MODEL_ARGS.get(key) == value for key, value in model_args.items()
    )
    if is_builtin and head_bias is not None and not use_torch:
        config = config.get("pretrained_cfg", {}) | config
        return load_builtin_model(
            checkpoint,
            _get_input_spec(config, resolution),
            _get_class_names(config, len(head_bias)),
        )
    module = _create_pretrained_module(config["architecture"], checkpoint)
    return wrap_timm_module(module, use_torch, resolution)
