"""MatConvNet's SimpleNN networks, such as CaffeNet and VGG-F, built from their layer structs.

The conventions follow MatConvNet's `vl_simplenn_tidy.m`, `vl_nnnormalize.m` and `import-caffe.py`:
kernels are HWIO, and padding is [top, bottom, left, right].
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from uapjax.errors import InputError
from uapjax.models.architectures.layers import apply_layers

_SKIPPED_LAYER_TYPES = ("dropout", "softmax", "softmaxloss", "loss")


def _get_integers(
    layer: Mapping[str, Any], field: str, default: int, length: int
) -> tuple[int, ...]:
    """Return `layer[field]`, with its values repeated to give `length` integers."""
    values = np.ravel(layer.get(field, default))
    return tuple(int(value) for value in np.repeat(values, length // len(values)))


def _get_padding(layer: Mapping[str, Any]) -> tuple[tuple[int, int], ...]:
    top, bottom, left, right = _get_integers(layer, "pad", 0, 4)
    return (top, bottom), (left, right)


class Convolution(nnx.Module):
    """A convolution whose number of groups follows from the input's channel count."""

    def __init__(self, layer: Mapping[str, Any]) -> None:
        weights = (  # older files have `filters` and `biases`
            layer["weights"].ravel() if "weights" in layer else (layer["filters"], layer["biases"])
        )
        kernel, *biases = (np.asarray(weight, np.float32) for weight in weights)
        # MATLAB drops trailing axes of length 1.
        self.kernel = nnx.Param(
            jnp.asarray(kernel.reshape(kernel.shape + (1,) * (4 - kernel.ndim)))
        )
        self.bias = nnx.Param(jnp.asarray(biases[0].ravel() if biases and biases[0].size else 0.0))
        self.strides = _get_integers(layer, "stride", 1, 2)
        self.padding = _get_padding(layer)
        self.dilation = _get_integers(layer, "dilate", 1, 2)

    def __call__(self, x: Array) -> Array:
        kernel = self.kernel[...]
        if kernel.shape[:3] == x.shape[1:] and not np.any(self.padding):  # a dense layer
            x = (x.reshape(len(x), -1) @ kernel.reshape(-1, kernel.shape[3]))[:, None, None]
        else:
            x = lax.conv_general_dilated(
                x,
                kernel,
                self.strides,
                self.padding,
                rhs_dilation=self.dilation,
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                feature_group_count=x.shape[3] // kernel.shape[2],
            )
        return x + self.bias[...]


@dataclasses.dataclass(frozen=True)
class Pooling:
    """Max or average pooling. The average excludes the padding."""

    is_max: bool
    window_shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    def __call__(self, x: Array) -> Array:
        if self.is_max:
            return nnx.max_pool(x, self.window_shape, self.strides, self.padding)
        return nnx.avg_pool(
            x, self.window_shape, self.strides, self.padding, count_include_pad=False
        )


@dataclasses.dataclass(frozen=True)
class LocalResponseNorm:
    """x / (kappa + alpha·Σx²)^beta, where the sum is over `size` adjacent channels.

    Caffe's alpha is `size` times this one.
    """

    size: int
    kappa: float
    alpha: float
    beta: float

    def __call__(self, x: Array) -> Array:
        squares = jnp.pad(x * x, ((0, 0), (0, 0), (0, 0), ((self.size - 1) // 2, self.size // 2)))
        square_sum = sum(squares[..., start : start + x.shape[3]] for start in range(self.size))
        return x * (self.kappa + self.alpha * square_sum) ** -self.beta


def _build_layer(layer: Mapping[str, Any], path: object) -> Callable[[Array], Array]:
    if layer["type"] == "conv":
        return Convolution(layer)
    if layer["type"] == "relu" and not np.any(layer.get("leak", 0)):
        return jax.nn.relu
    if layer["type"] == "pool":
        return Pooling(
            is_max=layer.get("method", "max") == "max",
            window_shape=_get_integers(layer, "pool", 1, 2),
            strides=_get_integers(layer, "stride", 1, 2),
            padding=_get_padding(layer),
        )
    if layer["type"] in ("lrn", "normalize"):
        size, kappa, alpha, beta = np.ravel(layer.get("param", [5, 1, 2e-5, 0.75])).tolist()
        return LocalResponseNorm(int(size), kappa, alpha, beta)
    raise InputError(
        f"layer {layer.get('name')!r} of {path} has the unsupported type {layer['type']!r}"
    )


class SimpleNN(nnx.Module):
    """The network of the structs `layers`. `path` names their file in error messages."""

    behavior_version: ClassVar[int] = 1

    def __init__(self, layers: Sequence[Mapping[str, Any]], path: object) -> None:
        layers = [layer for layer in layers if layer["type"] not in _SKIPPED_LAYER_TYPES]
        self.layers = nnx.List([_build_layer(layer, path) for layer in layers])

    def __call__(self, x: Array) -> Array:
        return apply_layers(self.layers, x).reshape(len(x), -1)
