"""Standard units for the scores, and the reference's density in them."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from medppl.adaptation.reference import Reference
from medppl.likelihoods.calibration import logits
from medppl.models.drift import TAILS, ScoreDensity

WINDOWS = 3  # for a class's scores on a line, enough to be skewed; in more dimensions, one
PRIOR_ROWS = 3.0  # of unit variance in each window, so that none collapses onto a few rows
LOG_SLOPE_SD = 0.5  # of the held-out log odds' calibration


@dataclass(frozen=True, eq=False)
class Units:
    """u = (logits − `origin`) · `into` has unit covariance within a class; `back` undoes that.

    Directions in which the logits never vary are left out. `spread` is u's sd across the classes.
    """

    origin: np.ndarray
    into: np.ndarray
    back: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, reference: Reference) -> Units:
        weights, scores = reference.members.mean(axis=0), logits(reference.scores)
        scores = scores - scores.mean(axis=1, keepdims=True)
        origin = weights @ scores
        # The model's own scores say which directions exist. Held-out ones stray out of them.
        fitted = logits(reference.log_odds(reference.columns))
        fitted = fitted - fitted.mean(axis=1, keepdims=True)
        total, axes = np.linalg.eigh(np.cov(fitted.T, aweights=weights))
        axes = (axes / np.sqrt(np.abs(total) + 1e-300))[:, total > 1e-6 * total[-1]]
        residuals = (scores - (reference.members @ scores)[reference.codes]) @ axes
        within, turn = np.linalg.eigh((residuals.T * weights) @ residuals)
        within += len(within) / len(scores)  # few rows understate the least variances
        into = axes @ turn / np.sqrt(within)
        return cls(origin, into, np.linalg.pinv(into), np.maximum(within**-0.5, 1))

    def __call__(self, log_odds: np.ndarray) -> np.ndarray:
        return (logits(log_odds) - self.origin) @ self.into


def score_density(reference: Reference, units: Units) -> ScoreDensity:
    """The density of the held-out scores."""
    u = units(reference.scores)
    count = WINDOWS if u.shape[1] == 1 else 1
    parts = [_windows(u[w > 0], w[w > 0] / (w @ w), count) for w in reference.members]
    centres, widths, masses = (np.concatenate(each) for each in zip(*parts, strict=True))
    slope, biases = _calibration(u @ units.back, reference)
    return ScoreDensity(centres, widths, masses, slope * units.back, biases)


def _windows(u: np.ndarray, weights: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """The centres, widths and masses of round Student t windows, by EM from equal slices."""
    n, d = u.shape
    shares = pulls = np.eye(count)[np.argsort(np.argsort(u[:, 0])) * count // n] + 1e-9
    for _ in range(20):
        centres = (weights * pulls.T) @ u / (weights @ pulls)[:, None]
        gaps = np.sum((u[:, None] - centres) ** 2, axis=2)
        variances = (weights @ (pulls * gaps) / d + PRIOR_ROWS) / (weights @ shares + PRIOR_ROWS)
        masses = (weights @ shares + 1) / (weights.sum() + count)
        heights = np.log(masses) - d / 2 * np.log(variances)
        shares = softmax(heights - (TAILS + d) / 2 * np.log1p(gaps / variances / TAILS), axis=1)
        pulls = shares * (TAILS + d) / (TAILS + gaps / variances) + 1e-9
    return centres, np.sqrt(variances), masses


def _calibration(scores: np.ndarray, reference: Reference) -> tuple[float, np.ndarray]:
    """The slope and biases that make held-out logits right for equally common classes."""
    weights = reference.members.mean(axis=0)
    hits = np.eye(scores.shape[1])[reference.codes] * (weights / (weights @ weights))[:, None]

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        slope, pull = np.exp(min(x[0], 20)), x[0] / LOG_SLOPE_SD**2
        log_chances = log_softmax(slope * scores + x[1:], axis=1)
        errors = np.exp(log_chances) * hits.sum(axis=1, keepdims=True) - hits
        gradient = np.append(slope * np.vdot(errors, scores) + pull, errors.sum(axis=0))
        return pull * x[0] / 2 - np.vdot(hits, log_chances), gradient

    x = minimize(objective, np.zeros(1 + scores.shape[1]), jac=True, method="BFGS", tol=1e-2).x
    return float(np.exp(x[0])), x[1:]
