"""Parse a model name into one `ModelSpec` for each model that it joins with "+".

A path may contain "+", "@", "#" and ":", so the parse depends on which files exist.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from uapjax.data.paths import find_path, list_matching_paths
from uapjax.data.signatures import HUB_WEIGHT_FILES
from uapjax.errors import InputError, suggest_choice
from uapjax.models.architectures.small import SMALL_MODELS
from uapjax.models.formats import is_model_path

HUB_NAMES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet34": "timm/resnet34.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet101": "timm/resnet101.a1h_in1k",
    "resnet152": "timm/resnet152.tv_in1k",
    "vgg16": "timm/vgg16.tv_in1k",
    "vgg19": "timm/vgg19.tv_in1k",
    "vit": "google/vit-base-patch16-224",
}
_REQUIRED_FILES = {  # of the architectures whose weights are not on the hub
    "caffenet": "MatConvNet's imagenet-caffe-ref.mat",
    "vgg-f": "MatConvNet's imagenet-vgg-f.mat",
    "googlenet": "torchvision's weights",
    "alexnet": "torchvision's weights",
}
# Any path of two components has the form of a hub name. Only these owners' names are built in.
_HUB_OWNERS = ("timm", "google", "facebook", "microsoft", "openai", "apple", "nvidia", "laion")
_FILE_SUFFIX = re.compile(
    r"(\.(safetensors|mat|pth|pt|th|bin|ckpt|msgpack|npz|tar|py))+(?=$|#|:)", re.IGNORECASE
)
_HUB_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")
_NORMALIZATION_SUFFIX = re.compile(r"(.+?)(?:#normali[sz]ation=([^#+]+))?", re.DOTALL)
_MAX_NAME_LENGTH = 10_000

type Root = str | Path | None


class ModelSpec(NamedTuple):
    """One model of a name, written as `[torch:]target[@source][#selector][#normalization=TEXT]`.

    Attributes:
        target_type: how to interpret `target`.
        target: a path, a small network, a hub repository, a factory or a timm architecture.
        source: the training data of a small network, or the path of a checkpoint.
        selector: one set of weights of a checkpoint, or "test" for timm's test resolution.
        use_torch: whether PyTorch runs the model through a callback.
        normalization: the input normalisation of a checkpoint, if the name gives it.
    """

    target_type: Literal["path", "small", "hub", "factory", "timm"]
    target: str
    source: str = ""
    selector: str = ""
    use_torch: bool = False
    normalization: str = ""


def _match_paths(text: str, root: Root) -> list[ModelSpec]:
    """Return a spec for each existing path that `text` names, as `PATH` or as `PATH#SELECTOR`."""
    return [
        ModelSpec("path", str(path), selector=selector)
        for name, selector in [(text, ""), *re.findall(r"^(.+)#([\w./-]+)$", text)]
        for path in list_matching_paths(name, root)
    ]


def _match_hub_name(text: str) -> ModelSpec | None:
    """Match `OWNER/NAME` or a key of `HUB_NAMES`."""
    name, _, selector = text.partition("#")
    name = HUB_NAMES.get(name, name)
    is_valid = _HUB_REPOSITORY.fullmatch(name) and not _FILE_SUFFIX.search(name)
    return ModelSpec("hub", name, selector=selector) if is_valid and "+" not in selector else None


def _match_builtin_name(text: str, root: Root) -> ModelSpec | None:
    """Match a small network whose training data exists, or a hub name of `_HUB_OWNERS`."""
    name, _, data = text.partition("@")
    if name in SMALL_MODELS:
        has_data = re.fullmatch(r"|digits|(tfds|builtin):[^+]+", data) or list_matching_paths(
            data, root
        )
        return ModelSpec("small", name, data) if has_data else None
    spec = _match_hub_name(text)
    return spec if spec and spec.target.partition("/")[0] in _HUB_OWNERS else None


def _match_local_model(text: str, root: Root) -> ModelSpec | None:
    """Match a model file or directory. Raise `InputError` if `text` is also a built-in name."""
    for spec in _match_paths(text, root):
        path = spec.target
        if is_model_path(Path(path)) or (_FILE_SUFFIX.search(text) and os.path.isfile(path)):
            if all(_match_builtin_name(name, root) for name in text.split("+")):
                prefixed_name = "+".join(
                    f"{'hf' if _HUB_REPOSITORY.match(name) else 'builtin'}:{name}"
                    for name in text.split("+")
                )
                raise InputError(
                    f"{text} names both a built-in model and a local one; "
                    f"write {prefixed_name} or ./{text}"
                )
            return spec
    return None


def _iterate_architecture_matches(text: str, root: Root) -> Iterator[ModelSpec]:
    """Yield each parse of `text` as a factory or a timm architecture, with `source` unresolved."""
    for match in re.finditer(r"(?<=\.py):(?P<name>[\w.]+)(?=$|@(?P<source>.+))", text):
        for path in list_matching_paths(text[: match.start()], root):
            yield ModelSpec("factory", f"{path}:{match['name']}", match["source"] or "")
    module_match = re.fullmatch(r"([\w.]+(?<!\.py):[\w.]+)(?:@(.+))?", text)
    if module_match:  # package.module:name
        yield ModelSpec("factory", module_match[1], module_match[2] or "")
    timm_match = re.fullmatch(r"(?:timm/)?([\w.-]+)@(.+)", text)
    if timm_match:
        yield ModelSpec("timm", timm_match[1], timm_match[2])


def _match_architecture(text: str, root: Root) -> ModelSpec | None:
    """Match a factory or a timm architecture whose checkpoint, if it names one, exists."""
    for spec in _iterate_architecture_matches(text, root):
        if not spec.source:
            return spec
        checkpoints = _match_paths(spec.source, root)
        if checkpoints:
            return spec._replace(source=checkpoints[0].target, selector=checkpoints[0].selector)
    return None


def _match_model(text: str, root: Root) -> ModelSpec | None:
    """Return the one model that `text` names, if every local file that it requires exists."""
    prefix, _, remainder = text.partition(":")
    if prefix == "builtin":
        return _match_builtin_name(remainder, root)
    if prefix == "hf":
        return _match_hub_name(remainder)
    spec = _match_local_model(text, root) or _match_builtin_name(text, root)
    if spec is None and prefix == "torch":
        spec = _match_model(remainder, root)
        return spec._replace(use_torch=True) if spec else None
    return spec or _match_architecture(text, root)


def _guess_model(text: str, root: Root) -> ModelSpec:
    """Handle a `text` that `_match_model` rejects.

    Return a hub name of another owner, or a spec whose loader raises a specific error. Otherwise
    raise `InputError` with a hint.
    """
    if text.startswith("torch:"):
        return _guess_model(text.removeprefix("torch:"), root)._replace(use_torch=True)
    text = text.removeprefix("builtin:")
    target, separator, source = text.partition("@")
    if target in SMALL_MODELS:
        return ModelSpec("small", target, source)
    if text in _REQUIRED_FILES:
        raise InputError(f"{text} is not on the hub; pass a file with {_REQUIRED_FILES[text]}")
    spec = next(iter(_match_paths(text, root)), None) or _match_hub_name(text)
    if spec:
        return spec
    if re.fullmatch(r"[\w-]+\.[\w-]+", text) and not _FILE_SUFFIX.search(text):
        raise InputError(f"no such model file or directory: {text}; did you mean timm/{text}?")
    if re.fullmatch(r"[\w-]*", text):
        hint = suggest_choice(text, [*SMALL_MODELS, *HUB_NAMES, *_REQUIRED_FILES])
        raise InputError(f"unknown model {text!r}; {hint} (timm's hub names are timm/{text}.TAG)")
    is_source_missing = separator and (_match_architecture(target, root) or target.isidentifier())
    raise InputError(f"no such model file or directory: {source if is_source_missing else text}")


def _split_normalization(text: str) -> tuple[str, str]:
    """Return `text` without a final `#normalization=VALUE`, and that value or ""."""
    match = _NORMALIZATION_SUFFIX.fullmatch(text)
    return (match[1], match[2] or "") if match else (text, "")


def _split_members(name: str, root: Root) -> Iterator[str]:
    """Split `name` at each "+" that is not inside a path. The longest match takes precedence."""
    if len(name) > _MAX_NAME_LENGTH or name.count("+") > 100:
        raise InputError(f"a model name is limited to {_MAX_NAME_LENGTH:,} characters and 100 '+'")
    tokens = name.split("+")
    while tokens:
        token_count = len(tokens)
        while token_count > 1 and not _match_model(
            _split_normalization("+".join(tokens[:token_count]).strip())[0], root
        ):
            token_count -= 1
        yield "+".join(tokens[:token_count]).strip()
        del tokens[:token_count]


def parse_model_name(name: str | Path, root: Root = None) -> list[ModelSpec]:
    """Return a spec for each member of `name`. Relative paths are searched under `root` first."""
    if isinstance(name, str):
        return [
            (_match_model(text, root) or _guess_model(text, root))._replace(normalization=value)
            for text, value in map(_split_normalization, _split_members(name, root))
        ]
    path = find_path(os.fspath(name), root)
    if path is None:
        raise InputError(f"no such model file or directory: {name}")
    return [ModelSpec("path", str(path))]


def _get_stem(path: str) -> str:
    """Return the file name without suffixes, or the directory name for a hub weight file."""
    *directories, file_name = re.split(r"[/\\]", path.rstrip("/\\"))
    if directories and file_name in HUB_WEIGHT_FILES:
        return directories[-1]
    return _FILE_SUFFIX.sub("", file_name)


def _get_member_label(text: str) -> str:
    text = re.sub(r"^((torch|builtin|hf):)+", "", _split_normalization(text)[0])
    target = text.partition("@")[0]
    if target in SMALL_MODELS:
        return target
    match = re.fullmatch(r"(.+:[\w.]+|(?:timm/)?[\w.-]+)@(.+)", text)  # ARCHITECTURE@CHECKPOINT
    return "@".join(map(_get_stem, match.groups() if match else [text]))


def get_short_label(name: str | Path, root: Root = None) -> str:
    """Return a model's label for a table: `name` without directories, suffixes or training data.

    >>> get_short_label("lenet@data/letters+weights/resnet20.th+timm/resnet18.a1_in1k")
    'lenet+resnet20+resnet18.a1_in1k'
    """
    try:
        members = list(_split_members(name, root)) if isinstance(name, str) else [str(name)]
    except InputError:
        members = [str(name)]
    return "+".join(map(_get_member_label, members))
