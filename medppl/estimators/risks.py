"""Posterior draws of the average risk in groups of rows. The draws are joint over all the rows.

In one draw the log odds are linear in three parts: the model's features, the weights that new
levels and first gaps would have, and what a kernel's basis misses. Calibration and adaptation are
affine in the log odds, so they act once on the weights and cost nothing for each row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from medppl.algebra.linalg import row_blocks, squared_norms
from medppl.estimators.base import StreamingClassifier
from medppl.estimators.predictor import Predictor
from medppl.features.basis import WELL_OUTSIDE
from medppl.features.kernels import Rows
from medppl.features.map import FeatureMap
from medppl.stream.state import State
from medppl.terms.gaps import Imputation
from medppl.terms.model import Terms, observed

if TYPE_CHECKING:
    from medppl.adaptation.correction import Correction

# The Monte Carlo error of a 95% interval's end is 2.7 sd / √draws: 0.04 sd, and at worst 0.08.
MOST_DRAWS = 4000
FEWEST_DRAWS = 1000
MOST_PRODUCTS = 2**31  # multiplications, past which the draws become fewer
LINK_COST = 16  # of one probability, in multiplications
DRAW_COST = 300  # of one weight
MOST_ENTRIES = 2**23  # of the weights that are drawn at once
CACHED_ROWS = 64  # whose draws stay in the processor's cache
CANDIDATES = 600  # rows that are tried as extra landmarks
EXTRA_LANDMARKS = 300
POPULATION_POINTS = 256

# In a pooled column, this cell stands for the whole population of levels, which is integrated out.
POPULATION = -1e100


class Subgroups(NamedTuple):
    """Each row's group, numbered from 0, and its share of that group."""

    codes: np.ndarray
    shares: np.ndarray

    @classmethod
    def weighted(cls, codes: np.ndarray, weights: np.ndarray) -> Subgroups:
        return cls(codes, weights / np.bincount(codes, weights)[codes])


def average_risks(
    model: Predictor, rows: Rows, groups: Subgroups, events: list[int], as_seen: Rows | None = None
) -> np.ndarray:
    """Draws of each group's mean probability of each event, with the axes (group, event, draw).

    If the raw `rows` are copies of those `as_seen`, end to end, with some cells changed, their gaps
    are imputed from what was seen. Else setting a treatment would move a missing confounder too.
    """
    state = model.state_
    rng = np.random.default_rng(0)
    count = _affordable_draws(state, rows.shape[0], int(groups.codes.max()) + 1)
    modes: list[tuple[Correction | None, int]] = [(None, count)]
    if not isinstance(model, StreamingClassifier):
        modes = model._result.apportioned(count)  # type: ignore[attr-defined]

    parts = []
    for correction, n_draws in modes:
        question = _Question(state, correction, rows, as_seen)
        n_weights = question.features.rank + state.features.unseen(rows).shape[1]
        n_batches = np.ceil(n_draws * (n_weights + 1) * state.inputs.n_scores / MOST_ENTRIES)
        for batch in np.array_split(np.arange(n_draws), min(int(n_batches), n_draws)):
            parts.append(question.averages(groups, events, len(batch), rng))
    return np.concatenate(parts, axis=2)


class _Draws(NamedTuple):
    """In log odds. Arrays of weights have the axes (weight, score, draw).

    `unseen_weights` go with the columns of `unseen`. `population` pairs each row's squared loading
    on a pooled term with each draw's variance between levels. A score's unit is `gain` in log odds.
    """

    weights: np.ndarray
    unseen: sparse.csr_array
    unseen_weights: np.ndarray
    population: list[tuple[np.ndarray, np.ndarray]]
    gain: np.ndarray


