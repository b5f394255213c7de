"""Detect a built-in architecture from a checkpoint's tensors, and build a classifier of it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from uapjax.core.classes import resolve_class_names
from uapjax.core.classifier import Classifier
from uapjax.core.normalization import NORMALIZATIONS, Normalization
from uapjax.core.preprocessing import Preprocessing
from uapjax.errors import InputError
from uapjax.models.architectures import cifar_uva, vgg
from uapjax.models.architectures.cifar_resnet import CifarResNet
from uapjax.models.architectures.googlenet import GoogLeNet
from uapjax.models.architectures.layers import Normalized
from uapjax.models.architectures.resnet import build_resnet
from uapjax.models.architectures.wrapping import wrap_builtin_model
from uapjax.models.checkpoints import Checkpoint
from uapjax.models.weights import Tensors, format_truncated, load_weights

_CIFAR10_CLASS_NAMES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"
)  # fmt: skip
_HEAD_BIAS_KEYS = ("fc.bias", "linear.bias", "dense.2.bias", "classifier.bias", "Dense_0.bias")


class InputSpec(NamedTuple):
    """The input that a network expects. The defaults are torchvision's."""

    shape: tuple[int, ...] = (224, 224, 3)
    preprocessing: Preprocessing = Preprocessing(256)
    mean: Sequence[float] = NORMALIZATIONS["imagenet"].mean
    std: Sequence[float] = NORMALIZATIONS["imagenet"].std

    def with_normalization(self, normalization: Normalization | None) -> "InputSpec":
        return (
            self._replace(mean=normalization.mean, std=normalization.std) if normalization else self
        )


class ArchitectureSpec(NamedTuple):
    """How to detect and build one architecture.

    Attributes:
        build: maps `(tensors, rngs)` to the network.
        required_keys: a checkpoint matches if it has all of these tensors.
        input_spec: the input to assume when no configuration file specifies it.
        class_names: the class names to assume, if the number of logits equals their number.
        convert_tensors: maps the checkpoint's tensors to those that `build` takes.
    """

    build: Callable[..., Any]
    required_keys: tuple[str, ...]
    input_spec: InputSpec = InputSpec()
    class_names: Sequence[str] = ()
    convert_tensors: Callable[[Tensors], Tensors] = dict


def _remove_auxiliary_heads(tensors: Tensors) -> Tensors:
    return {key: tensor for key, tensor in tensors.items() if not key.startswith("aux")}


def _make_uva_spec(build: Callable[..., Any], block_name: str) -> ArchitectureSpec:
    return ArchitectureSpec(
        build,
        (f"{block_name}_0.Conv_0.kernel", "Dense_0.kernel"),
        InputSpec((32, 32, 3), Preprocessing()).with_normalization(NORMALIZATIONS["cifar10"]),
        _CIFAR10_CLASS_NAMES,
    )


_RESNET_KEYS = ("conv1.weight", "layer1.0.conv1.weight")
_VGG_KEYS = ("features.0.weight", "features.0.bias")
# The first entry that matches a checkpoint is used. The names are part of the model digest.
ARCHITECTURES = {
    "cifar-resnet": ArchitectureSpec(
        CifarResNet,
        (*_RESNET_KEYS, "linear.weight"),
        InputSpec((32, 32, 3), Preprocessing()),
        _CIFAR10_CLASS_NAMES,
    ),
    "resnet": ArchitectureSpec(build_resnet, _RESNET_KEYS),
    "googlenet": ArchitectureSpec(
        GoogLeNet,
        ("inception3a.branch1.conv.weight",),
        InputSpec(mean=[0.5], std=[0.5]),  # equivalent to torchvision's `transform_input`
        convert_tensors=_remove_auxiliary_heads,
    ),
    "vgg": ArchitectureSpec(vgg.VGG, _VGG_KEYS, convert_tensors=vgg.convert_dense_tensors),
    "alexnet": ArchitectureSpec(vgg.AlexNet, _VGG_KEYS, convert_tensors=vgg.convert_dense_tensors),
    "uva-resnet": _make_uva_spec(cifar_uva.ResNet, "ResNetBlock"),
    "uva-preactresnet": _make_uva_spec(cifar_uva.PreActResNet, "PreActResNetBlock"),
    "uva-densenet": _make_uva_spec(cifar_uva.DenseNet, "DenseBlock_0.DenseLayer"),
    "uva-googlenet": _make_uva_spec(cifar_uva.GoogleNet, "InceptionBlock"),
}


def detect_architecture(checkpoint: Checkpoint) -> tuple[str, Tensors]:
    """Return the key of `ARCHITECTURES` that `checkpoint` matches, and the network's tensors."""
    stored_keys = {key.replace("/", ".") for key in checkpoint.arrays}
    for name, spec in ARCHITECTURES.items():
        prefixes = [
            prefix.replace("/", ".") for prefix in checkpoint.find_prefixes(spec.required_keys)
        ]
        if prefixes and all(prefixes[0] + key in stored_keys for key in spec.required_keys):
            tensors = checkpoint.get_tensors(spec.required_keys)
            if name == "vgg" and tensors["features.0.weight"].shape[-1] == 11:
                name = "alexnet"  # It has the same keys, but its first kernel is 11×11.
            return name, spec.convert_tensors(tensors)
    contents = [f"{key} {array.shape}" for key, array in checkpoint.arrays.items()]
    raise InputError(
        f"{checkpoint.path} is not a built-in network; "
        f"it contains {format_truncated(contents) or 'no arrays'}"
    )


def build_classifier(
    architecture: str,
    build: Callable[..., Any],
    tensors: Tensors,
    input_spec: InputSpec,
    class_names: Sequence[str],
    path: object,
) -> Classifier:
    """Load `tensors` into `build(tensors, rngs)`. `path` names their file in error messages."""
    network = load_weights(partial(build, tensors), tensors, path)
    logit_count = next(len(tensors[key]) for key in _HEAD_BIAS_KEYS if key in tensors)
    return wrap_builtin_model(
        Normalized(network, input_spec.mean, input_spec.std),
        input_spec.shape,
        input_spec.preprocessing,
        architecture,
        resolve_class_names(class_names, max(2, logit_count)),  # a single logit gives two classes
    )


def load_builtin_model(
    checkpoint: Checkpoint, input_spec: InputSpec, class_names: Sequence[str] = ()
) -> Classifier:
    """Load a built-in network whose `input_spec` comes from a configuration file."""
    name, tensors = detect_architecture(checkpoint)
    build = ARCHITECTURES[name].build
    return build_classifier(name, build, tensors, input_spec, class_names, checkpoint.path)


def mark_assumed(classifier: Classifier, input_spec: InputSpec) -> Classifier:
    """Record that nothing but convention gave `classifier` the normalisation of `input_spec`."""
    normalization = Normalization.of(input_spec.mean, input_spec.std)
    return classifier.replace(assumed_normalizations=(normalization,))
