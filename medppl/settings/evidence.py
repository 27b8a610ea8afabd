"""The evidence of a sample's labels as a function of their scores' prior covariance K."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from medppl.algebra.spaces import AmongRows
from medppl.ep.margins import Cavity
from medppl.ep.solvers import ByScore
from medppl.ep.sweeps import Start, propagate
from medppl.settings.ascent import ROUGH, Slope, ascend
from medppl.settings.sample import Sample


class Found(NamedTuple):
    """d(log evidence) = ½ tr(Q dK), with Q = `sensitivity`. `freedom` counts effective weights."""

    log_evidence: float
    sensitivity: np.ndarray
    freedom: float


@dataclass
class Evidence:
    """A function of K that resumes EP from its last call's `cavity`."""

    sample: Sample
    prior_mean: np.ndarray
    cavity: Cavity | None = None

    def __call__(self, gram: np.ndarray) -> Found:
        labels, mean = self.sample.labels, np.tile(self.prior_mean[:, None], self.sample.n_scores)
        start = Start.at(self.cavity or Cavity(mean, np.ones_like(mean)), labels)
        info = propagate(ByScore(labels.margin, [AmongRows(gram)]), mean, labels, start, ROUGH)
        self.cavity, spread, alpha = info.cavity, info.spread, info.mean.coefficients

        # Q = Σ over classes of ααᵀ − (K + diag 1/τ)⁻¹, with α = K⁻¹ · mean.
        sensitivity = alpha @ alpha.T
        share = info.freedom / (np.vdot(spread.tau, spread.variance) + 1e-100)
        for tau, root in zip(spread.tau.T, spread.roots, strict=True):
            used = np.ix_(*[np.flatnonzero(tau)] * 2) if len(root) < len(tau) else ...
            sensitivity[used] -= share * (root @ root.T)
        return Found(info.log_evidence, sensitivity, info.freedom)

    @property
    def least_gain(self) -> float:
        """The gain in nats that is worth another step: a twentieth of a percent of a nat a row."""
        return max(len(self.sample) / 2000, 0.1)

    def of_amplitude(
        self, gram: np.ndarray, fixed: np.ndarray | float, median: float, sd: float
    ) -> tuple[float, float]:
        """The best s for K = s² · gram + fixed, where log s has this hyperprior; and its height."""

        def slope(h: np.ndarray) -> Slope:
            found = self(fixed + (part := np.exp(2 * h[0]) * gram))
            gradient = np.vdot(found.sensitivity, part)
            return Slope(
                found.log_evidence,
                np.array([gradient]),
                np.array([found.freedom / 2]),
                self.least_gain,
            )

        h, height = ascend(slope, np.log([median]), np.array([sd]))
        return float(np.exp(h[0])), height
