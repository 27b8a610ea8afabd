"""What EP's evidence misses in a random intercept, which would put its scale too low.

A group without an event has a skewed posterior, and all its labels skew it the same way. Exactly,
Z = Z_EP · E_q[Π ε_i], where ε_i is label i's likelihood over its site, scaled to a mean of 1 under
EP's Gaussian q (Opper, Paquet and Winther, 2013). Groups are nearly independent under q, and within
one the scores move together. So that mean is a product of integrals in one dimension.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import logsumexp, roots_hermitenorm

from medppl.ep.fit import EPFit
from medppl.settings.scales import LinearEvidence

NODES, MASSES = roots_hermitenorm(16)
MASSES /= MASSES.sum()


@dataclass(frozen=True, eq=False)
class Groups:
    """The `members` (level, row) of a pooled column, which are 1 where a row has that level."""

    members: sparse.csr_array

    @classmethod
    def of(cls, evidence: LinearEvidence, number: int) -> Groups | None:
        """Those that the scale with this number pools, if it is a random intercept of one score."""
        if evidence.labels.n_scores > 1:
            return None
        columns = sparse.csr_array(evidence.X[:, np.flatnonzero(evidence.scale == number)])
        is_indicator = np.all(columns.data == 1) and np.diff(columns.indptr).max() <= 1
        return cls(columns.T.tocsr()) if is_indicator else None

    def log_correction(self, fit: EPFit, scale: float) -> float:
        """log E_q[Π ε_i], for EP's `fit` at this `scale`."""
        labels = fit.labels
        precision = fit.sites.precision[:, 0]
        variance = fit.scores.variance[:, 0] + 1e-300
        deviations = NODES[:, None] * np.sqrt(variance)
        scores = fit.scores.mean + deviations[..., None]
        log_sites = deviations * (fit.gradient[:, 0] - precision / 2 * deviations)
        log_ratios = labels.likelihood.log_prob(scores, labels.codes) - log_sites
        ratios = np.exp(log_ratios - log_ratios.max(axis=0))
        ratios /= MASSES @ ratios

        # A score has the correlation r with its level's intercept. EP has matched two moments, so
        # ε − 1 starts at the third Hermite polynomial, of which the intercept sees r³.
        level_variance = 1 / (scale**-2 + self.members @ (labels.weights * precision))
        seen = np.minimum(level_variance @ self.members / variance, 1) ** 1.5
        log_seen = labels.weights * np.log(1 - seen + seen * ratios + 1e-300)
        return float(logsumexp(self.members @ log_seen.T + np.log(MASSES), axis=1).sum())
