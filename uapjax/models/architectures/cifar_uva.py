"""The four CIFAR-10 networks of the UvA deep learning course (Lippe, JAX tutorial 5).

Layers have the names that Linen generates, such as `Conv_0`. Each constructor reads its depth and
widths from `tensors`, the checkpoint's tensors under that module's scope.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn import relu

from uapjax.models.architectures.layers import apply_layers, make_batch_norm, make_conv, max_pool
from uapjax.models.weights import Tensors

_POOLED_INCEPTION_BLOCKS = ("InceptionBlock_1", "InceptionBlock_5")  # max pooling follows these
_make_same_conv = partial(make_conv, padding="SAME")  # Linen's default padding


def _iterate_scopes(tensors: Tensors, block_name: str) -> Iterator[tuple[str, Tensors]]:
    """Yield `{block_name}_0`, `{block_name}_1` and so on, each with the tensors under it."""
    for index in itertools.count():
        scope = f"{block_name}_{index}"
        keys = [key for key in tensors if key.startswith(f"{scope}.")]
        if not keys:
            return
        yield scope, {key.removeprefix(f"{scope}."): tensors[key] for key in keys}


def _get_width(tensors: Tensors, layer_name: str) -> int:
    return tensors[f"{layer_name}.kernel"].shape[-1]


class BlockSequence(nnx.Module):
    """A module whose blocks are attributes, and run in the order in which they were added."""

    block_names: tuple[str, ...] = ()
    out_features: int  # of the last block

    def add_block(self, name: str, block: Any) -> None:
        setattr(self, name, block)
        self.block_names += (name,)
        self.out_features = block.out_features

    def add_blocks(self, block_class: type, tensors: Tensors, rngs: nnx.Rngs) -> None:
        """Add a block for each scope of `tensors` that is named after `block_class`."""
        for name, block_tensors in _iterate_scopes(tensors, block_class.__name__):
            self.add_block(name, block_class(self.out_features, block_tensors, rngs))

    def apply_blocks(self, x: Array) -> Array:
        return apply_layers((getattr(self, name) for name in self.block_names), x)


class ResNetBlock(nnx.Module):
    def __init__(self, in_features: int, tensors: Tensors, rngs: nnx.Rngs) -> None:
        self.stride = 2 if "Conv_2.kernel" in tensors else 1
        self.out_features = _get_width(tensors, "Conv_0") if self.stride > 1 else in_features
        self.Conv_0 = _make_same_conv(in_features, self.out_features, 3, rngs, stride=self.stride)
        self.BatchNorm_0 = make_batch_norm(self.out_features, rngs)
        self.Conv_1 = _make_same_conv(self.out_features, self.out_features, 3, rngs)
        self.BatchNorm_1 = make_batch_norm(self.out_features, rngs)
        if self.stride > 1:
            self.Conv_2 = _make_same_conv(
                in_features, self.out_features, 1, rngs, stride=2, bias=True
            )

    def __call__(self, x: Array) -> Array:
        residual = self.BatchNorm_1(self.Conv_1(relu(self.BatchNorm_0(self.Conv_0(x)))))
        return relu(residual + (self.Conv_2(x) if self.stride > 1 else x))


class PreActResNetBlock(nnx.Module):
    def __init__(self, in_features: int, tensors: Tensors, rngs: nnx.Rngs) -> None:
        self.stride = 2 if "Conv_2.kernel" in tensors else 1
        self.out_features = _get_width(tensors, "Conv_0") if self.stride > 1 else in_features
        self.BatchNorm_0 = make_batch_norm(in_features, rngs)
        self.Conv_0 = _make_same_conv(in_features, self.out_features, 3, rngs, stride=self.stride)
        self.BatchNorm_1 = make_batch_norm(self.out_features, rngs)
        self.Conv_1 = _make_same_conv(self.out_features, self.out_features, 3, rngs)
        if self.stride > 1:
            self.BatchNorm_2 = make_batch_norm(in_features, rngs)
            self.Conv_2 = _make_same_conv(in_features, self.out_features, 1, rngs, stride=2)

    def __call__(self, x: Array) -> Array:
        residual = self.Conv_1(relu(self.BatchNorm_1(self.Conv_0(relu(self.BatchNorm_0(x))))))
        return residual + (self.Conv_2(relu(self.BatchNorm_2(x))) if self.stride > 1 else x)


class InceptionBlock(nnx.Module):
    """Four branches of six convolutions. The course trained it with no pooling in the last one."""

    def __init__(self, in_features: int, tensors: Tensors, rngs: nnx.Rngs) -> None:
        widths = [_get_width(tensors, f"Conv_{index}") for index in range(6)]
        for index, kernel_size in enumerate((1, 1, 3, 1, 5, 1)):
            features = in_features if kernel_size == 1 else widths[index - 1]
            setattr(
                self, f"Conv_{index}", _make_same_conv(features, widths[index], kernel_size, rngs)
            )
            setattr(self, f"BatchNorm_{index}", make_batch_norm(widths[index], rngs))
        self.out_features = widths[0] + widths[2] + widths[4] + widths[5]

    def __call__(self, x: Array) -> Array:
        def convolve(index: int, x: Array) -> Array:
            return relu(getattr(self, f"BatchNorm_{index}")(getattr(self, f"Conv_{index}")(x)))

        return jnp.concatenate(
            [
                convolve(0, x),
                convolve(2, convolve(1, x)),
                convolve(4, convolve(3, x)),
                convolve(5, x),
            ],
            axis=-1,
        )


class DenseLayer(nnx.Module):
    def __init__(self, in_features: int, tensors: Tensors, rngs: nnx.Rngs) -> None:
        hidden_features = _get_width(tensors, "Conv_0")
        growth_rate = _get_width(tensors, "Conv_1")
        self.BatchNorm_0 = make_batch_norm(in_features, rngs)
        self.Conv_0 = _make_same_conv(in_features, hidden_features, 1, rngs)
        self.BatchNorm_1 = make_batch_norm(hidden_features, rngs)
        self.Conv_1 = _make_same_conv(hidden_features, growth_rate, 3, rngs)
        self.out_features = in_features + growth_rate

    def __call__(self, x: Array) -> Array:
        new_features = self.Conv_1(relu(self.BatchNorm_1(self.Conv_0(relu(self.BatchNorm_0(x))))))
        return jnp.concatenate([x, new_features], axis=-1)


class DenseBlock(BlockSequence):
    def __init__(self, in_features: int, tensors: Tensors, rngs: nnx.Rngs) -> None:
        self.out_features = in_features
        self.add_blocks(DenseLayer, tensors, rngs)

    def __call__(self, x: Array) -> Array:
        return self.apply_blocks(x)


class TransitionLayer(nnx.Module):
    def __init__(self, in_features: int, rngs: nnx.Rngs) -> None:
        self.out_features = in_features // 2
        self.BatchNorm_0 = make_batch_norm(in_features, rngs)
        self.Conv_0 = _make_same_conv(in_features, self.out_features, 1, rngs)

    def __call__(self, x: Array) -> Array:
        return nnx.avg_pool(self.Conv_0(relu(self.BatchNorm_0(x))), (2, 2), (2, 2))


class PreActResNet(BlockSequence):
    """A convolution, blocks of `block_class`, global average pooling and a linear head."""

    behavior_version: ClassVar[int] = 1
    block_class: ClassVar[type] = PreActResNetBlock

    def __init__(self, tensors: Tensors, rngs: nnx.Rngs) -> None:
        self.out_features = _get_width(tensors, "Conv_0")
        self.Conv_0 = _make_same_conv(3, self.out_features, 3, rngs)
        self.add_blocks(self.block_class, tensors, rngs)
        self.Dense_0 = nnx.Linear(self.out_features, _get_width(tensors, "Dense_0"), rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.Dense_0(self.apply_blocks(self.Conv_0(x)).mean(axis=(1, 2)))


class ResNet(PreActResNet):
    """Adds batch normalization and a ReLU after the first convolution."""

    behavior_version: ClassVar[int] = 1
    block_class: ClassVar[type] = ResNetBlock

    def __init__(self, tensors: Tensors, rngs: nnx.Rngs) -> None:
        super().__init__(tensors, rngs)
        self.BatchNorm_0 = make_batch_norm(_get_width(tensors, "Conv_0"), rngs)

    def __call__(self, x: Array) -> Array:
        x = self.apply_blocks(relu(self.BatchNorm_0(self.Conv_0(x))))
        return self.Dense_0(x.mean(axis=(1, 2)))


class GoogleNet(ResNet):
    """The stem and head of `ResNet`, with Inception blocks and max pooling between them."""

    behavior_version: ClassVar[int] = 1
    block_class: ClassVar[type] = InceptionBlock

    def apply_blocks(self, x: Array) -> Array:
        for name in self.block_names:
            x = getattr(self, name)(x)
            if name in _POOLED_INCEPTION_BLOCKS:
                x = max_pool(x, 3, stride=2)
        return x


class DenseNet(BlockSequence):
    """Dense blocks, with a transition layer between each pair."""

    behavior_version: ClassVar[int] = 1

    def __init__(self, tensors: Tensors, rngs: nnx.Rngs) -> None:
        self.out_features = _get_width(tensors, "Conv_0")
        self.Conv_0 = _make_same_conv(3, self.out_features, 3, rngs, bias=True)
        for index, (name, block_tensors) in enumerate(_iterate_scopes(tensors, "DenseBlock")):
            if index > 0:
                self.add_block(
                    f"TransitionLayer_{index - 1}", TransitionLayer(self.out_features, rngs)
                )
            self.add_block(name, DenseBlock(self.out_features, block_tensors, rngs))
        self.BatchNorm_0 = make_batch_norm(self.out_features, rngs)
        self.Dense_0 = nnx.Linear(self.out_features, _get_width(tensors, "Dense_0"), rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = relu(self.BatchNorm_0(self.apply_blocks(self.Conv_0(x))))
        return self.Dense_0(x.mean(axis=(1, 2)))
