"""VGG (Simonyan and Zisserman, 2015) and AlexNet (Krizhevsky, 2014) in torchvision's form."""

from functools import partial
from typing import Any, ClassVar

from flax import nnx
from jax import Array
from jax.nn import relu

from uapjax.models.architectures.layers import apply_layers, make_conv, max_pool
from uapjax.models.weights import Tensors, count_tensors, rename_tensors

# The number of convolutions in each stage, by their total.
_STAGE_DEPTHS = {8: (1, 1, 2, 2, 2), 10: (2, 2, 2, 2, 2), 13: (2, 2, 3, 3, 3), 16: (2, 2, 4, 4, 4)}
_apply_vgg_pooling = partial(max_pool, window_size=2, stride=2)
_apply_alexnet_pooling = partial(max_pool, window_size=3, stride=2)


class PlainNet(nnx.Module):
    """The layers `features`, at the indices that the checkpoint uses, then three dense layers."""

    def __init__(
        self, features: list[Any], flattened_size: int, class_count: int, rngs: nnx.Rngs
    ) -> None:
        self.features = nnx.List(features)
        widths = [(flattened_size, 4096), (4096, 4096), (4096, class_count)]
        self.dense = nnx.List([nnx.Linear(*pair, rngs=rngs) for pair in widths])

    def __call__(self, x: Array) -> Array:
        x = apply_layers(self.features, x)
        x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)  # PyTorch flattens in NCHW order
        return self.dense[2](relu(self.dense[1](relu(self.dense[0](x)))))


class VGG(PlainNet):
    """VGG-11, -13, -16 or -19. `tensors` determines the depth and the number of classes."""

    behavior_version: ClassVar[int] = 1

    def __init__(self, tensors: Tensors, rngs: nnx.Rngs) -> None:
        # For any other count, VGG-16 is built, and loading reports the tensors that differ.
        depths = _STAGE_DEPTHS.get(
            count_tensors(tensors, r"features\.\d+\.weight"), _STAGE_DEPTHS[13]
        )
        layers: list[Any] = []
        in_features = 3
        for width, depth in zip((64, 128, 256, 512, 512), depths, strict=True):
            for _ in range(depth):
                layers += [make_conv(in_features, width, 3, rngs, bias=True), relu]
                in_features = width
            layers.append(_apply_vgg_pooling)
        super().__init__(layers, 512 * 7 * 7, len(tensors["dense.2.weight"]), rngs)


class AlexNet(PlainNet):
    """`tensors` determines the number of classes."""

    behavior_version: ClassVar[int] = 1

    def __init__(self, tensors: Tensors, rngs: nnx.Rngs) -> None:
        layers = [
            make_conv(3, 64, 11, rngs, stride=4, padding=2, bias=True),
            relu,
            _apply_alexnet_pooling,
            make_conv(64, 192, 5, rngs, bias=True),
            relu,
            _apply_alexnet_pooling,
            make_conv(192, 384, 3, rngs, bias=True),
            relu,
            make_conv(384, 256, 3, rngs, bias=True),
            relu,
            make_conv(256, 256, 3, rngs, bias=True),
            relu,
            _apply_alexnet_pooling,
        ]
        super().__init__(layers, 256 * 6 * 6, len(tensors["dense.2.weight"]), rngs)


def convert_dense_tensors(tensors: Tensors) -> Tensors:
    """Rename the dense layers of torchvision and timm to `dense.N`, and reshape them to matrices.

    timm stores the first two as convolutions.
    """
    converted = rename_tensors(
        tensors,
        {
            r"^(classifier\.[01]|pre_logits\.fc1)\.": "dense.0.",
            r"^(classifier\.[34]|pre_logits\.fc2)\.": "dense.1.",
            r"^(classifier\.6|head\.fc)\.": "dense.2.",
        },
    )
    return converted | {
        key: tensor.reshape(len(tensor), -1)
        for key, tensor in converted.items()
        if key.startswith("dense") and tensor.ndim == 4
    }
