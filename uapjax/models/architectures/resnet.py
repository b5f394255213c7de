"""ResNets (He et al., 2016) in torchvision's form, with the attribute names of its checkpoints."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

from flax import nnx
from jax import Array
from jax.nn import relu

from uapjax.models.architectures.layers import apply_layers, make_conv_and_norm, max_pool
from uapjax.models.weights import Tensors, count_tensors

_STAGES = ("layer1", "layer2", "layer3", "layer4")


def _make_shortcut(in_features: int, out_features: int, stride: int, rngs: nnx.Rngs) -> nnx.List:
    """Return the layers of a block's shortcut: none, unless the block changes the shape."""
    if stride == 1 and in_features == out_features:
        return nnx.List()
    return nnx.List(make_conv_and_norm(in_features, out_features, 1, rngs, stride=stride))


class BasicBlock(nnx.Module):
    """A residual block of two 3×3 convolutions."""

    def __init__(self, in_features: int, width: int, stride: int, rngs: nnx.Rngs) -> None:
        self.out_features = width
        self.conv1, self.bn1 = make_conv_and_norm(in_features, width, 3, rngs, stride=stride)
        self.conv2, self.bn2 = make_conv_and_norm(width, width, 3, rngs)
        self.downsample = _make_shortcut(in_features, width, stride, rngs)

    def __call__(self, x: Array) -> Array:
        hidden = relu(self.bn1(self.conv1(x)))
        return relu(self.bn2(self.conv2(hidden)) + apply_layers(self.downsample, x))


class Bottleneck(nnx.Module):
    """A residual block of 1×1, 3×3 and 1×1 convolutions.

    `width_factor > 1` gives a Wide ResNet, and `groups > 1` a ResNeXt.
    """

    def __init__(
        self,
        in_features: int,
        width: int,
        stride: int,
        rngs: nnx.Rngs,
        width_factor: int = 1,
        groups: int = 1,
    ) -> None:
        hidden_features = width * width_factor
        self.out_features = width * 4
        self.conv1, self.bn1 = make_conv_and_norm(in_features, hidden_features, 1, rngs)
        self.conv2, self.bn2 = make_conv_and_norm(
            hidden_features, hidden_features, 3, rngs, stride=stride, groups=groups
        )
        self.conv3, self.bn3 = make_conv_and_norm(hidden_features, self.out_features, 1, rngs)
        self.downsample = _make_shortcut(in_features, self.out_features, stride, rngs)

    def __call__(self, x: Array) -> Array:
        hidden = relu(self.bn1(self.conv1(x)))
        hidden = relu(self.bn2(self.conv2(hidden)))
        return relu(self.bn3(self.conv3(hidden)) + apply_layers(self.downsample, x))


class ResNet(nnx.Module):
    """Four stages of blocks. `depths` gives the number of blocks in each."""

    behavior_version: ClassVar[int] = 1

    def __init__(
        self,
        make_block: Callable[..., BasicBlock | Bottleneck],
        depths: Sequence[int],
        class_count: int,
        rngs: nnx.Rngs,
    ) -> None:
        features = 64
        self.conv1, self.bn1 = make_conv_and_norm(3, features, 7, rngs, stride=2)
        for stage_index, depth in enumerate(depths):
            blocks = []
            for block_index in range(depth):
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                blocks.append(make_block(features, 64 * 2**stage_index, stride, rngs))
                features = blocks[-1].out_features
            setattr(self, _STAGES[stage_index], nnx.List(blocks))
        self.fc = nnx.Linear(features, class_count, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = max_pool(relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        for stage in _STAGES:
            x = apply_layers(getattr(self, stage), x)
        return self.fc(x.mean(axis=(1, 2)))


def build_resnet(tensors: Tensors, rngs: nnx.Rngs) -> ResNet:
    """Return the ResNet, Wide ResNet or ResNeXt whose weights have the shapes of `tensors`."""
    depths = [count_tensors(tensors, rf"{stage}\.\d+\.conv1\.weight") for stage in _STAGES]
    make_block: Callable[..., BasicBlock | Bottleneck] = BasicBlock
    if "layer1.0.conv3.weight" in tensors:
        features, group_size = tensors["layer1.0.conv2.weight"].shape[:2]
        make_block = partial(Bottleneck, width_factor=features // 64, groups=features // group_size)
    return ResNet(make_block, depths, len(tensors["fc.weight"]), rngs)
