"""`beta="auto"`: which graph to smooth along, and how hard.

The factor exp(−β fᵀLf), with its normaliser, turns the scores' prior covariance K into
(I + 2βKL)⁻¹K. So each candidate is one more kernel, whose evidence needs no basis.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.algebra.linalg import add_diagonal
from medppl.features.graph import knn_laplacian
from medppl.features.kernels import Rows, dot
from medppl.settings.evidence import Evidence

GRAPH_ROWS = 2_000
COMPONENTS = 5
# 2β times the prior's roughness per row. The evidence often dips between no smoothing and much,
# so these two are tried, and the weaker only on the better graph.
STRENGTHS = 1e4, 30.0
AMPLITUDE_SD = 0.75  # of the log of the change in the scores' prior sd
ODDS_AGAINST = 3.0  # the prior odds of no smoothing against each of three candidates: even in all
OWN_ROWS = 0.02  # nats a label that smoothing must gain, since it suits new rows less than its own


class Smoothing(NamedTuple):
    """The graph's name and Laplacian L, β, and a factor on the prior sds that goes with them."""

    graph: str
    laplacian: sparse.csr_array
    beta: float
    gain: float = 1.0


@dataclass(frozen=True, eq=False)
class Scores:
    """The prior of the graph's rows' scores: their covariance K, or with `is_root` a root of it.

    The first `n_judged` rows have the labels to judge by.
    """

    values: np.ndarray
    is_root: bool
    n_judged: int

    def smoothed(self, laplacian: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(A, M, B), such that the judged rows' covariance is A (I + 2βM)⁻¹ B."""
        judged = self._centred[: self.n_judged]
        if self.is_root:
            return judged, roughness(self._centred, laplacian), judged.T
        bent = laplacian @ self._centred
        return judged, bent - bent.mean(axis=0), np.eye(len(bent), self.n_judged)

    @cached_property
    def _centred(self) -> np.ndarray:
        centred = self.values - self.values.mean(axis=0)
        return centred if self.is_root else centred - centred.mean(axis=1, keepdims=True)


def roughness(features: np.ndarray, laplacian: sparse.csr_array) -> np.ndarray:
    """M = ΦᵀLΦ, with Φ centred so that a constant in the score costs nothing."""
    centred = features - features.mean(axis=0)
    return centred.T @ (laplacian @ centred)


def choose_smoothing(
    evidence: Evidence, scores: Scores, columns: Rows, n_neighbors: int, level: float, rescale: bool
) -> Smoothing | None:
    """The smoothing of the highest evidence over the graph's rows `columns`, or None.

    `level` is the intercept's prior variance. With `rescale`, the prior may widen to make up for
    the variance that smoothing takes; without, only gentler smoothing can be of use.
    """
    graphs = [(name, L, scores.smoothed(L)) for name, L in _graphs(columns, n_neighbors)]
    plain = graphs[0][2][0] @ graphs[0][2][2]
    spread = AMPLITUDE_SD * rescale
    bar = evidence.of_amplitude(plain, level, 1.0, spread)[1] + max(np.log(ODDS_AGAINST), OWN_ROWS * scores.n_judged)

    def tried(graph: int, strength: float) -> tuple[float, int, Smoothing]:
        name, laplacian, (A, M, B) = graphs[graph]
        b = (
            strength
            / (1 if rescale else STRENGTHS[0] / 10)
            * len(scores.values)
            / (M.trace() + 1e-100)
        )
        gram = A @ np.linalg.solve(add_diagonal(b * M, 1.0), B)
        start = np.sqrt(plain.trace() / gram.trace()) if rescale else 1.0
        gain, height = evidence.of_amplitude((gram + gram.T) / 2, level, start, spread)
        return height, graph, Smoothing(name, laplacian, float(b / (2 * gain**2)), gain)

    usable = [
        j for j, (*_, parts) in enumerate(graphs) if parts[1].trace() > 1e-9 * plain.trace() > 0
    ]
    if not usable:
        return None
    strong = max(tried(j, STRENGTHS[0]) for j in usable)
    height, _, best = max(strong, tried(strong[1], STRENGTHS[1]), key=lambda each: each[0])
    return best if height > bar else None


def _graphs(X: Rows, n_neighbors: int) -> Iterator[tuple[str, sparse.csr_array]]:
    plain = knn_laplacian(X, n_neighbors)
    yield "L²", plain @ plain
    if X.shape[1] > COMPONENTS:
        # Among many noisy columns neighbours are nearly arbitrary, and clusters show only here.
        coarse = knn_laplacian(_leading_components(X), n_neighbors)
        yield "L² of the leading components", coarse @ coarse


def _leading_components(X: Rows) -> np.ndarray:
    """The rows' scores on their leading principal axes, by subspace iteration."""
    scores = np.random.default_rng(0).normal(size=(X.shape[0], 3 * COMPONENTS))
    for _ in range(6):
        axes = np.linalg.qr(X.T @ (scores - scores.mean(axis=0))).Q
        scores = dot(X, axes.T)
    scores -= scores.mean(axis=0)
    return scores @ np.linalg.eigh(scores.T @ scores).eigenvectors[:, -COMPONENTS:]
