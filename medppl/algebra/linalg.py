"""Dense linear algebra on NumPy's BLAS alone.

NumPy and SciPy each bring a thread pool, and alternating between the two makes small updates
several times slower. So the closed forms never call `scipy.linalg`.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

BLOCK_ENTRIES = 2**19
CACHED_ENTRIES = 12_000
PANEL = 192


def frozen(values: np.ndarray) -> np.ndarray:
    """The array, read-only and in C order: BLAS rounds differently in other layouts."""
    values = np.ascontiguousarray(values)
    values.flags.writeable = False
    return values


def row_blocks(n_rows: int, width: int) -> Iterator[slice]:
    """Slices of rows such that a block `width` columns wide stays small."""
    step = max(BLOCK_ENTRIES // max(width, 1), 256)
    return (slice(start, start + step) for start in range(0, max(n_rows, 1), step))


def cache_blocks(n_rows: int, width: int) -> Iterator[slice]:
    """Slices of rows for arithmetic cell by cell, whose temporary arrays then stay in the cache."""
    step = max(CACHED_ENTRIES // width, 1)
    return (slice(start, start + step) for start in range(0, n_rows, step))


def squared_norms(rows: np.ndarray | sparse.csr_array) -> np.ndarray:
    """|x|² of each row."""
    if isinstance(rows, np.ndarray):
        return np.einsum("ij,ij->i", rows, rows)
    return rows.power(2).sum(axis=1)


def add_diagonal(matrix: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    """Add to the diagonal of a square matrix, in place."""
    np.einsum("ii->i", matrix)[:] += values
    return matrix


def times_root(rows: np.ndarray, root: np.ndarray) -> np.ndarray:
    """rows @ root, skipping the zeros of a first fit's diagonal or upper triangular root.

    NumPy has no triangular product, and the full one slows a large kernel's fit by a third.
    """
    if len(rows) <= 64 or root[-1:, :-1].any():
        return rows @ root
    if not root[:1, 1:].any() and np.count_nonzero(root) == np.count_nonzero(root.diagonal()):
        return rows * root.diagonal()
    product = np.empty(rows.shape)
    for start in range(0, len(root), PANEL):
        panel = slice(start, start + PANEL)
        depth = len(root) if root[panel.stop :, panel].any() else panel.stop
        np.matmul(rows[:, :depth], root[:depth, panel], out=product[:, panel])
    return product


def weighted_gram(X: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Xᵀ diag(weights) X for weights ≥ 0, skipping zeros and never copying all of X."""
    if X.size <= BLOCK_ENTRIES // 8:
        rows = X * np.sqrt(weights)[:, None]
        return rows.T @ rows
    used = np.flatnonzero(weights)
    gram = np.zeros((X.shape[1], X.shape[1]))
    for block in row_blocks(len(used), min(X.shape[1], 256)):
        rows = X.take(used[block], axis=0)
        rows *= np.sqrt(weights[used[block]])[:, None]
        gram += rows.T @ rows
    return gram


def invert_lower(lower: np.ndarray) -> np.ndarray:
    """Invert a lower triangular matrix in place, by halves.

    NumPy has no triangular solver, and its general inverse doubles the cost of an EP sweep.
    """
    if len(lower) <= 48:
        # The transpose needs no row swaps, so its inverse is exactly triangular.
        lower[:] = np.linalg.inv(lower.T).T
        return lower
    half = len(lower) // 2
    top = invert_lower(lower[:half, :half])
    bottom = invert_lower(lower[half:, half:])
    np.negative(bottom @ (lower[half:, :half] @ top), out=lower[half:, :half])
    return lower


def inverse_root(matrix: np.ndarray) -> np.ndarray:
    """The upper triangular S with SSᵀ = matrix⁻¹."""
    return invert_lower(np.linalg.cholesky(matrix)).T
