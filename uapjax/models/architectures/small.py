"""Three small networks for 28×28 greyscale images."""

from collections.abc import Callable
from typing import ClassVar

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.nn import relu


class LeNet(nnx.Module):
    """Caffe's LeNet: 20 and 50 filters of 5×5, then 500 units."""

    behavior_version: ClassVar[int] = 1

    def __init__(self, rngs: nnx.Rngs, class_count: int = 10) -> None:
        self.conv1 = nnx.Conv(1, 20, (5, 5), padding="VALID", rngs=rngs)
        self.conv2 = nnx.Conv(20, 50, (5, 5), padding="VALID", rngs=rngs)
        self.hidden = nnx.Linear(4 * 4 * 50, 500, rngs=rngs)
        self.head = nnx.Linear(500, class_count, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = nnx.max_pool(relu(self.conv1(x)), (2, 2), strides=(2, 2))
        x = nnx.max_pool(relu(self.conv2(x)), (2, 2), strides=(2, 2))
        return self.head(relu(self.hidden(x.reshape(len(x), -1))))


class FullyConnected(nnx.Module):
    """The FC 500-150-10 network of the DeepFool paper."""

    behavior_version: ClassVar[int] = 1

    def __init__(self, rngs: nnx.Rngs, class_count: int = 10) -> None:
        self.first = nnx.Linear(28 * 28, 500, rngs=rngs)
        self.second = nnx.Linear(500, 150, rngs=rngs)
        self.head = nnx.Linear(150, class_count, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = relu(self.first(x.reshape(len(x), -1)))
        return self.head(relu(self.second(x)))


class StridedNet(nnx.Module):
    """Three strided 3×3 convolutions, with no pooling and no hidden dense layer."""

    behavior_version: ClassVar[int] = 1

    def __init__(self, rngs: nnx.Rngs, class_count: int = 10) -> None:
        widths = [(1, 16), (16, 32), (32, 64)]
        self.convs = nnx.List([nnx.Conv(*pair, (3, 3), strides=2, rngs=rngs) for pair in widths])
        self.head = nnx.Linear(4 * 4 * 64, class_count, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        for conv in self.convs:
            x = relu(conv(x))
        return self.head(x.reshape(len(x), -1))


SMALL_MODELS = {"lenet": LeNet, "fc": FullyConnected, "strided": StridedNet}


def initialize_network(build: Callable[[nnx.Rngs], nnx.Module]) -> nnx.Module:
    """Return the network of `build`, with LeCun-normal kernels and zero biases.

    NumPy samples the weights, so nothing is compiled and they are equal in every JAX version.
    """
    graph, abstract_state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    random = np.random.default_rng(0)

    def sample_weight(leaf: jax.ShapeDtypeStruct) -> Array:
        scale = np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0
        return jax.device_put(random.normal(0, scale, leaf.shape).astype(np.float32))

    return nnx.merge(graph, jax.tree.map(sample_weight, abstract_state))
