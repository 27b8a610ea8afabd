"""The exact spread of a model of wide sparse rows, whose labels reach only their rows' span."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from medppl.algebra.gaussian import Gaussian
from medppl.algebra.linalg import row_blocks, squared_norms
from medppl.ep.fit import Labels
from medppl.ep.posteriors import FullCovariance, Posterior, fit_ep, independent_prior
from medppl.features.kernels import dot, stretched
from medppl.likelihoods.base import ScoreMoments


@dataclass(frozen=True, eq=False)
class RowSpan:
    """W = `prior_mean` + `sd` · z, where z ~ N(0, I) but for its part u = Bᵀ(Az) in the span.

    A is the labelled `rows` times the sds, B the `whitener` with BᵀAAᵀB = I, and `inner` is u's
    posterior, about the prior mean's own coordinates.
    """

    prior_mean: np.ndarray
    sd: np.ndarray
    rows: sparse.csr_array
    whitener: np.ndarray
    inner: Posterior
    offset: np.ndarray

    @classmethod
    def fitted(
        cls, prior_mean: np.ndarray, sd: np.ndarray, X: sparse.csr_array, labels: Labels
    ) -> RowSpan:
        rows = stretched(X, sd)
        values, axes = np.linalg.eigh(dot(rows, rows))
        is_spanned = values > 1e-11 * values[-1]
        lengths = np.sqrt(values[is_spanned])
        whitener = axes[:, is_spanned] / lengths
        offset = (X @ prior_mean.T).T @ whitener
        form = FullCovariance if labels.likelihood.ties_scores else None
        prior = independent_prior(offset, np.ones(len(lengths)), labels, form=form)
        inner, _ = fit_ep(prior, axes[:, is_spanned] * lengths, labels)
        return cls(prior_mean, sd, rows, whitener, inner, offset)

    @cached_property
    def mean(self) -> np.ndarray:
        return self.prior_mean + self.sd * self._from_span(self.inner.mean - self.offset)

    def scores(self, X: sparse.csr_array) -> ScoreMoments:
        covariances = []
        for block in row_blocks(X.shape[0], self.rows.shape[0]):
            white = stretched(X[block], self.sd)
            inside = dot(white, self.rows) @ self.whitener
            outside = np.maximum(squared_norms(white) - squared_norms(inside), 0)
            covariances.append(self.inner.scores(inside).widened(outside).covariance)
        return ScoreMoments(X @ self.mean.T, np.concatenate(covariances))

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        inside = (self.inner.draws(rng, count) - self.offset).reshape(-1, self.offset.shape[1])
        z = rng.normal(size=(len(inside), len(self.sd)))
        z += self._from_span(inside - (z @ self.rows.T) @ self.whitener)
        return self.prior_mean + self.sd * z.reshape(count, -1, len(self.sd))

    def marginal(self, k: int) -> Gaussian:
        raise ValueError("A model of wide sparse rows holds no covariance matrix. See summary().")

    def _from_span(self, u: np.ndarray) -> np.ndarray:
        return (u @ self.whitener.T) @ self.rows
