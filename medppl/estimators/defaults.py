"""The kernel's settings, taken from the first rows of a stream."""

from dataclasses import replace

import numpy as np

from medppl.conjugate.kernels import Kernel, Rows, row_norms, squared_distances
from medppl.conjugate.linalg import add_diagonal

PROBE_ROWS = 200
MED_VARIANCE = 10.0  # the prior variance of a kernel model's score
FLEXIBILITY = 20.0  # for the Bayesian SVM, that variance times C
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
    """The prior variance of the score for the Bayesian SVM, whose C is FLEXIBILITY over this.

    The product fixes the posterior's mode. But the part of a row's score that it shares with no
    other row acts as noise on its margin, and blurs the posterior mean. With many columns that
    part is large, so the variance is lowered until it is small against the margin.
    """
    gram = add_diagonal(unit(rows, rows), 1e-6)
    unshared = np.median(1 / np.linalg.inv(gram).diagonal())
    return float(min(FLEXIBILITY, UNSHARED_VARIANCE / max(unshared, 1e-6)))
