"""How far the numeric columns' means and spreads have moved, before any scores are matched."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.optimize import nnls

from medppl.adaptation.correction import Rescaling
from medppl.adaptation.reference import ReferenceSample
from medppl.features.kernels import Rows, dense
from medppl.models.drift import Movement

TRIALS = 32
TRIAL_ROWS = 64
CORRELATED = 64  # the most columns whose correlations are compared


class ColumnMoments:
    """The moments of the target's `numeric` columns, beside those of each class of the reference.

    Levels are `categorical`, and cannot drift. Nor can numeric `flags` that the target holds fixed;
    the others may be tests that read differently there. Sparse columns are never scaled.
    `balance` is the one that best explains the moments. `tamed` are the target's `wild` rows, with
    their wild cells drawn in.
    """

    def __init__(self, reference: ReferenceSample, rows: Rows) -> None:
        self.reference = reference
        self.is_sparse = sparse.issparse(rows)
        self.flags, fixed = _flags(reference, rows)
        self.categorical = np.union1d(fixed, reference.source.categories).astype(int)
        self.numeric = np.setdiff1d(np.arange(rows.shape[1]), self.categorical)
        self.sentinels = np.zeros((0, 2))
        self.wild = np.zeros(0, dtype=int)
        self.tamed = rows[:0]
        self.old = reference.rows
        self.new = rows
        if not self.is_sparse:
            self._clean(rows)
        self.class_means, self.class_variances = moments_of(self.old, reference.members)
        self.mean, self.variance = (x[0] for x in moments_of(self.new, np.ones((1, rows.shape[0]))))
        if not self.is_sparse:
            deviations = np.nan_to_num(self.old - self.class_means[reference.codes])
            self.class_fourths = reference.members @ np.square(deviations**2)
        n_classes = len(reference.balance)
        centre, variance = self._mixed(np.full(n_classes, 1 / n_classes))
        sd = np.sqrt(variance)
        is_measured = np.isfinite(self.mean) & (sd > 1e-9 * np.abs(centre))
        self.unit = np.divide(1, sd, out=np.zeros_like(sd), where=is_measured)
        self.mean = np.where(is_measured, self.mean, centre)
        self.variance = np.where(is_measured, self.variance, variance)
        self.information = self.class_means.var(axis=0) * self.unit**2 + 1e-100
        # The means alone take a middle class for a mix of its neighbours. The spreads can tell.
        gaps = (self.class_means - self.mean) * self.unit
        spread_gaps = gaps**2 + (self.class_variances - self.variance) * self.unit**2
        fits = [closest_mix(gaps), closest_mix(np.hstack([gaps, spread_gaps / np.sqrt(2)]))]
        self.balance = min(fits, key=self._unexplained) if len(sd) else reference.balance

    def standardised_moves(self) -> np.ndarray:
        """The size of each mean's change, in sds, at the reference's balance."""
        return np.abs(self.mean - self.reference.balance @ self.class_means) * self.unit

    def movement(self, score: Callable[[Rows], np.ndarray], rng: np.random.Generator) -> Movement:
        """The change in the columns, and what changes of that size do to `score`.

        They are tried on reference rows with random signs, and the means' as they happened too. So
        a column that the score ignores is no evidence of drift.
        """
        moves, log_ratios = self._changes(self.balance)
        weights = self.balance @ self.reference.members
        rows = self.reference.rows[rng.choice(len(weights), TRIAL_ROWS, p=weights)]
        centre = self.balance @ self.class_means
        before = score(rows)
        ones = np.ones(len(moves))

        def shift(signs: np.ndarray) -> np.ndarray:
            return np.mean(score(self._widened(ones, signs * moves)(rows)) - before, axis=0)

        def stretch(signs: np.ndarray) -> float:
            scale = np.exp(signs * log_ratios.clip(-1, 1))
            after = score(self._widened(scale, centre * (1 - scale))(rows))
            return np.log((after.var(axis=0).sum() + 1e-9) / (before.var(axis=0).sum() + 1e-9)) / 2

        stretches: np.ndarray | float
        if not moves.any() and not log_ratios.any():
            shifts = np.zeros(before.shape[1])
            stretches = 0.0
        else:
            trials = rng.choice([-1.0, 1.0], (TRIALS, len(moves)))
            shifts = np.hypot(_rms([shift(signs) for signs in trials]), shift(ones))
            stretches = _rms([stretch(signs) for signs in trials]) if log_ratios.any() else 0.0
        # To pass for a new balance, a drift must move each informative column just so.
        shares = self.information / self.information.sum()
        seen = shares @ ((moves != 0) | (log_ratios != 0))
        coincidence = max(0.5 ** (1 / (shares @ shares)), seen**2, 1e-100) if len(moves) else 1e-100
        return Movement(shifts, float(stretches), float(_rms(log_ratios)), coincidence)

    def rescaling(self, balance: np.ndarray, limit: float | None) -> Rescaling:
        """What gives the columns the reference's means and spreads at `balance`.

        The log scales have a root mean square of `limit` at most. None leaves the columns alone.
        """
        if limit is None or self.is_sparse:
            return Rescaling()
        log_ratios = self._changes(balance)[1]
        scale = np.exp(-log_ratios * min(1, limit / (_rms(log_ratios) + 1e-12)))
        shift = balance @ self.class_means - scale * self.mean
        return self._widened(scale, shift * (self.unit > 0))

    def likeness(self, balance: np.ndarray) -> float:
        """The size of a sample whose correlations would be as far from the reference's as these.

        No shift or scale of a column changes them, so they show drift that no reading describes.
        """
        chosen = np.argsort(-self.information)[:CORRELATED]
        weights = balance @ self.reference.members
        old = correlations(dense(self.old[:, chosen]), weights)
        new = correlations(dense(self.new[:, chosen]), np.ones(self.new.shape[0]))
        varies = np.flatnonzero(old.diagonal() * new.diagonal())
        if len(varies) < 2:
            return np.inf
        squares = np.sum((old - new)[np.ix_(varies, varies)] ** 2)
        return len(varies) * (len(varies) - 1) / (squares + 1e-12)

    def _clean(self, target: np.ndarray) -> None:
        """Keep the numeric columns. A far cell of the reference is a code, and so like a gap."""
        far = self.reference.source.far_cells(self.old, self.numeric)
        self.sentinels = np.reshape([(j, value) for j in far for value in far[j]], (-1, 2))
        old = self.old.copy()
        new = target.copy()
        for rows in (old, new):
            for j, values in far.items():
                rows[np.isin(rows[:, j], values), j] = np.nan
        self.old = old[:, self.numeric]
        new = new[:, self.numeric]
        # A wild cell is no drift, so it is drawn in to a fence far beyond the other rows.
        ordered = np.sort(new, axis=0)
        last = np.maximum(np.sum(~np.isnan(new), axis=0) - 1, 0)
        low, high = np.take_along_axis(ordered, np.outer([0.05, 0.95], last).round().astype(int), 0)
        variance = moments_of(self.old, self.reference.members.mean(axis=0, keepdims=True))[1][0]
        reach = 2 * np.fmax(high - low, 3 * np.sqrt(variance))
        self.new = np.clip(new, low - reach, high + reach)
        is_wild = np.abs(self.new - new) > 0
        self.wild = np.flatnonzero(is_wild.any(axis=1))
        self.tamed = target[self.wild]
        cells = np.where(is_wild, self.new, target[:, self.numeric])
        self.tamed[:, self.numeric] = cells[self.wild]

    def _widened(self, scale: np.ndarray, shift: np.ndarray) -> Rescaling:
        """The rescaling of all columns, from that of the numeric ones."""
        width = self.tamed.shape[1]
        rescaling = Rescaling(np.ones(width), np.zeros(width), self.sentinels)
        rescaling.scale[self.numeric] = scale
        rescaling.shift[self.numeric] = shift
        return rescaling

    def _unexplained(self, balance: np.ndarray) -> float:
        moves, log_ratios = self._changes(balance)
        return np.sum((moves * self.unit) ** 2) + 2 * np.sum(log_ratios**2)

    def _mixed(self, balance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = balance @ self.class_means
        return mean, balance @ (self.class_variances + (self.class_means - mean) ** 2)

    def _changes(self, balance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The change in each column's mean and log spread, less the most that noise would give."""
        mean, variance = self._mixed(balance)
        noise = 1 / self.new.shape[0] + 1 / self.reference.size(balance)
        noise *= 2 * np.log(2 * len(mean) or 1)  # the largest of so many squared normal deviates
        moves = _beyond(self.mean - mean, noise * np.maximum(variance, self.variance))
        log_ratios = np.zeros(len(mean))
        if not self.is_sparse:
            varies = variance * self.unit**2 > 1e-10
            kurtosis = np.maximum((balance @ self.class_fourths)[varies] / variance[varies] ** 2, 3)
            ratio = self.variance[varies] / variance[varies]
            # A column that has stopped varying counts as halved.
            found = np.log(np.where(ratio > 1e-10, ratio, 0.25)) / 2
            log_ratios[varies] = _beyond(found, noise * (kurtosis - 1) / 4)
        return moves * (self.unit > 0), log_ratios


