"""The SVM's margin, 1 − γ ~ Exp(C), whose factor exp(−C max(0, 1 − yf)) is not normalised."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy.special import erfcx

from medppl.likelihoods.base import MarginLikelihood, ScoreMoments, signs
from medppl.likelihoods.calibration import Calibration
from medppl.likelihoods.logistic import Logistic
from medppl.likelihoods.softmax import Softmax

if TYPE_CHECKING:
    from jax import Array
    from numpyro.distributions import Distribution


@dataclass(frozen=True)
class Hinge(MarginLikelihood):
    """Each class against the rest. Scores are not log odds, so predictions need a `calibration`."""

    calibration: Calibration | None = None
    is_likelihood = False

    def log_prob(self, scores: np.ndarray, codes: np.ndarray) -> np.ndarray:
        return -self.C * np.maximum(1 - signs(codes, self.n_scores) * scores, 0).sum(axis=-1)

    def distribution(self, scores: Array) -> Distribution:
        from medppl.likelihoods.distributions import HingeFactor  # slow to import

        return HingeFactor(scores, self.C)

    def averaged(self, m: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # Two normal tails meet at a margin of 1. With R = Φ/φ, their masses are φ(a) R(a) and
        # φ(a) R(−a − C√v).
        sd = np.sqrt(v + 1e-300)
        a = (m - 1) / sd
        met = _mills_ratio(a)
        violated = _mills_ratio(-a - self.C * sd)
        total = met + violated
        slope = self.C * violated / total
        curvature = np.maximum(self.C / (sd * total) - slope * (self.C * met / total), 0)
        return np.full(m.shape, np.nan), slope, curvature  # no likelihood, so no evidence

    def log_odds(self, scores: ScoreMoments) -> ScoreMoments:
        return self._calibration.log_odds(ScoreMoments(scores.mean, scores.variance))

    def decisions(self, scores: np.ndarray) -> np.ndarray:
        return self._calibration.decisions(scores)

    def link(self, scores: np.ndarray, mean: np.ndarray | None = None) -> np.ndarray:
        return self._calibration.chances(self._calibration.slope * self.decisions(scores))

    def probabilities(self, scores: ScoreMoments) -> np.ndarray:
        return self.link(scores.mean)

    def quantiles(self, scores: ScoreMoments, levels: list[float]) -> np.ndarray:
        link = Logistic() if self.n_scores == 1 else Softmax(n_scores=self.n_scores)
        return link.quantiles(self.log_odds(scores), levels)

    def calibrated(self, held_out: ScoreMoments, codes: np.ndarray, weights: np.ndarray) -> Self:
        return replace(self, calibration=None).extended(held_out.mean, codes, weights)

    def extended(self, forecasts: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> Self:
        return replace(self, calibration=self._calibration.extended(forecasts, codes, weights))

    @property
    def _calibration(self) -> Calibration:
        return self.calibration or Calibration.blank(self.n_scores)


def _mills_ratio(x: np.ndarray) -> np.ndarray:
    """Φ(x) / φ(x), kept finite."""
    return np.sqrt(np.pi / 2) * erfcx(-np.minimum(x, 30) / np.sqrt(2))
