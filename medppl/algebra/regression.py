"""Bayesian linear regression: scores f ~ N(0, K) times the Gaussian sites exp(νᵀf − ½ Σ τ_i f_i²).

The posterior is N(Σν, Σ), with Σ = (K⁻¹ + diag τ)⁻¹. It can be found among the rows or among the
columns: the function-space and weight-space views of Rasmussen and Williams (2006), chapter 2.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from medppl.algebra.linalg import (
    add_diagonal,
    inverse_root,
    row_blocks,
    squared_norms,
    times_root,
    weighted_gram,
)

MAX_ITERATIONS = 200
LARGE = 200  # from this order on, a factorisation costs more than several uses of it


class Factorisation(NamedTuple):
    """The diagonal of Σ, log |I + K diag τ|, a root, and two functions of columns ν.

    `scores` gives Σν. `coefficients` gives K⁻¹Σν among the rows, and the weights' mean among the
    columns.
    """

    variance: np.ndarray
    log_det: float
    root: np.ndarray
    scores: Callable[[np.ndarray], np.ndarray]
    coefficients: Callable[[np.ndarray], np.ndarray]

    @property
    def is_large(self) -> bool:
        return len(self.root) >= LARGE


type Factoriser = Callable[[np.ndarray], Factorisation]  # of the precisions τ


def among_rows(gram: np.ndarray, tau: np.ndarray) -> Factorisation:
    """By Woodbury's identity, for K = `gram`. The root R has RRᵀ = (K + diag 1/τ)⁻¹."""
    if np.count_nonzero(tau) < 0.7 * len(tau):
        return _among_some_rows(gram, tau)
    prior = gram.diagonal()
    # A site much weaker than the prior would leave too few digits in the variance.
    tau = np.maximum(tau, 1e-7 / (prior + 1e-100))
    root = inverse_root(add_diagonal(gram.copy(), 1 / tau))
    variance = (1 - squared_norms(root) / tau) / tau
    log_det = float(np.log(tau / root.diagonal() ** 2).sum())

    def coefficients(natural_mean: np.ndarray) -> np.ndarray:
        return root @ (root.T @ (natural_mean / tau[:, None]))

    def scores(natural_mean: np.ndarray) -> np.ndarray:
        return gram @ coefficients(natural_mean)

    return Factorisation(np.maximum(variance, 1e-15 * prior), log_det, root, scores, coefficients)


def _among_some_rows(gram: np.ndarray, tau: np.ndarray) -> Factorisation:
    """`among_rows`, at no cubic cost for the rows with τ = 0. R has a column for each other one."""
    used = np.flatnonzero(tau)
    across = gram.take(used, axis=0)
    some = inverse_root(add_diagonal(across.take(used, axis=1), 1 / tau[used]))
    variance = gram.diagonal() - squared_norms(times_root(across.T, some))
    log_det = float(np.log(tau[used] / some.diagonal() ** 2).sum())
    root = np.zeros((len(tau), len(used)))
    root[used] = some

    def coefficients(natural_mean: np.ndarray) -> np.ndarray:
        return natural_mean - root @ (root.T @ (gram @ natural_mean))

    def scores(natural_mean: np.ndarray) -> np.ndarray:
        return gram @ coefficients(natural_mean)

    variance = np.maximum(variance, 1e-15 * gram.diagonal())
    return Factorisation(variance, log_det, root, scores, coefficients)


def among_columns(X: np.ndarray, prior_root: np.ndarray, tau: np.ndarray) -> Factorisation:
    """For f = Xθ, where θ's covariance has this root. The factor's root is θ's new one."""
    root, log_det = narrowed(prior_root, whitened_precision(weighted_gram(X, tau), prior_root))
    blocks = row_blocks(len(X), min(len(root), 256))
    variance = np.concatenate([squared_norms(times_root(X[b], root)) for b in blocks])

    def coefficients(natural_mean: np.ndarray) -> np.ndarray:
        return root @ (root.T @ (X.T @ natural_mean))

    def scores(natural_mean: np.ndarray) -> np.ndarray:
        return X @ coefficients(natural_mean)

    return Factorisation(variance, log_det, root, scores, coefficients)


def has_few_rows(X: np.ndarray) -> bool:
    """Whether work among the rows is the cheaper. Up to 32 columns, neither costs anything."""
    return X.shape[1] > 32 and len(X) <= 1.5 * X.shape[1]


def factoriser(X: np.ndarray, root: np.ndarray) -> Factoriser:
    """The cheaper way for the scores Xθ, where θ's covariance has this root."""
    if has_few_rows(X):
        whitened = times_root(X, root)
        return partial(among_rows, whitened @ whitened.T)
    return partial(among_columns, X, root)


def whitened_precision(precision: np.ndarray, root: np.ndarray) -> np.ndarray:
    """SᵀPS, for P = `precision` and S = `root`."""
    return times_root(times_root(precision, root).T, root)


class Narrowed(NamedTuple):
    root: np.ndarray
    log_det: float


def narrowed(root: np.ndarray, extra: np.ndarray) -> Narrowed:
    """The root SH^(−1/2) once the whitened precision is H = I + `extra`, and log |H|."""
    shrinkage = inverse_root(add_diagonal(extra, 1.0))
    log_det = float(-2 * np.log(shrinkage.diagonal()).sum())
    return Narrowed(times_root(shrinkage.T, root.T).T, log_det)


class Iterate(NamedTuple):
    """A solution x = Pz, its z, and about (x − x*)ᵀH(x − x*), the `error` that is left."""

    solution: np.ndarray
    source: np.ndarray
    error: float


def conjugate_gradients(
    hessian_times: Callable[[np.ndarray, np.ndarray], np.ndarray],
    precondition: Callable[[np.ndarray], np.ndarray],
    residual: np.ndarray,
    share: float,
) -> Iterate:
    """Solve Hx = `residual`, up to this `share` of its size, with the preconditioner P ≈ H⁻¹.

    Unlike SciPy's, this keeps each direction Pz with its z, and passes both to `hessian_times`. So
    an H that is P⁻¹ plus a correction needs no inverse (Eisenstat, 1981).
    """
    source_direction = residual
    direction = precondition(residual)
    solution = np.zeros(residual.shape)
    source = np.zeros(residual.shape)
    error = np.vdot(residual, direction)
    enough = max(share**2 * error, 1e-30)
    for _ in range(MAX_ITERATIONS):
        if error <= enough:
            break
        product = hessian_times(source_direction, direction)
        length = error / np.vdot(direction, product)
        solution += length * direction
        source += length * source_direction
        residual = residual - length * product
        preconditioned = precondition(residual)
        last_error = error
        error = np.vdot(residual, preconditioned)
        direction = preconditioned + (error / last_error) * direction
        source_direction = residual + (error / last_error) * source_direction
    return Iterate(solution, source, float(error))
