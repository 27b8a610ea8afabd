"""A classifier after adaptation."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from medppl.algebra.linalg import row_blocks
from medppl.estimators.predictor import Predictor
from medppl.estimators.state import State
from medppl.features.kernels import Rows


@dataclass(frozen=True, eq=False)
class Correction:
    """Equally likely corrections gain · f(x) + offset to the scores f of one state.

    `gain` and `offset` have a row per draw. The offset includes the change in the class balance.
    """

    state: State
    gain: np.ndarray
    offset: np.ndarray


@dataclass(frozen=True, eq=False)
class Match:
    """For plots: samples of the scores matched, the reference's classes and their mix."""

    reference: np.ndarray
    codes: np.ndarray
    before: np.ndarray
    after: np.ndarray
    balance: np.ndarray


@dataclass(eq=False, repr=False)
class AdaptedClassifier(Predictor):
    """What `adapt` returns. It predicts as the classifier did, averaging over the corrections.

    Attributes
    ----------
    balance : the target's class shares; for "posterior", with a 95% interval.
    distance_before, distance_after : J, summed over the classes' scores.
    modes : for "posterior", each reading of the target with its weight, R-hat and divergences.
    idata : the NUTS draws in the heaviest mode. `mode_idata` lists those of every mode.
    last : for "boost", the classifier of the last round. This one is the combination of all.
    """

    method: str
    corrections: list[Correction]
    unlabeled: Any
    balance: pd.DataFrame
    distance_before: float
    distance_after: float
    match: Match
    modes: pd.DataFrame | None = None
    mode_idata: tuple[Any, ...] = ()
    last: "AdaptedClassifier | None" = None

    def __post_init__(self) -> None:
        self._state = self.corrections[0].state

    @property
    def idata(self) -> Any:
        return self.mode_idata[0] if self.mode_idata else None

    def _scores(self, rows: Rows) -> np.ndarray:
        """The scores whose calibrated probabilities are the mean of the draws' probabilities."""
        if self._n_draws == 1:
            return self._moments(rows)[0]
        calibration = self._state.calibration
        chances = np.zeros((rows.shape[0], len(self.classes_)))
        for each in self.corrections:
            scores = each.state.scores(rows)
            for block in row_blocks(len(scores), each.gain.size):
                drawn = each.gain[:, None] * scores[block] + each.offset[:, None]
                chances[block] += calibration.probabilities(drawn).sum(axis=0)
        scores = np.log(chances / self._n_draws + 1e-300) / calibration.slope
        return scores[:, 1:] - scores[:, :1] if scores.shape[1] == 2 else scores

    def _latent(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = self._moments(rows)
        for each in self.corrections:
            variance += each.state.variances(rows) * np.sum(each.gain**2, axis=0) / self._n_draws
        return mean, variance

    def _moments(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance, over the corrections, of the corrected mean score."""
        first, second = np.zeros((2, rows.shape[0], len(self._state.posteriors)))
        for each in self.corrections:
            f, g, c = each.state.scores(rows), each.gain, each.offset
            first += (f * g.sum(0) + c.sum(0)) / self._n_draws
            second += (
                f**2 * (g**2).sum(0) + 2 * f * (g * c).sum(0) + (c**2).sum(0)
            ) / self._n_draws
        return first, np.maximum(second - first**2, 0)

    @property
    def _n_draws(self) -> int:
        return sum(len(each.gain) for each in self.corrections)

    def __repr__(self) -> str:
        parts = [
            f"Classifier adapted by {self.method!r}: "
            f"J from {self.distance_before:.3g} to {self.distance_after:.3g}",
            *(t.round(3).to_string() for t in (self.balance, self.modes) if t is not None),
        ]
        return "\n\n".join(parts)


def with_weights(state: State, weights: np.ndarray) -> State:
    """The state with each posterior's mean (θ, b) moved to a column of `weights`."""
    moved = (p.centred_on(w[:-1], w[-1]) for p, w in zip(state.posteriors, weights.T, strict=True))
    return replace(state, posteriors=tuple(moved))
