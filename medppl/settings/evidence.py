"""The evidence of a sample's labels as a function of their scores' prior covariance K."""

from dataclasses import dataclass

import numpy as np

from medppl.algebra.spaces import AmongRows
from medppl.ep.fit import EPFit, Start
from medppl.ep.solvers import ByScore
from medppl.ep.sweeps import propagate
from medppl.likelihoods.binary import ScoreMoments
from medppl.settings.ascent import ROUGH, Slope, ascend
from medppl.settings.sample import Sample


@dataclass
class Evidence:
    """EP on a sample, for one K after another. Each run resumes from the `last`."""

    sample: Sample
    prior_mean: np.ndarray
    last: EPFit | None = None

    def sensitivity(self, gram: np.ndarray) -> tuple[np.ndarray, float]:
        """Q, with d(log evidence) = ½ tr(Q dK) at K = `gram`; and the effective count of weights.

        Q = Σ over classes of ααᵀ − (K + diag 1/τ)⁻¹, with α = K⁻¹ · mean.
        """
        info = self._run(gram)
        Q, spread = info.mean.coefficients @ info.mean.coefficients.T, info.spread
        share = info.freedom / (np.vdot(spread.tau, spread.variance) + 1e-100)
        for tau, root in zip(spread.tau.T, spread.roots, strict=True):
            used = np.ix_(*[np.flatnonzero(tau)] * 2) if len(root) < len(tau) else ...
            Q[used] -= share * (root @ root.T)
        return Q, info.freedom

    @property
    def least_gain(self) -> float:
        """The gain in nats that is worth another step: a twentieth of a percent of a nat a row."""
        return max(len(self.sample) / 2000, 0.1)

    def of_amplitude(
        self, gram: np.ndarray, fixed: np.ndarray | float, median: float, sd: float
    ) -> tuple[float, float]:
        """The best s for K = s² · gram + fixed, where log s has this hyperprior; and its height."""

        def slope(h: np.ndarray) -> Slope:
            Q, freedom = self.sensitivity(fixed + (part := np.exp(2 * h[0]) * gram))
            return Slope(np.array([np.vdot(Q, part)]), np.array([freedom / 2]), self.least_gain)

        best = float(np.exp(ascend(slope, np.log([median]), np.array([sd]))[0]))
        assert self.last
        return best, self.last.log_evidence - (np.log(best / median) / sd if sd else 0) ** 2 / 2

    def _run(self, gram: np.ndarray) -> EPFit:
        labels, mean = self.sample.labels, self.prior_mean.reshape(len(gram), -1)
        mean = np.broadcast_to(mean[:, : labels.n_scores], (len(gram), labels.n_scores))
        start = (
            self.last.resumed if self.last else Start.at(ScoreMoments(mean, 0 * mean + 1), labels)
        )
        self.last = propagate(
            ByScore(labels.likelihood, [AmongRows(gram)]), mean, labels, start, ROUGH
        )
        return self.last