def closest_mix(gaps: np.ndarray) -> np.ndarray:
    """The shares π with the least |π · gaps|: a cone's least squares, scaled to the simplex."""
    cone = np.vstack([gaps.T / (np.abs(gaps).max(initial=0) or 1), np.ones(len(gaps))])
    shares = nnls(cone, np.arange(len(cone)) == len(cone) - 1, maxiter=100 * len(gaps))[0]
    return shares / shares.sum()


def _flags(reference: ReferenceSample, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The dense columns with two values at most in all; and those with one in the target."""
    if sparse.issparse(rows):
        return np.zeros(0, dtype=int), np.zeros(0, dtype=int)
    both = np.vstack([reference.rows, rows])
    is_between = (both > np.fmin.reduce(both)) & (both < np.fmax.reduce(both))
    is_flag = ~is_between.any(axis=0)
    varies = np.fmin.reduce(rows) < np.fmax.reduce(rows)
    return np.flatnonzero(is_flag), np.flatnonzero(is_flag & ~varies)


def moments_of(rows: Rows, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns' means and variances past their gaps, for each row of `weights`.

    A row of weights that meets only gaps takes those of all rows, or else NaN.
    """
    if sparse.issparse(rows):
        weights = weights / weights.sum(axis=1, keepdims=True)
        means = weights @ rows
        return means, np.maximum(weights @ rows**2 - means**2, 0)
    origin = np.fmin.reduce(rows)  # spares the squares a large offset
    cells = np.nan_to_num(rows - origin)
    weights = weights + 1e-15
    totals = np.maximum(weights @ ~np.isnan(rows), 1e-300)
    means = weights @ cells / totals
    return origin + means, np.maximum(weights @ cells**2 / totals - means**2, 0)


def correlations(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """With each gap at its column's mean, and zeros for a column that does not vary."""
    mean, variance = moments_of(rows, weights[None])
    varies = variance > 1e-12 * np.fmax.reduce((rows - mean) ** 2)
    z = np.nan_to_num(rows - mean) / np.sqrt(np.where(varies, variance, np.inf))
    return (z.T * weights) @ z / weights.sum()


def _beyond(change: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return np.sign(change) * np.sqrt(np.maximum(change**2 - noise, 0))


def _rms(values: np.ndarray | list) -> np.ndarray:
    return np.sqrt(np.sum(np.square(values), axis=0) / max(len(values), 1))
