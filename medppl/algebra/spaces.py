"""Two ways to solve one problem: scores f ~ N(0, K) that each gain a precision τ_i.

A space holds K in the form that suits its size, and `given(τ)` factorises (K⁻¹ + diag τ)⁻¹.
`smoother(τ)` applies that matrix where it is cheap, or else K, to precondition an iterative solver.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from medppl.algebra.linalg import (
    add_diagonal,
    inverse_root,
    invert_lower,
    row_blocks,
    squared_norms,
    times_root,
    weighted_gram,
)


class Factor(NamedTuple):
    """Each score's posterior variance, log |I + K diag τ|, and the space's own factorisation."""

    variance: np.ndarray
    log_det: float
    root: np.ndarray


# From pulls on the scores to the scores f that they lead to, and K⁻¹f.
Smoother: TypeAlias = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True, eq=False)
class AmongRows:
    """K as it is, for few rows. A factor's `root` R has RᵀR = (K + diag 1/τ)⁻¹, where τ > 0."""

    gram: np.ndarray

    def given(self, tau: np.ndarray) -> Factor:
        used = np.flatnonzero(tau)
        if all_used := len(used) == len(tau):
            # A site much weaker than the prior would leave too few digits in the variance.
            tau, system = np.maximum(tau, 1e-7 / (self.gram.diagonal() + 1e-100)), self.gram.copy()
        else:
            tau, across = tau[used], self.gram.take(used, 0)
            system = across.take(used, 1)
        root = invert_lower(np.linalg.cholesky(add_diagonal(system, 1 / tau)))
        log_det = float(np.sum(np.log(tau / root.diagonal() ** 2)))
        if all_used:
            variance = (1 - squared_norms(root.T) / tau) / tau
        else:
            variance = self.gram.diagonal() - squared_norms((root @ across).T)
        return Factor(np.maximum(variance, 1e-15 * self.gram.diagonal()), log_det, root)

    def mean(self, factor: Factor, tau: np.ndarray, pull: np.ndarray) -> np.ndarray:
        """(K⁻¹ + diag τ)⁻¹ · pull, for τ > 0."""
        tau = np.maximum(tau, 1e-7 / (self.gram.diagonal() + 1e-100))
        return self.gram @ ((factor.root @ (pull / tau)) @ factor.root)

    def smoother(self, tau: np.ndarray) -> Smoother:
        return lambda pull: (self.gram @ pull, pull)


@dataclass(frozen=True, eq=False)
class AmongColumns:
    """K = XSSᵀXᵀ, with S = `root`, for many rows. A factor's `root` is the posterior's S."""

    X: np.ndarray
    root: np.ndarray

    def given(self, tau: np.ndarray) -> Factor:
        root, log_det = narrowed(self.root, weighted_gram(self.X, tau))
        blocks = row_blocks(len(self.X), min(len(root), 256))
        variance = np.concatenate([squared_norms(times_root(self.X[b], root)) for b in blocks])
        return Factor(variance, log_det, root)

    def mean(self, factor: Factor, tau: np.ndarray, pull: np.ndarray) -> np.ndarray:
        """(K⁻¹ + diag τ)⁻¹ · pull."""
        return self._through(factor.root, pull)

    def smoother(self, tau: np.ndarray) -> Smoother:
        root = narrowed(self.root, weighted_gram(self.X, tau))[0]

        def smooth(pull: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            scores = self._through(root, pull)
            return scores, pull - tau[:, None] * scores

        return smooth

    def _through(self, root: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.X @ (root @ (root.T @ (self.X.T @ columns)))


def space_of(X: np.ndarray, root: np.ndarray) -> AmongRows | AmongColumns:
    """The cheaper space for the scores Xθ, where θ has the covariance root S = `root`."""
    if len(X) > 1.5 * len(root) or len(root) <= 32:
        return AmongColumns(X, root)
    whitened = times_root(X, root)
    return AmongRows(whitened @ whitened.T)


def narrowed(root: np.ndarray, extra: np.ndarray) -> tuple[np.ndarray, float]:
    """S (I + SᵀPS)^(−1/2), the root once the precision gains P = `extra`; and log |I + SᵀPS|."""
    shrink = inverse_root(add_diagonal(times_root(times_root(extra, root).T, root), 1.0))
    return times_root(shrink.T, root.T).T, float(-2 * np.log(shrink.diagonal()).sum())
