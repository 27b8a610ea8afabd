"""The Gaussian that one batch hands to the next."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from medppl.algebra.linalg import (
    add_diagonal,
    frozen,
    invert_lower,
    squared_norms,
    times_root,
)
from medppl.algebra.regression import narrowed, whitened_precision


@dataclass(frozen=True, eq=False)
class Gaussian:
    """N(μ, SSᵀ), with μ = `mean` and S = `root`, a square matrix that need not be triangular.

    Holding a square root keeps the covariance positive definite over any number of updates.
    """

    mean: np.ndarray
    root: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", frozen(self.mean))
        object.__setattr__(self, "root", frozen(self.root))

    @cached_property
    def covariance(self) -> np.ndarray:
        """SSᵀ."""
        return frozen(self.root @ self.root.T)

    @cached_property
    def precision(self) -> np.ndarray:
        """(SSᵀ)⁻¹."""
        inverse = np.linalg.inv(self.root)
        return frozen(inverse.T @ inverse)

    def score_variance(self, X: np.ndarray) -> np.ndarray:
        """Var(xᵀθ) for each row x."""
        return squared_norms(times_root(X, self.root))

    def shifted(self, natural_mean: np.ndarray) -> Self:
        """The density times exp(hᵀθ), with h = `natural_mean`."""
        shift = self.root @ (natural_mean @ self.root)
        return type(self)(self.mean + shift.reshape(self.mean.shape), self.root)

    def kl_divergence(self, other: Gaussian) -> float:
        """KL(self ‖ other)."""
        relative = np.linalg.solve(other.root, np.column_stack([self.mean - other.mean, self.root]))
        log_ratio = np.linalg.slogdet(relative[:, 1:]).logabsdet
        return float((np.sum(relative**2) - len(self.mean)) / 2 - log_ratio)


def add_precision(root: np.ndarray, extra: np.ndarray) -> np.ndarray:
    """The root of (G + P)⁻¹, given the root S of G⁻¹ and P = `extra`: S (I + SᵀPS)^(−1/2)."""
    return frozen(narrowed(root, whitened_precision(extra, root)).root)


def add_rows(root: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`add_precision` for P = FᵀF, with F = `rows`; O(np²) where there are few rows.

    With B = FS and RRᵀ = I + BBᵀ, the new root is S − SBᵀR⁻ᵀ(R + I)⁻¹B: the square-root Kalman
    update of Andrews (1968).
    """
    whitened = times_root(rows, root)
    if 2 * len(rows) > len(root):
        return frozen(narrowed(root, whitened.T @ whitened).root)
    lower = np.linalg.cholesky(add_diagonal(whitened @ whitened.T, 1.0))
    shifted = add_diagonal(lower.copy(), 1.0)
    core = invert_lower(lower).T @ invert_lower(shifted)
    change = (root @ whitened.T) @ (core @ whitened)
    return np.subtract(root, change, out=change)
