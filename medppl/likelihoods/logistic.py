"""Two classes with a logistic margin, γ ~ Logistic(0, 1/C), so that P(y | f) = σ(Cyf)."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import expit, ndtr, ndtri

from medppl.algebra.linalg import cache_blocks
from medppl.likelihoods.base import LogOddsLikelihood, MarginLikelihood, ScoreMoments, signs

if TYPE_CHECKING:
    from jax import Array
    from numpyro.distributions import Distribution

# The logistic distribution is a scale mixture of normals (Monahan and Stefanski, 1992). These
# four, fitted to its CDF by least squares, are within 1e-5 of it.
SHARES = np.array([0.10975669, 0.46052614, 0.36983903, 0.05987814])
VARIANCES = np.array([0.98126188, 1.43720084, 2.11180644, 3.1203096])[:, None] ** 2
HEIGHTS = SHARES / np.sqrt(2 * np.pi)


class Logistic(LogOddsLikelihood, MarginLikelihood):
    def log_prob(self, scores: np.ndarray, codes: np.ndarray) -> np.ndarray:
        margins = (self.C * signs(codes, 1) * scores)[..., 0]
        return np.minimum(margins, 0) - np.log1p(np.exp(-np.abs(margins)))  # thrice SciPy's speed

    def distribution(self, scores: Array) -> Distribution:
        from numpyro.distributions import BernoulliLogits  # slow to import

        return BernoulliLogits(self.C * scores[..., 0])

    def averaged(self, m: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        means = self.C * m.ravel()
        variances = self.C**2 * v.ravel()
        found = np.empty((3, m.size))
        for block in cache_blocks(m.size, len(SHARES)):
            found[:, block] = _averaged(means[block], variances[block])
        log_z, slope, curvature = found.reshape(3, *m.shape)
        return log_z, self.C * slope, self.C**2 * curvature

    def probabilities(self, scores: ScoreMoments) -> np.ndarray:
        mean, variance = self.log_odds(scores)
        offset, _, z = _mixture(-np.abs(mean[:, 0]), variance[:, 0])
        rarer = np.exp(offset) * SHARES.dot(ndtr(z))
        is_second = mean[:, 0] > 0  # each class is the rarer or 1 minus it, with all its digits
        return np.column_stack([np.abs(~is_second - rarer), np.abs(is_second - rarer)])

    def quantiles(self, scores: ScoreMoments, levels: list[float]) -> np.ndarray:
        mean, variance = self.log_odds(scores)
        return expit(mean * [-1, 1] + ndtri(levels)[:, None, None] * np.sqrt(variance))

    def _inverse_link(self, log_odds: np.ndarray) -> np.ndarray:
        return expit(log_odds * [-1, 1])


def _averaged(m: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """log Z, (log Z)′ and −(log Z)″, for Z = E σ(f) and f ~ N(m, v)."""
    offset, scale, z = _mixture(m, v)
    total = SHARES.dot(ndtr(z))
    density = np.exp(-0.5 * z * z) * scale
    slope = HEIGHTS.dot(density) / total
    curvature = np.maximum(HEIGHTS.dot(density * z * scale) / total + slope * slope, 0)
    return offset + np.log(total), np.where(offset < 0, 1 - slope, slope), curvature


def _mixture(m: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(offset, scale, z), such that E σ(f) = exp(offset) Σ share · Φ(z) for f ~ N(m, v).

    The mixture's tails are too light, so far left this uses Z(m, v) = exp(m + v/2) Z(−m − v, v).
    """
    offset = np.minimum(m + 0.5 * v, 0)
    scale = 1 / np.sqrt(VARIANCES + v)
    return offset, scale, np.maximum((m - 2 * offset) * scale, -35)
