"""Load image models of transformers. Its ViT and ResNet classifiers use built-in architectures."""

from functools import partial
from pathlib import Path
from typing import Any

from uapjax.core.classes import resolve_class_names
from uapjax.core.classifier import Classifier
from uapjax.core.encoder import Encoder
from uapjax.data.library_errors import convert_library_errors
from uapjax.errors import InputError, make_missing_extra_error
from uapjax.models.architectures.resnet import build_resnet
from uapjax.models.architectures.vit import ViT
from uapjax.models.builtin import build_classifier
from uapjax.models.checkpoints import Checkpoint
from uapjax.models.processors import (
    add_class_defaults,
    check_input_spec,
    get_processor_config,
    parse_processor_config,
)
from uapjax.models.weights import format_truncated, rename_tensors

# From the tensor keys of transformers to those of the built-in architectures.
_VIT_RENAME_RULES = {
    r"^vit\.(embeddings\.|encoder\.)?": "",
    r"patch_embeddings\.projection": "patches",
    r"attention\.attention\.": "",
    r"attention\.output\.dense": "mix",
    r"intermediate\.dense": "expand",
    r"output\.dense": "contract",
}
_RESNET_RENAME_RULES = {
    r"^resnet\.embedder\.embedder\.convolution": "conv1",
    r"^resnet\.embedder\.embedder\.normalization": "bn1",
    r"^resnet\.encoder\.stages\.(\d)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    r"^classifier\.1": "fc",
}
# For each `model_type`, the values of config.json that the built-in architecture implements.
_SUPPORTED_SETTINGS: dict[str, dict[str, list[Any]]] = {
    "vit": {"hidden_act": ["gelu"], "num_channels": [3]},
    "resnet": {
        "hidden_act": ["relu"],
        "num_channels": [3],
        "embedding_size": [64],
        "hidden_sizes": [[64, 128, 256, 512], [256, 512, 1024, 2048]],
        "downsample_in_first_stage": [False],
        "downsample_in_bottleneck": [False],
    },
}


def _get_class_names(id2label: dict[Any, str]) -> list[str]:
    return [id2label[key] for key in sorted(id2label, key=int)]


def _is_builtin(config: dict[str, Any]) -> bool:
    """Return whether a built-in architecture computes the model that `config` describes."""
    supported = _SUPPORTED_SETTINGS.get(config["model_type"])
    has_bottleneck = config.get("hidden_sizes", [0])[0] == 256
    return (
        supported is not None
        and all("ForImageClassification" in name for name in config.get("architectures") or ())
        and all(config[key] in values for key, values in supported.items() if key in config)
        and ("layer_type" not in config or has_bottleneck == (config["layer_type"] == "bottleneck"))
    )


def _load_builtin(
    weights_path: Path, config: dict[str, Any], processor_config: dict[str, Any]
) -> Classifier:
    is_vit = config["model_type"] == "vit"
    class_names = _get_class_names(config.get("id2label", {}))
    default_type = "ViT" if is_vit else "ConvNext"
    settings = add_class_defaults(processor_config, default_type) or get_processor_config(
        _load_processor(weights_path.parent)
    )
    input_spec = parse_processor_config(settings, default_type)
    tensors = rename_tensors(
        Checkpoint(weights_path).get_tensors(()),
        _VIT_RENAME_RULES if is_vit else _RESNET_RENAME_RULES,
    )
    if not is_vit:
        return build_classifier(
            "resnet", build_resnet, tensors, input_spec, class_names, weights_path
        )
    if input_spec.shape[:2] != (config["image_size"],) * 2:
        raise InputError(
            f"the ViT in {weights_path.parent} has image_size={config['image_size']}, "
            f"but its processor gives images of size {input_spec.shape[:2]}"
        )
    # The name includes the settings that the shapes of the weights do not determine.
    architecture = f"vit:{config['num_attention_heads']}:{config.get('layer_norm_eps')}"
    return build_classifier(
        architecture, partial(ViT, config), tensors, input_spec, class_names, weights_path
    )


def _import_transformers(purpose: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise make_missing_extra_error(purpose, "torch") from error
    return transformers


def _load_processor(directory: Path) -> Any:
    """Load the image processor, running no code from `directory`."""
    transformers = _import_transformers(f"the image processor in {directory}")
    with convert_library_errors(f"transformers cannot load {directory}"):
        return transformers.AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)


def _load_module(weights_path: Path, config: dict[str, Any]) -> Any:
    """Load the PyTorch module, running no code from its directory."""
    transformers = _import_transformers(f"a {config['model_type']} model")
    directory = weights_path.parent
    class_name = (config.get("architectures") or ["AutoModelForImageClassification"])[0]
    model_class = getattr(transformers, class_name, None) if class_name.isidentifier() else None
    if model_class is None or not (
        class_name.endswith(("Model", "Projection")) or "ImageClassification" in class_name
    ):
        raise InputError(
            f"{directory} contains a {class_name}, "
            "which is not an image classifier or encoder of transformers"
        )
    with convert_library_errors(f"transformers cannot load {directory}"):
        module, loading_info = model_class.from_pretrained(
            directory,
            use_safetensors="safetensors" in weights_path.name,
            attn_implementation="eager",
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )

    # transformers initializes missing weights randomly, so they are an error here. The exceptions
    # are the pooler and the mask token, which checkpoints often omit because they are unused.
    missing_keys = sorted(loading_info["missing_keys"])
    mismatches = [
        f"{key} is {tuple(actual_shape)}, not {tuple(expected_shape)}"
        for key, actual_shape, expected_shape in sorted(loading_info["mismatched_keys"])
    ]
    mismatches += [
        f"{key} is missing"
        for key in missing_keys
        if not key.startswith("pooler.") and "mask_token" not in key
    ]
    if mismatches:
        raise InputError(
            f"{directory} does not match its configuration: {format_truncated(mismatches)}"
        )
    if any(key.startswith("pooler.") for key in missing_keys):
        module.pooler = None
    return module


def load_transformers_model(
    weights_path: Path, config: dict[str, Any], processor_config: dict[str, Any], use_torch: bool
) -> Classifier:
    """Load a classifier or an encoder. If `use_torch`, PyTorch runs it through a callback."""
    if _is_builtin(config) and not use_torch:
        return _load_builtin(weights_path, config, processor_config)
    module = _load_module(weights_path, config)
    processor = _load_processor(weights_path.parent)
    from uapjax.backend.pytorch.modules import NormalisedModule
    from uapjax.models.towers import ImageTower

    processor_config = get_processor_config(processor)
    vision_config = getattr(module.config, "vision_config", module.config)
    input_spec = parse_processor_config(
        processor_config, channel_count=getattr(vision_config, "num_channels", 3)
    )
    is_bgr = bool(processor_config.get("do_flip_channel_order"))
    check_input_spec(processor, input_spec, is_bgr)
    tower = ImageTower(module, is_bgr)
    class_names = _get_class_names(module.config.id2label) if tower.is_classifier else []
    return (Classifier if tower.is_classifier else Encoder).from_torch(
        NormalisedModule(tower, input_spec.mean, input_spec.std),
        input_spec.shape,
        translate=not use_torch,
        preprocessing=input_spec.preprocessing,
        class_names=resolve_class_names(class_names, max(2, len(class_names)))
        if tower.is_classifier
        else None,
    )
