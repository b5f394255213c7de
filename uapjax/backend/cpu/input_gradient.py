"""The input gradient of a convolution, computed with forward convolutions of the cotangent.

The gradient is split into blocks of pixels, at least one stride high and wide. The pixels of a
block become the output channels of a forward convolution with a rearranged kernel, so the
cotangent needs no dilation. A pixel's index within its block, along one axis, is its "phase".
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from uapjax.backend.cpu import depthwise, direct
from uapjax.backend.cpu.direct import LANE_COUNT
from uapjax.backend.layers import Geometry

# One kernel for each (row phase group, column phase group); None where the gradient is zero.
GradientKernels = list[list[Array | None]]


class _PhaseGroup(NamedTuple):
    """Along one axis, the consecutive phases that one forward convolution computes."""

    taps: np.ndarray  # (window size, phase count) kernel indices; the kernel's size selects a zero
    stride: int  # over the cotangent
    padding_before: int  # of the cotangent

    def get_padding(self, block_count: int, cotangent_size: int) -> tuple[int, int]:
        """Return the padding of the cotangent that yields `block_count` blocks."""
        padded_size = (block_count - 1) * self.stride + len(self.taps)
        return self.padding_before, padded_size - cotangent_size - self.padding_before


def rearrange_kernel(geometry: Geometry, kernel: Array) -> GradientKernels:
    """Convert an HWIO `kernel` to the kernels of `compute_input_gradient`.

    Each is (window height, window width, out, groups · row phases · column phases · in), or for a
    depthwise convolution (window height, window width, row phases, column phases, groups).
    """
    grouped = kernel.reshape(*kernel.shape[:3], geometry.groups, -1)
    padded = jnp.pad(grouped, ((0, 1), (0, 1), (0, 0), (0, 0), (0, 0)))

    def gather_taps(rows: _PhaseGroup, columns: _PhaseGroup) -> Array | None:
        if not (rows.taps.size and columns.taps.size):
            return None
        blocks = padded[rows.taps[:, None, :, None], columns.taps[None, :, None, :]]
        # Without a barrier, XLA folds this into the convolution and does not use its fast routine.
        if depthwise.is_supported(geometry):
            return lax.optimization_barrier(blocks.reshape(*blocks.shape[:4], -1))
        blocks = blocks.transpose(0, 1, 6, 5, 2, 3, 4)
        return lax.optimization_barrier(blocks.reshape(*blocks.shape[:3], -1))

    return [
        [gather_taps(rows, columns) for columns in _group_phases(geometry, axis=1)]
        for rows in _group_phases(geometry, axis=0)
    ]


def compute_input_gradient(geometry: Geometry, cotangent: Array, kernels: GradientKernels) -> Array:
    """Return the NHWC gradient of the images, given `kernels` from `rearrange_kernel`."""
    height, width = geometry.input_size
    row_groups = _group_phases(geometry, axis=0)
    column_groups = _group_phases(geometry, axis=1)
    block_height = sum(group.taps.shape[1] for group in row_groups)
    block_width = sum(group.taps.shape[1] for group in column_groups)
    block_counts = (math.ceil(height / block_height), math.ceil(width / block_width))

    def compute_phases(rows: _PhaseGroup, columns: _PhaseGroup, kernel: Array | None) -> Array:
        """Return (N, block rows, row phases, block columns, column phases, groups, in)."""
        channel_shape = (rows.taps.shape[1], columns.taps.shape[1], geometry.kernel_shape[2])
        shape = (len(cotangent), *block_counts, geometry.groups, *channel_shape)
        padding = (
            rows.get_padding(block_counts[0], cotangent.shape[1]),
            columns.get_padding(block_counts[1], cotangent.shape[2]),
        )
        if kernel is None:
            blocks = jnp.zeros_like(cotangent, shape=shape)
        elif depthwise.is_supported(geometry):
            blocks = depthwise.compute_gradient_blocks(cotangent, kernel, padding, block_counts)
            return blocks[..., None]
        else:
            strides = (rows.stride, columns.stride)
            blocks = direct.convolve(cotangent, kernel, strides, padding, groups=geometry.groups)
        return blocks.reshape(shape).transpose(0, 1, 4, 2, 5, 3, 6)

    row_results = [
        jnp.concatenate(
            [compute_phases(rows, *pair) for pair in zip(column_groups, row_kernels, strict=True)],
            axis=4,
        )
        for rows, row_kernels in zip(row_groups, kernels, strict=True)
    ]
    padded_size = (block_counts[0] * block_height, block_counts[1] * block_width)
    gradient = jnp.concatenate(row_results, axis=2).reshape(len(cotangent), *padded_size, -1)
    return gradient[:, :height, :width]


def _group_phases(geometry: Geometry, axis: int) -> list[_PhaseGroup]:
    """Return the phase groups of a block along `axis`: 0 for rows, 1 for columns."""
    kernel_size = geometry.kernel_shape[axis]
    in_channels = geometry.kernel_shape[2]
    stride = geometry.strides[axis]
    padding = geometry.padding[axis][0]
    dilation = geometry.dilation[axis]

    # With few input channels, a block spans several strides in order to fill the SIMD lanes.
    lanes_per_channel = LANE_COUNT // (in_channels * math.prod(geometry.strides))
    strides_per_block = max(1, math.isqrt(lanes_per_channel)) if geometry.groups == 1 else 1
    block_size = stride * strides_per_block

    # taps[i, phase] is the kernel index that connects `phase` to the cotangent at shifts[i].
    shifts = np.arange(-kernel_size * dilation - abs(padding), block_size + abs(padding) + 1)
    taps, remainder = np.divmod(
        np.arange(block_size) + padding - stride * shifts[:, None], dilation
    )
    taps = np.where((remainder == 0) & (taps >= 0) & (taps < kernel_size), taps, kernel_size)

    # With many input channels, each phase is a separate convolution, so no zero is multiplied.
    groups = []
    for group_taps in np.hsplit(taps, block_size if in_channels >= 4 * LANE_COUNT else 1):
        (used_indices,) = np.nonzero((group_taps < kernel_size).any(axis=1))
        window = slice(used_indices[0], used_indices[-1] + 1) if used_indices.size else slice(0, 0)
        groups.append(
            _PhaseGroup(group_taps[window], strides_per_block, -int(shifts[window.start]))
        )
    return groups
