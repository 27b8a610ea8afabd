"""The covariance under sampling weights, which are no counts of independent rows."""

import numpy as np

from medppl.algebra.linalg import row_blocks
from medppl.ep.fit import EPFit
from medppl.features.kernels import Rows
from medppl.uncertainty.whitened import Whitened, symmetric_root


def sandwich_stretch(whitened: Whitened, X: Rows, fit: EPFit, squares: np.ndarray) -> np.ndarray:
    """The root of the sandwich covariance A⁻¹ (A − H + B) A⁻¹, in coordinates where A = I.

    A is the posterior precision. H = Σ w xΛxᵀ is the labels' part of it, which the variance of the
    weighted score, B = Σ w² x ggᵀ xᵀ, replaces (Binder, 1983). Each row's Σw² is in `squares`, and
    its gradient g is taken without its own label, as in the jackknife.

    A group without an event has g near 0, and would seem certain. So B also counts half an event
    for each unit of leverage, as Firth's (1993) adjusted score does.
    """
    labels = fit.labels
    n_scores = labels.n_scores
    precision = labels.weights[:, None] * fit.sites.precision
    information = labels.likelihood.diagonal(precision)
    typical_weight = squares / labels.weights
    half_event = labels.likelihood.C**2 / (2 if n_scores == 1 else 4)

    size = len(whitened.root)
    covariance = np.eye(size)
    for block in row_blocks(X.shape[0], size):
        rows = X[block]
        for k in range(n_scores):
            score = np.tile(np.eye(n_scores)[k], (rows.shape[0], 1))
            a = whitened.directions(rows, score)
            centred = a
            if n_scores > 1:
                centred = a - whitened.directions(rows, np.full(score.shape, 1 / n_scores))
            leverage = information[block, k] * np.vecdot(centred, centred)
            added = half_event * leverage * typical_weight[block] ** 2
            covariance += (centred.T * added) @ centred - (a.T * precision[block, k]) @ a
        if labels.likelihood.ties_scores:  # Λ = diag d − ddᵀ/Σd
            total = precision[block].sum(axis=1, keepdims=True)
            a = whitened.directions(rows, precision[block] / np.sqrt(total))
            covariance += a.T @ a
        a = whitened.directions(rows, fit.matched.gradient[block])
        covariance += (a.T * squares[block]) @ a
    return symmetric_root(covariance, least=1e-6, most=np.inf)
