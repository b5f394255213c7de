"""An NHWC convolution whose gradients on the CPU are forward convolutions too.

XLA's CPU backend has a fast routine only for forward convolutions. JAX's own gradient reverses the
kernel and dilates the input, so it does not use that routine, and it is slowest inside a loop.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from uapjax.backend.cpu import depthwise, direct, winograd
from uapjax.backend.cpu.direct import DIMENSION_NUMBERS, LANE_COUNT
from uapjax.backend.cpu.input_gradient import (
    GradientKernels,
    compute_input_gradient,
    rearrange_kernel,
)
from uapjax.backend.layers import Geometry
from uapjax.backend.precision import ReducedPrecision, cpu_has_bfloat16
from uapjax.backend.primitive import Operation, Shape

_ROLES = ("images", "outputs", "kernel")


class PreparedKernels(NamedTuple):
    """A kernel, rearranged in advance for each pass. Each pass multiplies in its kernel's dtype."""

    forward: Array | None  # None if the forward pass uses the model's kernel unchanged
    backward: Array | GradientKernels  # an array for Winograd's algorithm


def prepare_kernel(
    kernel: Array, geometry: Geometry, is_scaled: bool, reduced_precision: ReducedPrecision
) -> PreparedKernels:
    """Rearrange an HWIO `kernel`, and cast it to bfloat16 where `reduced_precision` allows.

    If `is_scaled`, `kernel` differs from the model's weights, so it is always stored.
    """
    if winograd.is_supported(geometry):
        flipped_kernel = kernel[::-1, ::-1].swapaxes(2, 3)
        pixel_count = math.prod(geometry.input_size)
        kernels = PreparedKernels(
            forward=winograd.transform_kernel(kernel, pixel_count),
            backward=winograd.transform_kernel(flipped_kernel, pixel_count),
        )
    else:
        kernels = PreparedKernels(
            forward=kernel if is_scaled or reduced_precision.forward else None,
            backward=rearrange_kernel(geometry, kernel),
        )
    # A strided first layer has few input channels, but its gradient is one wide matrix product.
    is_stem = min(geometry.strides) > 1 and kernel.shape[3] >= 4 * LANE_COUNT * geometry.groups
    return PreparedKernels(
        _cast_kernels(kernels.forward, reduced_precision.forward and geometry.is_wide),
        _cast_kernels(
            kernels.backward, reduced_precision.backward and (geometry.is_wide or is_stem)
        ),
    )


def _cast_kernels(kernels: Any, is_reduced: bool) -> Any:
    dtype = jnp.bfloat16 if is_reduced and cpu_has_bfloat16() else jnp.float32
    return jax.tree.map(lambda kernel: kernel.astype(dtype), kernels)


def _convolve(geometry: Geometry, images: Array, kernel: Array) -> Array:
    if depthwise.is_supported(geometry):
        return depthwise.convolve(geometry, images, kernel)
    return direct.convolve(
        images, kernel, geometry.strides, geometry.padding, geometry.dilation, geometry.groups
    )


def _compute_kernel_gradient(geometry: Geometry, images: Array, cotangent: Array) -> Array:
    """Convolve `images` with `cotangent` as the kernel, using the batch axis as the channels."""
    operands = (images.transpose(3, 1, 2, 0), cotangent.transpose(1, 2, 0, 3))
    swapped = geometry._replace(strides=geometry.dilation, dilation=geometry.strides)
    gradient = lax.optimization_barrier(_convolve(swapped, *lax.optimization_barrier(operands)))
    return gradient[:, : geometry.kernel_shape[0], : geometry.kernel_shape[1]].transpose(1, 2, 0, 3)