@dataclass(frozen=True, eq=False)
class _Question:
    """Raw rows that are put to a model, under one mode of its adaptation if it has any."""

    state: State
    correction: Correction | None
    rows: Rows
    as_seen: Rows | None

    def averages(
        self, groups: Subgroups, events: list[int], count: int, rng: np.random.Generator
    ) -> np.ndarray:
        draws = self._draws(count, rng)
        totals = np.zeros((groups.codes.max() + 1, len(events), count))
        for rows, log_odds in self._log_odds(draws, np.argsort(groups.codes, kind="stable"), rng):
            if draws.population:
                variance = sum(np.outer(loading[rows], v) for loading, v in draws.population)
                risks = _integrated(log_odds, np.sqrt(variance, dtype=np.float32), events)
            else:
                risks = _probabilities(log_odds, events)
            present = np.unique(groups.codes[rows])
            shares = (present[:, None] == groups.codes[rows]) * groups.shares[rows]
            totals[present] += np.tensordot(shares.astype(np.float32), risks, axes=1)
        return totals

    @cached_property
    def features(self) -> FeatureMap:
        """With more landmarks from among these rows, whose weights are at their prior.

        They carry the part of the missed variance that rows share, which no average would shrink.
        """
        features = self.state.features
        if not features.basis:
            return features
        sample = np.random.default_rng(0).permutation(self.rows.shape[0])[:CANDIDATES]
        basis = features.basis.grown(self._coordinates(sample), EXTRA_LANDMARKS, WELL_OUTSIDE)
        return replace(features, basis=basis)

    def _draws(self, count: int, rng: np.random.Generator) -> _Draws:
        state = self.state
        mean = state.uncertainty.mean
        weights, scales = state.uncertainty.draws(rng, count)
        gain = np.full(count, state.likelihood.C)
        weights = state.mean_log_odds(mean.T).T + state.likelihood.C * (weights - mean)
        if self.correction:
            weights, drift_gain = _corrected(weights, self.correction, rng)
            gain *= drift_gain

        def at_prior(size: int, sd: np.ndarray | float) -> np.ndarray:
            z = rng.standard_normal((size, len(mean), count), dtype=np.float32)
            return z * (gain * sd).astype(np.float32)

        weights = np.ascontiguousarray(weights.T, dtype=np.float32)
        extra = at_prior(self.features.rank - state.features.rank, 1.0)
        weights = np.concatenate([weights[:-1], extra, weights[-1:]])

        n_rows = self.rows.shape[0]
        unseen = [sparse.csr_array((n_rows, 0))]
        unseen_weights = [at_prior(0, 1.0)]
        population = []
        for part, sd in state.features.terms.unseen(self._rescaled(self.rows), scales.T):
            if np.all(part.keys == POPULATION):
                squares = np.bincount(part.rows, part.loadings**2, n_rows)
                population.append((squares, (gain * sd) ** 2))
                continue
            levels, columns = np.unique(part.keys, return_inverse=True)
            shape = (n_rows, len(levels))
            unseen.append(sparse.csr_array((part.loadings, (part.rows, columns)), shape))
            unseen_weights.append(at_prior(len(levels), sd))
        loadings = sparse.hstack(unseen, format="csr", dtype=np.float32)
        return _Draws(weights, loadings, np.concatenate(unseen_weights), population, gain)

    def _log_odds(
        self, draws: _Draws, order: np.ndarray, rng: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A few rows at a time, in this `order`, with log odds of the axes (row, score, draw)."""
        for block in row_blocks(len(order), 128):
            features, remainder = self._features(order[block])
            for start in range(0, features.shape[0], CACHED_ROWS):
                own = slice(start, start + CACHED_ROWS)
                rows = order[block][own]
                log_odds = _times(features[own], draws.weights)
                if len(draws.unseen_weights):
                    log_odds += _times(draws.unseen[rows], draws.unseen_weights)
                if remainder[own].any():
                    sd = np.outer(np.sqrt(remainder[own]), draws.gain).astype(np.float32)
                    log_odds += sd[:, None] * rng.standard_normal(log_odds.shape, dtype=np.float32)
                yield rows, log_odds

    def _features(self, rows: np.ndarray) -> tuple[Rows, np.ndarray]:
        """φ of the rows at these positions, and the variance that each then has to itself."""
        coordinates = self._coordinates(rows)
        features = self.features.of_encoded(coordinates)
        if not self.features.basis:
            return features.astype(np.float32), np.zeros(len(rows))
        remainder = self.features.outside_basis(coordinates, features)
        extra = features[:, self.state.features.rank : -1]
        missed = remainder + squared_norms(extra) + 1e-300
        prior_variance = self.state.detail(missed) / missed
        extra *= np.sqrt(prior_variance)[:, None]
        return features.astype(np.float32), prior_variance * remainder

    def _coordinates(self, rows: np.ndarray) -> Rows:
        terms = self.state.features.terms
        X = self._rescaled(self.rows[rows])
        if self.as_seen is not None and not sparse.issparse(X):
            seen = self._rescaled(self.as_seen[rows % self.as_seen.shape[0]])
            terms = _imputing_from(terms, seen, X)
        return self.correction.coordinates(terms(X)) if self.correction else terms(X)

    def _rescaled(self, X: Rows) -> Rows:
        if not self.correction:
            return X
        rescaled = self.correction.columns(X)
        return rescaled if sparse.issparse(X) else np.where(X == POPULATION, X, rescaled)


def _affordable_draws(state: State, n_rows: int, n_groups: int) -> int:
    features = state.features
    width = min(state.schema.width, 100) if features.is_sparse else features.rank
    products = n_rows * (width + LINK_COST) + features.rank * DRAW_COST
    by_time = MOST_PRODUCTS / (products * state.inputs.n_scores)
    by_memory = MOST_ENTRIES / (n_groups * state.inputs.n_scores)
    return int(np.clip(min(by_time, by_memory), FEWEST_DRAWS, MOST_DRAWS))


def _imputing_from(terms: Terms, seen: np.ndarray, changed: np.ndarray) -> Terms:
    """For the `changed` rows alone: terms that fill their gaps as they would those `seen`."""
    seen = terms._read(seen)
    is_gap = np.isnan(observed(terms.numbers, terms.factors, seen))
    if not is_gap.any():
        return terms
    fills = np.where(is_gap, terms.main(seen), terms.main(terms._read(changed)))
    return replace(terms, imputation=Imputation(fills))


def _corrected(
    weights: np.ndarray, correction: Correction, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Weights (draw, score, weight) of the adapted log odds, and each draw's gain.

    Those log odds are gain · f + offset + tilt + δ·(φ − centre).
    """
    drift = correction.draws.shuffled(len(weights), rng)
    change = correction.change
    z = rng.normal(size=(len(weights), *change.mean.shape))
    tau = np.sqrt(change.variance)
    sds = np.sqrt(np.maximum(change.variance - squared_norms(change.learned), 0))
    deltas = change.mean + tau * z - (z @ change.learned.T / (tau + sds)) @ change.learned

    weights = drift.gain[:, None, None] * weights
    weights[..., change.used] += deltas
    weights[..., -1] += drift.shift - deltas @ change.centre
    return weights, drift.gain


def _times(features: Rows, weights: np.ndarray) -> np.ndarray:
    return (features @ weights.reshape(len(weights), -1)).reshape(-1, *weights.shape[1:])


def _probabilities(log_odds: np.ndarray, events: list[int]) -> np.ndarray:
    """The link along axis 1. In single precision and in place it is ten times SciPy's speed."""
    if log_odds.shape[1] == 1:
        odds_against = log_odds * np.array([1, -1], dtype=np.float32)[events, None]
        with np.errstate(over="ignore"):
            np.exp(odds_against, out=odds_against)
        odds_against += 1
        return np.reciprocal(odds_against, out=odds_against)
    odds = log_odds - log_odds.max(axis=1, keepdims=True)
    np.exp(odds, out=odds)
    return odds[:, events] / odds.sum(axis=1, keepdims=True)


def _integrated(log_odds: np.ndarray, sd: np.ndarray, events: list[int]) -> np.ndarray:
    """The mean probabilities when each score gains N(0, sd²), by Sobol's points."""
    from scipy.stats import qmc  # slow to import

    points = qmc.Sobol(log_odds.shape[1], scramble=False).random(POPULATION_POINTS)
    z = ndtri(points + 0.5 / POPULATION_POINTS)
    z = (z / z.std(axis=0)).astype(np.float32)
    total = np.zeros((len(log_odds), len(events), log_odds.shape[2]), dtype=np.float32)
    for point in z:
        total += _probabilities(log_odds + point[:, None] * sd[:, None], events)
    return total / POPULATION_POINTS
