"""Wide sparse rows, with no covariance matrix: means by iteration, and variances apart."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.algebra.regression import Iterate, conjugate_gradients


class WideVariances(NamedTuple):
    """Posterior variances, log |I + K diag τ|, and each score's variance without its own site."""

    scores: np.ndarray
    weights: np.ndarray
    log_det: float
    cavity: np.ndarray


@dataclass(frozen=True, eq=False)
class WideRows:
    """Rows X that end in a 1, whose weights have independent priors.

    `sd` has the axes (column, score). The whitened weights u are the weights over their sds.
    """

    X: sparse.csr_array
    sd: np.ndarray

    @classmethod
    def with_intercept(cls, X: sparse.csr_array, precision: float) -> WideRows:
        """For one score, whose weights are N(0, I) and whose intercept has this precision."""
        sd = np.append(np.ones(X.shape[1]), (precision + 1e-12) ** -0.5)
        return cls(with_ones(X), sd[:, None])

    def scores(self, u: np.ndarray) -> np.ndarray:
        """Au, for the whitened rows A = X diag(sd)."""
        return self.X @ (self.sd * u)

    def adjoint(self, values: np.ndarray) -> np.ndarray:
        """Aᵀv, for a value at each row."""
        return self.sd * (self._transposed @ values)

    def variances(self, tau: np.ndarray, cavity: np.ndarray | float, steps: int) -> WideVariances:
        """The variances once the scores gain the precisions τ, by `steps` from a guess at `cavity`.

        As in generalised approximate message passing (Rangan, 2011), the weights count as
        uncorrelated: a row adds x_ij² τ_i / (1 + τ_i v_i) to weight j's precision, where
        v_i = Σ_j x_ij² Var θ_j.
        """
        prior = self.sd**2
        for _ in range(steps):
            gained = prior * (self._squares.T @ (tau / (1 + tau * cavity)))
            weights = prior / (1 + gained)
            cavity = self._squares @ weights
        scores = cavity / (1 + tau * cavity)
        log_det = np.log1p(gained).sum() + (np.log1p(tau * cavity) - tau * scores).sum()
        return WideVariances(scores, weights, float(log_det), np.asarray(cavity))

    def solve(
        self,
        tau: np.ndarray,
        right: np.ndarray,
        share: float,
        precision_times: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> Iterate:
        """The u with (I + AᵀΛA) u = `right`, up to this `share` of its size.

        Λ is diag τ; or else `precision_times` multiplies by it, and τ only stands in for it.
        """

        def hessian_times(_: np.ndarray, u: np.ndarray) -> np.ndarray:
            scores = self.scores(u)
            return u + self.adjoint(precision_times(scores) if precision_times else tau * scores)

        return conjugate_gradients(hessian_times, self._preconditioner(tau), right, share)

    def _preconditioner(self, tau: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Jacobi's, once the columns are centred.

        Common words come with the intercept, so without centring it needs four times the steps.
        """
        diagonal = 1 + self.sd**2 * (self._squares.T @ tau)
        with_intercept = self.adjoint(tau) * self.sd[-1]
        centre = with_intercept / diagonal[-1]
        centre[-1] = 0
        scale = 1 / np.maximum(diagonal - centre * with_intercept, 1)

        def precondition(residual: np.ndarray) -> np.ndarray:
            u = (residual - centre * residual[-1]) * scale
            u[-1] -= np.einsum("jk,jk->k", centre, u)
            return u

        return precondition

    @cached_property
    def _transposed(self) -> sparse.csc_array:
        return self.X.T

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
    is_used[X.indices] = True
    is_used[-1] = True  # the intercept
    used = np.flatnonzero(is_used)
    places = np.cumsum(is_used, dtype=X.indices.dtype) - 1
    entries = (X.data, places.take(X.indices), X.indptr)
    return used, sparse.csr_array(entries, (X.shape[0], len(used)))
