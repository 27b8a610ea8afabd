"""A kernel model as a linear one, in a basis that grows and shrinks with the stream."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from medppl import progress
from medppl.algebra.linalg import (
    add_diagonal,
    frozen,
    invert_lower,
    row_blocks,
    squared_norms,
    times_root,
)
from medppl.features.kernels import Kernel, Rows, stack

type Projection = Callable[[np.ndarray], np.ndarray]

# These are shares of k(x, x).
IN_SPAN = 1e-7
WELL_OUTSIDE = 1e-4
NUGGET = 1e-10  # keeps the basis well conditioned in any order of arrival


@dataclass(frozen=True, eq=False)
class Basis:
    """Nyström features φ(x) = k(x, Z) W, for landmarks Z and W = `whitener`, with Wᵀk(Z, Z)W = I.

    θ ~ N(0, I) then gives the score the prior covariance k wherever x is in the landmarks' span.
    Until the basis is pruned, φ(Z) is an incremental pivoted Cholesky factor of the kernel.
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

    def grown(self, X: Rows, room: int, tolerance: float = IN_SPAN) -> Basis:
        """The basis with up to `room` of the rows added, the worst represented first.

        A row is in the span once less than the share `tolerance` of its k(x, x) is missed. The old
        features stay as they were, and the new ones follow them.
        """
        if room <= 0 or X.shape[0] == 0:
            return self
        known = self.features(X)
        scale = self.kernel.diagonal(X)
        residual = add_diagonal(self.kernel(X, X), NUGGET * scale)
        if self.rank:
            residual -= known @ known.T
        pivots, lower = _pivoted_cholesky(residual, scale, room, tolerance)
        if len(pivots) == 0:
            return self
        corner = invert_lower(lower).T
        whitener = np.pad(self.whitener, (0, len(pivots)))
        whitener[: self.rank, self.rank :] = -self.whitener @ (known[pivots].T @ corner)
        whitener[self.rank :, self.rank :] = corner
        return Basis(self.kernel, stack([self.landmarks, X[pivots]]), whitener)

    def pruned(self, means: np.ndarray, rank: int) -> tuple[Basis, Projection]:
        """The best `rank` landmarks for the mean scores, and A → AQ, where θ_new = Qᵀθ.

        `means` has one column for each class. Landmark j has the weight W_j θ in the score, so Q's
        orthonormal columns span what is orthogonal to W's rows for the landmarks that go.
        """
        dropped = self._least_useful(means, self.rank - rank)
        kept = np.setdiff1d(np.arange(self.rank), dropped)
        project = _onto_complement(self.whitener[dropped])
        return Basis(self.kernel, self.landmarks[kept], project(self.whitener[kept])), project

    def _least_useful(self, means: np.ndarray, count: int) -> np.ndarray:
        """Backward elimination of `count` landmarks.

        With P = k(Z, Z)⁻¹ and a = Wμ, dropping landmark j moves the mean score there by a_j / P_jj.
        The least such move goes first, and P and a then take a rank-one downdate.
        """
        inverse = self.whitener @ self.whitener.T
        weights = self.whitener @ means
        diagonal = inverse.diagonal().copy()
        floor = 1 / self.kernel.diagonal(self.landmarks)  # no P_jj can be less
        downdates = np.empty((count, self.rank))
        kept = np.ones(self.rank, dtype=bool)
        for step in range(count):
            j = np.argmin(np.where(kept, squared_norms(weights) / diagonal**2, np.inf))
            column = inverse[j] - downdates[:step, j] @ downdates[:step]
            weights = weights - np.outer(column, weights[j] / diagonal[j])
            downdates[step] = column / np.sqrt(diagonal[j])
            diagonal = np.maximum(diagonal - downdates[step] ** 2, floor)
            kept[j] = False
        return np.flatnonzero(~kept)


def _onto_complement(rows: np.ndarray) -> Projection:
    """A → AQ, for orthonormal columns Q that span what is orthogonal to these d rows of length r.

    Let U be an orthonormal basis of the rows whose first d rows, U₁, are positive semidefinite, and
    E the identity's first d columns. With Y = U + E, the block reflector I − Y(I + U₁)⁻¹Yᵀ takes E
    to −U, so its other columns are Q. Applying it costs O(rd) a row, where Q itself costs O(r²).
    """
    d = len(rows)
    U = np.linalg.qr(rows.T).Q
    left, _, right = np.linalg.svd(U[:d])
    Y = U @ (left @ right).T
    add_diagonal(Y[:d], 1.0)
    tail = np.linalg.solve(Y[:d], Y[d:].T)
    return lambda A: A[:, d:] - (A @ Y) @ tail


def _pivoted_cholesky(
    residual: np.ndarray, scale: np.ndarray, room: int, tolerance: float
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
        j = int(np.argmax(np.where(left > tolerance * scale, left, 0).astype(np.float32)))
        if left[j] <= tolerance * scale[j]:
            break
        columns[step] = (residual[j] - columns[:step, j] @ columns[:step]) / np.sqrt(left[j])
        left -= columns[step] ** 2
        pivots.append(j)
    if np.any(left < -0.01 * np.abs(scale).max()):
        raise ValueError("The kernel must be positive semidefinite, and on these rows it is not.")
    return np.array(pivots, dtype=int), np.tril(columns[: len(pivots), pivots].T)
