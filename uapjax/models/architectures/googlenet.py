"""GoogLeNet (Szegedy et al., 2015) in torchvision's form: batch norm, and 3×3 in place of 5×5."""

from functools import partial
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn import relu

from uapjax.models.architectures.layers import apply_layers, make_batch_norm, make_conv, max_pool
from uapjax.models.weights import Tensors

# The widths of branch 1, of the two convolutions of branches 2 and 3, and of branch 4.
_INCEPTION_WIDTHS = {
    "inception3a": (64, 96, 128, 16, 32, 32),
    "inception3b": (128, 128, 192, 32, 96, 64),
    "inception4a": (192, 96, 208, 16, 48, 64),
    "inception4b": (160, 112, 224, 24, 64, 64),
    "inception4c": (128, 128, 256, 24, 64, 64),
    "inception4d": (112, 144, 288, 32, 64, 64),
    "inception4e": (256, 160, 320, 32, 128, 128),
    "inception5a": (256, 160, 320, 32, 128, 128),
    "inception5b": (384, 192, 384, 48, 128, 128),
}
# The window size of the max pooling that precedes a block.
_POOL_WINDOW_SIZES = {"inception3a": 3, "inception4a": 3, "inception5a": 2}
_apply_branch_pooling = partial(max_pool, window_size=3, stride=1, padding=1)


class ConvBlock(nnx.Module):
    """A convolution, batch normalization and a ReLU."""

    def __init__(
        self, in_features: int, out_features: int, kernel_size: int, rngs: nnx.Rngs, stride: int = 1
    ) -> None:
        self.conv = make_conv(in_features, out_features, kernel_size, rngs, stride=stride)
        self.bn = make_batch_norm(out_features, rngs, epsilon=1e-3)

    def __call__(self, x: Array) -> Array:
        return relu(self.bn(self.conv(x)))


class Inception(nnx.Module):
    """Four parallel branches, whose outputs are concatenated along the channel axis."""

    def __init__(self, in_features: int, widths: tuple[int, ...], rngs: nnx.Rngs) -> None:
        width1, hidden_width2, width2, hidden_width3, width3, width4 = widths
        self.out_features = width1 + width2 + width3 + width4
        self.branch1 = ConvBlock(in_features, width1, 1, rngs)
        self.branch2 = nnx.List(
            [
                ConvBlock(in_features, hidden_width2, 1, rngs),
                ConvBlock(hidden_width2, width2, 3, rngs),
            ]
        )
        self.branch3 = nnx.List(
            [
                ConvBlock(in_features, hidden_width3, 1, rngs),
                ConvBlock(hidden_width3, width3, 3, rngs),
            ]
        )
        self.branch4: nnx.List = nnx.List(
            [_apply_branch_pooling, ConvBlock(in_features, width4, 1, rngs)]
        )

    def __call__(self, x: Array) -> Array:
        branches = ([self.branch1], self.branch2, self.branch3, self.branch4)
        return jnp.concatenate([apply_layers(branch, x) for branch in branches], axis=-1)


class GoogLeNet(nnx.Module):
    """Without the auxiliary heads. `tensors` determines the number of classes."""

    behavior_version: ClassVar[int] = 1

    def __init__(self, tensors: Tensors, rngs: nnx.Rngs) -> None:
        features = 192
        self.conv1 = ConvBlock(3, 64, 7, rngs, stride=2)
        self.conv2 = ConvBlock(64, 64, 1, rngs)
        self.conv3 = ConvBlock(64, features, 3, rngs)
        for name, widths in _INCEPTION_WIDTHS.items():
            setattr(self, name, Inception(features, widths, rngs))
            features = getattr(self, name).out_features
        self.fc = nnx.Linear(features, len(tensors["fc.weight"]), rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self.conv3(self.conv2(max_pool(self.conv1(x), 3, stride=2, ceil_mode=True)))
        for name in _INCEPTION_WIDTHS:
            if name in _POOL_WINDOW_SIZES:
                x = max_pool(x, _POOL_WINDOW_SIZES[name], stride=2, ceil_mode=True)
            x = getattr(self, name)(x)
        return self.fc(x.mean(axis=(1, 2)))
