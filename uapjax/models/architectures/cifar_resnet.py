"""The CIFAR ResNets of He et al. (2016), with the attribute names of Idelbayev's checkpoints."""

from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.nn import relu

from uapjax.models.architectures.layers import apply_layers, make_conv_and_norm
from uapjax.models.weights import Tensors, count_tensors

_STAGE_STRIDES = {"layer1": 1, "layer2": 2, "layer3": 2}


class CifarBlock(nnx.Module):
    """A residual block whose shortcut has no weights: it subsamples, and pads with zeros."""

    def __init__(self, in_features: int, stride: int, rngs: nnx.Rngs) -> None:
        out_features = in_features * stride
        self.stride = stride
        self.conv1, self.bn1 = make_conv_and_norm(in_features, out_features, 3, rngs, stride=stride)
        self.conv2, self.bn2 = make_conv_and_norm(out_features, out_features, 3, rngs)

    def __call__(self, x: Array) -> Array:
        residual = self.bn2(self.conv2(relu(self.bn1(self.conv1(x)))))
        if self.stride > 1:
            padding = (residual.shape[3] - x.shape[3]) // 2
            x = lax.slice(x, (0, 0, 0, 0), x.shape, (1, self.stride, self.stride, 1))
            x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (padding, padding)))
        return relu(residual + x)


class CifarResNet(nnx.Module):
    """Three stages. `tensors` determines their depths, the width and the number of classes."""

    behavior_version: ClassVar[int] = 1

    def __init__(self, tensors: Tensors, rngs: nnx.Rngs) -> None:
        features = len(tensors["conv1.weight"])
        self.conv1, self.bn1 = make_conv_and_norm(3, features, 3, rngs)
        for stage, stride in _STAGE_STRIDES.items():
            depth = count_tensors(tensors, rf"{stage}\.\d+\.conv1\.weight")
            first_block = CifarBlock(features, stride, rngs)
            features *= stride
            other_blocks = [CifarBlock(features, 1, rngs) for _ in range(depth - 1)]
            setattr(self, stage, nnx.List([first_block, *other_blocks]))
        self.linear = nnx.Linear(features, len(tensors["linear.weight"]), rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = relu(self.bn1(self.conv1(x)))
        for stage in _STAGE_STRIDES:
            x = apply_layers(getattr(self, stage), x)
        return self.linear(x.mean(axis=(1, 2)))
