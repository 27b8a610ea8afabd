"""Past the memory budget, a sample of the rows stands for them all, as in a survey.

Each kept row's weight grows by the inverse of its chance of being kept. A tilt exp(t_iᵀf_i) then
makes the sample's slope at the posterior equal that of all rows, so the posterior stays where it
was. If later batches move it, the weighted rows follow, as a frozen Gaussian could not.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsmr

from medppl.ep.fit import EPFit
from medppl.features.map import FeatureMap
from medppl.settings.sample import fair_shares
from medppl.stream.forgetting import Learner
from medppl.stream.inputs import Inputs
from medppl.stream.labels import KeptLabels
from medppl.stream.memory import LabelledRows


def still_kept(
    inputs: Inputs,
    features: FeatureMap,
    learners: Sequence[Learner],
    labels: KeptLabels,
    fit: EPFit | None,
) -> LabelledRows:
    """The rows that any learner holds, after a fresh fit; thinned to half the budget past it."""
    kept = inputs.memory.kept
    options = inputs.options
    retained = np.max([each.retention(kept, inputs.memory) for each in learners], axis=0)
    if fit:
        optimism = labels.by_kept_row(fit.scores.mean - fit.cavity.mean, kept.optimism)
        kept = kept._replace(optimism=optimism)
    if kept.n_bytes <= options.budget:
        is_alive = (retained > 0) | (kept.weights == 0)
        return kept if is_alive.all() else kept.taken(np.flatnonzero(is_alive))

    rng = np.random.default_rng([options.seed, inputs.memory.n_rows, 1])
    count = int(len(kept.codes) * options.budget / (2 * kept.n_bytes))
    places, factors = _priority_sample(kept.codes, kept.weights * retained, count, rng)
    sample = kept.taken(places)
    tilt = np.zeros(sample.tilt.shape)
    if fit and options.forgetting == 0:  # a tilt would not fade as its rows do
        tilt = _tilt(inputs, features, labels, fit, places, factors)
    return sample._replace(
        weights=sample.weights * factors, stands_for=sample.stands_for * factors, tilt=tilt
    )


def _tilt(
    inputs: Inputs,
    features: FeatureMap,
    labels: KeptLabels,
    fit: EPFit,
    places: np.ndarray,
    factors: np.ndarray,
) -> np.ndarray:
    """The least t for which Φᵀt is the gradient that the sample lacks.

    Each row takes a share in proportion to its precision, as in the calibration of a survey's
    weights (Deville and Särndal, 1992).
    """
    kept = inputs.memory.kept
    zeros = np.zeros(kept.tilt.shape)
    weights = (inputs.class_weights()[kept.codes] * kept.weights)[:, None]
    gradient = weights * labels.by_kept_row(fit.gradient, zeros)
    precision = fit.labels.likelihood.diagonal(fit.sites.precision)
    precision = weights * labels.by_kept_row(precision, zeros)

    lacking = gradient + kept.tilt
    lacking[places] -= factors[:, None] * gradient[places]
    by_block = [features(kept.rows[b]).T @ lacking[b] for b in features.blocks(kept.rows)]
    total = np.sum(by_block, axis=0)
    root = np.sqrt(factors * precision[places].sum(axis=1))
    scaled = (sparse.diags_array(root) @ features(kept.rows[places])).T
    shares = [lsmr(scaled, each, damp=1.0, maxiter=200)[0] for each in total.T]
    return root[:, None] * np.column_stack(shares)


def _priority_sample(
    codes: np.ndarray, worth: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The places of about `count` rows, and the factors on their weights.

    Rare classes stay whole. Within a class, a row's chance is in proportion to its `worth`
    (Duffield, Lund and Thorup, 2007).
    """
    priority = worth / (1 - rng.random(len(worth)))
    factor = np.zeros(len(worth))
    for code, quota in enumerate(fair_shares(np.bincount(codes[worth > 0]), count)):
        members = np.flatnonzero((codes == code) & (worth > 0))
        members = members[np.argsort(-priority[members])]
        threshold = priority[members[quota]] if quota < len(members) else 0.0
        factor[members[:quota]] = np.maximum(threshold / worth[members[:quota]], 1)
    return np.flatnonzero(factor), factor[factor > 0]
