"""Recognise convolutions and dense layers, and fold batch norms and biases into them."""

import dataclasses
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from uapjax.backend.graph import PRODUCTS, Equation, Graph, get_name
from uapjax.backend.primitive import is_static_and_unsharded

_MIN_WIDE_CHANNELS = 64
_AFFINE_OPERATORS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
}


class Geometry(NamedTuple):
    """The shapes and settings of a convolution or a pooling window. Pairs are (rows, columns)."""

    input_size: tuple[int, ...]
    kernel_shape: tuple[int, ...]  # HWIO; for a pooling window, only (height, width)
    strides: tuple[int, ...] = (1, 1)
    padding: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1

    @property
    def output_size(self) -> tuple[int, ...]:
        axes = zip(self.input_size, self.kernel_shape[:2], *self[2:5], strict=True)
        return tuple(
            (size + sum(padding) - (length - 1) * dilation - 1) // stride + 1
            for size, length, stride, padding, dilation in axes
        )

    @property
    def is_wide(self) -> bool:
        """Whether it has enough channels for matrix products to dominate its run time."""
        return min(self.kernel_shape[2:]) >= _MIN_WIDE_CHANNELS

    @property
    def is_pointwise(self) -> bool:
        """Whether it multiplies each pixel by one matrix."""
        return self == Geometry(self.input_size, (1, 1, *self.kernel_shape[2:]))


def _get_nhwc_axes(spec: Sequence[int]) -> tuple[int, ...]:
    return (spec[0], *spec[2:], spec[1])


def _get_hwio_axes(spec: Sequence[int]) -> tuple[int, ...]:
    return (*spec[2:], spec[1], spec[0])


def is_rewritable(aval: Any) -> bool:
    """Return whether `aval` is a non-empty float32 array that an `Operation` supports."""
    return aval.dtype == jnp.float32 and is_static_and_unsharded(aval) and aval.size > 0


def get_geometry(eqn: Equation) -> Geometry | None:
    """Describe a 2-D float32 convolution, or a dense layer on tokens as a 1×1 convolution."""
    if get_name(eqn) not in PRODUCTS:
        return None
    params = eqn.params
    avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if not all(map(is_rewritable, avals)):
        return None
    input_shape, kernel_shape, _ = (aval.shape for aval in avals)
    if get_name(eqn) == "dot_general":
        is_on_last_axis = params["dimension_numbers"] == (((len(input_shape) - 1,), (0,)), ((), ()))
        if not (is_on_last_axis and len(input_shape) > 2 and len(kernel_shape) == 2):
            return None
        return Geometry((math.prod(input_shape[1:-1]), 1), (1, 1, *kernel_shape))
    if params["lhs_dilation"] != (1, 1) or params["batch_group_count"] != 1:
        return None
    input_spec, kernel_spec, _ = params["dimension_numbers"]
    return Geometry(
        tuple(input_shape[axis] for axis in input_spec[2:]),
        tuple(kernel_shape[axis] for axis in _get_hwio_axes(kernel_spec)),
        params["window_strides"],
        params["padding"],
        params["rhs_dilation"],
        params["feature_group_count"],
    )


class Layer(NamedTuple):
    """A product and the per-channel arithmetic after it, as one NHWC convolution with a bias."""

    geometry: Geometry
    equations: list[Equation]  # the product, and then each addition or multiplication
    invars: list[Any]  # the input, the kernel, and the other operand of each later equation
    has_constant_kernel: bool

    @property
    def outvars(self) -> list[Any]:
        return self.equations[-1].outvars

    @property
    def is_dense(self) -> bool:
        return get_name(self.equations[0]) == "dot_general"

    @property
    def is_scaled(self) -> bool:
        return any(get_name(eqn) in ("mul", "div") for eqn in self.equations)

    @property
    def precision(self) -> Any:
        return self.equations[0].params["precision"]

    def fold_weights(self, kernel: Array, *operands: Array) -> tuple[Array, Array | None]:
        """Return the HWIO kernel and the (channels,) bias, from the values of `invars[1:]`."""
        scale = None
        bias = None
        for eqn, operand in zip(self.equations[1:], operands, strict=True):
            name = eqn.primitive.name
            combine = _AFFINE_OPERATORS[name]
            vector = jnp.ravel(operand)
            if name in ("mul", "div"):
                scale = combine(1 if scale is None else scale, vector)
                bias = None if bias is None else combine(bias, vector)
            else:
                zeros = np.zeros(self.geometry.kernel_shape[3], np.float32)
                bias = combine(zeros if bias is None else bias, vector)
        if self.is_dense:
            kernel = jnp.reshape(kernel, self.geometry.kernel_shape)
        else:
            kernel = jnp.transpose(kernel, _get_hwio_axes(self._dimension_numbers.rhs_spec))
        return kernel if scale is None else kernel * scale, bias

    def convert_inputs(self, inputs: Array) -> Array:
        """Convert from the model's layout to NHWC."""
        if self.is_dense:
            return jnp.reshape(inputs, (len(inputs), *self.geometry.input_size, -1))
        return jnp.transpose(inputs, _get_nhwc_axes(self._dimension_numbers.lhs_spec))

    def convert_outputs(self, outputs: Array) -> Array:
        """Convert from NHWC to the model's layout."""
        if self.is_dense:
            return outputs.reshape(self.outvars[0].aval.shape)
        return outputs.transpose(np.argsort(_get_nhwc_axes(self._dimension_numbers.out_spec)))

    @property
    def _dimension_numbers(self) -> Any:
        return self.equations[0].params["dimension_numbers"]


def fuse_layers(graph: Graph, should_fold: bool) -> Graph:
    """Replace each product by a `Layer`; if `should_fold`, with the affine equations after it."""
    nodes = {id(eqn): eqn for eqn in graph.equations}
    for product in graph.equations:
        geometry = get_geometry(product)
        if geometry is None:
            continue
        layer = Layer(
            geometry, [product], list(product.invars), graph.is_constant(product.invars[1])
        )
        for eqn, operand in _find_affine_chain(graph, product) if should_fold else ():
            del nodes[id(layer.equations[-1])]  # the layer takes the position of its last equation
            layer.equations.append(eqn)
            layer.invars.append(operand)
        nodes[id(layer.equations[-1])] = layer
    return dataclasses.replace(graph, equations=list(nodes.values()))


def _find_affine_chain(graph: Graph, product: Equation) -> Iterator[tuple[Equation, Any]]:
    """Yield each per-channel affine equation that follows `product`, with its constant operand."""
    (value,) = product.outvars
    shape = value.aval.shape
    if get_name(product) == "dot_general":
        channel_axis = len(shape) - 1
    else:
        channel_axis = product.params["dimension_numbers"].out_spec[1]
    per_channel_shape = tuple(
        size if axis == channel_axis else 1 for axis, size in enumerate(shape)
    )

    while True:
        eqn = graph.get_only_consumer(value)
        if eqn is None:
            return
        name = get_name(eqn)
        if name not in _AFFINE_OPERATORS or (eqn.invars[1] is value and name in ("sub", "div")):
            return
        (operand,) = (atom for atom in eqn.invars if atom is not value)
        if not graph.is_constant(operand) or operand.aval.shape not in (per_channel_shape, ()):
            return
        yield eqn, operand
        (value,) = eqn.outvars
