"""The singular value decomposition (SVD) of a matrix in blocks of rows, by its Gram matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from uapjax.core.metrics import flatten_and_normalize
from uapjax.errors import InputError

PANEL_BYTES = 2 * 2**30
_MIN_RELATIVE_SINGULAR_VALUE = 1e-3  # float32 products do not resolve smaller values


class Spectrum(NamedTuple):
    """The SVD of an (N, D) matrix.

    Attributes:
        values: All min(N, D) singular values, in descending order.
        directions: The (rank, D) leading right singular vectors.
    """

    values: np.ndarray
    directions: np.ndarray


@jax.jit
def _compute_inner_products(left_rows: Array, right_rows: Array) -> Array:
    return jnp.matmul(left_rows, right_rows.T, precision="highest")


def _compute_row_gram(
    blocks: Sequence[np.ndarray], row_offsets: np.ndarray, panel_bytes: int
) -> np.ndarray:
    """Return the lower triangle of A·Aᵀ, where block i of A starts at `row_offsets[i]`.

    A panel is a run of consecutive blocks that stays on the device while each later block is read
    and multiplied with it.
    """
    gram = np.zeros((row_offsets[-1], row_offsets[-1]), order="F")
    panel_start = 0
    while panel_start < len(blocks):
        panel: dict[int, Array] = {}
        for index in range(panel_start, len(blocks)):
            block = jax.device_put(blocks[index])
            if sum(panel_block.nbytes for panel_block in panel.values()) < panel_bytes:
                panel[index] = block
            for panel_index, panel_block in panel.items():
                gram[
                    row_offsets[index] : row_offsets[index + 1],
                    row_offsets[panel_index] : row_offsets[panel_index + 1],
                ] = _compute_inner_products(block, panel_block)
        panel_start += len(panel)
    return gram


def spectrum(
    blocks: Sequence[np.ndarray], rank: int = 0, panel_bytes: int = PANEL_BYTES
) -> Spectrum:
    """Compute the singular values and the leading directions of a matrix in blocks of rows.

    Only the Gram matrix and `panel_bytes` of blocks are in memory at a time.

    Args:
        blocks: Arrays of shape (row_count, D) that stack to the (N, D) matrix.
        rank: The maximum number of directions. A direction whose singular value is below 10⁻³ of
            the largest is omitted.
        panel_bytes: The memory for the blocks that stay on the device while the others are read.

    Returns:
        The `values`, of shape (min(N, D),), and the `directions`, of shape (at most `rank`, D).

    Raises:
        InputError: If `blocks` has no rows.

    Example:
        >>> spectrum([np.float32([[3, 0, 0]]), np.float32([[0, 4, 0]])]).values
        array([4., 3.])
    """
    shapes = [block.shape for block in blocks]
    row_offsets = np.cumsum([0, *(row_count for row_count, _ in shapes)])
    if row_offsets[-1] == 0:
        raise InputError(f"the matrix has no rows: `blocks` has the shapes {shapes}")
    column_count = shapes[0][1]
    is_wide = row_offsets[-1] <= column_count
    if is_wide:
        gram = _compute_row_gram(blocks, row_offsets, panel_bytes)
    else:
        gram = np.zeros((column_count, column_count))
        for block in blocks:
            gram += np.asarray(_compute_inner_products(block.T, block.T))

    # `eigh` returns ascending eigenvalues, which are the squared singular values.
    solution = scipy.linalg.eigh(gram, eigvals_only=not rank, overwrite_a=True, check_finite=False)
    eigenvalues = solution[0] if rank else solution
    values = np.sqrt(np.maximum(eigenvalues[::-1], 0))
    rank = min(rank, (values > _MIN_RELATIVE_SINGULAR_VALUE * values[0]).sum())
    if rank == 0:
        return Spectrum(values, np.zeros((0, column_count), np.float32))
    eigenvectors = solution[1][:, ::-1][:, :rank].T.astype(np.float32)
    if not is_wide:
        return Spectrum(values, eigenvectors)
    # The eigenvectors of A·Aᵀ are left singular vectors u, and uᵀ·A is along the right one.
    block_weights = np.split(eigenvectors, row_offsets[1:-1], axis=1)
    products = (weights @ block for weights, block in zip(block_weights, blocks, strict=True))
    return Spectrum(values, flatten_and_normalize(sum(products)))


def sample_subspace(directions: np.ndarray, norm: float, seed: int = 0) -> np.ndarray:
    """Draw a vector with a uniformly random direction from a subspace.

    Args:
        directions: The (rank, D) orthonormal rows that span the subspace.
        norm: The L2 norm of the vector.
        seed: The seed of the draw.

    Returns:
        The (D,) vector.

    Example:
        >>> np.abs(sample_subspace(np.float32([[0, 1, 0]]), norm=2.0))
        array([0., 2., 0.], dtype=float32)
    """
    coefficients = np.random.default_rng(seed).standard_normal(len(directions), np.float32)
    return norm * flatten_and_normalize([coefficients @ directions])[0]
