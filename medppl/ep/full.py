"""The posterior with one covariance matrix over all its weights."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from medppl.algebra.gaussian import Gaussian, add_precision, add_rows
from medppl.algebra.linalg import row_blocks, squared_norms, weighted_gram
from medppl.algebra.regression import factoriser, has_few_rows, narrowed, whitened_precision
from medppl.ep.base import Posterior, widened_root, with_zeros
from medppl.ep.fit import Preconditioner, Solution, Solve
from medppl.likelihoods.base import Likelihood, ScoreMoments, Sites


@dataclass(frozen=True, eq=False)
class FullCovariance(Gaussian, Posterior):
    """The covariance is that of all scores' weights end to end. The mean has a row for each."""

    @property
    def variance(self) -> np.ndarray:  # type: ignore[override]
        return squared_norms(self.root).reshape(self.mean.shape)

    def solver(self, X: np.ndarray, likelihood: Likelihood) -> Solve[FullCovariance]:
        if len(self.mean) > 1:
            return partial(self._solve_jointly, X, likelihood)
        factorise = factoriser(X, self.root)

        def solve(sites: Sites) -> Solution[FullCovariance]:
            factor = factorise(sites.precision[:, 0])

            def posterior() -> FullCovariance:
                coefficients = factor.coefficients(sites.natural_mean).T
                if not has_few_rows(X):
                    return FullCovariance(self.mean + coefficients, factor.root)
                shift = (coefficients @ X) @ self.root @ self.root.T
                root = add_rows(self.root, X * np.sqrt(sites.precision))
                return FullCovariance(self.mean + shift, root)

            scores = ScoreMoments(factor.scores(sites.natural_mean), factor.variance[:, None])
            reusable = Preconditioner(factor.scores, sites.precision) if factor.is_large else None
            return Solution(scores, factor.log_det, posterior, preconditioner=reusable)

        return solve

    def _solve_jointly(
        self, X: np.ndarray, likelihood: Likelihood, sites: Sites
    ) -> Solution[FullCovariance]:
        precision = joint_precision(X, sites.precision, likelihood)
        posterior, log_det = self.conditioned(precision, (sites.natural_mean.T @ X).ravel())
        shift = X @ (posterior.mean - self.mean).T
        scores = ScoreMoments(shift, posterior.scores(X).covariance)
        return Solution(scores, log_det, lambda: posterior)

    def conditioned(
        self, precision: np.ndarray, natural_mean: np.ndarray
    ) -> tuple[FullCovariance, float]:
        """This times exp(hᵀd − ½dᵀPd), for d = W − E[W] end to end; and log |I + ΣP|."""
        root, log_det = narrowed(self.root, whitened_precision(precision, self.root))
        return FullCovariance(self.mean, root).shifted(natural_mean), log_det

    def scores(self, X: np.ndarray) -> ScoreMoments:
        mean = X @ self.mean.T
        n_scores, rank = self.mean.shape
        if n_scores == 1:
            return ScoreMoments(mean, self.score_variance(X)[:, None])
        covariance = np.empty((len(X), n_scores, n_scores))
        for block in row_blocks(len(X), self.mean.size):
            rows = X[block]
            for k in range(n_scores):
                later = rows @ self.covariance[k * rank : (k + 1) * rank, k * rank :]
                found = np.matvec(later.reshape(len(rows), n_scores - k, rank), rows)
                covariance[block, k, k:] = found
                covariance[block, k:, k] = found
        return ScoreMoments(mean, covariance)

    def variance_of(self, H: np.ndarray) -> float:
        return float(np.square(H.ravel() @ self.root).sum())

    def marginal(self, k: int) -> Gaussian:
        if len(self.mean) == 1:
            return Gaussian(self.mean[0], self.root)
        part = self.root.reshape(*self.mean.shape, -1)[k]
        return Gaussian(self.mean[k], np.linalg.cholesky(part @ part.T))

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        noise = rng.normal(size=(count, len(self.root))) @ self.root.T
        return self.mean + noise.reshape(count, *self.mean.shape)

    def widened(self, sds: np.ndarray, groups: np.ndarray | None = None) -> FullCovariance:
        mean = with_zeros(self.mean, len(sds))
        return FullCovariance(mean, widened_root(self.root, sds, len(mean)))

    def faded(self, prior: FullCovariance, share: float) -> FullCovariance:
        regained = (1 - share) * prior.precision
        root = add_precision(self.root / np.sqrt(share), regained)
        return FullCovariance(self.mean, root).shifted(regained @ (prior.mean - self.mean).ravel())


def joint_precision(X: np.ndarray, precision: np.ndarray, likelihood: Likelihood) -> np.ndarray:
    """Σ_i Λ_i ⊗ x_i x_iᵀ: what sites of this `precision` add to all scores' weights end to end."""
    n_scores = precision.shape[1]
    rank = X.shape[1]
    joint = np.zeros((n_scores * rank, n_scores * rank))
    for k in range(n_scores):
        part = slice(k * rank, (k + 1) * rank)
        joint[part, part] = weighted_gram(X, precision[:, k])
    if likelihood.ties_scores:  # Λ = diag d − ddᵀ/Σd
        outer = precision / np.sqrt(precision.sum(axis=1, keepdims=True))
        for block in row_blocks(len(X), min(len(joint), 256)):
            rows = (outer[block, :, None] * X[block, None]).reshape(-1, len(joint))
            joint -= rows.T @ rows
    return joint
