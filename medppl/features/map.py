"""One map from rows to the features φ(x) that the weights act on."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from medppl.algebra.linalg import row_blocks
from medppl.algebra.wide import with_ones
from medppl.features.basis import Basis
from medppl.features.kernels import Rows, dense
from medppl.terms.model import Terms

MAX_FEATURE_ENTRIES = 2**27


def affordable_rank(n_rows: int, max_rank: int) -> int:
    """How far a basis may grow, if the features of this many rows are to be held at once."""
    return min(max_rank, max(MAX_FEATURE_ENTRIES // max(n_rows, 1), 100))


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """φ(x): the encoded columns or a kernel's basis over them, and last a 1 for the intercept.

    With a basis, the coordinates in `explicit` come before it, with weights of their own.
    `scales` are those of the terms' priors, which a level or gap that was not met before takes too.
    """

    terms: Terms
    scales: np.ndarray
    basis: Basis | None = None
    explicit: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=int))

    @property
    def rank(self) -> int:
        """The number of features, apart from the 1."""
        return len(self.explicit) + self.basis.rank if self.basis else len(self.terms)

    @property
    def is_sparse(self) -> bool:
        return self.terms.is_sparse and not self.basis

    @property
    def groups(self) -> np.ndarray | None:
        """The coordinates of the pooled block that is eliminated, if one is."""
        return self.terms.groups if self.terms.is_grouped else None

    def __call__(self, X: Rows) -> Rows:
        return self.of_encoded(self.terms(X))

    def of_encoded(self, columns: Rows, ones: np.ndarray | None = None) -> Rows:
        """φ of rows that have been through `terms`. `ones` replaces the last column."""
        ones = np.ones((columns.shape[0], 1)) if ones is None else ones
        if self.basis:
            return np.hstack([self._explicit(columns), self.basis.features(columns), ones])
        if sparse.issparse(columns):
            return with_ones(columns, ones)
        return np.concatenate([columns, ones], axis=1)

    def times(self, X: Rows, weights: np.ndarray) -> np.ndarray:
        """φ(X) Wᵀ, without forming φ."""
        if not self.basis and self.terms.is_plain:  # the usual case needs no copy of X
            slopes = weights[:, :-1] * self.terms.numbers.unit
            scores = X @ slopes.T
            scores += weights[:, -1] + weights[:, :-1] @ self.terms.origin
            if not np.isnan(scores.sum()):
                return scores
        return self.encoded_times((self.terms(X[block]) for block in self.blocks(X)), weights)

    def encoded_times(self, blocks: Iterable[Rows], weights: np.ndarray) -> np.ndarray:
        """`times`, for blocks of rows that have been through `terms`."""
        slopes = weights[:, :-1].T
        basis = self.basis
        if not basis:
            return np.concatenate([each @ slopes for each in blocks]) + weights[:, -1]
        own, curved = np.split(slopes, [len(self.explicit)])
        curved = basis.whitener @ curved
        parts = [
            self._explicit(each) @ own + basis.kernel.times(each, basis.landmarks, curved)
            for each in blocks
        ]
        return np.concatenate(parts) + weights[:, -1]

    def outside_basis(self, columns: Rows, features: Rows) -> np.ndarray:
        """k(x, x) − |φ(x)|² of encoded rows: the kernel's variance that no weight stands for."""
        if not self.basis:
            return np.zeros(columns.shape[0])
        return self.basis.missed(columns, features[:, len(self.explicit) : -1])

    def unseen(self, X: Rows) -> sparse.csr_array:
        """U, such that the rows' new levels and first gaps add Uz to a score, with z ~ N(0, I).

        Rows of one new level share its column of U.
        """
        parts = [sparse.csr_array((X.shape[0], 0))]
        for (rows, keys, loadings), sd in self.terms.unseen(X, self.scales):
            levels, columns = np.unique(keys, return_inverse=True)
            shape = (X.shape[0], len(levels))
            parts.append(sparse.csr_array((sd * loadings, (rows, columns)), shape))
        return sparse.hstack(parts, format="csr")

    def unseen_variance(self, X: Rows, scales: np.ndarray) -> np.ndarray:
        """The diagonal of UUᵀ, for the U of `unseen`, at these scales."""
        variance = np.zeros(X.shape[0])
        for (rows, _, loadings), sd in self.terms.unseen(X, scales):
            variance[rows] += (sd * loadings) ** 2
        return variance

    def grown(self, columns: Rows, max_rank: int) -> FeatureMap:
        """With encoded rows added to the basis, as far as there is room."""
        if not self.basis:
            return self
        # Pivoting among all rows would favour outliers, so the first that fit go first.
        basis = self.basis
        room = max(max_rank - basis.rank, 0)
        for rows in (columns[:room], columns[room : room + max(max_rank, 500)]):
            basis = basis.grown(rows, max_rank - basis.rank)
        return replace(self, basis=basis)

    def blocks(self, X: Rows) -> list[slice]:
        """Slices of the rows whose features are small enough to hold at once."""
        return list(row_blocks(X.shape[0], 16 if self.is_sparse else min(8 * self.rank, 512)))

    def _explicit(self, columns: Rows) -> np.ndarray:
        if len(self.explicit) == 0:
            return np.zeros((columns.shape[0], 0))
        return dense(columns[:, self.explicit])
