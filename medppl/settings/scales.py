"""The prior scales of a linear model: one for the standardised columns, one for each pooled one."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.ep.fit import Start
from medppl.ep.posteriors import independent_prior
from medppl.ep.sweeps import TOLERANCE
from medppl.features.kernels import Rows
from medppl.settings.ascent import ROUGH, Slope, ascend
from medppl.settings.sample import Sample
from medppl.terms.model import FIXED
from medppl.terms.priors import WeightPrior

PRECISION = 6  # how far the scale's last step may still move the scores, in EP's tolerances


class Guess(NamedTuple):
    """Where an earlier fit ended: its scales, and a start for today's sample."""

    scales: np.ndarray
    start: Start


def hyperprior(features: Rows, block: np.ndarray, n_labels: float) -> tuple[np.ndarray, ...]:
    """The centre, the sd and the least value of each block's log scale.

    A few columns say little of their scale, and null ones must not shrink a real effect away: so
    together they are always allowed an sd of 1.5 in log odds. Labels that are few for their columns
    cannot correct a scale that is too wide, so then it is lower.
    """
    size, count = max(block.max(), 0) + 1, max(int(np.sum(block == 0)), 1)
    centre, sd, lowest = np.full(size, np.log(0.5)), np.ones(size), np.full(size, -np.inf)
    if sparse.issparse(features):  # not standardised, so start from the rows' own length
        length = np.sum(features.data**2) / max(features.shape[0], 1) - 1
        centre[0], sd[0] = np.log(2) - np.log(length if length > 0 else 1) / 2, 2.0
    else:
        few = max(n_labels, 1) / (max(n_labels, 1) + 10 * count)
        centre[0], lowest[0] = np.log([2 * count**-0.25, 1.5 * count**-0.5]) + np.log(few) / 2
    return centre, sd, lowest


def choose_scales(
    features: Rows,
    sample: Sample,
    given: WeightPrior,
    shared: float | None,
    guess: Guess | None,
) -> tuple[np.ndarray, Start | None]:
    """Each block's scale s, and where EP can resume. `shared`, if given, is block 0's.

    The evidence's slope in log s is Σ (E[θ_j²] / s² − 1) over the block's weights.
    """
    block = given.scale[:-1]
    centre, sd, lowest = hyperprior(features, block, sample.weights.sum())
    if shared:
        centre[0], sd[0] = np.log(shared), 0
    free = np.flatnonzero(given.scale != FIXED)
    sd[np.bincount(block[free], minlength=len(sd)) == 0] = 0
    resumed = guess.start if guess else None
    start = np.log(guess.scales) if guess and len(guess.scales) == len(sd) else None
    if not (sd.any() and len(sample)):
        return np.exp(centre), resumed

    is_sparse, labels = sparse.issparse(features), sample.labels
    tolerance = ROUGH if is_sparse else TOLERANCE / (4 if sample.n_scores == 1 else 1)

    def by_block(values: np.ndarray) -> np.ndarray:
        return np.bincount(block[free], values.sum(axis=0)[free], len(sd))

    def evidence(h: np.ndarray) -> Slope:
        nonlocal resumed
        sds = given.sds(np.exp(h))
        prior = independent_prior(
            np.outer(given.contrast, given.mean), sds if is_sparse else np.diag(sds), labels
        )
        posterior, info = prior.condition(
            features, labels, resumed, tolerance if resumed else ROUGH
        )
        resumed, left, size = info.resumed, posterior.variance / sds**2, (posterior.mean / sds) ** 2
        learned = (1 - left) * info.freedom / (np.sum(1 - left) + 1e-100)
        length, count = by_block(size), by_block(learned)
        # Far from the top the slope is more nearly linear in log(length / count) than in itself.
        curvature = 2 * by_block(learned**2) * np.sqrt((length + 1) / (count + 1))
        # A step δ pulls on the weights by 2δμ/s², and promises δ²/2 times the curvature.
        moved = by_block(size * left).sum() + 1e-9
        least_gain = min((PRECISION * tolerance) ** 2 * (1 + curvature.sum()) / (8 * moved), 0.1)
        return Slope(length - count, curvature, len(sample) / 2000 if is_sparse else least_gain)

    return np.exp(ascend(evidence, centre, sd, lowest, start)), resumed
