"""Two ways to solve one problem: scores f ~ N(0, K) that each gain a precision τ_i.

A space holds K in the form that suits its size. `given(τ)` factorises Σ = (K⁻¹ + diag τ)⁻¹, and
`smoother(τ, root)` multiplies by it, given that factor's root. Without a root, it multiplies by
something like Σ that is cheap to find, to guide an iterative solver.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from medppl.algebra.linalg import (
    add_diagonal,
    inverse_root,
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


# From pulls on the scores, with axes (row, score), to the pair of the scores f and K⁻¹f.
Smoother: TypeAlias = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class AmongRows:
    """K as it is, for few rows. A factor's `root` R has RRᵀ = (K + diag 1/τ)⁻¹, where τ > 0."""

    gram: np.ndarray

    @property
    def order(self) -> int:
        return len(self.gram)

    def given(self, tau: np.ndarray) -> Factor:
        used, prior = np.flatnonzero(tau), self.gram.diagonal()
        if all_used := len(used) == len(tau):
            tau, system = self._floored(tau), self.gram.copy()
        else:
            tau, across = tau[used], self.gram.take(used, 0)
            system = across.take(used, 1)
        root = inverse_root(add_diagonal(system, 1 / tau))
        log_det = float(np.log(tau / root.diagonal() ** 2).sum())
        if all_used:
            variance = (1 - squared_norms(root) / tau) / tau
        else:
            variance = prior - squared_norms(times_root(across.T, root))
        return Factor(np.maximum(variance, 1e-15 * prior), log_det, root)

    def smoother(self, tau: np.ndarray, root: np.ndarray | None = None) -> Smoother:
        noise = 1 / self._floored(tau)[:, None]

        def smooth(pull: np.ndarray) -> np.ndarray:
            coefficients = pull if root is None else root @ (root.T @ (noise * pull))
            return np.array([self.gram @ coefficients, coefficients])

        return smooth

    def _floored(self, tau: np.ndarray) -> np.ndarray:
        """A site much weaker than the prior would leave too few digits in the variance."""
        return np.maximum(tau, 1e-7 / (self.gram.diagonal() + 1e-100))


@dataclass(frozen=True, eq=False)
class AmongColumns:
    """K = XSSᵀXᵀ, with S = `root`, for many rows. A factor's `root` is the posterior's S."""

    X: np.ndarray
    root: np.ndarray

    @property
    def order(self) -> int:
        return len(self.root)

    def given(self, tau: np.ndarray) -> Factor:
        root, log_det = narrowed(self.root, weighted_gram(self.X, tau))
        return Factor(variances(self.X, root), log_det, root)

    def smoother(self, tau: np.ndarray, root: np.ndarray | None = None) -> Smoother:
        S = narrowed(self.root, weighted_gram(self.X, tau))[0] if root is None else root

        def smooth(pull: np.ndarray) -> np.ndarray:
            scores = self.X @ (S @ (S.T @ (self.X.T @ pull)))
            return np.array([scores, pull - tau[:, None] * scores])

        return smooth


Space: TypeAlias = AmongRows | AmongColumns


def space_of(X: np.ndarray, root: np.ndarray) -> Space:
    """The cheaper space for the scores Xθ, where θ has the covariance root S = `root`."""
    if len(X) > 1.5 * len(root) or len(root) <= 32:
        return AmongColumns(X, root)
    whitened = times_root(X, root)
    return AmongRows(whitened @ whitened.T)


def variances(X: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Var(xᵀθ) for each row x, where θ has this covariance root."""
    blocks = row_blocks(len(X), min(len(root), 256))
    return np.concatenate([squared_norms(times_root(X[block], root)) for block in blocks])


def narrowed(root: np.ndarray, extra: np.ndarray) -> tuple[np.ndarray, float]:
    """S (I + SᵀPS)^(−1/2), the root once the precision gains P = `extra`; and log |I + SᵀPS|."""
    shrink = inverse_root(add_diagonal(times_root(times_root(extra, root).T, root), 1.0))
    return times_root(shrink.T, root.T).T, float(-2 * np.log(shrink.diagonal()).sum())
