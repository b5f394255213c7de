"""Load a model directory in the layout of the Hugging Face hub, or download one."""

import contextlib
import json
from pathlib import Path
from typing import Any

from uapjax.core.classifier import Classifier
from uapjax.data.library_errors import convert_library_errors
from uapjax.data.signatures import HUB_WEIGHT_FILES
from uapjax.data.text import read_text
from uapjax.errors import InputError
from uapjax.models.formats import MAX_JSON_BYTES, find_hub_weights
from uapjax.models.timm_models import load_timm_model
from uapjax.models.transformers_models import load_transformers_model

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def _read_json_object(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path.parent} has no {path.name}")
    text = read_text(path, MAX_JSON_BYTES)
    with convert_library_errors(f"{path} is not valid JSON"):
        content = json.loads(text)
    if not isinstance(content, dict):
        raise InputError(f"{path} must contain a JSON object, not a {type(content).__name__}")
    return content


def _read_processor_config(directory: Path) -> dict[str, Any]:
    """Return the image processor's settings, which a multimodal model nests in a combined file."""
    image_path, combined_path = (directory / name for name in _PROCESSOR_FILES)
    combined_config = _read_json_object(combined_path) if combined_path.is_file() else {}
    return combined_config.get("image_processor") or _read_json_object(image_path)


def find_pretrained_weights(path: Path) -> Path | None:
    """Return the weight file that `path` is or contains, if timm or transformers saved it."""
    weights_path = find_hub_weights(path) if path.is_dir() else path
    if weights_path is None or weights_path.name not in HUB_WEIGHT_FILES:
        return None
    config_path = weights_path.with_name("config.json")
    config = _read_json_object(config_path) if config_path.exists() else {}
    return weights_path if "architecture" in config or "model_type" in config else None


def load_pretrained_model(weights_path: Path, use_torch: bool, selector: str) -> Classifier:
    """Load the timm or transformers model of `weights_path`. `selector` is the text after "#"."""
    directory = weights_path.parent
    config = _read_json_object(directory / "config.json")
    try:
        if "architecture" in config:
            return load_timm_model(weights_path, config, use_torch, selector)
        if selector:
            raise InputError(f"#{selector} does not apply to the transformers model in {directory}")
        processor_config = _read_processor_config(directory)
        return load_transformers_model(weights_path, config, processor_config, use_torch)
    except KeyError as error:
        raise InputError(f"the configuration in {directory} has no key {error}") from error


def _download_first_existing(repository: str, revision: str | None, *file_names: str) -> Path:
    """Download the first of `file_names` that `repository` has, and return its cached path."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for file_name in file_names[:-1]:
        with contextlib.suppress(EntryNotFoundError):
            return Path(hf_hub_download(repository, file_name, revision=revision))
    return Path(hf_hub_download(repository, file_names[-1], revision=revision))


def download_hub_model(repository: str) -> Path:
    """Download the hub model `repository`, and return its directory in the local cache."""
    from huggingface_hub.errors import EntryNotFoundError

    with convert_library_errors(f"{repository} is not a local path, and its download failed"):
        config_path = _download_first_existing(repository, None, "config.json")
        revision = config_path.parent.name  # the commit hash, so that all files are of one commit
        if "architecture" not in _read_json_object(config_path):
            for file_name in _PROCESSOR_FILES:  # a model may have either or both
                with contextlib.suppress(EntryNotFoundError):
                    _download_first_existing(repository, revision, file_name)
        weights_path = _download_first_existing(repository, revision, *HUB_WEIGHT_FILES)
        if weights_path.suffix == ".json":
            for shard_name in set(_read_json_object(weights_path)["weight_map"].values()):
                _download_first_existing(repository, revision, shard_name)
        return config_path.parent
