"""The posterior for wide sparse rows, which cannot afford a covariance matrix."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from medppl.algebra.gaussian import Gaussian
from medppl.algebra.wide import WideRows, used_columns
from medppl.ep.base import Posterior, with_zeros
from medppl.ep.fit import Solution, Solve
from medppl.likelihoods.base import Likelihood, ScoreMoments, Sites

ROUGH = 0.05  # the share of its error that a solve may leave, as the next sweep goes on from it


@dataclass(frozen=True, eq=False)
class Diagonal(Posterior):
    """The joint mean, and a variance for each weight."""

    mean: np.ndarray
    variance: np.ndarray

    def solver(self, X: sparse.csr_array, likelihood: Likelihood) -> Solve[Diagonal]:
        """Each solve goes on from the last one's mean and variances."""
        used, narrower = used_columns(X)
        rows = WideRows(narrower, np.sqrt(self.variance.take(used, 1).T, order="C"))
        whitened = np.zeros(rows.sd.shape)
        mean = np.zeros((X.shape[0], len(self.mean)))
        cavity = np.zeros(mean.shape)

        def solve(sites: Sites) -> Solution[Diagonal]:
            nonlocal whitened, mean, cavity
            tau = likelihood.separate(sites.precision)
            found = rows.variances(tau, cavity, steps=1 if cavity.any() else 3)
            cavity = found.cavity
            precision_times = partial(likelihood.precision_times, sites.precision)
            residual = rows.adjoint(sites.natural_mean - precision_times(mean)) - whitened
            step = rows.solve(tau, residual, ROUGH, precision_times)
            whitened = whitened + step.solution
            mean = rows.scores(whitened)
            posterior = partial(self._updated, used, rows.sd * whitened, found.weights)
            return Solution(ScoreMoments(mean, found.scores), found.log_det, posterior, step.error)

        return solve

    def _updated(self, used: np.ndarray, shift: np.ndarray, variance: np.ndarray) -> Diagonal:
        updated = Diagonal(self.mean.copy(), self.variance.copy())
        updated.mean[:, used] += shift.T
        updated.variance[:, used] = variance.T
        return updated

    def scores(self, X: sparse.csr_array) -> ScoreMoments:
        return ScoreMoments(X @ self.mean.T, X.power(2) @ self.variance.T)

    def variance_of(self, H: np.ndarray) -> float:
        return float(np.vdot(H**2, self.variance))

    def marginal(self, k: int) -> Gaussian:
        raise ValueError("A model of wide sparse rows holds no covariance matrix. See summary().")

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.normal(self.mean, np.sqrt(self.variance), (count, *self.mean.shape))

    def widened(self, sds: np.ndarray, groups: np.ndarray | None = None) -> Diagonal:
        variance = np.insert(self.variance, [-1] * len(sds), sds**2, axis=1)
        return Diagonal(with_zeros(self.mean, len(sds)), variance)

    def faded(self, prior: Diagonal, share: float) -> Diagonal:
        kept = share / self.variance
        regained = (1 - share) / prior.variance
        variance = 1 / (kept + regained)
        return Diagonal(variance * (kept * self.mean + regained * prior.mean), variance)
