"""How labels from the target move the weights: θ_target = θ + δ, with δ ~ N(0, τ²I)."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from medppl.algebra.linalg import squared_norms
from medppl.features.kernels import Rows, dense
from medppl.likelihoods.calibration import logits

LOG_SCALES = np.arange(-1.0, 6.0)  # of τ about its prior's centre, in prior sds
LOG_SCALE_SD = np.log(2)


class Move(NamedTuple):
    """A Gaussian δ on the features `used`, measured from `centre`.

    Each score's δ has a row of `mean`, and the covariance `variance` · I − `learned`ᵀ`learned`.
    """

    used: np.ndarray
    centre: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    learned: np.ndarray

    @classmethod
    def exactly(cls, mean: np.ndarray) -> Move:
        """A known δ on the first features."""
        width = mean.shape[1]
        return cls(np.arange(width), np.zeros(width), mean, np.array(0.0), np.zeros((0, width)))

    def scores(self, features: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The mean of each row's δ·(φ − centre), and its variance."""
        rows = features[:, self.used]
        lengths = squared_norms(rows) - 2 * (rows @ self.centre) + self.centre @ self.centre
        explained = squared_norms(rows @ self.learned.T - self.learned @ self.centre)
        variance = np.maximum(self.variance * lengths - explained, 0)
        return rows @ self.mean.T - self.mean @ self.centre, variance


def move_from_labels(
    target: Rows, labelled: Rows, log_odds: np.ndarray, codes: np.ndarray, typical: float
) -> Move:
    """δ's posterior by Laplace's method, given the features of the target and of its labelled rows.

    `log_odds` are the labelled rows' without δ. A priori δ adds an sd of about `typical` to a row's
    log odds, and the labels' evidence weighs other sizes against that.
    """
    is_sparse = sparse.issparse(labelled)
    used = np.unique(labelled.indices) if is_sparse else np.arange(labelled.shape[1])
    centre = target[:, used].mean(axis=0)
    # The median, or one wild row would decide the scale.
    lengths = Move(used, centre, centre[None], np.array(1.0), np.zeros((0, len(used))))
    length = np.sqrt(np.median(lengths.scores(target)[1])) or 1.0
    left, sizes, axes = np.linalg.svd(dense(labelled[:, used]) - centre, full_matrices=False)
    scales = typical / length * np.exp(LOG_SCALE_SD * LOG_SCALES)
    fits = [_laplace(scale * left * sizes, log_odds, codes) for scale in scales]
    chances = softmax([fit[0] for fit in fits] - LOG_SCALES**2 / 2)
    mean = sum(p * scale * fit[1] for p, scale, fit in zip(chances, scales, fits, strict=True))
    scale, precision = scales[chances.argmax()], fits[chances.argmax()][2]
    values, turn = np.linalg.eigh(precision)
    learned = scale * np.sqrt(np.maximum(1 - 1 / values, 0))[:, None] * (turn.T @ axes)
    return Move(used, centre, np.transpose(mean) @ axes, np.array(scale**2), learned)


def _laplace(
    rows: np.ndarray, log_odds: np.ndarray, codes: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The log evidence, mode and precision of z ~ N(0, I), which adds `rows` · z to the log odds.

    The scores share one precision, from each row's mean curvature.
    """
    shape = rows.shape[1], log_odds.shape[1]
    hits = np.eye(max(shape[1], 2))[codes]

    def log_chances(z: np.ndarray) -> np.ndarray:
        return log_softmax(logits(log_odds + rows @ z.reshape(shape)), axis=1)

    def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        found = log_chances(z)
        errors = (np.exp(found) - hits)[:, -shape[1] :]
        return z @ z / 2 - np.vdot(hits, found), z + (rows.T @ errors).ravel()

    best = minimize(objective, np.zeros(np.prod(shape)), jac=True, method="L-BFGS-B")
    chances = np.exp(log_chances(best.x))[:, -shape[1] :]
    precision = np.eye(shape[0]) + (rows.T * np.mean(chances * (1 - chances), axis=1)) @ rows
    log_evidence = -best.fun - shape[1] * np.linalg.slogdet(precision).logabsdet / 2
    return log_evidence, best.x.reshape(shape), precision
