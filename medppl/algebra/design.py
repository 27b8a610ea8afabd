"""Labelled rows seen through a Gaussian prior: the linear algebra of MED's solver."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from medppl.algebra.linalg import (
    times_root,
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
