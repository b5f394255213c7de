"""The rules of the model rewrite for XLA's CPU backend.

A program that is lowered for another platform keeps the model's own convolutions.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.backend.cpu.convolution import Convolution, PreparedKernels, prepare_kernel
from uapjax.backend.cpu.fusion import bind_with_barriers
from uapjax.backend.cpu.pooling import SumPool
from uapjax.backend.graph import Equation, Graph
from uapjax.backend.layers import Layer
from uapjax.backend.pooling import find_pooled_axis, run_pool
from uapjax.backend.rewrite import Rules, Weights


class CpuRules(Rules):
    """Replace convolutions, sum pools and ReLUs, and prevent slow fusions."""

    def prepare_layers(self, graph: Graph, layers: list[Layer], weights: list[Weights]) -> Any:
        @jax.jit
        def prepare_kernels(kernels: list[Array]) -> list[PreparedKernels | None]:
            return [
                None
                if self._uses_original_matmul(layer)
                else prepare_kernel(kernel, layer.geometry, layer.is_scaled, self.reduced_precision)
                for layer, kernel in zip(layers, kernels, strict=True)
            ]

        def make_placeholders(kernels: list[Array]) -> Any:
            return jax.tree.map(jnp.zeros_like, prepare_kernels.eval_shape(kernels))

        kernels = [kernel for kernel, _ in weights]
        return lax.platform_dependent(kernels, cpu=prepare_kernels, default=make_placeholders)

    def run_layer(self, layer: Layer, images: Array, weights: Weights, prepared: Any) -> Array:
        kernel, bias = weights
        if self._uses_original_matmul(layer):
            tokens = images.reshape(layer.invars[0].aval.shape)
            outputs = jnp.matmul(
                tokens, kernel.reshape(kernel.shape[2:]), precision=layer.precision
            )
        else:
            convolution = Convolution(layer.geometry, layer.precision)
            outputs = convolution.bind_operands(prepared, images=images, kernel=kernel)
        return outputs if bias is None else outputs + bias

    def run_equation(self, eqn: Equation, args: list[Any]) -> list[Any]:
        axis = find_pooled_axis(eqn)
        if axis is not None:
            return [run_pool(SumPool, eqn, axis, *args)]
        return bind_with_barriers(eqn, args)

    def _uses_original_matmul(self, layer: Layer) -> bool:
        """Return whether `layer` is a dense layer that does not benefit from a prepared kernel."""
        is_reduced = layer.geometry.is_wide and any(self.reduced_precision)
        return layer.is_dense and not (is_reduced or layer.is_scaled)
