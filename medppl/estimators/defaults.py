"""A kernel model's default settings, taken from the data."""

from dataclasses import replace

import numpy as np

from medppl.algebra.linalg import add_diagonal
from medppl.estimators.smoothing import held_out_error
from medppl.estimators.state import State
from medppl.features.kernels import Kernel, Rows, row_norms, squared_distances, stack
from medppl.tables import labels

PROBE_ROWS = 200
MED_VARIANCE = 10.0  # the prior variance of a kernel model's score
FLEXIBILITIES = 20.0, 5.0, 1.25  # the choices of that variance times C
JUDGED_LABELS = 500
LEAST_LABELS_TO_SOFTEN = 100  # MED's choice is for good, so it needs more evidence
UNSHARED_VARIANCE = 0.1


def probe(scaled: Rows) -> Rows:
    """Up to PROBE_ROWS of the rows, evenly spaced."""
    n = scaled.shape[0]
    return scaled[np.linspace(0, n - 1, min(n, PROBE_ROWS)).astype(int)]


def unit_kernel(kernel: Kernel, rows: Rows, choose_gamma: bool) -> Kernel:
    """The kernel scaled so that k(x, x) averages 1, with γ from the rows if asked.

    For "rbf", γ is 2 over the median squared distance. For "poly", it is 1 over the mean |x|².
    """
    if choose_gamma and kernel.kind == "rbf":
        squared = squared_distances(rows, rows)
        apart = squared[squared > 1e-12 * row_norms(rows).max()]
        kernel = replace(kernel, gamma=float(2 / np.median(apart)) if len(apart) else 1.0)
    elif choose_gamma:
        kernel = replace(kernel, gamma=float(1 / (row_norms(rows).mean() or 1.0)))
    typical = kernel.diagonal(rows).mean()
    return replace(kernel, variance=float(1 / typical) if typical > 0 else 1.0)


def conditioned_variance(unit: Kernel, rows: Rows) -> float:
    """The prior variance of the score for the Bayesian SVM.

    Its product with C fixes the posterior's mode. But the part of a row's score that it shares with
    no other row acts as noise on its margin, and blurs the posterior mean. With many columns that
    part is large, so the variance is lowered until it is small against the margin.
    """
    gram = add_diagonal(unit(rows, rows), 1e-6)
    unshared = np.median(1 / np.linalg.inv(gram).diagonal())
    return float(min(FLEXIBILITIES[0], UNSHARED_VARIANCE / max(unshared, 1e-6)))


def flexibility(state: State, X: Rows, codes: np.ndarray) -> tuple[float, float]:
    """The best of FLEXIBILITIES, and the prior variance that the score has now.

    Clean labels want a high one, which would fit noisy labels one by one. Each is judged by the
    leave-one-out error of a kernel regression with its inverse as the ridge, on a sample of the
    labelled rows so far and in the batch (X, `codes`).
    """
    past, new = state.reservoir, np.flatnonzero(codes >= 0)
    share = min(JUDGED_LABELS / (state.class_counts.sum() + len(new)), 1)
    old = past.sample(round(share * state.class_counts.sum()))
    new = new[np.linspace(0, len(new) - 1, round(share * len(new))).astype(int)]
    rows = stack([past.rows[old], state.scaler(X[new])])
    signs = labels.signs(np.append(past.codes[old], codes[new]), len(state.classes))
    gram = state.kernel(rows, rows)
    variance = gram.diagonal().mean() or 1.0
    gram = gram / variance + 1  # the 1 is an intercept
    errors = [held_out_error(gram, signs, signs[:, :0], 1 / f) for f in FLEXIBILITIES]
    return FLEXIBILITIES[np.argmin(errors)], float(variance)
