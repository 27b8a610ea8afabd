"""Wide sparse rows, with no covariance matrix: means by iteration, and variances apart."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from medppl.algebra.spaces import Guide


@dataclass(frozen=True, eq=False)
class WideRows:
    """A space for rows X that end in a 1, whose weights have independent priors.

    `sd` has the axes (column, score). The coefficients u are the weights over their sds.
    """

    X: sparse.csr_array
    sd: np.ndarray

    @classmethod
    def with_intercept(cls, X: sparse.csr_array, precision: float) -> WideRows:
        """For one score, whose weights are N(0, I) and whose intercept has this precision."""
        sd = np.append(np.ones(X.shape[1]), (precision + 1e-12) ** -0.5)
        return cls(with_ones(X), sd[:, None])

    def scores(self, u: np.ndarray) -> np.ndarray:
        return self.X @ (self.sd * u)

    def pulled(self, pull: np.ndarray) -> np.ndarray:
        return self.sd * (self._transposed @ pull)

    def given(self, tau: np.ndarray, v: np.ndarray | float, steps: int) -> tuple[np.ndarray, ...]:
        """The scores' variances, log |I + K diag τ| and the weights' variances.

        As in approximate message passing, the weights count as uncorrelated: a row adds
        x_ij² τ_i / (1 + τ_i v_i) to weight j's precision, where v_i = Σ_j x_ij² Var θ_j. So many
        `steps` improve the given guess at v.
        """
        for _ in range(steps):
            gained = self.sd**2 * (self._squares.T @ (tau / (1 + tau * v)))
            left = self.sd**2 / (1 + gained)
            v = self._squares @ left
        variance = v / (1 + tau * v)
        return variance, np.log1p(gained).sum() + (np.log1p(tau * v) - tau * variance).sum(), left

    def rough_guide(self, tau: np.ndarray) -> Guide:
        """It takes the columns as uncorrelated once they are centred.

        Common words come with the intercept, so without centring it needs four times the steps.
        """
        diagonal = 1 + self.sd**2 * (self._squares.T @ tau)
        totals = self.pulled(tau) * self.sd[-1]
        centre = totals / diagonal[-1]
        centre[-1] = 0
        scale = 1 / np.maximum(diagonal - centre * totals, 1)

        def guide(pull: np.ndarray) -> np.ndarray:
            u = (pull - centre * pull[-1]) * scale
            u[-1] -= np.einsum("jk,jk->k", centre, u)
            return u[None]

        return guide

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
    is_used[X.indices] = is_used[-1] = True
    used, places = np.flatnonzero(is_used), np.cumsum(is_used, dtype=X.indices.dtype) - 1
    return used, sparse.csr_array(
        (X.data, places.take(X.indices), X.indptr), (X.shape[0], len(used))
    )
