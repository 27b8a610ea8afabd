"""A kernel model as a linear one, in a basis that grows and shrinks with the stream."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from medppl import progress
from medppl.algebra.linalg import (
    add_diagonal,
    frozen,
    inverse_root,
    invert_lower,
    row_blocks,
    squared_norms,
    times_root,
)
from medppl.features.kernels import Kernel, Rows, stack

# These are shares of k(x, x). The nugget keeps the basis well conditioned in any order of arrival.
IN_SPAN, WELL_OUTSIDE = 1e-7, 1e-4
NUGGET = 1e-10


@dataclass(frozen=True, eq=False)
class Basis:
    """Features φ(x) = k(x, Z) W, for landmarks Z and W = `whitener` with Wᵀ k(Z, Z) W = I.

    φ(Z) is an incremental pivoted Cholesky factor of the kernel, so θ ~ N(0, I) gives the score
    the prior covariance k wherever x is in the landmarks' span.
    """

    kernel: Kernel
    landmarks: Rows
    whitener: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "whitener", frozen(self.whitener))

    @classmethod
    def empty(cls, kernel: Kernel, like: Rows) -> Basis:
        """With no landmark yet, for rows of this kind."""
        return cls(kernel, like[:0], np.zeros((0, 0)))

    @property
    def rank(self) -> int:
        return len(self.whitener)

    def features(self, X: Rows) -> np.ndarray:
        """φ(x) for each row."""
        features = np.empty((X.shape[0], self.rank))
        for block in row_blocks(X.shape[0], 256):
            progress.tick("kernel features")
            features[block] = times_root(self.kernel(X[block], self.landmarks), self.whitener)
        return features

    def missed(self, X: Rows, features: np.ndarray) -> np.ndarray:
        """k(x, x) − |φ(x)|², the prior variance that the basis leaves out."""
        return np.maximum(self.kernel.diagonal(X) - squared_norms(features), 0)

    def grown(self, X: Rows, room: int) -> Basis:
        """The basis with up to `room` of the rows added, the worst represented first."""
        if room <= 0 or X.shape[0] == 0:
            return self
        known, scale = self.features(X), self.kernel.diagonal(X)
        residual = add_diagonal(self.kernel(X, X), NUGGET * scale)
        if self.rank:
            residual -= known @ known.T
        pivots, lower = _pivoted_cholesky(residual, scale, room)
        if len(pivots) == 0:
            return self
        corner = invert_lower(lower).T
        whitener = np.pad(self.whitener, (0, len(pivots)))
        whitener[: self.rank, self.rank :] = -self.whitener @ (known[pivots].T @ corner)
        whitener[self.rank :, self.rank :] = corner
        return Basis(self.kernel, stack([self.landmarks, X[pivots]]), whitener)

    def pruned(self, means: np.ndarray, rank: int) -> tuple[Basis, np.ndarray]:
        """The best `rank` landmarks for the mean scores, and the map Q with θ_new = Qᵀθ.

        `means` has one column for each class. With P = k(Z, Z)⁻¹ and a = Wμ, dropping landmark j
        moves the mean score there by a_j / P_jj. The least such move goes first, again and again.
        """
        inverse, weights = self.whitener @ self.whitener.T, self.whitener @ means
        diagonal, floor = inverse.diagonal().copy(), 1 / self.kernel.diagonal(self.landmarks)
        downdates, kept = np.empty((self.rank - rank, self.rank)), np.ones(self.rank, dtype=bool)
        for step in range(self.rank - rank):
            j = np.argmin(np.where(kept, squared_norms(weights) / diagonal**2, np.inf))
            column = inverse[j] - downdates[:step, j] @ downdates[:step]
            weights = weights - np.outer(column, weights[j] / diagonal[j])
            downdates[step] = column / np.sqrt(diagonal[j])
            diagonal, kept[j] = np.maximum(diagonal - downdates[step] ** 2, floor), False
        gram = self.kernel(self.landmarks, self.landmarks)
        gram = add_diagonal(gram, NUGGET * gram.diagonal())[:, kept]
        whitener = inverse_root(gram[kept])
        smaller = Basis(self.kernel, self.landmarks[np.flatnonzero(kept)], whitener)
        return smaller, self.whitener.T @ gram @ whitener


def _pivoted_cholesky(
    residual: np.ndarray, scale: np.ndarray, room: int
) -> tuple[np.ndarray, np.ndarray]:
    """Up to `room` pivots, until every row is in the span, and the Cholesky factor among them."""
    if len(residual) <= room:
        with suppress(np.linalg.LinAlgError):  # with many columns no pivoting is needed
            lower = np.linalg.cholesky(residual)
            if np.all(lower.diagonal() ** 2 > WELL_OUTSIDE * scale):
                return np.arange(len(lower)), lower
    left = residual.diagonal().copy()
    columns = np.empty((min(room, len(left)), len(left)))
    pivots: list[int] = []
    for step in range(len(columns)):
        # Single precision makes near ties exact, so that rounding cannot change the choice.
        j = int(np.argmax(np.where(left > IN_SPAN * scale, left, 0).astype(np.float32)))
        if left[j] <= IN_SPAN * scale[j]:
            break
        columns[step] = (residual[j] - columns[:step, j] @ columns[:step]) / np.sqrt(left[j])
        left -= columns[step] ** 2
        pivots.append(j)
    if np.any(left < -0.01 * np.abs(scale).max()):
        raise ValueError("The kernel must be positive semidefinite, and on these rows it is not.")
    return np.array(pivots, dtype=int), np.tril(columns[: len(pivots), pivots].T)
