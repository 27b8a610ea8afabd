"""The bounded record of a stream: one entry for each of the latest batches."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from medppl.ep.posteriors import FullCovariance, Grouped, Posterior
from medppl.features.map import FeatureMap

MAX_BATCHES = 500
MAX_WEIGHTS = 50


class Record(NamedTuple):
    """`accuracy` and `log_score` are held out. `forgetting` is the share of the evidence let go.

    `weights` has axes (mean or sd, score, column): a linear model's weights of its first columns,
    in their own units, with NaN for a pooled column. It has no columns for a model with a basis.
    """

    batch: int
    n_rows: int
    n_labelled: int
    rank: int
    beta: float
    forgetting: float
    accuracy: float
    log_score: float
    weights: np.ndarray


def held_out_scores(chances: np.ndarray, codes: np.ndarray) -> tuple[float, float]:
    """The accuracy and mean log score of these forecasts."""
    n = len(codes)
    if n == 0:
        return np.nan, np.nan
    log_score = np.log(chances[np.arange(n), codes] + 1e-300).sum() / n
    return np.count_nonzero(chances.argmax(axis=1) == codes) / n, float(log_score)


def recorded_weights(features: FeatureMap, posterior: Posterior, width: int) -> np.ndarray:
    """`Record.weights`, for a table of this many columns."""
    n_scores = len(posterior.mean)
    if features.basis:
        return np.zeros((2, n_scores, 0))
    own, units = features.terms.single_effects
    is_recorded = features.terms.source[own] < MAX_WEIGHTS
    own = own[is_recorded]
    if isinstance(posterior, FullCovariance | Grouped) and n_scores > 1:
        # The softmax has no common level.
        picks = np.equal.outer(own, np.arange(features.rank + 1)).astype(float)
        mean, variance = (each.T for each in posterior.scores(picks).contrasts())
    else:
        mean = posterior.mean.take(own, 1)
        variance = posterior.variance.take(own, 1)
    found = np.full((2, n_scores, min(width, MAX_WEIGHTS)), np.nan)
    found[:, :, features.terms.source[own]] = np.array([mean, variance**0.5]) * units[is_recorded]
    return found


def as_frame(history: tuple[Record, ...]) -> pd.DataFrame:
    """All but the weights, indexed by the batch's number from 1."""
    rows = [each[:-1] for each in history]
    return pd.DataFrame(rows, columns=list(Record._fields[:-1])).set_index("batch")
