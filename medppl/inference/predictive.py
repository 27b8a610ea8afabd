"""What ArviZ needs to check and compare models with a likelihood, from draws of their weights.

The weights have axes (chain, draw, score, feature), with the intercept last.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.stats import norm

from medppl.features.kernels import Rows
from medppl.inference.containers import Sites
from medppl.inference.problem import Problem
from medppl.models import roughness_matrix


def scores(features: Rows, weights: np.ndarray) -> np.ndarray:
    """f(x), with axes (chain, draw, row, score)."""
    found = weights.reshape(-1, weights.shape[-1]) @ features.T
    return found.reshape(*weights.shape[:3], -1).swapaxes(2, 3)


def with_mean(chances: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Draws (chain, draw, row, class) of probabilities, shifted in log odds to have this mean.

    A calibration gives the marginal probability, so putting a score's draws through it would count
    their variance twice. As in a marginalised model, each row gets the offset at which the
    conditional probabilities average to the marginal one. Iterative proportional fitting finds it.
    """
    by_row = np.ascontiguousarray(chances.reshape(-1, *mean.shape).swapaxes(0, 1))
    factors = np.ones(mean.shape)
    for _ in range(1000):
        totals = np.matvec(by_row, factors)
        found = factors * np.vecmat(1 / totals, by_row) / by_row.shape[1]
        if np.abs(found - mean).max(initial=0) < 1e-6:
            break
        factors *= mean / np.maximum(found, 1e-300)
    shifted = chances * factors
    return shifted / shifted.sum(axis=-1, keepdims=True)


def log_likelihood(problem: Problem, weights: np.ndarray) -> np.ndarray:
    """w_i log P(y_i | f_i), with axes (chain, draw, row)."""

    def of_scores(f: np.ndarray) -> np.ndarray:
        return problem.weights * problem.likelihood.log_prob(f, problem.codes)

    return _for_each_row(problem, weights, of_scores)


def labels(problem: Problem, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A class drawn for each row, with axes (chain, draw, row)."""

    def of_scores(f: np.ndarray) -> np.ndarray:
        cdf = np.cumsum(problem.likelihood.link(f)[..., :-1], axis=-1)
        return np.sum(cdf < rng.random((*f.shape[:-1], 1)), axis=-1)

    return _for_each_row(problem, weights, of_scores)


def log_prior(problem: Problem, sites: Sites, effects: sparse.csr_array) -> Sites:
    """The log prior densities that prior sensitivity scales, each summed over the classes.

    A weight's density is shared among the `effects` that it enters. Weights whose scale is sampled
    are left out, since only the top of a hierarchy is scaled (Kallioinen and others, 2023).
    """
    weights = sites["weights"]
    hierarchy = problem.hierarchy
    each = norm.logpdf(weights, problem.prior_mean, problem.prior_sd).sum(axis=2)
    each[..., hierarchy.scale_of >= 0] = 0
    shares = abs(effects) / np.maximum(abs(effects).sum(axis=0), 1e-300)
    by_effect = each.reshape(-1, each.shape[-1])[:, :-1] @ shares.T
    found = {"theta": by_effect.reshape(*each.shape[:2], -1), "b": each[..., -1]}
    if hierarchy.hyperpriors:
        found["sd"] = norm.logpdf(np.log(sites["scales"]), hierarchy.log_medians, hierarchy.log_sds)
    if problem.graph_features is not None:
        M = roughness_matrix(problem.graph_features, problem.laplacian)
        found["smoothness"] = -problem.beta * np.sum(weights * (weights @ M), axis=(2, 3))
    return found


def _for_each_row(
    problem: Problem, weights: np.ndarray, function: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """A function of the scores (draw, row, score), a few draws at a time to spare memory."""
    flat = weights.reshape(1, -1, *weights.shape[2:])
    blocks = np.array_split(flat, math.ceil(flat.shape[1] / 16), axis=1)
    found = np.concatenate([function(scores(problem.features, block)[0]) for block in blocks])
    return found.reshape(*weights.shape[:2], -1)
