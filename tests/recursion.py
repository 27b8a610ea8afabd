"""Sequential Laplacian MED among the rows, with no basis and none of the package's solver."""

import numpy as np
from scipy.optimize import nnls

import medppl


def kernel_recursion(kernel, batches, X_test, beta, C=10.0, intercept_sd=1.0, centred=False):
    """The mean and variance of the test rows' scores after the last batch.

    The score is a Gaussian process. Smoothing on rows B takes K to K − K_·B (I + PK_BB)⁻¹ P K_B·,
    with P = 2βL, and the labels then add K_·l Yα to its mean. Rows that are past are let go.
    """
    rows = np.vstack([X for X, _ in batches] + [X_test])
    K = kernel(rows, rows)
    mean = np.zeros(len(rows))
    b = 0.0
    for X, y in batches:
        n = len(X)
        if beta:
            centring = np.eye(n) - centred / n
            P = 2 * beta * centring @ medppl.knn_laplacian(X) @ centring
            gain = K[:, :n] @ np.linalg.solve(np.eye(n) + P @ K[:n, :n], P)
            mean = mean - gain @ mean[:n]
            K -= gain @ K[:n]
        known = np.flatnonzero(~np.isnan(y))
        if len(known):
            gram = K[np.ix_(known, known)] + intercept_sd**2
            signed = y[known] * _multipliers(gram, mean[known] + b, y[known], C)
            mean = mean + K[:, known] @ signed
            b += intercept_sd**2 * signed.sum()
        mean = mean[n:]
        K = K[n:, n:]
    return mean + b, K.diagonal()


def _multipliers(gram, scores, y, C):
    """The α ≥ 0 that maximises MED's dual for exponential margins, by sequential quadratics."""
    Q = gram * np.outer(y, y)
    alpha = np.zeros(len(y))
    for _ in range(100):
        gradient = Q @ alpha - (1 - y * scores) + 1 / (C - alpha)
        hessian = Q + np.diag((C - alpha) ** -2.0)
        lower = np.linalg.cholesky(hessian)
        step = nnls(lower.T, np.linalg.solve(lower, hessian @ alpha - gradient))[0] - alpha
        alpha = alpha + step / max(1, 2 * np.max(step / (C - alpha)))  # stays below C
        if np.abs(step).max() < 1e-9:
            return alpha
    raise AssertionError("The dual did not converge.")
