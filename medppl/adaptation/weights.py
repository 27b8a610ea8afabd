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


class WeightChange(NamedTuple):
    """A Gaussian δ on the features `used`, measured from `centre`.

    Each score's δ has a row of `mean`, and the covariance τ²I − LᵀL. τ² is `variance`, and L is
    `learned`, whose rows are orthogonal.
    """

    used: np.ndarray
    centre: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    learned: np.ndarray

    @classmethod
    def exactly(cls, mean: np.ndarray) -> WeightChange:
        """A known δ on the first features."""
        width = mean.shape[1]
        return cls(np.arange(width), np.zeros(width), mean, np.array(0.0), np.zeros((0, width)))

    def moments(self, features: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The mean of each row's δ·(φ − centre), and its variance."""
        prior_variance = self.variance * _squared_distances(features[:, self.used], self.centre)
        explained = squared_norms(self._times(features, self.learned))
        return self._times(features, self.mean), np.maximum(prior_variance - explained, 0)

    def _times(self, features: Rows, weights: np.ndarray) -> np.ndarray:
        return features[:, self.used] @ weights.T - weights @ self.centre


def change_from_labels(
    target: Rows,
    labelled: Rows,
    log_odds: np.ndarray,
    codes: np.ndarray,
    typical: float,
    moves_intercept: bool,
) -> WeightChange:
    """δ's posterior by Laplace's method, given the features of the target and of its labelled rows.

    `log_odds` are the labelled rows' without δ. A priori δ adds an sd of about `typical` to a row's
    log odds, and the labels' marginal likelihood weighs other values of τ against that.
    """
    is_sparse = sparse.issparse(labelled)
    used = np.unique(labelled.indices) if is_sparse else np.arange(labelled.shape[1])
    centre = target[:, used].mean(axis=0)
    if moves_intercept:
        centre[-1] = 0
    # The median, or one wild row would decide the scale.
    length = np.sqrt(np.median(_squared_distances(target[:, used], centre))) or 1.0
    scales = typical / length * np.exp(LOG_SCALE_SD * LOG_SCALES)
    left, sizes, axes = np.linalg.svd(dense(labelled[:, used]) - centre, full_matrices=False)
    fits = [_laplace(scale * left * sizes, log_odds, codes) for scale in scales]
    log_evidences, modes, precisions = (np.array(each) for each in zip(*fits, strict=True))
    posterior = softmax(log_evidences - LOG_SCALES**2 / 2)
    mean = np.tensordot(posterior * scales, modes, 1).T @ axes
    best = posterior.argmax()
    values, vectors = np.linalg.eigh(precisions[best])
    learned = scales[best] * np.sqrt(np.maximum(1 - 1 / values, 0))[:, None] * (vectors.T @ axes)
    return WeightChange(used, centre, mean, np.array(scales[best] ** 2), learned)


def _squared_distances(rows: Rows, centre: np.ndarray) -> np.ndarray:
    return np.maximum(squared_norms(rows) - 2 * (rows @ centre) + centre @ centre, 0)


def _laplace(
    rows: np.ndarray, log_odds: np.ndarray, codes: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The log evidence, mode and precision of z ~ N(0, I), which adds `rows` · z to the log odds.

    The scores share one precision, from each row's mean curvature.
    """
    width = rows.shape[1]
    n_scores = log_odds.shape[1]
    one_hot = np.eye(max(n_scores, 2))[codes]

    def log_probabilities(z: np.ndarray) -> np.ndarray:
        return log_softmax(logits(log_odds + rows @ z.reshape(width, n_scores)), axis=1)

    def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        log_p = log_probabilities(z)
        residuals = (np.exp(log_p) - one_hot)[:, -n_scores:]
        return z @ z / 2 - np.vdot(one_hot, log_p), z + (rows.T @ residuals).ravel()

    best = minimize(objective, np.zeros(width * n_scores), jac=True, method="L-BFGS-B")
    p = np.exp(log_probabilities(best.x))[:, -n_scores:]
    precision = np.eye(width) + (rows.T * np.mean(p * (1 - p), axis=1)) @ rows
    log_evidence = -best.fun - n_scores * np.linalg.slogdet(precision).logabsdet / 2
    return log_evidence, best.x.reshape(width, n_scores), precision
