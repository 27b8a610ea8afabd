"""The spread that EP misses where classes nearly separate.

There many labels skew the posterior the same way. EP's mean stays right, but its covariance is too
narrow along a few directions. A covariance is also the response of the mean to a tilt. With the
sites free to respond, that is to leading order, in EP's whitened space,

    Σ = I + ½ Σ_{i≠j} κ_i κ_j (a_iᵀa_j)² a_i a_jᵀ,

where a_i is the unit direction of a margin and κ_i its skewness, given its label. Past two classes,
a row has a margin over each rival.
"""

import numpy as np

from medppl.ep.fit import EPFit, Labels
from medppl.ep.posteriors import FullCovariance
from medppl.likelihoods.logistic import Logistic

MOST_MARGINS = 1_000
LEAST_SKEWNESS = 0.5  # summed; the correction is below half its square, and in practice far below


def with_response(
    posterior: FullCovariance, X: np.ndarray, labels: Labels, info: EPFit
) -> FullCovariance:
    """The `posterior` that EP found for the logistic or softmax labels of rows X, made wider."""
    # No margin is more skewed than its site's curvature times its variance to the power 3/2.
    bound = labels.likelihood.diagonal(info.sites.precision) * info.scores.contrasts()[1] ** 1.5
    if labels.likelihood.C * np.sum(labels.weights @ bound) < LEAST_SKEWNESS:
        return posterior

    rows, contrasts, skewness = _margins(labels, info)
    top = np.argsort(-np.abs(labels.weights[rows] * skewness))[:MOST_MARGINS]
    rows, copies = rows[top], labels.weights[rows[top]]
    A = (contrasts[top, :, None] * X[rows, None]).reshape(len(top), -1) @ posterior.root
    A /= np.linalg.norm(A, axis=1, keepdims=True)
    # A row is paired with its other copies, but not with itself: its site has seen to that.
    pairs = (A @ A.T) ** 2 * (1 - (rows[:, None] == rows) / np.maximum(copies, 1))
    A *= (copies * skewness[top])[:, None]
    values, axes = np.linalg.eigh(A.T @ (pairs @ A) / 2)
    # The series in this term diverges once it passes 1, so it says no more than that.
    return FullCovariance(posterior.mean, posterior.root @ (axes * np.sqrt(1 + values.clip(0, 1))))


def _margins(labels: Labels, info: EPFit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each margin's row, its contrast between the scores, and its skewness."""
    (mean, S), size, likelihood = info.cavity, labels.n_scores, Logistic(labels.likelihood.C)
    if size == 1:
        rows, contrasts, v = np.arange(len(mean)), (2.0 * labels.codes - 1)[:, None], S[:, 0]
        pull = np.abs(info.gradient[:, 0])
    else:
        rows, rivals = np.nonzero(np.arange(size) != labels.codes[:, None])
        own, pull = labels.codes[rows], np.abs(info.gradient[rows, rivals])
        contrasts = np.eye(size)[own] - np.eye(size)[rivals]
        v = np.maximum(S[rows, own, own] + S[rows, rivals, rivals] - 2 * S[rows, own, rivals], 0)
    m, step = np.sum(contrasts * mean[rows], axis=1), 0.2 * np.sqrt(v + likelihood.C**-2)
    low, (_, alone, bend), high = (likelihood.averaged(m + k * step, v) for k in (-1, 0, 1))
    skewness = (v / np.maximum(1 - v * bend, 1e-3)) ** 1.5 * (low[2] - high[2]) / (2 * step)
    # A rival that a closer one shields pulls less than it would alone, and skews less.
    return rows, contrasts, skewness * np.minimum(pull / (alone + 1e-300), 1)
