"""What adaptation learns, as plain arrays, and the predictions that follow from it.

Under one mode, the log odds of a raw row x are gain · f(x′) + offset + tilt + δ·φ(x′). Here x′ is x
rescaled, f and φ are the source's log odds and features, and the tilt is log(π / π₀).
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtri, softmax

from medppl.adaptation.source import Source
from medppl.adaptation.weights import WeightChange
from medppl.features.kernels import Rows
from medppl.likelihoods.base import ScoreMoments
from medppl.likelihoods.calibration import logits


class Rescaling(NamedTuple):
    """Columns times `scale`, plus `shift`; empty arrays change nothing.

    Each row of `sentinels` is a column and a value that is a code there, and so stays as it is.
    """

    scale: np.ndarray = np.zeros(0)
    shift: np.ndarray = np.zeros(0)
    sentinels: np.ndarray = np.zeros((0, 2))

    def __call__(self, rows: Rows) -> Rows:
        if self.scale.size == 0:
            return rows
        if sparse.issparse(rows):
            ones = sparse.csr_array(np.ones((rows.shape[0], 1)))
            return rows @ sparse.diags_array(self.scale) + ones @ sparse.csr_array(self.shift[None])
        rescaled = rows * self.scale + self.shift
        for column, value in self.sentinels:
            rescaled[rows[:, int(column)] == value, int(column)] = value
        return rescaled


class DriftDraws(NamedTuple):
    """Draws of the correction and of π. The leading axes are (chain, draw), or only draws."""

    gain: np.ndarray
    offset: np.ndarray
    tilt: np.ndarray
    balance: np.ndarray

    @property
    def shift(self) -> np.ndarray:
        return self.offset + self.tilt

    def at(self, index: np.ndarray | slice) -> DriftDraws:
        """Draws by their position, with the chains end to end."""
        return DriftDraws(*(each.reshape(-1, *each.shape[2:])[index] for each in self))

    def thinned(self, count: int) -> DriftDraws:
        """Evenly spaced in the order of the last score's shift, so that few draws do."""
        order = np.argsort(self.shift[..., -1], axis=None)
        return self.at(order[((np.arange(count) + 0.5) * len(order) / count).astype(int)])

    def shuffled(self, count: int, rng: np.random.Generator) -> DriftDraws:
        return self.at(np.resize(rng.permutation(self.gain.size), count))

    def applied(self, log_odds: np.ndarray) -> np.ndarray:
        """gain · f + offset + tilt, with axes (draw, row, score)."""
        return self.gain[:, None, None] * log_odds + self.shift[:, None]


class Correction(NamedTuple):
    """One mode: its reading's names, its posterior weight, and what it does to the log odds.

    `columns` acts on raw rows. `coordinates` acts after the terms, and only saved files fill it.
    """

    drift: str
    balance: str
    weight: float
    draws: DriftDraws
    change: WeightChange
    columns: Rescaling = Rescaling()
    coordinates: Rescaling = Rescaling()

    def typical_log_odds(self, source: Source, rows: Rows) -> tuple[ScoreMoments, np.ndarray]:
        """The distribution of the log odds at the typical draw, and the source's mean f."""
        f, features = source.log_odds(self.columns(rows), self.coordinates)
        gain, shift = self._typical_draw()
        change, variance = self.change.moments(features)
        corrected = ScoreMoments(gain * f.mean + shift + change, gain**2 * f.covariance)
        return corrected.widened(variance), f.mean

    def probabilities(self, source: Source, rows: Rows, count: int) -> np.ndarray:
        """The mean probabilities, over the weights in closed form and over `count` draws."""
        typical, f = self.typical_log_odds(source, rows)
        probabilities, damping = source.probabilities(typical)
        gain, shift = self._typical_draw()
        draws = self.draws.thinned(min(count, self.draws.gain.size))
        departures = damping * (draws.applied(f) - (gain * f + shift))
        return softmax(np.log(probabilities + 1e-300) + logits(departures), axis=2).mean(axis=0)

    def moments(self, source: Source, rows: Rows) -> ScoreMoments:
        """The mean and variance of the log odds."""
        f, features = source.log_odds(self.columns(rows), self.coordinates)
        change, variance = self.change.moments(features)
        draws = self.draws.at(slice(None))
        gain = draws.gain[:, None]
        covariance = np.mean((gain - gain.mean()) * draws.shift, axis=0)
        from_drift = gain.var() * f.mean**2 + 2 * covariance * f.mean + draws.shift.var(axis=0)
        from_weights = np.mean(gain**2) * f.variance + variance[:, None]
        mean = gain.mean() * f.mean + draws.shift.mean(axis=0) + change
        return ScoreMoments(mean, from_weights + from_drift)

    def marginal_draws(
        self, source: Source, rows: Rows, draws: DriftDraws, rng: np.random.Generator
    ) -> np.ndarray:
        """Log odds with axes (draw, row, score), right for each row on its own."""
        f, features = source.log_odds(self.columns(rows), self.coordinates)
        change, variance = self.change.moments(features)
        covariance = ScoreMoments(f.mean, f.covariance * draws.gain.mean() ** 2).widened(variance)[
            1
        ]
        # Evenly spaced quantiles in random order steady an interval's ends.
        count, n_scores = draws.offset.shape
        quantiles = ndtri((np.arange(count) + 0.5) / count)
        z = rng.permuted(np.tile(quantiles, (n_scores, 1)), axis=1)
        if covariance.ndim == 2:
            noise = np.sqrt(covariance)[:, :, None] * z
        else:
            values, axes = np.linalg.eigh(covariance)
            noise = (axes * np.sqrt(values.clip(0))[:, None]) @ z
        return draws.applied(f.mean) + change + noise.transpose(2, 0, 1)

    def _typical_draw(self) -> tuple[float, np.ndarray]:
        """The mean gain and the median shift, since the tilt of a share near 0 has a long tail."""
        return self.draws.gain.mean(), np.median(self.draws.shift, axis=(0, 1))


class Adaptation(NamedTuple):
    """The modes, heaviest first, and the class shares with a column for the mean and any interval.

    For plots and J: some target scores `before` and `after` the heaviest mode's correction, and the
    reference that it matches them to, as a class balance `mix` and any `selection` of the rows.
    """

    corrections: tuple[Correction, ...]
    shares: np.ndarray
    before: np.ndarray
    after: np.ndarray
    mix: np.ndarray
    selection: np.ndarray = np.ones(1)

    def apportioned(self, total: int) -> list[tuple[Correction, int]]:
        """Whole numbers of draws in proportion to the weights, without the modes that get none."""
        ends = np.round(total * np.cumsum([0, *(each.weight for each in self.corrections)]))
        counts = np.diff(ends).astype(int).tolist()
        return [(each, n) for each, n in zip(self.corrections, counts, strict=True) if n]