@dataclasses.dataclass(frozen=True)
class Convolution(Operation):
    """A convolution or one of its two gradients, each of which is bilinear.

    Of the three roles "images", "outputs" and "kernel", two are operands and one is the result:

        images, kernel  -> outputs   the convolution
        outputs, kernel -> images    the input gradient; `outputs` is the cotangent
        images, outputs -> kernel    the kernel gradient; `outputs` is the cotangent

    The arguments are the two operands, in that order, and then the leaves of `PreparedKernels`.
    """

    geometry: Geometry
    precision: Any  # used only by `run_portable`
    result_role: str = "outputs"
    prepared_structure: Any = jax.tree.structure(None)

    def bind_operands(self, prepared: PreparedKernels | None = None, **operands: Array) -> Array:
        """Given two `operands` by role, return the array of the third role."""
        (result_role,) = set(_ROLES) - set(operands)
        leaves, structure = jax.tree.flatten(prepared)
        operation = dataclasses.replace(self, result_role=result_role, prepared_structure=structure)
        return operation(*(operands[role] for role in operation._operand_roles), *leaves)

    def get_output_shape(self, *shapes: Shape) -> Shape:
        geometry = self.geometry
        in_channels, out_channels = geometry.kernel_shape[2:]
        return {
            "images": (shapes[0][0], *geometry.input_size, in_channels * geometry.groups),
            "kernel": geometry.kernel_shape,
            "outputs": (shapes[0][0], *geometry.output_size, out_channels),
        }[self.result_role]

    def run_portable(self, *args: Array) -> Array:
        operands = dict(zip(self._operand_roles, args, strict=False))
        if self.result_role == "outputs":
            return self._convolve_with_lax(**operands)
        cotangent = operands.pop("outputs")
        transpose = jax.linear_transpose(
            lambda operand: self._convolve_with_lax(**operands, **{self.result_role: operand}),
            jnp.zeros_like(cotangent, shape=self.get_output_shape(args[0].shape)),
        )
        return transpose(cotangent)[0]

    def run_on_cpu(self, *args: Array) -> Array:
        if args[0].dtype == jnp.bfloat16:  # accumulate in float32 and round, as an accelerator does
            return self.run_on_cpu(*(arg.astype(jnp.float32) for arg in args)).astype(jnp.bfloat16)
        geometry = self.geometry
        if self.result_role == "kernel":
            if depthwise.is_supported(geometry):
                return depthwise.compute_kernel_gradient(geometry, *args[:2])
            if geometry.groups == 1:
                return _compute_kernel_gradient(geometry, *args[:2])
            return self.run_portable(*args)

        operand, kernel, *prepared_leaves = args
        prepared = jax.tree.unflatten(self.prepared_structure, prepared_leaves)
        if prepared is not None and winograd.is_supported(geometry):
            is_forward = self.result_role == "outputs"
            return winograd.convolve(operand, prepared.forward if is_forward else prepared.backward)
        if self.result_role == "images":
            kernels = prepared.backward if prepared else rearrange_kernel(geometry, kernel)
            return compute_input_gradient(geometry, operand, kernels)
        has_forward_kernel = prepared is not None and prepared.forward is not None
        return _convolve(geometry, operand, prepared.forward if has_forward_kernel else kernel)

    def compute_jvp(self, argnum: int, tangent: Array, *args: Array) -> Array | None:
        if argnum >= 2:  # a prepared kernel; the derivative of the kernel already accounts for it
            return None
        return self._replace_operand(argnum, args, **{self._operand_roles[argnum]: tangent})

    def compute_transpose(self, argnum: int, cotangent: Array, *args: Any) -> Array:
        return self._replace_operand(argnum, args, **{self.result_role: cotangent})

    @property
    def _operand_roles(self) -> list[str]:
        return [role for role in _ROLES if role != self.result_role]

    def _replace_operand(self, argnum: int, args: Sequence[Array], **new_operand: Array) -> Array:
        """Bind `new_operand`, which is given by role, and the operand other than `args[argnum]`."""
        other_role = self._operand_roles[1 - argnum]
        prepared = jax.tree.unflatten(self.prepared_structure, args[2:])
        return self.bind_operands(
            prepared if other_role == "kernel" else None,
            **{other_role: args[1 - argnum]},
            **new_operand,
        )

    def _convolve_with_lax(self, images: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(
            images,
            kernel,
            self.geometry.strides,
            self.geometry.padding,
            rhs_dilation=self.geometry.dilation,
            dimension_numbers=DIMENSION_NUMBERS,
            feature_group_count=self.geometry.groups,
            precision=self.precision,
        )
