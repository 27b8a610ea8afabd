"""A start for a linear softmax, whose EP sweeps cost as much as a hundred gradients.

Newton's method finds the posterior mode, while MacKay's (1992) fixed point moves the scales. For
its variances, each row has one precision for all classes, so there is only one small matrix.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from medppl.algebra.regression import among_columns, conjugate_gradients
from medppl.ep.fit import Labels, Start
from medppl.likelihoods.base import ScoreMoments

NEWTON_STEPS = 8
SETTLED = 0.2  # a step of this many sds leaves EP as little to do as a shorter one would


def softmax_start(
    X: np.ndarray,
    labels: Labels,
    mean: np.ndarray,
    sd: np.ndarray,
    rescaled: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> Start:
    """Sites near EP's fixed point, for weights N(`mean`, `sd`²).

    After each step, `rescaled` takes each weight's (W − mean)² / sd² and share of its variance that
    the labels remove, summed over the classes. It gives the next step's `sd`.
    """
    likelihood = labels.likelihood
    weights = labels.weights[:, None]
    own = np.eye(labels.n_scores)[labels.codes]
    prior_scores = X @ np.broadcast_to(mean, (labels.n_scores, len(sd))).T
    shift = np.zeros((len(sd), labels.n_scores))
    scores = prior_scores
    for _ in range(NEWTON_STEPS):
        p = np.maximum(likelihood.link(scores), 1e-30)
        precision = likelihood.C**2 * weights * p
        gradient = likelihood.C * weights * (own - p)
        common = among_columns(X, np.diag(sd), likelihood.separate(precision).mean(axis=1))
        covariance = common.root @ common.root.T

        def hessian_times(
            _: np.ndarray, step: np.ndarray, precision: np.ndarray = precision, sd: np.ndarray = sd
        ) -> np.ndarray:
            return step / sd[:, None] ** 2 + X.T @ likelihood.precision_times(precision, X @ step)

        ascent = X.T @ (gradient + labels.tilt) - shift / sd[:, None] ** 2
        step = conjugate_gradients(hessian_times, partial(np.matmul, covariance), ascent, 0.2)
        shift += step.solution
        scores = prior_scores + X @ shift
        determined = (labels.n_scores - 1) * (1 - covariance.diagonal() / sd**2)
        sd = rescaled(np.sum(shift**2, axis=1) / sd**2, determined)
        if np.vdot(step.solution, ascent) < SETTLED**2 * determined.sum():
            break
    variance = np.broadcast_to(common.variance[:, None], scores.shape)
    held_out = scores - variance * likelihood.C * (own - likelihood.link(scores))
    return Start.at(ScoreMoments(held_out, variance), labels)
