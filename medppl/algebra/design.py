"""Labelled rows seen through a Gaussian prior: the linear algebra that both solvers share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from medppl.algebra.gaussian import add_precision, add_rows
from medppl.algebra.linalg import (
    add_diagonal,
    invert_lower,
    row_blocks,
    squared_norms,
    times_root,
    weighted_gram,
)


@dataclass(frozen=True, eq=False)
class Design:
    """Rows X and a prior root S. The whitened rows A = XS are formed only where they are few."""

    X: np.ndarray
    root: np.ndarray

    @property
    def is_wide(self) -> bool:
        """Whether working among the rows is cheaper than working among the columns."""
        return len(self.X) <= 2 * len(self.root)

    @cached_property
    def gram(self) -> np.ndarray:
        """AAᵀ, the prior covariance of the rows' scores."""
        whitened = times_root(self.X, self.root)
        return whitened @ whitened.T

    def scores(self, w: np.ndarray) -> np.ndarray:
        """Aw."""
        return self.X @ (self.root @ w)

    def pull(self, weights: np.ndarray) -> np.ndarray:
        """Aᵀ weights."""
        return (weights @ self.X) @ self.root

    def posterior_root(self, tau: np.ndarray) -> np.ndarray:
        """The root once each row's score has gained the precision τ_i."""
        if self.is_wide:
            return add_rows(self.root, self.X[tau > 0] * np.sqrt(tau[tau > 0, None]))
        return add_precision(self.root, weighted_gram(self.X, tau))

    def cavities(self, tau: np.ndarray, nu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each score's mean and variance given every site exp(ν_j f_j − ½τ_j f_j²) but its own.

        Scores are measured from their prior means.
        """
        if self.is_wide:
            # A site much weaker than the prior would leave too few digits in the variance.
            tau = np.maximum(tau, 1e-7 / (self.gram.diagonal() + 1e-100))
            inverse = invert_lower(np.linalg.cholesky(add_diagonal(self.gram.copy(), 1 / tau)))
            leave_out = 1 / squared_norms(inverse.T)
            pull = (inverse @ (nu / tau)) @ inverse
            return nu / tau - pull * leave_out, np.maximum(leave_out - 1 / tau, 1e-15 * leave_out)
        root = self.posterior_root(tau)
        mean = self.X @ (root @ ((nu @ self.X) @ root))
        blocks = (self.X[block] for block in row_blocks(len(self.X), min(len(root), 256)))
        variance = np.concatenate([squared_norms(times_root(each, root)) for each in blocks])
        variance /= np.maximum(1 - tau * variance, 1e-12)
        return mean - variance * (nu - tau * mean), variance


def with_ones(X: np.ndarray) -> np.ndarray:
    """[X 1], the rows for the coefficients (θ, b)."""
    return np.column_stack([X, np.ones(len(X))])
