"""The k-nearest-neighbour graph of a batch, and its Laplacian."""

from typing import Any

import numpy as np
from scipy import sparse

from medppl import checks
from medppl.algebra.linalg import row_blocks, squared_norms
from medppl.features.kernels import Rows, dot

EXACT_ROWS = 5_000
BLOCK_ROWS = 2_000
TREE_COLUMNS = 6


def knn_laplacian(
    X: Any,
    n_neighbors: int = 7,
    *,
    metric: str = "euclidean",
    bandwidth: float | None = None,
    normalized: bool = True,
) -> sparse.csr_array:
    """The Laplacian of the rows' k-nearest-neighbour graph, with heat weights.

    Rows i and j are joined, with weight W_ij = exp(−d_ij² / 2h²), if either is among the other's
    k nearest. With D the diagonal of degrees, L = D^(−1/2) (D − W) D^(−1/2). A row that has no
    weight left is isolated, and its row of L is zero.

    The search is exact up to 5,000 rows, and at any size for dense rows of up to 6 columns.
    Otherwise it looks within compact blocks of about 2,000 rows.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, p)
    n_neighbors : k. A batch of k rows or fewer is joined completely.
    metric : "euclidean", or "cosine" for the distance between rows scaled to length 1.
    bandwidth : h. By default the median length of the edges that have any.
    normalized : False gives D − W.
    """
    rows = sparse.csr_array(X, dtype=float) if sparse.issparse(X) else checks.floats("X", X)
    if rows.ndim != 2:
        raise ValueError(f"X must have shape (rows, columns); got {rows.shape}.")
    checks.finite("X", rows)
    n = rows.shape[0]
    k = min(checks.count("n_neighbors", n_neighbors), n - 1)
    checks.choice("metric", metric, ("euclidean", "cosine"))
    if bandwidth is not None:
        checks.number("bandwidth", bandwidth, above=0)
    if k < 1 or rows.shape[1] == 0:
        return sparse.csr_array((n, n))
    checks.fits("The graph", (n, k), "Lower n_neighbors.")

    if metric == "cosine":
        lengths = np.sqrt(squared_norms(rows))
        rows = sparse.diags_array(1 / np.where(lengths > 0, lengths, 1)) @ rows
    elif not sparse.issparse(rows):
        rows -= np.median(rows[:: 1 + n // 100], axis=0)  # an offset would cost digits
    neighbours, squared = _neighbours(rows, k)

    if bandwidth is None:
        bandwidth = np.sqrt(np.median(squared[squared > 0])) if squared.any() else 1.0
    heat = np.exp(-squared / (2 * bandwidth**2))
    heat[heat < 1e-100] = 0  # their inverse roots would overflow when multiplied
    weights = sparse.csr_array((heat.ravel(), neighbours.ravel(), k * np.arange(n + 1)), (n, n))
    weights = weights.maximum(weights.T)
    degree = weights.sum(axis=1)
    laplacian = sparse.csr_array(sparse.diags_array(degree) - weights)
    if normalized:
        scale = 1 / np.sqrt(np.where(degree > 0, degree, 1))
        laplacian.data *= np.repeat(scale, np.diff(laplacian.indptr)) * scale[laplacian.indices]
    return laplacian


def _neighbours(X: Rows, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's k nearest other rows, and the squared distances to them."""
    from sklearn.neighbors import NearestNeighbors  # slow to import, and only smoothing needs it

    n = X.shape[0]
    suits_tree = X.shape[1] <= TREE_COLUMNS and not sparse.issparse(X)
    search = NearestNeighbors(n_neighbors=k, algorithm="kd_tree" if suits_tree else "brute")
    is_exact = suits_tree or n <= EXACT_ROWS
    n_blocks = 1 if is_exact else max(1, round(n / max(BLOCK_ROWS, 4 * k)))
    neighbours = np.empty((n, k), dtype=np.intp)
    squared = np.empty((n, k))
    for members in _compact_blocks(X, np.arange(n), n_blocks):
        rows = X[members]
        # Equal distances differ in their last digits. In single precision, ties break the same way
        # whatever units the columns came in.
        rounded = (rows / (abs(rows).max() or 1)).astype(np.float32).astype(float)
        nearest = search.fit(rounded).kneighbors(return_distance=False)
        neighbours[members] = members[nearest]
        squared[members] = np.transpose([squared_norms(rows - rows[each]) for each in nearest.T])
    return neighbours, squared


def _compact_blocks(X: Rows, members: np.ndarray, n_blocks: int) -> list[np.ndarray]:
    """Equal blocks of nearby rows, by cutting again and again across the widest direction."""
    if n_blocks == 1:
        return [members]
    probe = X[members[:: 1 + len(members) // 128]]
    gram = dot(probe, probe)
    gram -= gram.mean(axis=0)
    gram -= gram.mean(axis=1, keepdims=True)
    widest = probe.T @ np.linalg.eigh(gram).eigenvectors[:, -1]
    position = [X[members[block]] @ widest for block in row_blocks(len(members), X.shape[1])]
    ordered = members[np.argsort(np.concatenate(position), kind="stable")]
    left = n_blocks // 2
    cut = len(members) * left // n_blocks
    first = _compact_blocks(X, ordered[:cut], left)
    return first + _compact_blocks(X, ordered[cut:], n_blocks - left)
