"""The way in to EP: `independent_prior` picks a form of Gaussian, and `fit_ep` gives it labels."""

import numpy as np

from medppl.ep.base import Posterior, widened_root
from medppl.ep.by_class import ByClass
from medppl.ep.diagonal import Diagonal
from medppl.ep.fit import EPFit, Labels, Start
from medppl.ep.full import FullCovariance
from medppl.ep.grouped import Grouped
from medppl.ep.sweeps import TOLERANCE, cold_start, propagate
from medppl.features.kernels import Rows

__all__ = [
    "ByClass",
    "Diagonal",
    "FullCovariance",
    "Grouped",
    "Posterior",
    "fit_ep",
    "independent_prior",
    "widened_root",
]

JOINT_WEIGHTS = 1_000  # the most weights that get one full covariance, with more than two classes


def fit_ep[P: Posterior](
    prior: P,
    X: Rows,
    labels: Labels,
    start: Start | None = None,
    tolerance: float = TOLERANCE,
) -> tuple[P, EPFit]:
    """The posterior given the labels of rows X, and what else EP found."""
    solve = prior.solver(X, labels.likelihood)
    if start is None and X.shape[0] == 1 and labels.weights[0] == 1 and not np.any(labels.tilt):
        # One row's cavity is the prior, so one sweep is all of EP: assumed density filtering.
        start = Start.at(prior.scores(X), labels)
        tolerance = np.inf
    start = start or cold_start(solve, prior.scores(X), labels, X.shape[1])
    solution, fit = propagate(solve, X @ prior.mean.T, labels, start, tolerance)
    return solution.posterior(), fit


def independent_prior(
    mean: np.ndarray,
    sd: np.ndarray,
    labels: Labels,
    groups: np.ndarray | None = None,
    *,
    is_wide: bool = False,
    form: type[Posterior] | None = None,
) -> Posterior:
    """Weights N(mean, sd²) in the form that suits, unless a dense `form` is given.

    `mean` has a row for each score, or one for them all. `groups` holds the coordinates of a pooled
    block, a level to a row. `is_wide` says that the rows are wide and sparse. With neither, `sd`
    may be a matrix S, for the covariance SSᵀ within each score.
    """
    n_scores = labels.n_scores
    mean = np.broadcast_to(mean, (n_scores, len(sd))).astype(float)
    if groups is not None:
        return Grouped.independent(mean, sd, groups)
    if is_wide:
        return Diagonal(mean, np.tile(sd**2, (n_scores, 1)))
    root = np.diag(sd) if sd.ndim == 1 else sd
    if n_scores == 1:
        return FullCovariance(mean, root)
    suits_joint = mean.size <= JOINT_WEIGHTS and labels.likelihood.ties_scores
    if form is FullCovariance or (form is None and suits_joint):
        return FullCovariance(mean, np.kron(np.eye(n_scores), root))
    return ByClass(mean, root, (np.zeros((0, len(root))),) * n_scores)
