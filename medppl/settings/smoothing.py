"""`beta="auto"`: which graph to smooth along, and how hard.

The factor exp(−β fᵀLf), with its normaliser, turns the scores' prior covariance K into
K(I + 2βLK)⁻¹. So each candidate is one more kernel, whose evidence needs no basis. The judged rows
stay out of the graph meanwhile: smoothing can suit its own rows and ruin all others.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from medppl.algebra.linalg import add_diagonal, inverse_root
from medppl.features.graph import knn_laplacian
from medppl.features.kernels import Rows, dot
from medppl.settings.evidence import Evidence

GRAPH_ROWS = 2_000
COMPONENTS = 5
GRAPHS = "L²", "L² of the leading components"
# 2β times the prior's roughness per row. The evidence often dips between no smoothing and much,
# so these two are tried, and the weaker only on the better graph.
STRENGTHS = 1e4, 30.0
AMPLITUDE_SD = 0.75  # of the log of the change in the scores' prior sd
# The prior odds of no smoothing against each graph. The second throws most of the rows' detail
# away, and needs strong evidence.
ODDS_AGAINST = dict(zip(GRAPHS, (2.0, 40.0), strict=True))


class Smoothing(NamedTuple):
    """The graph's name, β, and a factor on the prior sds that goes with them."""

    graph: str
    beta: float
    gain: float = 1.0


@dataclass(frozen=True, eq=False)
class Scores:
    """The judged rows' prior covariance, as `left` (I + 2βM)⁻¹ `right` and what the graph leaves.

    M is L times `joined` for a kernel, and `joined`ᵀ L `joined` for a linear model. Scores are
    measured from their mean over the graph's rows, so that a constant costs nothing.
    """

    plain: np.ndarray
    left: np.ndarray
    right: np.ndarray
    joined: np.ndarray
    is_linear: bool

    @classmethod
    def of_features(cls, judged: np.ndarray, joined: np.ndarray) -> Self:
        """From the features of both sets of rows, for weights with the prior N(0, I)."""
        judged = judged - joined.mean(axis=0)
        return cls(judged @ judged.T, judged, judged.T, joined, True)

    @classmethod
    def of_gram(cls, gram: np.ndarray, n: int) -> Self:
        """From the covariance of the n judged rows and then the graph's."""
        gram = gram - gram[n:].mean(axis=0)
        gram -= gram[:, n:].mean(axis=1, keepdims=True)
        root = inverse_root(
            add_diagonal(gram[n:, n:].copy(), 1e-8 * gram.diagonal().max() + 1e-100)
        )
        return cls(gram[:n, :n], gram[:n, n:], root @ (root.T @ gram[n:, :n]), gram[n:, n:], False)

    def bent(self, laplacian: sparse.csr_array) -> np.ndarray:
        """M."""
        if self.is_linear:
            return roughness(self.joined, laplacian)
        product = laplacian @ self.joined
        return product - product.mean(axis=0)

    def smoothed(self, M: np.ndarray, two_beta: float, degree: float) -> np.ndarray:
        """The covariance after smoothing. `degree` is L's diagonal, which damps a lone bump."""
        gram = self.left @ np.linalg.solve(add_diagonal(two_beta * M, 1.0), self.right)
        own = (self.plain.diagonal() - np.einsum("ij,ji->i", self.left, self.right)).clip(0)
        return add_diagonal((gram + gram.T) / 2, own / (1 + two_beta * degree * own))


def roughness(features: np.ndarray, laplacian: sparse.csr_array) -> np.ndarray:
    """M = ΦᵀLΦ, with Φ centred so that a constant in the score costs nothing."""
    centred = features - features.mean(axis=0)
    return centred.T @ (laplacian @ centred)


def laplacian_of(graph: str, X: Rows, n_neighbors: int) -> sparse.csr_array:
    """The published, normalised "L"; or one of GRAPHS, under which a flat cluster costs nothing."""
    # Among many noisy columns neighbours are nearly arbitrary, and clusters show only in a few.
    plain = knn_laplacian(
        _leading_components(X) if graph == GRAPHS[1] else X, n_neighbors, normalized=graph == "L"
    )
    return plain if graph == "L" else plain @ plain


def choose_smoothing(
    evidence: Evidence,
    plain: np.ndarray,
    scores: Scores,
    X: Rows,
    n_neighbors: int,
    level: float,
    rescale: bool,
) -> Smoothing | None:
    """The smoothing of the highest evidence along a graph of the rows X, or None.

    `plain` is the judged rows' covariance without it, and `level` the intercept's prior variance.
    With `rescale`, the prior may widen to make up for
    the variance that smoothing takes; without, only gentler smoothing can be of use.
    """
    spread, graphs = AMPLITUDE_SD * rescale, {}
    for name in GRAPHS[: 1 + (X.shape[1] > COMPONENTS)]:
        laplacian = laplacian_of(name, X, n_neighbors)
        if (M := scores.bent(laplacian)).trace() > 1e-9 * scores.plain.trace() > 0:
            graphs[name] = M, laplacian.diagonal().mean()
    if not graphs:
        return None
    bar = evidence.of_amplitude(plain, level, 1.0, spread)[1]

    def tried(name: str, strength: float) -> tuple[float, Smoothing]:
        M, degree = graphs[name]
        two_beta = strength / (1 if rescale else STRENGTHS[0] / 10) * X.shape[0] / M.trace()
        gram = scores.smoothed(M, two_beta, degree)
        start = np.sqrt(scores.plain.trace() / gram.trace()) if rescale else 1.0
        gain, height = evidence.of_amplitude(gram, level, start, spread)
        height -= np.log(ODDS_AGAINST[name])
        return height, Smoothing(name, float(two_beta / (2 * gain**2)), gain)

    strong = max(tried(name, STRENGTHS[0]) for name in graphs)
    height, best = max(strong, tried(strong[1].graph, STRENGTHS[1]))
    return best if height > bar else None


def _leading_components(X: Rows) -> np.ndarray:
    """The rows' scores on their leading principal axes, by subspace iteration."""
    scores = np.random.default_rng(0).normal(size=(X.shape[0], 3 * COMPONENTS))
    for _ in range(6):
        axes = np.linalg.qr(X.T @ (scores - scores.mean(axis=0))).Q
        scores = dot(X, axes.T)
    scores -= scores.mean(axis=0)
    return scores @ np.linalg.eigh(scores.T @ scores).eigenvectors[:, -COMPONENTS:]
