"""Approximate leave-one-out scores of an MED update, which its calibration is fitted to."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.algebra.linalg import squared_norms
from medppl.algebra.regression import factoriser
from medppl.algebra.wide import WideRows
from medppl.med.posterior import MEDPosterior

HALF_WIDTH = 0.25  # of the secant, in units of the margin, or of the scores' sd if that is less
WIDEST_INTERCEPT = 100.0  # an sd that is as good as flat


class LeftOut(NamedTuple):
    """Each labelled row's score without its own label, and the sum of the rows' leverages."""

    scores: np.ndarray
    degrees_of_freedom: float


def leave_one_out(posterior: MEDPosterior, wide: sparse.csr_array | None = None) -> LeftOut:
    """One Newton step from the solution: f₋ᵢ = fᵢ − yᵢαᵢ vᵢ / (1 − τᵢvᵢ).

    τᵢ is the loss's curvature at row i, and vᵢ its score's variance under the Hessian. Leaving out
    a row moves others across the margin, so τ is a secant of α over margins near the row's own.

    If the features were chosen with the labels in view, `wide` has the whitened rows that they were
    chosen from.
    """
    assert posterior.batch is not None
    X = posterior.batch.X_labelled
    margin = posterior.margin_prior
    scores = X @ posterior.mean + posterior.intercept
    half_width = HALF_WIDTH * np.clip(scores.std() if len(scores) else 1, 1e-9, 1)
    ends = posterior.y * scores + half_width * np.array([[-1], [1]])
    most, least = margin.multiplier(np.maximum(margin.mean(0.0) - ends, 0))
    active = most > 0
    if not active.any():
        return LeftOut(scores, 0.0)

    tau = (most - least)[active] / (2 * half_width)
    intercept_sd = min(posterior.intercept_sd, WIDEST_INTERCEPT)
    if wide is None:
        root = np.diag(np.full(len(posterior.mean) + 1, intercept_sd))
        root[:-1, :-1] = posterior.gaussian.root
        X = np.column_stack([X[active], np.ones(len(tau))])
        tau = np.minimum(tau, 1e7 / (1 + squared_norms(X[:20] @ root).max()))  # as good as hard
        variance = factoriser(X, root)(tau).variance
    else:
        rows = WideRows.with_intercept(wide[active], intercept_sd**-2)
        variance = rows.variances(tau[:, None], 0.0, steps=10).scores[:, 0]

    gradient = (posterior.y * posterior.alpha)[active]
    scores[active] -= gradient * variance / np.maximum(1 - tau * variance, 1e-12)
    return LeftOut(scores, float(tau @ variance))
