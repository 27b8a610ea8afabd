"""Wide sparse rows, with no covariance matrix: means by iteration, and variances apart."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from medppl.algebra.linalg import conjugate_gradients
from medppl.algebra.spaces import Factor


@dataclass(frozen=True, eq=False)
class WideRows:
    """Rows X that end in a 1, and independent weights of this prior `variance` (column, score)."""

    X: sparse.csr_array
    variance: np.ndarray

    @classmethod
    def with_intercept(cls, X: sparse.csr_array, precision: float) -> "WideRows":
        """For one score, whose weights are N(0, I) and whose intercept has this precision."""
        variance = np.append(np.ones(X.shape[1]), 1 / (precision + 1e-12))
        return cls(with_ones(X), variance[:, None])

    def given(self, tau: np.ndarray, cavity: np.ndarray | None = None) -> list[Factor]:
        """Each score's factor, whose `root` is its weights' sds, from a guess at the cavities.

        As in approximate message passing, the weights count as uncorrelated: a row adds
        x_ij² τ_i / (1 + τ_i v_i) to weight j's precision, where v_i = Σ_j x_ij² Var θ_j.
        """
        v = 0.0 if cavity is None else cavity
        for _ in range(3 if cavity is None else 1):
            gained = self.variance * (self._squares.T @ (tau / (1 + tau * v)))
            left = self.variance / (1 + gained)
            v = self._squares @ left
        variance = v / (1 + tau * v)
        log_dets = np.log1p(gained).sum(axis=0) + (np.log1p(tau * v) - tau * variance).sum(axis=0)
        return list(map(Factor, variance.T, log_dets, np.sqrt(left).T))

    def solve(
        self,
        bend: Callable[[np.ndarray], np.ndarray],
        tau: np.ndarray,
        pull: np.ndarray,
        share: float,
    ) -> np.ndarray:
        """θ with θ / variance + XᵀΛXθ = `pull`, up to this `share` of it. Λf is `bend(f)`.

        The guide takes Λ as diag τ, and the columns as uncorrelated once they are centred. Common
        words come with the intercept, so without centring it needs four times the steps.
        """
        X, transposed, precision = self.X, self.X.T, 1 / self.variance
        totals, diagonal = transposed @ tau, precision + self._squares.T @ tau
        centre = totals / diagonal[-1]
        centre[-1] = 0
        scale = 1 / np.maximum(diagonal - centre * totals, precision)

        def guide(residual: np.ndarray) -> np.ndarray:
            step = (residual - centre * residual[-1]) * scale
            step[-1] -= np.einsum("jk,jk->k", centre, step)
            return step[None]

        def times(theta: np.ndarray) -> np.ndarray:
            return precision * theta[0] + transposed @ bend(X @ theta[0])

        return conjugate_gradients(times, guide, pull, share)[0]

    @cached_property
    def _squares(self) -> sparse.csr_array:
        return sparse.csr_array((self.X.data**2, self.X.indices, self.X.indptr), self.X.shape)


def with_ones(X: sparse.csr_array, ones: np.ndarray | float = 1.0) -> sparse.csr_array:
    """X with one more column."""
    column = np.broadcast_to(ones, (X.shape[0], 1))
    return sparse.hstack([X, sparse.csr_array(column)], format="csr")


def used_columns(X: sparse.csr_array) -> tuple[np.ndarray, sparse.csr_array]:
    """The columns that hold an entry, and X with those alone."""
    is_used = np.zeros(X.shape[1], dtype=bool)
    is_used[X.indices] = is_used[-1] = True
    used, places = np.flatnonzero(is_used), np.cumsum(is_used, dtype=X.indices.dtype) - 1
    return used, sparse.csr_array(
        (X.data, places.take(X.indices), X.indptr), (X.shape[0], len(used))
    )
