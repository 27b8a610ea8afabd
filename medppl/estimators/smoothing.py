"""`beta="auto"`: which graph to smooth along, and how hard, judged by held-out error."""

from functools import cached_property

import numpy as np
from scipy import sparse

from medppl.algebra.linalg import add_diagonal
from medppl.features.basis import Basis
from medppl.features.graph import knn_laplacian
from medppl.features.kernels import Kernel, Rows, dot, stack

GRAPH_ROWS = 2_000
JUDGED_LABELS = 300
COMPONENTS = 5
GRAPHS = ("L", "L²", "L² of the leading components")
STRENGTHS = (0.3, 3.0, 30.0, 300.0)  # β times the prior variance of the score
# One batch shows little of what smoothing gains over a stream, so a near tie goes to smoothing.
BENEFIT_OF_DOUBT = 1.02
LEAST_MARGIN = 3.0
ROWS_PER_COLUMN = 3
N_CANDIDATES = 1 + len(GRAPHS) * len(STRENGTHS)  # the first is no smoothing
SETTLED_LABELS = 30


def best_candidate(errors: np.ndarray, n_earlier_labels: int) -> int:
    """The candidate with the least error, counting up to double for any strength but the weakest.

    Smoothing cannot be undone, and what suits one batch's few labels blurs the many of a stream.
    """
    is_strong = np.append(False, np.tile(np.array(STRENGTHS) > STRENGTHS[0], len(GRAPHS)))
    return int(np.argmin(errors * (1 + is_strong * min(n_earlier_labels / SETTLED_LABELS, 1))))


class Candidates:
    """The ways of smoothing over rows X, the first few of which are labelled."""

    def __init__(self, X: Rows, kernel: Kernel, n_neighbors: int, max_rank: int) -> None:
        self.max_rank = max_rank
        self.X, self.kernel, self.n_neighbors = X, kernel, n_neighbors
        self.variance = kernel.diagonal(X).mean() or 1.0

    @cached_property
    def _graphs(self) -> list[sparse.csr_array]:
        plain = knn_laplacian(self.X, self.n_neighbors)
        graphs = [plain, plain @ plain]
        if self.X.shape[1] > COMPONENTS:
            # Among many noisy columns neighbours are nearly arbitrary, and clusters show only here.
            coarse = knn_laplacian(_leading_components(self.X), self.n_neighbors)
            graphs.append(coarse @ coarse)
        return graphs

    def penalty(self, candidate: int) -> tuple[sparse.csr_array, float]:
        """The Laplacian and β of a candidate other than the first."""
        graph, strength = divmod(candidate - 1, len(STRENGTHS))
        return self._graphs[graph], STRENGTHS[strength] / self.variance

    def errors(
        self, signs: np.ndarray, earlier: Rows, earlier_signs: np.ndarray, C: float
    ) -> np.ndarray:
        """Each candidate's squared held-out error, in a regression on this batch's ±1 `signs`.

        It sums the leave-one-out error and the error on `earlier` labelled rows, which shows
        whether smoothing carries over between batches. It works in the span of the first rows,
        where smoothing turns the kernel ΦΦᵀ into Φ (I + 2β ΦᵀLΦ)⁻¹ Φᵀ.
        """
        n, judged = self.X.shape[0], signs.shape[1]
        rows = stack([self.X, earlier])
        if self.kernel.kind == "linear" and rows.shape[1] < n and not sparse.issparse(rows):
            features = np.sqrt(self.kernel.variance) * rows
        else:
            empty = Basis(self.kernel, rows[:0], np.zeros((0, 0)))
            features = empty.grown(self.X[: self.max_rank], self.max_rank).features(rows)
        features -= features[:n].mean(axis=0)
        tested = np.vstack([features[:judged], features[n:]])
        targets, joined = tested[:judged].T, features[:n]

        noise = np.clip(1 / C, 1e-3, 1)
        contrasts = signs - signs.mean(axis=1, keepdims=True)

        def error(solved: np.ndarray, least_margin: float = LEAST_MARGIN) -> float:
            gram = tested @ solved + 1 + self.variance  # with an intercept as wide as the score
            # A regression survives any shrinkage, but a hinge whose scores cannot reach the margin
            # even with every α at C predicts the larger class everywhere.
            if C * np.sum(contrasts @ gram[:judged] * contrasts) < least_margin * np.sum(
                contrasts**2
            ):
                return 2.0 * (signs.size + earlier_signs.size)  # as bad as guessing
            # With a choice of noise levels, smoothing gets no credit for merely acting as a ridge.
            return min(held_out_error(gram, signs, earlier_signs, noise * f) for f in (1, 10))

        errors = np.full(N_CANDIDATES, np.inf)
        errors[0] = BENEFIT_OF_DOUBT * error(targets, least_margin=-np.inf)
        if self.kernel.kind == "linear" and ROWS_PER_COLUMN * rows.shape[1] > n:
            joined[:judged] = 0  # a penalty on so many weights fits its own rows, and not new ones
        for index, laplacian in enumerate(self._graphs):
            roughness = joined.T @ (laplacian @ joined)
            for candidate in range(1 + index * len(STRENGTHS), 1 + (index + 1) * len(STRENGTHS)):
                system = add_diagonal(2 * self.penalty(candidate)[1] * roughness, 1.0)
                errors[candidate] = error(np.linalg.solve(system, targets))
        return errors


def held_out_error(
    gram: np.ndarray, signs: np.ndarray, earlier_signs: np.ndarray, noise: float
) -> float:
    """Σ max(0, 1 − yf)² of a kernel regression: left out in turn, and on the earlier rows."""
    judged = signs.shape[1]
    inverse = np.linalg.inv(add_diagonal(gram[:judged].copy(), noise))
    weights = signs @ inverse
    shortfall = np.hstack(
        [signs * weights / inverse.diagonal(), 1 - earlier_signs * (weights @ gram[judged:].T)]
    )
    return float(np.sum(np.maximum(shortfall, 0) ** 2))


def _leading_components(X: Rows) -> np.ndarray:
    """The rows' scores on their leading principal axes, by subspace iteration."""
    scores = np.random.default_rng(0).normal(size=(X.shape[0], 3 * COMPONENTS))
    for _ in range(6):
        axes = np.linalg.qr(X.T @ (scores - scores.mean(axis=0))).Q
        scores = dot(X, axes.T)
    scores -= scores.mean(axis=0)
    return scores @ np.linalg.eigh(scores.T @ scores).eigenvectors[:, -COMPONENTS:]
