"""What EP misses in a random intercept: some of the evidence, and the shape of each level.

A group without an event has a skewed posterior, and all its labels skew it the same way. Exactly,
Z = Z_EP · E_q[Π ε_i], where ε_i is label i's likelihood over its site, scaled to a mean of 1 under
EP's Gaussian q (Opper, Paquet and Winther, 2013). Groups are nearly independent under q, and within
one the scores move together. So that mean is a product of integrals in one dimension, whose
integrands are the levels' own posteriors.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.special import roots_hermitenorm, softmax

from medppl.algebra.linalg import cache_blocks
from medppl.ep.fit import EPFit
from medppl.ep.posteriors import Grouped, Posterior
from medppl.features.kernels import Rows
from medppl.uncertainty.skewness import skewed_quantile

NODES, MASSES = roots_hermitenorm(16)
MASSES /= MASSES.sum()


@dataclass(frozen=True, eq=False)
class Groups:
    """The `members` (level, row) of a pooled column, which are 1 where a row has that level."""

    members: sparse.csr_array

    @classmethod
    def of(cls, columns: Rows, n_scores: int) -> Groups | None:
        """Those of a term's `columns`, if it is a random intercept of one score."""
        if n_scores > 1:
            return None
        columns = sparse.csr_array(columns)
        is_indicator = np.all(columns.data == 1) and np.diff(columns.indptr).max() <= 1
        return cls(columns.T.tocsr()) if is_indicator else None

    def log_correction(self, fit: EPFit, scale: float) -> float:
        """log E_q[Π ε_i], for EP's `fit` at this `scale`."""
        information = self.members @ (fit.labels.weights * fit.sites.precision[:, 0])
        log_masses = self.log_masses(fit, 1 / (scale**-2 + information))
        largest = log_masses.max(axis=1)
        totals = np.exp(log_masses - largest[:, None]).sum(axis=1)
        return float(np.sum(largest + np.log(totals)))

    def log_masses(self, fit: EPFit, level_variance: np.ndarray) -> np.ndarray:
        """log(q · Π ε_i) at each level's NODES, given its variance with other weights held."""
        # A score has the correlation r with its level's intercept. EP has matched two moments, so
        # ε − 1 starts at the third Hermite polynomial, of which the intercept sees r³.
        variance = fit.scores.variance[:, 0] + 1e-300
        seen = np.minimum(level_variance @ self.members / variance, 1) ** 1.5
        log_seen = np.empty((len(seen), len(NODES)))
        for rows in cache_blocks(len(seen), len(NODES)):
            log_seen[rows] = np.log(1 - seen[rows] + seen[rows] * _ratios(fit, rows) + 1e-300).T
        return (self.members * fit.labels.weights) @ log_seen + np.log(MASSES)


def _ratios(fit: EPFit, rows: slice) -> np.ndarray:
    """ε at the NODES of these rows' scores, with the axes (node, row)."""
    deviations = NODES[:, None] * np.sqrt(fit.scores.variance[rows, 0])
    scores = fit.scores.mean[rows] + deviations[..., None]
    log_ratios = fit.labels.likelihood.log_prob(scores, fit.labels.codes[rows])
    log_ratios -= deviations * (
        fit.gradient[rows, 0] - fit.sites.precision[rows, 0] / 2 * deviations
    )
    log_ratios -= log_ratios.max(axis=0)
    ratios = np.exp(log_ratios, out=log_ratios)
    ratios /= MASSES @ ratios
    return ratios


@dataclass(frozen=True, eq=False)
class LevelShapes:
    """The eliminated intercepts at `places`, given the other weights, where EP has them N(0, 1).

    In truth they have this `mean`, `variance` and `skewness`.
    """

    places: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    skewness: np.ndarray

    @classmethod
    def of(cls, posterior: Posterior, X: Rows, fit: EPFit) -> LevelShapes | None:
        """For EP's `fit` of rows X, if its `posterior` eliminates a random intercept."""
        if not isinstance(posterior, Grouped):
            return None
        places = posterior.groups[:, 0]
        groups = Groups.of(X[:, places], fit.labels.n_scores)
        if not groups:
            return None
        level_variance = posterior.conditional[:, 0, 0]
        masses = softmax(groups.log_masses(fit, level_variance), axis=1)
        mean = masses @ NODES
        centred = NODES - mean[:, None]
        variance = np.vecdot(masses, centred**2)
        third = np.vecdot(masses, centred * centred**2)
        return cls(places, mean, variance, third / variance**1.5)

    def moved(self, posterior: object) -> Grouped:
        """A posterior of the same weights, with the levels' means and variances."""
        assert isinstance(posterior, Grouped)
        sd = np.sqrt(posterior.conditional[:, 0, 0])
        direction = posterior.conditional[:, 0] / sd[:, None]  # a level's slopes follow
        outer = direction[:, :, None] * direction[:, None]
        return replace(
            posterior,
            offset=posterior.offset + self.mean[:, None] * direction,
            conditional=posterior.conditional + (self.variance - 1)[:, None, None] * outer,
        )

    def cumulants(self, posterior: object) -> np.ndarray:
        """The intercepts' third cumulants, in a `posterior` that has been `moved`."""
        assert isinstance(posterior, Grouped)
        return self.skewness * posterior.conditional[:, 0, 0] ** 1.5

    def skewed(self, posterior: object, weights: np.ndarray) -> np.ndarray:
        """The intercepts (draw, level) of these draws from the `posterior`, with their skewness."""
        assert isinstance(posterior, Grouped)
        others = weights[:, 0, posterior.other_columns]
        mean = posterior.offset[:, 0] + others @ posterior.coupling[:, 0].T
        sd = np.sqrt(posterior.conditional[:, 0, 0])
        return mean + sd * skewed_quantile((weights[:, 0, self.places] - mean) / sd, self.skewness)
