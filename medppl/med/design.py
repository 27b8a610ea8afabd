"""Labelled rows seen through a Gaussian prior: the linear algebra of MED's solver."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from medppl.algebra.linalg import times_root, weighted_gram


@dataclass(frozen=True, eq=False)
class Design:
    """Rows X and a prior root S. The whitened rows A = XS are formed only where they are few.

    Sparse rows must come whitened, with a sparse identity for S.
    """

    X: np.ndarray
    root: np.ndarray

    def __len__(self) -> int:
        return self.X.shape[0]

    @property
    def rank(self) -> int:
        return self.X.shape[1]

    @property
    def is_sparse(self) -> bool:
        return sparse.issparse(self.X)

    @property
    def is_wide(self) -> bool:
        """Whether working among the rows is cheaper than working among the columns."""
        return len(self) <= 2 * self.rank and not self.is_sparse

    @cached_property
    def gram(self) -> np.ndarray:
        """AAᵀ, the prior covariance of the rows' scores."""
        whitened = times_root(self.X, self.root)
        return whitened @ whitened.T

    def scores(self, w: np.ndarray) -> np.ndarray:
        """Aw."""
        return self.X @ (self.root @ w)

    def transposed(self, values: np.ndarray) -> np.ndarray:
        """Aᵀv, for one value in each row."""
        return self.root.T @ (self.X.T @ values)

    def hessian(self, curvature: np.ndarray) -> np.ndarray:
        """Aᵀ diag(curvature) A."""
        half = times_root(weighted_gram(self.X, curvature), self.root)
        return times_root(half.T, self.root)
