"""The evidence of a sample's labels as a function of their scores' prior covariance K."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from medppl.algebra.spaces import AmongRows
from medppl.ep.margins import Cavity
from medppl.ep.solvers import ClassByClass, ScoreByScore
from medppl.ep.sweeps import Sites, propagate
from medppl.settings.ascent import ROUGH, Slope, ascend
from medppl.settings.sample import Sample


class Found(NamedTuple):
    """d(log evidence) = ½ tr(Q dK), with Q = `sensitivity`. `freedom` counts effective weights."""

    log_evidence: float
    sensitivity: np.ndarray
    freedom: float


@dataclass
class Evidence:
    """A function of K that resumes EP from its last call's `sites`."""

    sample: Sample
    prior_mean: np.ndarray
    sites: Sites | None = None

    def __call__(self, gram: np.ndarray) -> Found:
        labels, space, size = self.sample.labels, AmongRows(gram), self.sample.n_scores
        mean = np.tile(self.prior_mean[:, None], size)
        solver = ScoreByScore([space]) if size == 1 else ClassByClass([space], labels.margin)
        start = self.sites or Cavity(mean, np.ones_like(mean))
        info = propagate(solver, mean, labels, start, ROUGH)
        self.sites, solution = info.sites, info.solution

        # Q = Σ over classes of ααᵀ − (K + diag 1/τ)⁻¹, with α = K⁻¹ · mean.
        sensitivity = solution.coefficients @ solution.coefficients.T
        for tau, root in zip(solution.tau.T, solution.roots, strict=True):
            used = np.ix_(*[np.flatnonzero(tau)] * 2) if len(root) < len(tau) else ...
            sensitivity[used] -= root.T @ root / solution.overcount
        freedom = float(np.vdot(solution.tau, solution.variance)) / solution.overcount
        return Found(info.log_evidence, sensitivity, freedom)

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
