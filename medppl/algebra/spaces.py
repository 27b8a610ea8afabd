"""Two ways to solve one problem: scores f ~ N(0, K) that gain the precision Λ and the pull ν.

Either way the mean's coefficients u solve u + `pulled`(Λf) = `pulled`(ν). A space holds K in the
form that suits its size, and `given(τ)` factorises the problem for Λ = diag τ.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from medppl.algebra.linalg import (
    add_diagonal,
    inverse_root,
    row_blocks,
    squared_norms,
    times_root,
    weighted_gram,
)

# From right-hand sides to their solutions, if only roughly, with a column for each score. The
# result is a stack, whose first entry gives `scores` and whose last is u.
type Guide = Callable[[np.ndarray], np.ndarray]


class Factor(NamedTuple):
    """Each score's posterior variance, log |I + K diag τ|, a root, and the exact guide."""

    variance: np.ndarray
    log_det: float
    root: np.ndarray
    guide: Guide


@dataclass(frozen=True, eq=False)
class AmongRows:
    """K as it is, for few rows, with u = K⁻¹f. A stack is (f, u), so K is never inverted.

    A factor's `root` R has RRᵀ = (K + diag 1/τ)⁻¹, among the rows with τ > 0.
    """

    gram: np.ndarray

    @property
    def order(self) -> int:
        return len(self.gram)

    def scores(self, first: np.ndarray) -> np.ndarray:
        return first

    def pulled(self, pull: np.ndarray) -> np.ndarray:
        return pull

    def given(self, tau: np.ndarray) -> Factor:
        used, prior = np.flatnonzero(tau), self.gram.diagonal()
        if all_used := len(used) == len(tau):
            # A site much weaker than the prior would leave too few digits in the variance.
            tau, system = np.maximum(tau, 1e-7 / (prior + 1e-100)), self.gram.copy()
        else:
            tau, across = tau[used], self.gram.take(used, 0)
            system = across.take(used, 1)
        root = inverse_root(add_diagonal(system, 1 / tau))
        log_det = float(np.log(tau / root.diagonal() ** 2).sum())
        if all_used:
            variance = (1 - squared_norms(root) / tau) / tau
        else:
            variance = prior - squared_norms(times_root(across.T, root))

        def guide(pull: np.ndarray) -> np.ndarray:
            return self._stacked(root @ (root.T @ (pull / tau[:, None])))

        return Factor(np.maximum(variance, 1e-15 * prior), log_det, root, guide)

    def rough_guide(self, tau: np.ndarray) -> Guide:
        """The prior's, which costs nothing to find."""
        return self._stacked

    def _stacked(self, u: np.ndarray) -> np.ndarray:
        return np.array([self.gram @ u, u])


@dataclass(frozen=True, eq=False)
class AmongColumns:
    """For many rows: f = XSu with S = `root`. A factor's `root` is the posterior's S."""

    X: np.ndarray
    root: np.ndarray

    @property
    def order(self) -> int:
        return len(self.root)

    def scores(self, first: np.ndarray) -> np.ndarray:
        return self.X @ (self.root @ first)

    def pulled(self, pull: np.ndarray) -> np.ndarray:
        return self.root.T @ (self.X.T @ pull)

    def hessian(self, tau: np.ndarray) -> np.ndarray:
        """SᵀXᵀ diag(τ) XS."""
        return whitened_form(weighted_gram(self.X, tau), self.root)

    def given(self, tau: np.ndarray) -> Factor:
        root, log_det, guide = narrowed(self.root, self.hessian(tau))
        blocks = row_blocks(len(self.X), min(len(root), 256))
        variance = np.concatenate([squared_norms(times_root(self.X[b], root)) for b in blocks])
        return Factor(variance, log_det, root, guide)

    def rough_guide(self, tau: np.ndarray) -> Guide:
        return narrowed(self.root, self.hessian(tau))[2]


type Space = AmongRows | AmongColumns


def space_of(X: np.ndarray, root: np.ndarray) -> Space:
    """The cheaper space for the scores Xθ, where θ has the covariance root S = `root`."""
    if len(X) > 1.5 * len(root) or len(root) <= 32:
        return AmongColumns(X, root)
    whitened = times_root(X, root)
    return AmongRows(whitened @ whitened.T)


class LinearOperator(Protocol):
    def scores(self, first: np.ndarray) -> np.ndarray: ...

    def pulled(self, pull: np.ndarray) -> np.ndarray: ...


def iterated(
    space: LinearOperator,
    guide: Guide,
    bend: Callable[[np.ndarray], np.ndarray],
    residual: np.ndarray,
    share: float,
) -> np.ndarray:
    """The stack with u + pulled(Λf) = `residual`, up to this `share` of it; Λf is `bend(f)`.

    These are preconditioned conjugate gradients.
    """
    direction = guide(residual)
    stack, size = 0 * direction, np.vdot(residual, direction[0])
    enough = max(share**2 * size, 1e-30)
    for _ in range(200):
        if size <= enough:
            break
        pushed = direction[-1] + space.pulled(bend(space.scores(direction[0])))
        length = size / np.vdot(direction[0], pushed)
        stack += length * direction
        residual = residual - length * pushed
        guided, before = guide(residual), size
        size = np.vdot(residual, guided[0])
        direction = guided + (size / before) * direction
    return stack


def whitened_form(precision: np.ndarray, root: np.ndarray) -> np.ndarray:
    """SᵀPS, for P = `precision` and S = `root`."""
    return times_root(times_root(precision, root).T, root)


def narrowed(root: np.ndarray, extra: np.ndarray) -> tuple[np.ndarray, float, Guide]:
    """The root SH^(−1/2) once the whitened precision is H = I + `extra`; log |H|; and H⁻¹."""
    shrink = inverse_root(add_diagonal(extra, 1.0))
    log_det = float(-2 * np.log(shrink.diagonal()).sum())
    return times_root(shrink.T, root.T).T, log_det, partial(_times_square, shrink)


def _times_square(root: np.ndarray, pull: np.ndarray) -> np.ndarray:
    return (root @ (root.T @ pull))[None]
