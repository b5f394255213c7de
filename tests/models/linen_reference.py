"""Shallow Linen versions of the UvA course's networks, independent of the NNX ones under test.

The class names determine the keys of the variables, and so must be the course's.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen


def make_conv(width, kernel_size, stride=1, use_bias=False):
    return linen.Conv(width, (kernel_size, kernel_size), stride, use_bias=use_bias)


def apply_norm(x):
    return linen.BatchNorm(use_running_average=True)(x)


def apply_norm_relu(x):
    return linen.relu(apply_norm(x))


class ResNetBlock(linen.Module):
    @linen.compact
    def __call__(self, x, width):
        stride = width // x.shape[-1]
        residual = apply_norm_relu(make_conv(width, 3, stride)(x))
        residual = apply_norm(make_conv(width, 3)(residual))
        shortcut = make_conv(width, 1, 2, use_bias=True)(x) if stride > 1 else x
        return linen.relu(residual + shortcut)


class PreActResNetBlock(linen.Module):
    @linen.compact
    def __call__(self, x, width):
        stride = width // x.shape[-1]
        residual = apply_norm_relu(make_conv(width, 3, stride)(apply_norm_relu(x)))
        residual = make_conv(width, 3)(residual)
        shortcut = make_conv(width, 1, 2)(apply_norm_relu(x)) if stride > 1 else x
        return residual + shortcut


class InceptionBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        def apply_branch(x, kernel_sizes):
            for kernel_size in kernel_sizes:
                x = apply_norm_relu(make_conv(kernel_size + 1, kernel_size)(x))
            return x

        branches = ([1], [1, 3], [1, 5], [1])
        return jnp.concatenate([apply_branch(x, kernel_sizes) for kernel_sizes in branches], -1)


class DenseLayer(linen.Module):
    @linen.compact
    def __call__(self, x):
        hidden = apply_norm_relu(make_conv(6, 1)(apply_norm_relu(x)))
        return jnp.concatenate([x, make_conv(3, 3)(hidden)], -1)


class DenseBlock(linen.Module):
    @linen.compact
    def __call__(self, x, depth):
        for _ in range(depth):
            x = DenseLayer()(x)
        return x


class TransitionLayer(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.avg_pool(make_conv(x.shape[-1] // 2, 1)(apply_norm_relu(x)), (2, 2), (2, 2))


class UvaNetwork(linen.Module):
    architecture: str

    @linen.compact
    def __call__(self, x):
        x = make_conv(4, 3, use_bias=self.architecture == "densenet")(x)
        match self.architecture:
            case "densenet":
                x = TransitionLayer()(DenseBlock()(x, 1))
                x = apply_norm_relu(DenseBlock()(x, 2))
            case "googlenet":
                x = InceptionBlock()(apply_norm_relu(x))
                x = linen.max_pool(InceptionBlock()(x), (3, 3), (2, 2))
            case "resnet":
                x = ResNetBlock()(apply_norm_relu(x), 4)
                x = ResNetBlock()(x, 8)
            case "preactresnet":
                x = PreActResNetBlock()(x, 4)
                x = PreActResNetBlock()(x, 8)
        return linen.Dense(7)(x.mean((1, 2)))


def sample_variables(network, images):
    """Return seeded variables for `network`. Vectors are positive, as variances must be."""
    random = np.random.default_rng(0)

    def sample_leaf(leaf):
        interval = (0.5, 1) if leaf.ndim == 1 else (-0.5, 0.6)
        return np.float32(random.uniform(*interval, leaf.shape))

    return jax.tree.map(sample_leaf, jax.eval_shape(network.init, jax.random.key(0), images))
