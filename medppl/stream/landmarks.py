"""Room in MED's kernel basis for a batch's rows."""

from dataclasses import replace

import numpy as np

from medppl import checks
from medppl.algebra.gaussian import Gaussian
from medppl.ep.beliefs import widened_root
from medppl.features.kernels import Rows
from medppl.features.map import FeatureMap, affordable_rank
from medppl.med.posterior import MEDPosterior

UNLABELLED_RANK = 256  # past this, unlabelled landmarks would only crowd out labelled ones


def make_room(
    features: FeatureMap,
    posteriors: tuple[MEDPosterior, ...],
    labelled: Rows,
    unlabelled: Rows,
    amplitude: float,
    max_rank: int,
) -> tuple[FeatureMap, tuple[MEDPosterior, ...]]:
    """The features with a batch's encoded rows in the basis, and the posteriors in those features.

    A full basis gives up its least useful quarter first: a batch with no coordinates of its own
    would overwrite the old ones. A new coordinate has the prior N(0, amplitude²).
    """
    if not features.basis:
        return features, posteriors
    n, rank = labelled.shape[0], features.rank
    budget = affordable_rank(n, max_rank)
    remedy = "Lower max_rank, or pass the rows to partial_fit in smaller batches."
    checks.fits("This batch's features", (n, max(budget, min(rank, max_rank))), remedy)
    means, root = np.array([each.mean for each in posteriors]), posteriors[0].gaussian.root
    if rank > max_rank or (rank == max_rank and n):
        basis, kept = features.basis.pruned(means.T, max_rank * 3 // 4)
        features, means, root = replace(features, basis=basis), means @ kept, kept.T @ root
        root = np.linalg.cholesky(root @ root.T)
    features = features.grown(labelled, budget).grown(unlabelled, min(budget, UNLABELLED_RANK))
    if added := features.rank - len(root):
        means = np.pad(means, ((0, 0), (0, added)))
        root = widened_root(np.pad(root, (0, 1)), np.full(added, amplitude))[:-1, :-1]
    root = np.ascontiguousarray(root)
    return features, tuple(
        MEDPosterior(Gaussian(mean, root), each.intercept, each.intercept_sd)
        for mean, each in zip(means, posteriors, strict=True)
    )
