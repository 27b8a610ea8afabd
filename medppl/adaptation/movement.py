"""What the columns themselves say about drift, before any scores are matched."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import nnls

from medppl.adaptation.reference import Reference
from medppl.features.kernels import Rows, dense
from medppl.models.drift import Movement

TRIALS, TRIAL_ROWS = 32, 64
CORRELATED = 64  # the most columns whose correlations are compared


class View(NamedTuple):
    """Encoded columns times `scale`, plus `shift`."""

    scale: np.ndarray
    shift: np.ndarray

    @classmethod
    def unchanged(cls, width: int) -> View:
        return cls(np.ones(width), np.zeros(width))

    def __call__(self, columns: Rows) -> Rows:
        if not sparse.issparse(columns):
            return columns * self.scale + self.shift
        ones = sparse.csr_array(np.ones((columns.shape[0], 1)))
        return columns + ones @ sparse.csr_array(self.shift[None])


class Columns:
    """The target's encoded columns beside the reference's. Sparse ones are never rescaled.

    `balance` is the one that best explains their moments. `tamed` differs from them in `wild` rows.
    """

    def __init__(self, reference: Reference, columns: Rows) -> None:
        self.reference, self.is_sparse = reference, sparse.issparse(columns)
        source, members = reference.columns, reference.members
        self.means, self.squares = members @ source, members @ source**2
        sd = np.sqrt(self._moments(np.full(len(members), 1 / len(members)))[1])
        self.unit = np.divide(1, sd, out=0 * sd, where=sd > 1e-9 * np.abs(self.means[0]))
        self.wild = np.zeros(0, dtype=int)
        if not self.is_sparse:
            # A wild cell is no drift, so it is drawn in to a fence far beyond the other rows.
            low, high = np.quantile(columns, [0.05, 0.95], axis=0, method="nearest")
            reach = 2 * np.maximum(high - low, 3 * sd)
            given, columns = columns, np.clip(columns, low - reach, high + reach)
            self.wild = np.flatnonzero(np.any(columns != given, axis=1))
            self.fourths = members @ np.square((source - self.means[reference.codes]) ** 2)
        self.tamed, self.mean = columns, columns.mean(axis=0)
        self.variance = np.maximum((columns**2).mean(axis=0) - self.mean**2, 0)
        self.information = self.means.var(axis=0) * self.unit**2 + 1e-100
        # The means alone take a middle class for a mix of its neighbours. The spreads can tell.
        gaps = (self.means - self.mean) * self.unit
        wider = gaps**2 + (self.squares - self.means**2 - self.variance) * self.unit**2
        fits = _closest_mix(gaps), _closest_mix(np.hstack([gaps, wider / np.sqrt(2)]))
        self.balance = min(fits, key=self._unexplained)

    def movement(self, score: Callable[[Rows], np.ndarray], rng: np.random.Generator) -> Movement:
        """The change in the columns, and what changes of that size do to `score`.

        They are tried on reference rows with random signs, and the means' as they happened too. So
        a column that the score ignores is no evidence of drift.
        """
        moves, ratios = self._changes(self.balance)
        weights = self.balance @ self.reference.members
        rows = self.reference.columns[rng.choice(len(weights), TRIAL_ROWS, p=weights)]
        centre, before, ones = rows.mean(axis=0), score(rows), np.ones(len(moves))

        def shift(signs: np.ndarray) -> np.ndarray:
            return np.mean(score(View(ones, signs * moves)(rows)) - before, axis=0)

        def stretch(signs: np.ndarray) -> float:
            scale = np.exp(signs * ratios.clip(-1, 1))
            after = score(View(scale, centre * (1 - scale))(rows))
            return np.log((after.var(axis=0).sum() + 1e-9) / (before.var(axis=0).sum() + 1e-9)) / 2

        trials = rng.choice([-1.0, 1.0], (TRIALS, len(moves)))
        shifts = np.hypot(_rms([shift(signs) for signs in trials]), shift(ones))
        stretches = _rms([stretch(signs) for signs in trials]) if ratios.any() else 0.0
        # To pass for a new balance, a drift must move each informative column just so.
        shares = self.information / self.information.sum()
        seen = shares @ ((moves != 0) | (ratios != 0))
        coincidence = max(0.5 ** (1 / (shares @ shares)), seen**2, 1e-100)
        return Movement(shifts, float(stretches), float(_rms(ratios)), coincidence)

    def view(self, balance: np.ndarray, rescaling: float | None) -> View:
        """The view that gives the columns the means and spreads of the reference at `balance`."""
        if rescaling is None or self.is_sparse:
            return View.unchanged(len(self.mean))
        ratios = self._changes(balance)[1]
        scale = np.exp(-ratios * min(1, rescaling / (_rms(ratios) + 1e-12)))
        return View(scale, balance @ self.means - scale * self.mean)

    def likeness(self, balance: np.ndarray) -> float:
        """The size of a sample whose correlations would be as far from the reference's as these.

        No shift or scale of a column changes them, so they show drift that no reading describes.
        """
        chosen = np.argsort(-self.information)[:CORRELATED]
        source, target = (dense(rows[:, chosen]) for rows in (self.reference.columns, self.tamed))
        weights = balance @ self.reference.members
        both = [np.cov(source.T, aweights=weights, ddof=0), np.cov(target.T, ddof=0)]
        sds = np.sqrt([np.atleast_2d(each).diagonal() for each in both])
        varies = np.flatnonzero(np.all(sds * self.unit[chosen] > 1e-4, axis=0))
        if len(varies) < 2:
            return np.inf
        ours, theirs = (
            each[np.ix_(varies, varies)] / np.outer(sd, sd)
            for each, sd in zip(both, sds[:, varies], strict=True)
        )
        return len(varies) * (len(varies) - 1) / (np.sum((ours - theirs) ** 2) + 1e-12)

    def _unexplained(self, balance: np.ndarray) -> float:
        moves, ratios = self._changes(balance)
        return np.sum((moves * self.unit) ** 2) + 2 * np.sum(ratios**2)

    def _moments(self, balance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = balance @ self.means
        return mean, np.maximum(balance @ self.squares - mean**2, 0)

    def _changes(self, balance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The change in each column's mean and log spread, less the most that noise would give."""
        mean, variance = self._moments(balance)
        noise = 1 / self.tamed.shape[0] + 1 / self.reference.size(balance)
        noise *= 2 * np.log(2 * len(mean))  # the largest of so many squared normal deviates
        moves = _beyond(self.mean - mean, noise * np.maximum(variance, self.variance))
        ratios = np.zeros(len(mean))
        if not self.is_sparse:
            varies = variance * self.unit**2 > 1e-10
            kurtosis = np.maximum((balance @ self.fourths)[varies] / variance[varies] ** 2, 3)
            # A column that has stopped varying, or was not measured, counts as halved.
            ratio = self.variance[varies] / variance[varies]
            found = np.log(np.where(ratio > 1e-10, ratio, 0.25)) / 2
            ratios[varies] = _beyond(found, noise * (kurtosis - 1) / 4)
        return moves * (self.unit > 0), ratios


def _closest_mix(gaps: np.ndarray) -> np.ndarray:
    """The shares π with the least |π · gaps|: a cone's least squares, scaled to the simplex."""
    cone = np.vstack([gaps.T / (np.abs(gaps).max() or 1), np.ones(len(gaps))])
    shares = nnls(cone, np.arange(len(cone)) == len(cone) - 1, maxiter=100 * len(gaps))[0]
    return shares / shares.sum()


def _beyond(change: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return np.sign(change) * np.sqrt(np.maximum(change**2 - noise, 0))


def _rms(values: np.ndarray | list) -> np.ndarray:
    return np.sqrt(np.mean(np.square(values), axis=0))
