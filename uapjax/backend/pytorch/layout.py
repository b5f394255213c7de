"""A PyTorch tensor as a JAX array whose axes may be stored in a different order.

A "dim" is an index into the PyTorch shape, and an "axis" is an index into the JAX array's shape.
`permute` changes only the mapping between them, so feature maps stay NHWC between convolutions.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Order = tuple[int, ...]  # for each axis of an array, the dim that it stores
NHWC: Order = (0, 2, 3, 1)


def get_kernel_order(rank: int) -> Order:
    """Return HWIO for a convolution kernel, and (in, out) for a dense layer's weight."""
    return (*range(2, rank), 1, 0)


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An `array` and its axis `order`. `shape`, `permute` and `reshape` behave as in PyTorch."""

    array: Array
    order: Order

    @classmethod
    def from_array(cls, array: Any) -> "Tensor":
        """Wrap an array whose axes are in PyTorch's order."""
        return cls(jnp.asarray(array), tuple(range(jnp.ndim(array))))

    @property
    def ndim(self) -> int:
        return len(self.order)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[self.get_axis(dim)] for dim in range(self.ndim))

    def get_axis(self, dim: int) -> int:
        """Return the axis of `array` that stores `dim`."""
        return self.order.index(dim % self.ndim)

    def to_array(self, order: Order | None = None) -> Array:
        """Return the array transposed to `order`, by default PyTorch's.

        If `order` has more than `ndim` entries, leading dims are added as in broadcasting.
        """
        dims = range(self.ndim) if order is None else order
        expanded = self.expand_rank(len(dims))
        return expanded.array.transpose([expanded.get_axis(dim) for dim in dims])

    def expand_rank(self, rank: int) -> "Tensor":
        """Add leading dims of size 1 until `ndim` equals `rank`."""
        new_dim_count = rank - self.ndim
        order = (*range(new_dim_count), *(dim + new_dim_count for dim in self.order))
        return Tensor(self.array.reshape((1,) * new_dim_count + self.array.shape), order)

    def replace_array(self, array: Array, dropped_axes: Sequence[int] = ()) -> "Tensor":
        """Wrap `array`, which has the axes of `self.array` except for `dropped_axes`."""
        dims = [dim for axis, dim in enumerate(self.order) if axis not in dropped_axes]
        return Tensor(array, tuple(sorted(dims).index(dim) for dim in dims))

    def permute(self, dims: Sequence[int]) -> "Tensor":
        dims = [dim % self.ndim for dim in dims]
        return Tensor(self.array, tuple(dims.index(dim) for dim in self.order))

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        """Reshape without a transposition, unless dims to merge are not adjacent in `array`."""
        known_size = math.prod(size for size in shape if size != -1)
        shape = [self.array.size // known_size if size == -1 else size for size in shape]
        stored_dims = [dim for dim in self.order if self.shape[dim] != 1]
        sort_keys = dict.fromkeys(range(len(shape)), -1)  # dims of size 1 are stored first
        for old_dims, new_dims in _match_dims(self.shape, shape):
            index = stored_dims.index(old_dims[0])
            if stored_dims[index : index + len(old_dims)] != old_dims:
                return Tensor.from_array(self.to_array().reshape(shape))
            sort_keys.update(dict.fromkeys(new_dims, index))
        order = tuple(sorted(sort_keys, key=lambda dim: sort_keys[dim]))
        return Tensor(self.array.reshape([shape[dim] for dim in order]), order)


def _match_dims(
    old_shape: Sequence[int], new_shape: Sequence[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """Pair the shortest runs of dims that span the same elements, ignoring dims of size 1.

    For shapes (2, 3, 4) and (6, 2, 2), yield ([0, 1], [0]) and ([2], [1, 2]).
    """
    old_dims = [dim for dim, size in enumerate(old_shape) if size != 1]
    new_dims = [dim for dim, size in enumerate(new_shape) if size != 1]
    while old_dims:
        old_count, new_count = next(
            (i, j)
            for i in range(1, len(old_dims) + 1)
            for j in range(1, len(new_dims) + 1)
            if math.prod(old_shape[dim] for dim in old_dims[:i])
            == math.prod(new_shape[dim] for dim in new_dims[:j])
        )
        yield old_dims[:old_count], new_dims[:new_count]
        del old_dims[:old_count], new_dims[:new_count]


def select_common_order(tensors: Sequence[Tensor]) -> Order:
    """Return the order of the first tensor with the most dims of a size other than 1."""
    reference = max(tensors, key=lambda tensor: sum(size != 1 for size in tensor.array.shape))
    return reference.expand_rank(max(tensor.ndim for tensor in tensors)).order


def wrap_elementwise(function: Callable[..., Array]) -> Callable[..., Tensor]:
    """Convert an elementwise function of arrays to one of tensors, which keeps their order."""

    def run_operator(*args: Any, **kwargs: Any) -> Tensor:
        order = select_common_order([arg for arg in args if isinstance(arg, Tensor)])
        return Tensor(function(*_convert_to_arrays(args, order), **kwargs), order)

    return run_operator


def wrap_in_torch_order(function: Callable[..., Array]) -> Callable[..., Tensor]:
    """Convert a function of arrays in PyTorch's order to a function of tensors."""
    return lambda *args, **kwargs: Tensor.from_array(function(*_convert_to_arrays(args), **kwargs))


def _convert_to_arrays(args: tuple[Any, ...], order: Order | None = None) -> tuple[Any, ...]:
    return jax.tree.map(lambda arg: arg.to_array(order) if isinstance(arg, Tensor) else arg, args)
