"""One batch of rows, and the smoothness step that an update begins with."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from medppl import checks
from medppl.algebra.gaussian import Gaussian, add_precision, add_rows
from medppl.algebra.linalg import add_diagonal, frozen, row_blocks, times_root


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows X, a mask of those that carry a label, and the Laplacian L of their graph, if any.

    The normalised Laplacian does not annihilate constants. With `centred`, smoothness is measured
    on the graph's rows less their mean, so that a constant in the score costs nothing. Where X
    holds a kernel's features, `rows` may keep what they were made from.
    """

    X: np.ndarray
    labelled: np.ndarray
    laplacian: sparse.csr_array | None = None
    centred: bool = False
    rows: np.ndarray | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "X", frozen(self.X))

    @cached_property
    def X_labelled(self) -> np.ndarray:
        """X_l."""
        n = np.count_nonzero(self.labelled)
        return self.X[:n] if self.labelled[:n].all() else frozen(self.X[self.labelled])

    def graph(self) -> tuple[np.ndarray, sparse.csr_array]:
        """X and L over the rows that have a neighbour; the others do not enter M."""
        assert self.laplacian is not None
        X = self.X
        laplacian = self.laplacian
        joined = np.flatnonzero(np.diff(laplacian.indptr))
        if len(joined) < len(X):
            X = X[joined]
            laplacian = laplacian[joined][:, joined]
        if self.centred and len(X):
            X = X - X.mean(axis=0)
        return X, laplacian

    @cached_property
    def roughness(self) -> np.ndarray:
        """M = XᵀLX, so that θᵀMθ measures how much the score varies between neighbours."""
        total = np.zeros((self.X.shape[1], self.X.shape[1]))
        if self.laplacian is not None:
            X, laplacian = self.graph()
            for block in row_blocks(len(X), min(len(total), 256)):
                total += X[block].T @ (laplacian[block] @ X)
        return frozen((total + total.T) / 2)

    def expected_roughness(self, thetas: list[Gaussian]) -> np.ndarray:
        """E[θᵀMθ] = μᵀMμ + tr(MG⁻¹) under each of these, which differ only in their means."""
        if self.laplacian is None:
            return np.zeros(len(thetas))
        X, laplacian = self.graph()
        root = thetas[0].root
        scores = X @ np.transpose([theta.mean for theta in thetas])
        of_means = np.sum(scores * (laplacian @ scores), axis=0)
        if len(X) > len(root):
            return of_means + np.vdot(root, times_root(self.roughness, root))
        whitened = times_root(X, root)
        return of_means + np.vdot(whitened, laplacian @ whitened)

    def smooth(self, priors: list[Gaussian], beta: float) -> list[Gaussian]:
        """Each prior times exp(−β θᵀMθ): N(m, G⁻¹) with G = G₀ + 2βM and m = G⁻¹G₀μ₀.

        The priors differ only in their means.
        """
        if beta == 0 or self.laplacian is None:
            return priors
        X, laplacian = self.graph()
        try:
            if 2 * len(X) <= X.shape[1]:
                root = add_rows(priors[0].root, np.sqrt(2 * beta) * (_factor(laplacian) @ X))
            else:
                root = add_precision(priors[0].root, 2 * beta * self.roughness)
        except np.linalg.LinAlgError:
            raise ValueError(
                "The precision G₀ + 2βM is too ill-conditioned. Standardise X or lower beta."
            ) from None
        # m = μ₀ − G⁻¹ 2βMμ₀, which needs no G₀.
        return [
            Gaussian(prior.mean, root).shifted(-2 * beta * (laplacian @ (X @ prior.mean)) @ X)
            for prior in priors
        ]


def _factor(laplacian: sparse.csr_array) -> np.ndarray:
    """R with RᵀR = L."""
    dense = laplacian.toarray()
    add_diagonal(dense, 1e-13 * np.abs(dense).max(initial=1e-280))  # L is singular
    try:
        return np.linalg.cholesky(dense).T
    except np.linalg.LinAlgError:  # as when L was rounded to single precision
        values, vectors = np.linalg.eigh(dense)
        return (vectors * np.sqrt(values.clip(0))).T


def checked_laplacian(laplacian: Any, X: np.ndarray) -> sparse.csr_array:
    """A copy of a user's Laplacian, refused unless it is symmetric and positive semidefinite."""
    n = len(X)
    if np.shape(laplacian) != (n, n):
        raise ValueError(
            f"laplacian must have shape ({n}, {n}), one row for each row of X, labelled or not; "
            f"got {np.shape(laplacian)}."
        )
    values = laplacian if sparse.issparse(laplacian) else checks.floats("laplacian", laplacian)
    matrix = sparse.csr_array(values, dtype=float, copy=True)
    checks.finite("laplacian", matrix)
    if matrix.nnz:
        checks.symmetric("laplacian", matrix)
        # Only its action on the columns of X enters the posterior.
        form = matrix.toarray() if n <= X.shape[1] else X.T @ (matrix @ X)
        scale = 1.0 if n <= X.shape[1] else np.einsum("ij,ij->j", X, X) + 1e-100
        try:
            np.linalg.cholesky(add_diagonal(form, 1e-6 * np.abs(matrix.data).max() * scale))
        except np.linalg.LinAlgError:
            raise ValueError(
                "laplacian must be positive semidefinite. Pass D − W or its normalised form, "
                "not the weights W."
            ) from None
    return matrix
