"""Kernels between rows that may be dense or sparse."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from medppl import checks
from medppl.algebra.linalg import squared_norms

type Rows = Any  # np.ndarray or sparse.csr_array

EQUAL = 1e-10  # a squared distance, in a kernel's widths, that is only rounding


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


def stretched(X: Rows, scales: np.ndarray | float) -> Rows:
    """Each column times its scale."""
    if sparse.issparse(X) and np.ndim(scales):
        return sparse.csr_array((X.data * np.take(scales, X.indices), X.indices, X.indptr), X.shape)
    return X * scales


def _both_stretched(A: Rows, B: Rows, scales: np.ndarray | float) -> tuple[Rows, Rows]:
    """One array twice if they are one, since its product with itself takes half the time."""
    first = stretched(A, scales)
    return first, first if A is B else stretched(B, scales)


class Kernel(ABC):
    """The prior covariance k(a, b) of the scores of two rows."""

    @abstractmethod
    def __call__(self, A: Rows, B: Rows) -> np.ndarray: ...

    @abstractmethod
    def diagonal(self, X: Rows) -> np.ndarray:
        """k(x, x) for each row."""

    def times(self, A: Rows, B: Rows, weights: np.ndarray) -> np.ndarray:
        """k(A, B) · weights."""
        return self(A, B) @ weights

    def __add__(self, other: Kernel) -> Kernel:
        return Sum(self, other)


@dataclass(frozen=True, eq=False)
class Sum(Kernel):
    """Two independent parts of one score."""

    first: Kernel
    second: Kernel

    def __call__(self, A: Rows, B: Rows) -> np.ndarray:
        gram = self.first(A, B)
        gram += self.second(A, B)
        return gram

    def times(self, A: Rows, B: Rows, weights: np.ndarray) -> np.ndarray:
        return self.first.times(A, B, weights) + self.second.times(A, B, weights)

    def diagonal(self, X: Rows) -> np.ndarray:
        return self.first.diagonal(X) + self.second.diagonal(X)


@dataclass(frozen=True, eq=False)
class Linear(Kernel):
    """Σ_j s_j² a_j b_j, with s = `sd`, one number or one for each column."""

    sd: np.ndarray | float

    def __call__(self, A: Rows, B: Rows) -> np.ndarray:
        return dot(*_both_stretched(A, B, self.sd))

    def times(self, A: Rows, B: Rows, weights: np.ndarray) -> np.ndarray:
        return A @ ((B.T @ weights).T * self.sd**2).T

    def diagonal(self, X: Rows) -> np.ndarray:
        return squared_norms(stretched(X, self.sd))


@dataclass(frozen=True, eq=False)
class RBF(Kernel):
    """s² exp(−γ Σ_j r_j² (a_j − b_j)²), with s = `sd`, γ = `gamma` and r = `relevance`.

    Equal rows gain the square of `nugget`.
    """

    sd: float
    gamma: float
    relevance: np.ndarray | float = 1.0
    nugget: float = 0.0

    def __call__(self, A: Rows, B: Rows) -> np.ndarray:
        A, B = _both_stretched(A, B, np.sqrt(2 * self.gamma) * self.relevance)
        top = 2 * np.log(self.sd)
        gram = dot(A, B)
        gram -= squared_norms(A)[:, None] / 2
        gram += top - squared_norms(B) / 2
        are_equal = gram > top - EQUAL if self.nugget else False
        np.exp(np.clip(gram, top - 100, top, out=gram), out=gram)  # denormals are slow
        return np.add(gram, self.nugget**2, out=gram, where=are_equal)

    def diagonal(self, X: Rows) -> np.ndarray:
        return np.full(X.shape[0], self.sd**2 + self.nugget**2)


@dataclass(frozen=True, eq=False)
class Polynomial(Kernel):
    """s² ((1 + γ aᵀb) / 2)^degree, with s = `sd` and γ = `gamma`."""

    sd: float
    gamma: float
    degree: int

    def __call__(self, A: Rows, B: Rows) -> np.ndarray:
        return self._of_inner_product(dot(A, B))

    def diagonal(self, X: Rows) -> np.ndarray:
        return self._of_inner_product(squared_norms(X))

    def _of_inner_product(self, inner: np.ndarray) -> np.ndarray:
        return self.sd**2 * ((1 + self.gamma * inner) / 2) ** self.degree


@dataclass(frozen=True, eq=False)
class Custom(Kernel):
    """s² times a user's `function` of two sets of rows, with s = `sd`."""

    sd: float
    function: Callable[[Rows, Rows], Any]

    def __call__(self, A: Rows, B: Rows) -> np.ndarray:
        shape = (A.shape[0], B.shape[0])
        if 0 in shape:
            return np.zeros(shape)
        return self.sd**2 * checks.array("The kernel's output", self.function(A, B), shape)

    def diagonal(self, X: Rows) -> np.ndarray:
        blocks = (X[start : start + 64] for start in range(0, max(X.shape[0], 1), 64))
        return np.concatenate([self(block, block).diagonal() for block in blocks])
