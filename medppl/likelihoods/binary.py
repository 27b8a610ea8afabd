"""The margin's prior as a likelihood for one score: P(y | f) = P(γ ≤ yf).

EP needs Z(m, v), its average over f ~ N(m, v), and the first two derivatives of log Z in m.
Two classes have one score, and y = +1 for code 1. More have a score each, against the rest.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import erfcx, expit, ndtr, ndtri

# The logistic distribution is a scale mixture of normals. These four, fitted to its CDF by least
# squares, are within 1e-5 of it.
SHARES = np.array([0.10975669, 0.46052614, 0.36983903, 0.05987814])
VARIANCES = np.array([0.98126188, 1.43720084, 2.11180644, 3.1203096])[:, None] ** 2
HEIGHTS = SHARES / np.sqrt(2 * np.pi)


class ScoreMoments(NamedTuple):
    """Each row's scores, given every label but its own: means (n, S), and `spread`.

    That is variances (n, S), or covariance matrices (n, S, S).
    """

    mean: np.ndarray
    spread: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        return self.spread if self.spread.ndim == 2 else np.einsum("ikk->ik", self.spread)

    def taken(self, rows: np.ndarray) -> ScoreMoments:
        return ScoreMoments(self.mean[rows], self.spread[rows])

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """Each row's spread times its vector."""
        if self.spread.ndim == 2:
            return self.spread * vectors
        return (self.spread @ vectors[:, :, None])[:, :, 0]

    def widened(self, variance: np.ndarray) -> ScoreMoments:
        """With independent noise of this variance, one for each row, added to every score."""
        if self.spread.ndim == 2:
            return ScoreMoments(self.mean, self.spread + variance[:, None])
        return ScoreMoments(
            self.mean, self.spread + variance[:, None, None] * np.eye(self.mean.shape[1])
        )

    def contrasts(self) -> tuple[np.ndarray, np.ndarray]:
        """Each score's mean and variance, past two classes measured from the scores' average."""
        if (size := self.mean.shape[1]) == 1:
            return self.mean, self.spread
        shared = self.spread / size if self.spread.ndim == 2 else self.spread.mean(axis=2)
        variance = self.variance - 2 * shared + shared.mean(axis=1, keepdims=True)
        return self.mean - self.mean.mean(axis=1, keepdims=True), variance.clip(0)


class Sites(NamedTuple):
    """A Gaussian site for one copy of each row: its curvature, and its slope at `anchor`."""

    curvature: np.ndarray
    slope: np.ndarray
    anchor: np.ndarray

    def at(self, scores: np.ndarray, likelihood: Likelihood) -> Sites:
        """The same sites, anchored at these scores."""
        slope = self.slope + likelihood.bend(self.curvature, self.anchor - scores)
        return Sites(self.curvature, slope, scores)


class Match(NamedTuple):
    """log Z; the weights that a row pins, −tr(S (log Z)″); and the sites that match the moments."""

    log_z: np.ndarray
    freedom: np.ndarray
    sites: Sites


@dataclass(frozen=True)
class Likelihood(ABC):
    """A likelihood of sharpness C."""

    C: float = 1.0
    is_likelihood: ClassVar[bool] = True
    ties_scores: ClassVar[bool] = False

    @abstractmethod
    def match(self, cavity: ScoreMoments, codes: np.ndarray) -> Match: ...

    def bend(self, curvature: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Λ_i f_i for each row, where Λ_i is the precision of a site with this curvature."""
        return curvature * scores

    def diagonal(self, curvature: np.ndarray) -> np.ndarray:
        """The diagonal of each Λ_i."""
        return curvature

    def separate(self, curvature: np.ndarray) -> np.ndarray:
        """Precisions for each score on its own that pin the scores' contrasts as Λ_i does."""
        return curvature


class BinaryLikelihood(Likelihood):
    @abstractmethod
    def averaged(self, m: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """log Z, (log Z)′ and −(log Z)″, for the margin yf ~ N(m, v)."""

    def match(self, cavity: ScoreMoments, codes: np.ndarray) -> Match:
        (m, v), size = cavity, cavity.mean.shape[1]
        y = 2.0 * (codes[:, None] == np.arange(size) if size > 1 else codes[:, None]) - 1
        log_z, slope, bend = self.averaged(y * m, v)
        shrink = np.maximum(1 - (freedom := v * bend), 1e-12)
        sites = Sites(np.maximum(bend / shrink, 1e-100), y * slope / shrink, m)
        return Match(log_z.sum(axis=1), freedom.sum(axis=1), sites)


class Logistic(BinaryLikelihood):
    """γ ~ Logistic(0, 1/C), so P(y | f) = σ(Cyf), which is normalised over y."""

    def averaged(self, m: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        offset, scale, z = self._terms(m.ravel(), v.ravel())
        total, density = SHARES.dot(ndtr(z)), np.exp(-0.5 * z * z) * scale
        slope = HEIGHTS.dot(density) / total
        bend = np.maximum(HEIGHTS.dot(density * z * scale) / total + slope * slope, 0)
        found = offset + np.log(total), self.C * np.abs((offset < 0) - slope), self.C**2 * bend
        return found[0].reshape(m.shape), found[1].reshape(m.shape), found[2].reshape(m.shape)

    def probabilities(self, scores: ScoreMoments) -> np.ndarray:
        """Both classes' probabilities, averaged over the score."""
        m = scores.mean[:, 0]
        offset, _, z = self._terms(-np.abs(m), scores.spread[:, 0])
        rarer = np.exp(offset) * SHARES.dot(ndtr(z))
        return np.where((m > 0)[:, None] == [False, True], 1 - rarer[:, None], rarer[:, None])

    def quantiles(self, scores: ScoreMoments, levels: list[float]) -> np.ndarray:
        """Quantiles of each class's probability, with axes (level, row, class)."""
        reach = ndtri(levels)[:, None, None] * np.sqrt(scores.spread)
        return expit(self.C * (scores.mean * [-1, 1] + reach))

    def _terms(self, m: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, ...]:
        """Z is exp(offset) Σ share · Φ(z), and z is m times `scale`.

        Far left, where the offset is below 0, Z(m, v) = exp(m + v/2) Z(−m − v, v).
        """
        m, v = (m, v) if self.C == 1 else (self.C * m, self.C**2 * v)
        offset, scale = np.minimum(m + 0.5 * v, 0), 1 / np.sqrt(VARIANCES + v)
        return offset, scale, np.maximum((m - 2 * offset) * scale, -35)


class Hinge(BinaryLikelihood):
    """1 − γ ~ Exp(C), so the factor is exp(−C max(0, 1 − yf)). It is not normalised over y."""

    is_likelihood = False

    def averaged(self, m: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # Two normal tails meet at a margin of 1. With R = Φ/φ, their masses are φ(a) R(a) and
        # φ(a) R(−a − C√v).
        sd = np.sqrt(v + 1e-300)
        a = (m - 1) / sd
        met, violated = (
            np.sqrt(np.pi / 2) * erfcx(-np.minimum(x, 30) / np.sqrt(2))
            for x in (a, -a - self.C * sd)
        )
        total = met + violated
        slope = self.C * violated / total
        bend = np.maximum(self.C / (sd * total) - slope * (self.C * met / total), 0)
        return np.full(m.shape, np.nan), slope, bend  # no likelihood, so no evidence
