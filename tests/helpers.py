"""Data for the tests, and routes to the answers that share no code with the package."""

import importlib
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import medppl

MARGINS = ["exponential", "laplace", "gaussian"]


def blobs(rng, n, p, separation=1.0, labelled=1.0):
    """Two unit Gaussians 2·separation apart, labelled ±1. The first two rows are one of each."""
    y = np.append([1.0, -1.0], rng.choice([-1.0, 1.0], n))[:n]
    X = rng.normal(size=(n, p)) + y[:, None] * separation / np.sqrt(p)
    y[2:][rng.random(len(y[2:])) >= labelled] = np.nan
    return X, y


def second_update(rng, n=40, p=5, intercept_sd=np.inf, **settings):
    """A prior with a mean and a correlated covariance, a batch, its Laplacian and the posterior."""
    start = medppl.prior(p, intercept_sd=intercept_sd)
    before = medppl.update(start, *blobs(rng, n, p, labelled=0.6), beta=0.2)
    X, y = blobs(rng, n, p, labelled=0.6)
    L = medppl.knn_laplacian(X)
    return before, X, y, L, medppl.update(before, X, y, laplacian=L, **{"beta": 0.5} | settings)


def _skip_reason(library):
    """Only a Python that has no build of the library may go without it."""
    if sys.version_info >= (3, 15) and find_spec(library) is None:
        return f"{library} cannot be installed on Python 3.15 yet"
    return ""


def needs(library):
    """A mark for a test that needs h5py or cvxpy."""
    reason = _skip_reason(library)
    return pytest.mark.skipif(bool(reason), reason=reason)


def require(library):
    """The library, for a helper that needs h5py or cvxpy. Its test is skipped as by `needs`."""
    reason = _skip_reason(library)
    if reason:
        pytest.skip(reason)
    return importlib.import_module(library)


def solve_dual(
    before, X, y, L, C=10.0, beta=0.5, margin="exponential", as_printed=False, tight=True
):
    """(μ, G, α, b̂) by cvxpy. `as_printed` puts μ₀ for m in the linear term, as the poster does."""
    cp = require("cvxpy")
    dual_terms = {
        "exponential": lambda a: cp.log(1 - a / C),
        "laplace": lambda a: cp.log(1 - a / C) + cp.log(1 + a / C),
        "gaussian": lambda a: -cp.square(a / C) / 2,
    }
    known = ~np.isnan(y)
    G = before.precision + 2 * beta * X.T @ (L @ X)
    m = np.linalg.solve(G, before.precision @ before.mean)
    y = y[known]
    Z = X[known] * y[:, None]
    alpha = cp.Variable(len(y), nonneg=True)
    objective = (
        -cp.sum_squares(np.linalg.solve(np.linalg.cholesky(G), Z.T) @ alpha) / 2
        + alpha @ (1 - Z @ (before.mean if as_printed else m))
        + cp.sum(dual_terms[margin](alpha))
    )
    flat = np.isinf(before.intercept_sd)
    if flat:
        constraints = [y @ alpha == 0]
    else:
        constraints = []
        objective -= before.intercept * (y @ alpha) + cp.square(before.intercept_sd * y @ alpha) / 2
    options = {"solver": "CLARABEL", "tol_gap_abs": 1e-10, "tol_gap_rel": 1e-10, "tol_feas": 1e-10}
    cp.Problem(cp.Maximize(objective), constraints).solve(**(options if tight else {}))
    a = alpha.value
    b = constraints[0].dual_value if flat else before.intercept + before.intercept_sd**2 * (y @ a)
    return m + np.linalg.solve(G, Z.T @ a), G, a, float(b)


def assert_mean(draws, expected, limit=4.5):
    """Draws (chain, draw, ...) have this mean, to `limit` Monte Carlo errors by batch means.

    With 80 batches or more, a right mean fails about once in 40,000 comparisons.
    """
    draws = np.asarray(draws)
    means = draws.reshape(20 * len(draws), -1, *draws.shape[2:]).mean(axis=1)
    error = means.std(axis=0, ddof=1) / np.sqrt(len(means))
    assert np.max(np.abs(means.mean(axis=0) - expected) / error) < limit


def stream(clf, X, y, size, classes=(-1, 1)):
    for start in range(0, len(y), size):
        clf.partial_fit(X[start : start + size], y[start : start + size], classes=classes)
    return clf


def failures(report):
    """The names of the checks that did not pass."""
    return set(report.table.index[~report.table["passed"]].get_level_values("check"))
