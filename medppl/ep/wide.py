"""The solver for wide sparse rows, which needs no covariance matrix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from medppl.algebra.spaces import Factor
from medppl.ep.margins import Margin
from medppl.ep.solvers import Solution, separately


@dataclass(frozen=True, eq=False)
class Wide:
    """The joint mean by conjugate gradients, for weights of this prior `variance` (column, score).

    Variances take the weights as uncorrelated, as approximate message passing does: a row adds
    x_ij² τ_i / (1 + τ_i v_i) to weight j's precision, where v_i = Σ_j x_ij² Var θ_j. A solution's
    `coefficients` are the shifts of the weights' means, and its `roots` their sds.
    """

    X: sparse.csr_array
    variance: np.ndarray
    margin: Margin

    def __call__(
        self, curvature: np.ndarray, pull: np.ndarray, own: np.ndarray, last: Solution | None
    ) -> Solution:
        X, squares, prior, tau = (
            self.X,
            self._squares,
            self.variance,
            self.margin.separate(curvature),
        )
        cavity = last.cavity_spread if last else 0.0
        for _ in range(1 if last else 2):
            gained = squares.T @ (tau / (1 + tau * cavity))
            left = prior / (1 + prior * gained)
            cavity = squares @ left
        rows = np.log1p(tau * cavity) - tau * cavity / (1 + tau * cavity)
        log_dets = np.log1p(prior * gained).sum(axis=0) + rows.sum(axis=0)
        factors = map(Factor, (cavity / (1 + tau * cavity)).T, log_dets, np.sqrt(left).T)

        def precision_times(flat: np.ndarray) -> np.ndarray:
            shift = flat.reshape(prior.shape)
            return (shift / prior + X.T @ self.margin.bend(curvature, X @ shift)).ravel()

        shape = prior.size, prior.size
        shift = last.coefficients.ravel() if last else np.zeros(prior.size)
        residual = (X.T @ pull).ravel() - precision_times(shift)
        system = LinearOperator(shape, precision_times, dtype=float)
        guide = LinearOperator(shape, left.ravel().__mul__, dtype=float)
        # The next sweep goes on from here, so a rough solution will do.
        shift = (shift + cg(system, residual, rtol=0.1, M=guide, maxiter=100)[0]).reshape(
            prior.shape
        )
        return separately(
            X @ shift, list(factors), tau, own, self.margin.diagonal(curvature), shift
        )

    @cached_property
    def _squares(self) -> sparse.csr_array:
        return sparse.csr_array((self.X.data**2, self.X.indices, self.X.indptr), self.X.shape)
