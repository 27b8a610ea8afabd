"""`beta="auto"`: which graph to smooth along, and how hard.

With θ ~ N(0, SSᵀ) and SᵀMS = U diag(λ) Uᵀ, the factor exp(−βθᵀMθ) and its normaliser turn the
scores' covariance into ΦSU diag(1 / (1 + 2βλ)) (ΦSU)ᵀ. So one eigendecomposition serves every β.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.algebra.linalg import times_root
from medppl.ep.sweeps import Sites
from medppl.features.graph import knn_laplacian
from medppl.features.kernels import Rows, dot
from medppl.settings.ascent import Slope, ascend
from medppl.settings.evidence import Evidence
from medppl.settings.sample import Sample

GRAPH_ROWS = 2_000
COMPONENTS = 5
# Hyperpriors of logs, as (median, sd): of 2β times the mean λ, and of the change in amplitude.
STRENGTH, AMPLITUDE = (10, 3), (1, 0.5)
LEAST_GAIN = 0.1
import os

ODDS_AGAINST = float(os.environ.get("ODDS", 3))  # the prior odds of no smoothing against each graph


class Smoothing(NamedTuple):
    """The graph's name and Laplacian L, β, and a factor on the prior sds that goes with them."""

    graph: str
    laplacian: sparse.csr_array
    beta: float
    gain: float = 1.0


def roughness(features: np.ndarray, laplacian: sparse.csr_array) -> np.ndarray:
    """M = ΦᵀLΦ, with Φ centred so that a constant in the score costs nothing."""
    centred = features - features.mean(axis=0)
    return centred.T @ (laplacian @ centred)


def choose_smoothing(
    sample: Sample,
    features: np.ndarray,
    graph_columns: Rows,
    graph_features: np.ndarray,
    root: np.ndarray,
    n_neighbors: int,
    *,
    rescale: bool,
    sites: Sites | None = None,
) -> Smoothing | None:
    """The smoothing of the highest evidence, or None.

    `features` are the sample's and `root` is S, both with the intercept last. With `rescale`, the
    prior may widen to make up for the variance that smoothing takes.
    """
    level = root[-1, -1] ** 2
    tested, joined = (
        times_root(each[:, :-1], root[:-1, :-1]) for each in (features, graph_features)
    )
    tested, joined = tested - joined.mean(axis=0), joined - joined.mean(axis=0)
    evidence = Evidence(sample, np.zeros(len(sample)), sites)
    best, height = None, _strength(evidence, tested, None, level, rescale)[2] + np.log(ODDS_AGAINST)
    plain = evidence.sites
    for name, laplacian in _graphs(graph_columns, n_neighbors):
        values, vectors = np.linalg.eigh(roughness(joined, laplacian))
        if values[-1] > 0:
            evidence.sites = plain
            beta, gain, found = _strength(
                evidence, tested @ vectors, values.clip(0), level, rescale
            )
            if os.environ.get("V"):
                print(
                    name,
                    round(found - height, 1),
                    round(2 * beta * gain**2 * values.mean(), 1),
                    round(gain, 1),
                    end=" | ",
                )
            if found > height:
                best, height = Smoothing(name, laplacian, beta, gain), found
    return best


def _strength(
    evidence: Evidence, rotated: np.ndarray, values: np.ndarray | None, level: float, rescale: bool
) -> tuple[float, float, float]:
    """β, the gain and their log posterior height, given ΦSU and λ; or with no graph for None."""
    lengths = np.einsum("ij,ij->j", rotated, rotated) + 1e-300
    median, sd = np.array([STRENGTH, AMPLITUDE], dtype=float).T
    sd *= [values is not None, rescale]
    values = np.zeros(len(lengths)) if values is None else values
    median[0] /= values.mean() or 1.0

    def variances(h: np.ndarray) -> tuple[np.ndarray, float]:
        kept = 1 / (1 + np.exp(h[0]) * values)
        return kept, np.exp(2 * h[1]) * (lengths.sum() / (lengths @ kept) if rescale else 1)

    def slope(h: np.ndarray) -> Slope:
        kept, scale = variances(h)
        scaled = rotated * np.sqrt(scale * kept)
        log_evidence, Q, freedom = evidence(scaled @ scaled.T + level)
        each = np.einsum("ij,ij->j", scaled, Q @ scaled)  # the slope in each direction's log sd
        made_up = rescale * (lengths * kept) @ (1 - kept) / (lengths @ kept)
        gradient = np.array([each @ (made_up - (1 - kept)) / 2, each.sum()])
        return Slope(log_evidence, gradient, freedom * np.array([1 / 40, 1 / 4]))

    h, height = ascend(slope, np.log(median), sd, LEAST_GAIN)
    scale = variances(h)[1]
    return float(np.exp(h[0]) / (2 * scale)), float(np.sqrt(scale)), height


def _graphs(X: Rows, n_neighbors: int) -> Iterator[tuple[str, sparse.csr_array]]:
    plain = knn_laplacian(X, n_neighbors)
    yield "L", plain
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
