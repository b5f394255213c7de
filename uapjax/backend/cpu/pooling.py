"""NHWC sum pooling, which XLA's CPU backend runs faster as a depthwise convolution."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from uapjax.backend.cpu.convolution import Convolution
from uapjax.backend.pooling import WindowOperation


class SumPool(WindowOperation):
    """The sum over each window, or its transpose."""

    def run_portable(self, *args: Array) -> Array:
        if not self.is_transposed:
            return self._sum_windows(*args)
        zeros = jnp.zeros_like(args[0], shape=self.get_output_shape(args[0].shape))
        _, pullback = jax.vjp(self._sum_windows, zeros)
        return pullback(*args)[0]

    def run_on_cpu(self, *args: Array) -> Array:
        channels = args[0].shape[3]
        ones = jnp.ones((*self.window.kernel_shape, 1, channels), jnp.float32)
        geometry = self.window._replace(kernel_shape=ones.shape, groups=channels)
        result_role = "images" if self.is_transposed else "outputs"
        return Convolution(geometry, None, result_role).run_on_cpu(*args, ones)

    def _sum_windows(self, images: Array) -> Array:
        return lax.reduce_window(
            images,
            np.float32(0),
            lax.add,
            window_dimensions=(1, *self.window.kernel_shape, 1),
            window_strides=(1, *self.window.strides, 1),
            padding=((0, 0), *self.window.padding, (0, 0)),
        )
