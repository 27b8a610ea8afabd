"""What adaptation learns, as plain arrays, and the predictions that follow from it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, softmax

from medppl.adaptation.movement import View
from medppl.adaptation.weights import Move
from medppl.algebra.linalg import row_blocks
from medppl.features.kernels import Rows
from medppl.likelihoods.base import ScoreMoments
from medppl.likelihoods.calibration import logits
from medppl.stream.state import State


class Draws(NamedTuple):
    """The log odds become gain · f + offset + tilt, where the tilt is log(π / π₀).

    The leading axes are (chain, draw), or only draws.
    """

    gain: np.ndarray
    offset: np.ndarray
    tilt: np.ndarray
    balance: np.ndarray

    def typical(self) -> tuple[float, np.ndarray]:
        """The mean gain and the median shift, since the tilt of a share near 0 has a long tail."""
        return self.gain.mean(), np.median(self.offset + self.tilt, axis=(0, 1))

    def pooled(self) -> Draws:
        """With the chains end to end."""
        return Draws(*(each.reshape(-1, *each.shape[2:]) for each in self))

    def at(self, index: np.ndarray) -> Draws:
        return Draws(*(each[index] for each in self.pooled()))

    def thinned(self, count: int) -> Draws:
        """Evenly spaced in the order of the last score's shift, so that few draws do."""
        order = np.argsort((self.offset + self.tilt)[..., -1], axis=None)
        return self.at(order[((np.arange(count) + 0.5) * len(order) / count).astype(int)])


class Correction(NamedTuple):
    """One mode: the names of its reading, its weight, and how it changes the source's log odds."""

    names: np.ndarray
    weight: np.ndarray
    view: View
    move: Move
    draws: Draws

    def parts(self, state: State, rows: Rows) -> tuple[ScoreMoments, np.ndarray, np.ndarray]:
        """The source's log odds f in this view, and the mean and variance that δ adds."""
        features, missed = state.seen(rows, self.view(state.features.terms(rows)))
        scores = state.posterior.scores(features).widened(missed)
        return state.log_odds(scores), *self.move.scores(features)

    def typical(self, state: State, rows: Rows) -> tuple[ScoreMoments, np.ndarray]:
        """The log odds at the mean drift and balance, and the source's mean f."""
        (f, spread), moved, variance = self.parts(state, rows)
        gain, shift = self.draws.typical()
        return ScoreMoments(gain * f + shift + moved, gain**2 * spread).widened(variance), f

    def probabilities(self, state: State, rows: Rows, count: int) -> np.ndarray:
        """The mean probabilities under each of `count` draws, with axes (draw, row, class)."""
        (scores, f), draws = self.typical(state, rows), self.draws.thinned(count)
        if state.calibration:
            chances, damping = state.calibration.chances(scores.mean), np.ones(1)
        else:  # The weights' uncertainty damps a change in the log odds, as in a probit.
            chances = state.link.probabilities(scores)
            damping = (1 + np.pi / 8 * scores.contrasts()[1].mean(axis=1, keepdims=True)) ** -0.5
        gain, shift = self.draws.typical()
        shifts = draws.offset + draws.tilt - shift
        change = (draws.gain[:, None, None] - gain) * f + shifts[:, None]
        return softmax(np.log(chances + 1e-300) + logits(damping * change), axis=2)

    def moments(self, state: State, rows: Rows) -> ScoreMoments:
        """The mean and variance of the log odds."""
        (f, spread), moved, variance = self.parts(state, rows)
        draws = self.draws.pooled()
        gain, offset = draws.gain[:, None], draws.offset + draws.tilt
        together = np.mean((gain - gain.mean()) * offset, axis=0)
        drift = gain.var() * f**2 + 2 * together * f + offset.var(axis=0)
        own = np.mean(gain**2) * ScoreMoments(f, spread).variance + variance[:, None]
        return ScoreMoments(gain.mean() * f + offset.mean(axis=0) + moved, own + drift)

    def log_odds(
        self, state: State, rows: Rows, draws: Draws, rng: np.random.Generator
    ) -> np.ndarray:
        """A draw of each row's log odds for each of `draws`, with axes (draw, row, score)."""
        (f, spread), moved, variance = self.parts(state, rows)
        spread = ScoreMoments(f, spread * draws.gain.mean() ** 2).widened(variance).covariance
        # Evenly spaced quantiles in random order steady an interval's ends.
        count, size = draws.offset.shape
        z = rng.permuted(np.tile(ndtri((np.arange(count) + 0.5) / count), (size, 1)), axis=1)
        if spread.ndim == 2:
            noise = np.sqrt(spread)[:, :, None] * z
        else:
            values, axes = np.linalg.eigh(spread)
            noise = (axes * np.sqrt(values.clip(0))[:, None]) @ z
        shifts = (draws.offset + draws.tilt)[:, None]
        return draws.gain[:, None, None] * f + shifts + moved + noise.transpose(2, 0, 1)


class Adaptation(NamedTuple):
    """The modes, heaviest first, and the class shares with a column for the mean and any interval.

    For plots and J, some target scores `before` and `after`, and the balance `mix` matched.
    """

    corrections: tuple[Correction, ...]
    shares: np.ndarray
    before: np.ndarray
    after: np.ndarray
    mix: np.ndarray


def apportioned(corrections: tuple[Correction, ...], total: int) -> list[tuple[Correction, int]]:
    """Whole numbers of draws in proportion to the weights, without the modes that get none."""
    counts = np.diff(np.round(total * np.cumsum([0, *(c.weight for c in corrections)])))
    return [(each, int(n)) for each, n in zip(corrections, counts, strict=True) if n]


def blocks(state: State, rows: Rows, n_draws: int) -> Iterator[Rows]:
    """The rows, a few at a time."""
    width = n_draws * len(state.classes) + (0 if state.features.is_sparse else state.features.rank)
    return (rows[block] for block in row_blocks(rows.shape[0], width))


def flattened(record: Any, name: str) -> dict[str, np.ndarray]:
    """Nested tuples of arrays, under names such as "corrections.0.view.scale"."""
    if not isinstance(record, tuple):
        return {name: np.asarray(record)}
    fields = zip(getattr(record, "_fields", range(len(record))), record, strict=True)
    return {k: v for field, part in fields for k, v in flattened(part, f"{name}.{field}").items()}


def restored(arrays: dict[str, np.ndarray], name: str) -> Adaptation:
    """The inverse of `flattened`."""

    def read(kind: Any, name: str) -> Any:
        if kind is np.ndarray:
            return arrays[name]
        if kind == tuple[Correction, ...]:
            count = sum(key.startswith(name) and key.endswith(".weight") for key in arrays)
            return tuple(read(Correction, f"{name}.{i}") for i in range(count))
        return kind(*(read(t, f"{name}.{field}") for field, t in kind.__annotations__.items()))

    return read(Adaptation, name)
