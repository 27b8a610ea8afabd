"""The covariance under sampling weights, which are no counts of independent rows."""

import numpy as np

from medppl.algebra.linalg import row_blocks
from medppl.ep.fit import EPFit
from medppl.features.kernels import Rows
from medppl.likelihoods.calibration import probabilities_of
from medppl.uncertainty.whitened import Whitened, symmetric_root


def sandwich_stretch(whitened: Whitened, X: Rows, fit: EPFit, squares: np.ndarray) -> np.ndarray:
    """The root of the sandwich covariance A⁻¹ (A − H + B) A⁻¹, in coordinates where A = I.

    A is the posterior precision. H = Σ w xΛxᵀ is the labels' part of it, which the variance of the
    weighted score, B = Σ w² x ggᵀ xᵀ, replaces (Binder, 1983). Each row's Σw² is in `squares`, and
    its gradient g is taken without its own label, as in the jackknife.

    A group without an event has g near 0, and would seem certain. So B also counts half a label of
    each class for each unit of leverage, as Firth's (1993) adjusted score does.
    """
    labels = fit.labels
    likelihood = labels.likelihood
    precision = labels.weights[:, None] * fit.sites.precision
    probabilities = probabilities_of(likelihood.C * fit.scores.mean)
    n_classes = probabilities.shape[1]
    half_labels = labels.weights * fit.matched.leverage / (2 * (n_classes - 1))
    class_totals = np.bincount(labels.codes, labels.weights, n_classes)
    typical_weights = np.bincount(labels.codes, squares, n_classes) / (class_totals + 1e-300)

    def summed(contrasts: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Σ factor · aaᵀ, for the direction a of each row's contrast."""
        total = np.zeros(whitened.root.shape)
        for block in row_blocks(X.shape[0], len(total)):
            a = whitened.directions(X[block], contrasts[block])
            total += (a.T * factors[block]) @ a
        return total

    covariance = np.eye(len(whitened.root)) + summed(fit.matched.gradient, squares)
    for label, weight in zip(np.eye(n_classes), typical_weights, strict=True):
        gradient = likelihood.C * (label - probabilities)[:, -labels.n_scores :]
        covariance += summed(gradient, half_labels * weight**2)
    for score, own in zip(np.eye(labels.n_scores), precision.T, strict=True):
        covariance -= summed(np.broadcast_to(score, precision.shape), own)
    if likelihood.ties_scores:  # Λ = diag d − ddᵀ/Σd
        covariance += summed(precision, 1 / precision.sum(axis=1))
    return symmetric_root(covariance, least=1e-6, most=np.inf)
