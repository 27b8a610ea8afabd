"""A summary of one update's four factors, of bounded size, so that a stream can keep many."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from medppl.algebra.linalg import squared_norms
from medppl.med.posterior import MEDPosterior

MOST_ENTRIES = 20  # of θ
MOST_MARGINS = 100
PROBE_ROWS = 5


class Factors(NamedTuple):
    """θ, b, γ and λ before and after a batch, for each score.

    `theta` has axes (prior or posterior, mean or sd, score, entry), and `intercept` has (prior or
    posterior, score). The entries are θ's first, of `size` in all. A basis has no meaningful ones,
    so there they are φ(x)ᵀθ at `size` rows that stay fixed along the stream.

    `alpha` has axes (score, row), for the labelled rows at the positions `labelled`: all of them,
    or an even sample. `roughness` is E[θᵀMθ] for each score, or NaN without a graph.
    """

    batch: int
    size: int
    theta: np.ndarray
    intercept: np.ndarray
    intercept_sd: float
    n_labelled: int
    labelled: np.ndarray
    alpha: np.ndarray
    margin: str
    C: float
    beta: float
    nu: float
    roughness: np.ndarray

    @classmethod
    def of(
        cls,
        batch: int,
        posteriors: Sequence[MEDPosterior],
        probes: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Self:
        """From one update's posteriors, which share a covariance.

        `probes` are the fixed rows' features, and the variance of their scores outside the basis.
        """
        first = posteriors[0]
        priors = [each.previous for each in posteriors if each.previous]
        assert first.batch
        if probes is None:
            size = len(first.mean)
            probes = np.eye(min(size, MOST_ENTRIES), size), np.zeros(1)
        else:
            size = len(probes[0])
        features, missed = probes

        theta = np.empty((2, 2, len(posteriors), len(features)))
        for moments, stage in zip(theta, (priors, posteriors), strict=True):
            moments[0] = [features @ each.mean for each in stage]
            moments[1] = np.sqrt(squared_norms(features @ stage[0].gaussian.root) + missed)
        n_labelled = len(first.y)
        labelled = np.arange(0, n_labelled, 1 + max(n_labelled - 1, 0) // MOST_MARGINS)
        roughness = np.full(len(posteriors), np.nan)
        if first.batch.laplacian is not None:
            roughness = first.batch.expected_roughness([each.gaussian for each in posteriors])
        return cls(
            batch=batch,
            size=size,
            theta=theta,
            intercept=np.array([[each.intercept for each in x] for x in (priors, posteriors)]),
            intercept_sd=float(first.intercept_sd),
            n_labelled=n_labelled,
            labelled=labelled,
            alpha=np.array([each.alpha[labelled] for each in posteriors]),
            margin=first.margin,
            C=float(first.C),
            beta=float(first.beta),
            nu=float(first.nu),
            roughness=roughness,
        )


def factors_of(updates: Sequence[MEDPosterior]) -> list[Factors]:
    """The summaries of a stream in closed form. A kernel's probes are its first landmarks."""
    basis = updates[-1].basis
    rows = basis.landmarks[:PROBE_ROWS] if basis else None
    return [
        Factors.of(batch, [each], None if rows is None else each.features(rows))
        for batch, each in enumerate(updates, 1)
    ]
