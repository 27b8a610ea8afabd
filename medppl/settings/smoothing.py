"""`beta="auto"`: which graph to smooth along, and how hard.

The factor exp(−β fᵀLf), with its normaliser, turns the scores' prior covariance K into
K(I + 2βLK)⁻¹. So each candidate is one more kernel, whose evidence needs no basis. The judged rows
stay out of the graph meanwhile: smoothing can suit its own rows and ruin all others.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from medppl.algebra.linalg import (
    add_diagonal,
    inverse_root,
    invert_lower,
    squared_norms,
    times_root,
)
from medppl.features.graph import knn_laplacian
from medppl.features.kernels import Rows, dot
from medppl.settings.evidence import Evidence

GRAPH_ROWS = 2_000
COMPONENTS = 5
GRAPHS = "L²", "L² of the leading components"
# 2β times the prior's roughness per row. The evidence often dips between no smoothing and much,
# so these two are tried, and the weaker only on the better graph.
STRENGTHS = 1e4, 30.0
UNSCALED = 1e-3  # the share of those strengths for a prior that may not widen
AMPLITUDE_SD = 0.75  # of the log of the change in the scores' prior sd
# The prior odds of no smoothing against each graph. The second throws most of the rows' detail
# away, and needs strong evidence.
ODDS_AGAINST = dict(zip(GRAPHS, (2.0, 40.0), strict=True))


class Smoothing(NamedTuple):
    """The graph's name, β, and a factor on the prior sds that goes with them."""

    graph: str
    beta: float
    gain: float = 1.0


class Scores(NamedTuple):
    """Features of the judged rows and of the graph's, for weights with the prior N(0, I).

    They are measured from their mean over the graph's rows, so that a constant costs nothing. `own`
    is the variance that each judged row has besides.
    """

    judged: np.ndarray
    joined: np.ndarray
    own: np.ndarray

    @classmethod
    def of_features(cls, judged: np.ndarray, joined: np.ndarray) -> Self:
        centre = joined.mean(axis=0)
        return cls(judged - centre, joined - centre, np.zeros(len(judged)))

    @classmethod
    def of_gram(cls, gram: np.ndarray, n: int) -> Self:
        """From the covariance of the n judged rows and then the graph's, which are the basis."""
        # Centring first keeps out of the basis a score that is constant on the graph's rows. It
        # would escape smoothing and may suit the judged rows, but not once they join the graph.
        gram = gram - gram[n:].mean(axis=0)
        gram -= gram[:, n:].mean(axis=1, keepdims=True)
        nugget = 1e-8 * gram.diagonal().max() + 1e-100
        joined = np.linalg.cholesky(add_diagonal(gram[n:, n:].copy(), nugget))
        judged = times_root(gram[:n, n:], invert_lower(joined.copy()).T)
        return cls(judged, joined, (gram.diagonal()[:n] - squared_norms(judged)).clip(0))

    def smoothed(self, M: np.ndarray, two_beta: float, degree: float) -> np.ndarray:
        """The judged rows' covariance, for the roughness M.

        A row's `own` part is a bump at that row alone. Once the row joins the graph, the bump's
        roughness is its square times L's diagonal, for which `degree` stands.
        """
        judged = times_root(self.judged, inverse_root(add_diagonal(two_beta * M, 1.0)))
        return add_diagonal(judged @ judged.T, self.own / (1 + two_beta * degree * self.own))


def roughness(features: np.ndarray, laplacian: sparse.csr_array) -> np.ndarray:
    """M = ΦᵀLΦ, with Φ centred so that a constant in the score costs nothing."""
    centred = features - features.mean(axis=0)
    return centred.T @ (laplacian @ centred)


def laplacian_of(graph: str, X: Rows, n_neighbors: int) -> sparse.csr_array:
    """The published, normalised "L"; or one of GRAPHS, under which a flat cluster costs nothing."""
    if graph == "L":
        return knn_laplacian(X, n_neighbors)
    root = _root_of(graph, X, n_neighbors)
    return root @ root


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
    With `rescale`, the prior may widen to make up for the variance that smoothing takes; without,
    only gentler smoothing can be of use.
    """
    log_sd = AMPLITUDE_SD * rescale
    total = np.sum(squared_norms(scores.judged) + scores.own)
    graphs = {}
    for name in GRAPHS[: 1 + (X.shape[1] > COMPONENTS)]:
        root = _root_of(name, X, n_neighbors)
        steps = root @ scores.joined
        M = steps.T @ steps
        if M.trace() > 1e-9 * total > 0:
            graphs[name] = M, squared_norms(root).mean()
    if not graphs:
        return None

    # Centred as the smoothed scores are, or its constant would count.
    plain = plain - plain.mean(axis=0)
    plain -= plain.mean(axis=1, keepdims=True)
    bar = evidence.of_amplitude(plain, level, 1.0, log_sd)[1]

    def tried(name: str, strength: float) -> tuple[float, Smoothing]:
        M, degree = graphs[name]
        two_beta = strength * (1 if rescale else UNSCALED) * X.shape[0] / M.trace()
        gram = scores.smoothed(M, two_beta, degree)
        start = np.sqrt(total / gram.trace()) if rescale else 1.0
        gain, height = evidence.of_amplitude(gram, level, start, log_sd)
        height -= np.log(ODDS_AGAINST[name])
        return height, Smoothing(name, float(two_beta / (2 * gain**2)), gain)

    strong = max(tried(name, STRENGTHS[0]) for name in graphs)
    height, best = max(strong, tried(strong[1].graph, STRENGTHS[1]))
    return best if height > bar + evidence.resolution else None


def _root_of(graph: str, X: Rows, n_neighbors: int) -> sparse.csr_array:
    """The Laplacian whose square is that one of GRAPHS."""
    # Among many noisy columns neighbours are nearly arbitrary, and clusters show only in a few.
    rows = _leading_components(X) if graph == GRAPHS[1] else X
    return knn_laplacian(rows, n_neighbors, normalized=False)


def _leading_components(X: Rows) -> np.ndarray:
    """The rows' scores on their leading principal axes, by subspace iteration."""
    scores = np.random.default_rng(0).normal(size=(X.shape[0], 3 * COMPONENTS))
    for _ in range(6):
        axes = np.linalg.qr(X.T @ (scores - scores.mean(axis=0))).Q
        scores = dot(X, axes.T)
    scores -= scores.mean(axis=0)
    return scores @ np.linalg.eigh(scores.T @ scores).eigenvectors[:, -COMPONENTS:]
