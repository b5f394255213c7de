"""Recognise pools. A max pool's gradient follows a saved argmax instead of a scatter."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from uapjax.backend.graph import Equation, get_name
from uapjax.backend.layers import Geometry, is_rewritable
from uapjax.backend.primitive import LinearOperation, Operation, Shape, prevent_cpu_fusion

POOLS = ("reduce_window_max", "reduce_window_sum")
_MAX_WINDOW_AREA = 25  # the code is unrolled over the window
_WINDOW_PARAMS = ("window_dimensions", "window_strides", "padding")
Padding = Sequence[tuple[int, int]]


def find_pooled_axis(eqn: Equation) -> int | None:
    """Return the first of the two adjacent axes of a small pool; None for any other equation."""
    if get_name(eqn) not in POOLS or not is_rewritable(eqn.outvars[0].aval):
        return None
    params = eqn.params
    is_undilated = {*params["base_dilation"], *params["window_dilation"]} == {1}
    is_small = math.prod(params["window_dimensions"]) <= _MAX_WINDOW_AREA
    settings = zip(*(params[name] for name in _WINDOW_PARAMS), strict=True)
    axes = [axis for axis, setting in enumerate(settings) if setting != (1, 1, (0, 0))]
    if is_undilated and is_small and len(axes) == 2 and np.min(params["padding"]) >= 0:
        return axes[0] if axes[1] == axes[0] + 1 else None
    return None


def run_pool(
    make_pool: Callable[[Geometry], Operation], eqn: Equation, axis: int, inputs: Array
) -> Array:
    """Evaluate `eqn`, which pools over `axis` and the next, with an NHWC operation."""
    axes = slice(axis, axis + 2)
    window = Geometry(inputs.shape[axes], *(eqn.params[name][axes] for name in _WINDOW_PARAMS))
    images = inputs.reshape(math.prod(inputs.shape[:axis]), *window.input_size, -1)
    return make_pool(window)(images).reshape(eqn.outvars[0].aval.shape)


def pad_images(images: Array, padding: Padding, value: float = 0) -> Array:
    """Pad the rows and columns of NHWC images. Negative padding crops."""
    config = [(0, 0, 0), *((before, after, 0) for before, after in padding), (0, 0, 0)]
    return lax.pad(images, images.dtype.type(value), config)


def convert_space_to_depth(images: Array, block: Sequence[int]) -> Array:
    """(N, H·block[0], W·block[1], C) -> (N, H, W, block[0]·block[1]·C). Crop partial blocks."""
    image_count, height, width, _ = images.shape
    row_count = height // block[0]
    column_count = width // block[1]
    pixels = images[:, : row_count * block[0], : column_count * block[1]]
    blocks = pixels.reshape(image_count, row_count, block[0], column_count, -1).swapaxes(2, 3)
    return blocks.reshape(image_count, row_count, column_count, -1)


def slice_windows(
    images: Array, shape: Sequence[int], strides: Sequence[int], padding: Padding, fill: float = 0
) -> list[Array]:
    """Return, for each offset in a sliding window, the pixels that it passes over."""
    padded = pad_images(images, padding, fill)
    image_count, height, width, channels = padded.shape
    row_span = height - shape[0] + 1
    column_span = width - shape[1] + 1
    return [
        lax.slice(
            padded,
            (0, i, j, 0),
            (image_count, row_span + i, column_span + j, channels),
            (1, *strides, 1),
        )
        for i, j in itertools.product(*map(range, shape))
    ]


def _compute_max_and_argmax(window: Geometry, images: Array) -> tuple[Array, Array]:
    maximum, *others = slice_windows(
        images, window.kernel_shape, window.strides, window.padding, fill=-np.inf
    )
    argmax = jnp.zeros(maximum.shape, jnp.int8)
    for offset, pixels in enumerate(others, start=1):
        argmax = jnp.where(pixels > maximum, jnp.int8(offset), argmax)  # ties keep the first
        maximum = jnp.maximum(maximum, pixels)
    return maximum, argmax


def _get_cell_offsets(window: Geometry, axis: int) -> tuple[int, np.ndarray]:
    """Return how many earlier windows overlap a cell, and its pixels' offsets in each window.

    The offsets have shape (overlapping windows, stride).
    """
    stride = window.strides[axis]
    padding = window.padding[axis][0]
    earlier_count = (window.kernel_shape[axis] - 1 - padding) // stride
    shifts = np.arange(-earlier_count, (stride - 1 + padding) // stride + 1)
    return earlier_count, np.arange(stride) + padding - stride * shifts[:, None]


def _route_to_inputs(
    window: Geometry, cotangent: Array, argmax: Array, materialize: Callable[[Array], Array]
) -> Array:
    """Return the input gradient. Each stride-sized input cell sums the windows that cover it."""
    height, width = window.input_size
    window_height, window_width = window.kernel_shape
    row_count = math.ceil(height / window.strides[0])
    column_count = math.ceil(width / window.strides[1])
    top, row_offsets = _get_cell_offsets(window, 0)
    left, column_offsets = _get_cell_offsets(window, 1)
    bottom = row_count + len(row_offsets) - 1 - top - argmax.shape[1]
    right = column_count + len(column_offsets) - 1 - left - argmax.shape[2]
    padding = ((top, bottom), (left, right))
    argmax = materialize(pad_images(argmax, padding))
    cotangent = materialize(pad_images(cotangent, padding))

    terms = []
    for (i, y), (j, x) in itertools.product(
        enumerate(row_offsets[:, :, None]), enumerate(column_offsets)
    ):
        is_inside = (y >= 0) & (y < window_height) & (x >= 0) & (x < window_width)
        offsets = np.where(is_inside, y * window_width + x, -1).astype(np.int8)
        view = np.s_[:, i : i + row_count, None, j : j + column_count, None]
        terms.append(jnp.where(argmax[view] == offsets[:, None, :, None], cotangent[view], 0))
    padded_size = (row_count * window.strides[0], column_count * window.strides[1])
    cells = sum(terms[1:], terms[0]).reshape(len(cotangent), *padded_size, -1)
    return cells[:, :height, :width]


@dataclasses.dataclass(frozen=True)
class WindowOperation(LinearOperation):
    """A linear map from NHWC images to one value per window, or its transpose."""

    window: Geometry

    def get_output_shape(self, *shapes: Shape) -> Shape:
        size = self.window.input_size if self.is_transposed else self.window.output_size
        return (shapes[0][0], *size, shapes[0][3])


@dataclasses.dataclass(frozen=True)
class MaxPool(Operation):
    """The maximum of each window of NHWC images."""

    window: Geometry
    is_row_wise = True

    def get_output_shape(self, *shapes: Shape) -> Shape:
        return (shapes[0][0], *self.window.output_size, shapes[0][3])

    def run_portable(self, *args: Array) -> Array:
        return _compute_max_and_argmax(self.window, *args)[0]

    def compute_jvp(self, argnum: int, tangent: Array, *args: Array) -> Array | None:
        argmax = _ArgmaxIndices(self.window)(lax.stop_gradient(args[0]))
        return _SelectAtArgmax(self.window)(tangent, argmax)


class _ArgmaxIndices(MaxPool):
    """The row-major offset of each window's maximum."""

    dtype = jnp.int8

    def run_portable(self, *args: Array) -> Array:
        return _compute_max_and_argmax(self.window, *args)[1]

    def compute_jvp(self, argnum: int, tangent: Array, *args: Array) -> None:
        return None


class _SelectAtArgmax(WindowOperation):
    """Given (values, argmax), select the value at each window's argmax."""

    is_row_wise = True

    def run_portable(
        self, *args: Array, materialize: Callable[[Array], Array] = jnp.asarray
    ) -> Array:
        values, argmax = args
        window = self.window
        if self.is_transposed:
            return _route_to_inputs(window, values, argmax, materialize)
        candidates = slice_windows(values, window.kernel_shape, window.strides, window.padding)
        return lax.select_n(argmax, *candidates)

    def run_on_cpu(self, *args: Array) -> Array:
        # XLA does not vectorise a fused pad.
        return self.run_portable(*args, materialize=prevent_cpu_fusion)
