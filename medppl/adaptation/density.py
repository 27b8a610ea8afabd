"""Standard units for the scores, and the reference's density in them."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.neighbors import NearestNeighbors

from medppl.adaptation.reference import ReferenceSample
from medppl.likelihoods.calibration import logits
from medppl.models.drift import TAILS, ScoreDensity

WINDOWS = 3  # for a class's scores on a line, enough to be skewed; in more dimensions, one
PRIOR_ROWS = 3.0  # of unit variance in each window, so that none collapses onto a few rows
NEIGHBOURS = 30
PSEUDO_COUNTS = np.array([0.25, 1.0, 4.0, 16.0, 1e9])
LOG_SLOPE_SD = 0.5  # of the held-out log odds' calibration


@dataclass(frozen=True, eq=False)
class Units:
    """u = (logits − `origin`) · `into` has unit covariance within a class; `back` undoes that.

    Directions in which the logits never vary are left out. `sd` is u's sd across the classes.
    """

    origin: np.ndarray
    into: np.ndarray
    back: np.ndarray
    sd: np.ndarray

    @classmethod
    def of(cls, reference: ReferenceSample) -> Units:
        weights = reference.members.mean(axis=0)
        scores = _centred_logits(reference.log_odds)
        origin = weights @ scores
        # The model's own scores say which directions exist. Held-out ones stray out of them.
        fitted = _centred_logits(reference.source.mean_log_odds(reference.rows))
        total, axes = np.linalg.eigh(np.cov(fitted.T, aweights=weights))
        axes = (axes / np.sqrt(np.abs(total) + 1e-300))[:, total > 1e-6 * total[-1]]
        residuals = (scores - (reference.members @ scores)[reference.codes]) @ axes
        within, rotation = np.linalg.eigh((residuals.T * weights) @ residuals)
        within += len(within) / len(scores)  # few rows understate the least variances
        into = axes @ rotation / np.sqrt(within)
        return cls(origin, into, np.linalg.pinv(into), np.maximum(within**-0.5, 1))

    def __call__(self, log_odds: np.ndarray) -> np.ndarray:
        return (logits(log_odds) - self.origin) @ self.into


def score_density(reference: ReferenceSample, units: Units) -> ScoreDensity:
    """The density of the held-out scores."""
    u = units(reference.log_odds)
    count = WINDOWS if u.shape[1] == 1 else 1
    parts = [_windows(u[w > 0], w[w > 0] / (w @ w), count) for w in reference.members]
    centres, widths, masses = (np.concatenate(each) for each in zip(*parts, strict=True))
    slope, biases = _calibration(u @ units.back, reference)
    return ScoreDensity(centres, widths, masses, slope * units.back, biases)


def local_calibration(
    reference: ReferenceSample, units: Units, density: ScoreDensity, points: np.ndarray
) -> np.ndarray:
    """A factor on p(k | u) at each point: observed over expected rows among its neighbours.

    A balance that is estimated from miscalibrated probabilities can be far out, as when a narrow
    class lies inside a wide one. Both counts get the pseudo-count that predicts best, leaving one
    out, so the factor is 1 where the linear calibration is right.
    """
    u = units(reference.log_odds)
    weights = reference.members.mean(axis=0)
    weights = weights / (weights @ weights)
    p = softmax(u @ density.slopes + density.biases, axis=1)
    observed = weights[:, None] * np.eye(p.shape[1])[reference.codes]
    expected = weights[:, None] * p
    search = NearestNeighbors(n_neighbors=min(NEIGHBOURS, len(u) - 1)).fit(u)

    def factors(neighbours: np.ndarray, pseudo_count: float) -> np.ndarray:
        sums = [each[neighbours].sum(axis=1) + pseudo_count for each in (observed, expected)]
        return sums[0] / sums[1]

    def log_score(pseudo_count: float) -> float:
        odds = p * factors(others, pseudo_count) + 1e-300
        return np.vdot(observed, np.log(odds / odds.sum(axis=1, keepdims=True)))

    others = search.kneighbors(return_distance=False)
    best = max(PSEUDO_COUNTS, key=log_score)
    return factors(search.kneighbors(points, return_distance=False), best)


def _centred_logits(log_odds: np.ndarray) -> np.ndarray:
    return logits(log_odds) - logits(log_odds).mean(axis=1, keepdims=True)


def _windows(u: np.ndarray, weights: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """The centres, widths and masses of round Student t windows, by EM from equal slices.

    A row counts towards a centre by its responsibility times its expected precision.
    """
    n, d = u.shape
    ranks = np.argsort(np.argsort(u[:, 0]))
    responsibilities = np.eye(count)[ranks * count // n] + 1e-9
    influence = responsibilities
    for _ in range(20):
        sizes = weights @ responsibilities
        centres = (weights * influence.T) @ u / (weights @ influence)[:, None]
        squares = np.sum((u[:, None] - centres) ** 2, axis=2)
        variances = (weights @ (influence * squares) / d + PRIOR_ROWS) / (sizes + PRIOR_ROWS)
        masses = (sizes + 1) / (weights.sum() + count)
        log_kernels = -(TAILS + d) / 2 * np.log1p(squares / variances / TAILS)
        responsibilities = softmax(np.log(masses) - d / 2 * np.log(variances) + log_kernels, axis=1)
        influence = responsibilities * (TAILS + d) / (TAILS + squares / variances) + 1e-9
    return centres, np.sqrt(variances), masses


def _calibration(scores: np.ndarray, reference: ReferenceSample) -> tuple[float, np.ndarray]:
    """Platt scaling: the slope and biases that calibrate logits for equally common classes."""
    weights = reference.members.mean(axis=0)
    counts = np.eye(scores.shape[1])[reference.codes] * (weights / (weights @ weights))[:, None]

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        slope = np.exp(min(x[0], 20))
        log_p = log_softmax(slope * scores + x[1:], axis=1)
        residuals = np.exp(log_p) * counts.sum(axis=1, keepdims=True) - counts
        slope_gradient = slope * np.vdot(residuals, scores) + x[0] / LOG_SLOPE_SD**2
        loss = (x[0] / LOG_SLOPE_SD) ** 2 / 2 - np.vdot(counts, log_p)
        return loss, np.append(slope_gradient, residuals.sum(axis=0))

    x = minimize(objective, np.zeros(1 + scores.shape[1]), jac=True, method="BFGS", tol=1e-2).x
    return float(np.exp(x[0])), x[1:]
