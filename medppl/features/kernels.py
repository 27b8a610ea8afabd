"""Kernels between rows that may be dense or sparse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from medppl import checks
from medppl.algebra.linalg import squared_norms

Rows: TypeAlias = Any  # np.ndarray or sparse.csr_array
KERNELS = ("linear", "rbf", "poly")


def dense(X: Rows) -> np.ndarray:
    """The rows as a dense array."""
    return X.toarray() if sparse.issparse(X) else X


def stack(parts: Sequence[Rows]) -> Rows:
    """The rows of all parts, in order."""
    return sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.vstack(parts)


def dot(A: Rows, B: Rows) -> np.ndarray:
    """ABᵀ, dense."""
    if sparse.issparse(A):
        from sklearn.utils.extmath import safe_sparse_dot  # slow to import, and seldom needed

        return safe_sparse_dot(A, B.T, dense_output=True)
    return A @ B.T


def row_norms(X: Rows) -> np.ndarray:
    """|x|² of each row."""
    return X.multiply(X).sum(axis=1) if sparse.issparse(X) else squared_norms(X)


def squared_distances(A: Rows, B: Rows) -> np.ndarray:
    """|a − b|² between the rows of A and of B."""
    distances = dot(-2 * A, B)
    distances += row_norms(A)[:, None]
    distances += row_norms(B)
    return np.maximum(distances, 0, out=distances)


@dataclass(frozen=True)
class Kernel:
    """The prior covariance of the score: `variance` times the kernel named by `kind`.

    "linear" is aᵀb, "rbf" is exp(−γ|a − b|²) and "poly" is ((1 + γ aᵀb) / 2)^degree, with
    γ = `gamma`. A callable takes two sets of rows and returns their Gram matrix.
    """

    kind: str | Callable[[Rows, Rows], Any]
    variance: float = 1.0
    gamma: float = 1.0
    degree: int = 3

    def __call__(self, A: Rows, B: Rows) -> np.ndarray:
        shape = A.shape[0], B.shape[0]
        if 0 in shape:
            return np.zeros(shape)
        if callable(self.kind):
            return self.variance * checks.array("The kernel's output", self.kind(A, B), shape)
        if self.kind != "rbf":
            return self._of_inner_product(dot(A, B))
        gram = dot(2 * self.gamma * A, B)
        gram -= self.gamma * row_norms(A)[:, None]
        gram += np.log(self.variance) - self.gamma * row_norms(B)
        return np.exp(np.minimum(gram, np.log(self.variance), out=gram), out=gram)

    def diagonal(self, X: Rows) -> np.ndarray:
        """k(x, x) for each row."""
        if callable(self.kind):
            blocks = (X[start : start + 64] for start in range(0, max(X.shape[0], 1), 64))
            return np.concatenate([self(block, block).diagonal() for block in blocks])
        if self.kind == "rbf":
            return np.full(X.shape[0], self.variance)
        return self._of_inner_product(row_norms(X))

    def _of_inner_product(self, inner: np.ndarray) -> np.ndarray:
        if self.kind == "poly":
            inner = ((1 + self.gamma * inner) / 2) ** self.degree
        return self.variance * inner
