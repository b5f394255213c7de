"""Layers that the built-in architectures share, with PyTorch's conventions."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array


def make_conv(
    in_features: int,
    out_features: int,
    kernel_size: int,
    rngs: nnx.Rngs,
    *,
    stride: int = 1,
    padding: int | str | None = None,
    groups: int = 1,
    bias: bool = False,
) -> nnx.Conv:
    """Return a square convolution whose `padding` is by default `kernel_size // 2` on each side.

    Flax's "SAME" padding is asymmetric when `stride > 1`, so it does not match PyTorch.
    """
    return nnx.Conv(
        in_features,
        out_features,
        (kernel_size, kernel_size),
        strides=stride,
        padding=kernel_size // 2 if padding is None else padding,
        feature_group_count=groups,
        use_bias=bias,
        rngs=rngs,
    )


def make_batch_norm(features: int, rngs: nnx.Rngs, epsilon: float = 1e-5) -> nnx.BatchNorm:
    """Return a batch normalization layer in inference mode."""
    return nnx.BatchNorm(features, epsilon=epsilon, use_running_average=True, rngs=rngs)


def make_conv_and_norm(
    in_features: int, out_features: int, kernel_size: int, rngs: nnx.Rngs, **conv_options: Any
) -> tuple[nnx.Conv, nnx.BatchNorm]:
    """Return a convolution, and the batch normalization of its output."""
    convolution = make_conv(in_features, out_features, kernel_size, rngs, **conv_options)
    return convolution, make_batch_norm(out_features, rngs)


def max_pool(
    x: Array, window_size: int, stride: int, padding: int = 0, ceil_mode: bool = False
) -> Array:
    """Apply max pooling. If `ceil_mode`, keep a last window that extends past the edge."""
    overhangs = [-(side + 2 * padding - window_size) % stride for side in x.shape[1:3]]
    pad_widths = [(padding, padding + (overhang if ceil_mode else 0)) for overhang in overhangs]
    return nnx.max_pool(x, (window_size, window_size), (stride, stride), pad_widths)


def apply_layers(layers: Iterable[Callable[[Array], Array]], x: Array) -> Array:
    """Apply `layers` in order. Unlike `nnx.Sequential`, this adds no level to the weight keys."""
    for layer in layers:
        x = layer(x)
    return x


class Normalized(nnx.Module):
    """Calls `network` on `(images - mean) / std`, so that it accepts pixels in [0, 1]."""

    behavior_version: ClassVar[int] = 1

    def __init__(self, network: nnx.Module, mean: Any, std: Any) -> None:
        self.network = network
        self.mean = nnx.Variable(jnp.asarray(mean, jnp.float32))
        self.std = nnx.Variable(jnp.asarray(std, jnp.float32))

    def __call__(self, images: Array, **call_kwargs: Any) -> Array:
        return self.network((images - self.mean[...]) / self.std[...], **call_kwargs)
