"""JAX implementations of ATen operators, by name.

Parameters and defaults follow ATen's schemas, including unused parameters. PyTorch decomposes an
operator that is not in `OPERATORS` into simpler ones before the translation.
"""

from collections.abc import Callable
from typing import Any

from uapjax.backend.pytorch.operators import (
    convolution,
    indexing,
    layers,
    pointwise,
    pooling,
    reductions,
    shapes,
)

OPERATORS: dict[str, Callable[..., Any]] = {
    name: operator
    for module in (convolution, indexing, layers, pointwise, pooling, reductions, shapes)
    for name, operator in module.OPERATORS.items()
}
