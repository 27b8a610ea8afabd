"""Past the memory budget, a sample of the rows stands for them all, as in a survey.

Each kept row's weight grows by the inverse of its chance of being kept. A tilt exp(t_iᵀf_i) then
makes the sample's slope at the posterior equal that of all rows, so the posterior stays where it
was. If later batches move it, the weighted rows follow, as a frozen Gaussian could not.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsmr

from medppl.features.kernels import Rows
from medppl.settings.sample import fair_shares
from medppl.stream.memory import Kept


def thinned(
    kept: Kept, worth: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The places of about `count` rows and the factors on their weights, by priority sampling.

    Within a class, a row's chance is in proportion to its `worth`.
    """
    priority, factor = worth / (1 - rng.random(len(worth))), np.zeros(len(worth))
    for code, quota in enumerate(fair_shares(np.bincount(kept.codes[worth > 0]), count)):
        members = np.flatnonzero((kept.codes == code) & (worth > 0))
        members = members[np.argsort(-priority[members])]
        threshold = priority[members[quota]] if quota < len(members) else 0.0
        factor[members[:quota]] = np.maximum(threshold / worth[members[:quota]], 1)
    return np.flatnonzero(factor), factor[factor > 0]


def matching_tilt(features: Rows, curvature: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """t with Φᵀt = `slope`, placed on rows in proportion to their curvature."""
    root = np.sqrt(curvature)
    scaled = (sparse.diags_array(root) @ features).T
    columns = [lsmr(scaled, each, damp=1.0, maxiter=200)[0] for each in slope.T]
    return root[:, None] * np.column_stack(columns)
