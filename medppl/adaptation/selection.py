"""What the columns' histograms say: are the new rows selected, mixed afresh, or drifted?

Rows that were selected on some columns keep P(y | x), and weighting the reference to match those
columns explains all the others. A new class balance explains every column too. A drift does not.
Each of the three has a marginal likelihood, as a product over the columns (a composite likelihood).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit, gammaln, logsumexp, ndtri

from medppl.adaptation.movement import ColumnMoments, closest_mix, correlations, moments_of
from medppl.adaptation.reference import ReferenceSample, effective_size
from medppl.features.kernels import Rows, dense
from medppl.models.drift import CHANGE

DOUBT = 1e-3  # the chance of a reading that this rough likelihood rules out
FEW = 4  # the most columns that rows are selected on, or that drift alone
BINS = 12
COLUMNS = 64  # the most numeric columns that are compared
# Dirichlet concentrations of a changed histogram about the old one: from anything to nearly none.
CONCENTRATIONS = np.geomspace(1, 1000, 7)


@dataclass(frozen=True, eq=False)
class Histogram:
    """A column, or a weighted sum: the reference's `cells` and `bins`, the target's `counts`.

    The last bin holds the gaps. `edges` is None for levels. `base` are the reference's own weights.
    Each log evidence is that of the counts, given other `weights` on the reference, which sum to 1.
    The likelihood is raised to `power`.
    """

    columns: tuple[int, ...]
    cells: np.ndarray
    bins: np.ndarray
    counts: np.ndarray
    edges: np.ndarray | None
    base: np.ndarray
    power: float = 1.0

    @classmethod
    def of(
        cls,
        columns: tuple[int, ...],
        cells: np.ndarray,
        new: np.ndarray,
        is_number: bool,
        base: np.ndarray,
    ) -> Histogram:
        """Numbers are cut at the quantiles of both samples together, and at the ends of each."""
        present = [np.sort(each[~np.isnan(each)]) for each in (cells, new)]
        values = np.unique(np.concatenate(present))
        starts = values[1:]
        is_number = is_number and len(starts) > 0 and all(len(each) for each in present)
        if is_number:
            shares = np.concatenate([np.full(len(each), 1 / len(each)) for each in present])
            levels = np.arange(1, BINS) / BINS
            cuts = np.quantile(np.hstack(present), levels, weights=shares, method="inverted_cdf")
            after = np.searchsorted(values, [*cuts, *(each[-1] for each in present)]) + 1
            at = np.searchsorted(values, [each[0] for each in present])
            starts = values[np.intersect1d([*after, *at], np.arange(1, len(values)))]
        edges = (starts + values[np.searchsorted(values, starts) - 1]) / 2
        counts = np.bincount(_binned(new, edges), minlength=len(edges) + 2)
        return cls(
            columns, cells, _binned(cells, edges), counts, edges if is_number else None, base
        )

    def shares(self, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self.bins, weights, len(self.counts))

    def raking_factors(self, weights: np.ndarray) -> np.ndarray:
        """The factor on each row that matches the shares. One unselected row keeps it above 0."""
        return 1 + self.counts[self.bins] / self.shares(weights)[self.bins]

    def log_unchanged(self, weights: np.ndarray) -> float:
        return self._log_likelihood(*self._prediction(weights))

    def log_changed(self, weights: np.ndarray) -> float:
        """The shares have changed in any way, by an unknown amount."""
        shares, size = self._prediction(weights)
        found = [self._log_likelihood(shares, size, each) for each in CONCENTRATIONS]
        return logsumexp(found, b=1 / len(found))

    def log_selected(self, weights: np.ndarray) -> float:
        """Rows were chosen by this column: a number by a range with soft ends, or seldom otherwise.

        The ends have normal priors on the scale of the reference's normal scores.
        """
        if self.edges is None:
            return self.log_changed(weights)
        values, below, place = self._distribution(weights)
        scores = ndtri(below.clip(1e-4, 1 - 1e-4))
        normal_scores = np.append(scores, 0)[place]
        is_gap = np.isnan(self.cells)

        def shares(z: np.ndarray) -> np.ndarray:
            slope = np.exp(1.5 + 1.5 * z[0])
            above_lower = expit(slope * (normal_scores - 2 * (z[1] - 1)))
            below_upper = expit(slope * (2 * (z[2] + 1) - normal_scores))
            taken = weights * (np.where(is_gap, expit(3 * z[3]), above_lower * below_upper) + 1e-9)
            return self.shares(taken / taken.sum())

        occupied = np.flatnonzero(self.counts[:-1])
        ends = np.r_[-np.inf, self.edges, np.inf][[occupied[0], occupied[-1] + 1]]
        lower, upper = np.interp(ends, values, scores).clip(-2.5, 2.5)
        size = effective_size(weights * self.raking_factors(weights))
        z, covariance = self._fitted(shares, [0, lower / 2 + 1, upper / 2 - 1, 0], size)
        in_range = self._log_likelihood(shares(z), size) + _log_occam(z, covariance)
        # Whatever the rule, it takes a uniform share of the rows, and cannot reach beyond them.
        total = self.counts.sum()
        unreachable = self.counts[self.shares(weights) == 0].sum()
        otherwise = self.log_changed(weights) + np.log(size / effective_size(weights))
        otherwise += unreachable * np.log(total / (total + size))
        return logsumexp([in_range, otherwise], b=[0.9, 0.1])

    def log_rescaled(self, weights: np.ndarray) -> float:
        """The column moved by N(0, 1) of its sds, and half the time its log scale by N(0, 0.3²)."""
        if self.edges is None:
            return -np.inf
        edges = self.edges
        values, below, _ = self._distribution(weights)
        # The search needs a smooth distribution function. The evidence is that of the real cells.
        levels = np.linspace(0, 1, 33)
        knots = np.interp(levels, below, values)
        centre = knots[1:-1].mean()
        sd = knots[1:-1].std() or 1.0
        gaps = self.shares(weights)[-1]

        def old_edges(z: np.ndarray) -> np.ndarray:
            return centre + (edges - centre - sd * z[0]) * np.exp(-0.3 * z[1])

        def shares(z: np.ndarray) -> np.ndarray:
            cumulative = np.interp(old_edges(z), knots, levels)
            return np.append((1 - gaps) * np.diff(cumulative, prepend=0, append=1), gaps)

        size = effective_size(weights)
        median = np.interp(self.counts[:-1].sum() / 2, self.counts[:-2].cumsum(), edges)
        z, covariance = self._fitted(shares, [(median - np.median(knots)) / sd, 0], size)
        moved = np.bincount(_binned(self.cells, old_edges(z)), weights, len(self.counts))
        log_likelihood = self._log_likelihood(moved, size)
        if len(self.columns) > 1:
            return log_likelihood  # a sum moves with its columns, which pay for that
        savage_dickey = -(z[1] ** 2 / covariance[1, 1] + np.log(covariance[1, 1])) / 2
        return log_likelihood + _log_occam(z, covariance) + logsumexp([0, savage_dickey], b=0.5)

    def _distribution(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct values, their mid-ranks as shares, and each cell's place among them."""
        values, place = np.unique(self.cells, return_inverse=True)
        values = values[~np.isnan(values)]
        masses = np.bincount(place, weights)[: len(values)]
        return values, (masses.cumsum() - masses / 2) / masses.sum(), place

    def _prediction(self, weights: np.ndarray) -> tuple[np.ndarray, float]:
        """The shares under these weights, and the size of sample that they are as good as.

        Weights add noise to a column that they have no bearing on, so the James–Stein factor
        shrinks the shares to the unweighted ones.
        """
        base = self.shares(self.base)
        change = self.shares(weights) - base
        filled = base > 0
        signal = np.sum(change[filled] ** 2 / base[filled]) / max(filled.sum() - 1, 1)
        noise = max(1 / effective_size(weights) - 1 / effective_size(self.base), 0)
        kept = 1 - noise / signal if signal > noise else 0.0
        return base + kept * change, 1 / (1 / effective_size(self.base) + kept * noise)

    def _log_likelihood(self, shares: np.ndarray, size: float, limit: float = np.inf) -> float:
        """The Dirichlet-multinomial, after `size` rows with these shares.

        Levels have Jeffreys' prior. Numbers have one more row beyond each end, as ranks do.
        A finite `limit` on the concentration adds the variance of a change.
        """
        alpha = size * shares + (0.5 if self.edges is None else 2 / len(shares))
        alpha /= 1 + alpha.sum() / limit
        normaliser = gammaln(alpha.sum() + self.counts.sum()) - gammaln(alpha.sum())
        return self.power * (np.sum(gammaln(alpha + self.counts) - gammaln(alpha)) - normaliser)

    def _fitted(
        self, shares: Callable[[np.ndarray], np.ndarray], start: list[float], size: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mode and covariance of z ~ N(0, I), by Gauss–Newton on √shares(z)."""
        total = self.counts.sum()
        sd = np.sqrt((1 / total + 1 / size) / self.power) / 2
        floor = 0.25 / total + 0.25 / size

        def residuals(z: np.ndarray) -> np.ndarray:
            misfit = np.sqrt(shares(z) + floor) - np.sqrt(self.counts / total + floor)
            return np.append(misfit / sd, z)

        fit = least_squares(residuals, np.clip(start, -8, 8), bounds=(-9, 9), ftol=1e-3)
        return fit.x, np.linalg.inv(fit.jac.T @ fit.jac)


class Selection(NamedTuple):
    """What chose the rows, each row's relative chance, and that part of the log evidence."""

    histograms: list[Histogram]
    factors: np.ndarray
    log_evidence: float

    @property
    def columns(self) -> list[int]:
        return sorted({column for each in self.histograms for column in each.columns})


class Histograms:
    """The categorical columns, and the numeric ones that moved most or best tell the classes.

    Rows may be chosen by a sum of columns, such as a risk score, so the likeliest has a histogram
    too. Columns that repeat each other share one vote: each has the power 1 / Σ r², over all.
    """

    def __init__(self, reference: ReferenceSample, rows: Rows, moments: ColumnMoments) -> None:
        self.reference = reference
        self.n_rows = rows.shape[0]
        self.categorical = moments.categorical
        self.base = reference.balance @ reference.members
        moved = moments.numeric[np.argsort(-moments.standardised_moves())[: 2 * FEW]]
        informative = moments.numeric[np.argsort(-moments.information)[:COLUMNS]]
        levels = _bounded(moments.categorical, reference, rows)
        columns = np.unique([*levels, *moved[:FEW], *informative])
        numbers = np.setdiff1d(moments.numeric, moments.flags)
        cells = dense(reference.rows[:, columns])
        new = dense(rows[:, columns])
        found = [
            Histogram.of((column,), cells[:, j], new[:, j], column in numbers, self.base)
            for j, column in enumerate(columns.tolist())
        ]
        found += self._discriminant(rows, np.intersect1d(moved, numbers))
        bins = np.transpose([each.bins for each in found])
        squares = correlations(bins, self.base) ** 2 - 1 / effective_size(self.base)
        powers = 1 / np.maximum(squares.sum(axis=1), 1)
        self.all = [replace(each, power=p) for each, p in zip(found, powers, strict=True)]

    def selection(self) -> Selection:
        """The selection that best explains the target, if nothing else has changed."""
        single = [each for each in self.all if len(each.columns) == 1]
        choices = [single, self.all] if len(single) < len(self.all) else [single]
        found = [self._forward_search(each, lambda *_: self.reference.balance) for each in choices]
        return max(found, key=lambda each: self.log_selected(each)[0])

    def selection_of_levels(self) -> Selection:
        """The changes in the categorical columns' mixes that no class balance explains."""
        levels = [each for each in self.all if each.columns[0] in self.categorical]
        return self._forward_search(levels, self.closest_balance)

    def closest_balance(self, histograms: Sequence[Histogram], factors: np.ndarray) -> np.ndarray:
        """The class balance of least χ², before selection, with a weak prior at the source's."""
        source = self.reference.balance
        selected = self.reference.reweighted(factors)
        noise = 1 / self.n_rows + 1 / selected.size(selected.balance)
        gaps = [np.eye(len(source)) - selected.balance]
        for each in histograms:
            by_class = np.array([each.shares(weights) for weights in selected.members])
            observed = each.counts / self.n_rows
            variance = noise * ((by_class.mean(axis=0) + observed) / 2 + noise)
            gaps.append((by_class - observed) / np.sqrt(variance))
        balance = (closest_mix(np.hstack(gaps)) + 1e-6) * source / selected.balance
        return balance / balance.sum()

    def likeliest_class(self, levels: Selection) -> int:
        """The class whose own histograms the target's are most like."""
        others = [each for each in self.all if each not in levels.histograms]
        members = self.reference.reweighted(levels.factors).members
        return int(np.argmax([sum(each.log_unchanged(w) for each in others) for w in members]))

    def log_selected(self, selection: Selection) -> np.ndarray:
        """Log prior times evidence: of this selection alone, and of other columns' refuting it."""
        if not selection.columns:
            return np.full(2, -np.inf)
        others = self._log_drift_or_not(selection, _normalised(self.base * selection.factors))
        return np.log(1 - CHANGE) + others + np.log([1 - CHANGE, DOUBT])

    def log_mixed(self, levels: Selection, balance: np.ndarray | None) -> np.ndarray:
        """Log prior times evidence, without drift and with it, after a selection of `levels`.

        A new `balance` pays the BIC's charge for each share that was fitted. None is the same one.
        """
        reference = self.reference.reweighted(levels.factors)
        if balance is None:
            balance = reference.balance
            log_prior = np.log(1 - CHANGE)
        else:
            n_fitted = max(np.sum(balance > 1 / self.n_rows) - 1, 1)
            log_prior = np.log(CHANGE) - n_fitted * np.log(self.n_rows) / 2
        log_evidences = self._log_drift_or_not(levels, balance @ reference.members)
        return log_prior + log_evidences + np.log([1 - CHANGE, CHANGE])

    def _discriminant(self, rows: Rows, columns: np.ndarray) -> list[Histogram]:
        """Fisher's discriminant of the target from the reference, if a few columns have a part."""
        cells = dense(self.reference.rows[:, columns])
        mean, variance = moments_of(cells, self.base[None])
        unit = 1 / np.sqrt(np.where(variance > 0, variance, np.inf))
        cells = np.nan_to_num((cells - mean) * unit)
        new = np.nan_to_num((dense(rows[:, columns]) - mean) * unit)
        noise = 1 / self.n_rows + 1 / effective_size(self.base)
        kept = np.arange(len(columns))
        while len(kept) > 1:  # backward elimination
            covariance = (cells[:, kept].T * self.base) @ cells[:, kept]
            precision = np.linalg.inv(covariance + 1e-3 * np.eye(len(kept)))
            slopes = precision @ new[:, kept].mean(axis=0)
            z = np.abs(slopes) / np.sqrt(noise * precision.diagonal())
            if len(kept) <= FEW and z.min() > 3:
                sums = cells[:, kept] @ slopes, new[:, kept] @ slopes
                return [Histogram.of(tuple(columns[kept].tolist()), *sums, True, self.base)]
            kept = np.delete(kept, z.argmin())
        return []

    def _log_drift_or_not(self, selection: Selection, weights: np.ndarray) -> np.ndarray:
        """Without drift; and with it, which rescales a few columns or changes any of them."""
        histograms = [each for each in self.all if each not in selection.histograms]
        unchanged = np.array([each.log_unchanged(weights) for each in histograms])
        gains = np.array([each.log_changed(weights) for each in histograms]) - unchanged
        is_sum = np.array([len(each.columns) > 1 for each in histograms], dtype=bool)

        def rescaled(which: np.ndarray) -> np.ndarray:
            return np.array([histograms[j].log_rescaled(weights) - unchanged[j] for j in which])

        order = np.argsort(-gains)
        worst = order[~is_sum[order]][:FEW]
        few = _log_some(rescaled(worst), 1 / (1 + len(self.all)))
        drift = [few + rescaled(np.flatnonzero(is_sum)).sum(), _log_some(gains, 0.5)]
        return selection.log_evidence + unchanged.sum() + np.array([0, logsumexp(drift, b=0.5)])

    def _forward_search(
        self,
        candidates: list[Histogram],
        balance_of: Callable[[list[Histogram], np.ndarray], np.ndarray],
    ) -> Selection:
        """Take the column that differs most, rake the reference to it, and go on while that pays.

        No column differs more than the one that chose the rows (the data processing inequality).
        """
        chosen: list[Histogram] = []
        factors = np.ones(len(self.reference.codes))
        log_evidence = 0.0
        log_prior = np.log(0.5 / max(len(self.all), 1))
        while len(chosen) < min(FEW, len(candidates)):
            others = [each for each in candidates if each not in chosen]
            weights = _normalised(balance_of(others, factors) @ self.reference.members * factors)
            best = max(others, key=lambda h: h.log_changed(weights) - h.log_unchanged(weights))
            # A sum pays for the choice of each column, and the BIC's charge for its direction.
            direction = (len(best.columns) - 1) * np.log(self.n_rows) / 2
            found = len(best.columns) * log_prior - direction + best.log_selected(weights)
            if found < best.log_unchanged(weights):
                break
            chosen.append(best)
            others.remove(best)
            log_evidence += found
            factors = _raked(chosen, balance_of(others, factors) @ self.reference.members)
        return Selection(chosen, factors, log_evidence)


def _bounded(categorical: np.ndarray, reference: ReferenceSample, rows: Rows) -> np.ndarray:
    """Of many flags, those that changed most and a sample of the rest; and all levels."""
    if len(categorical) <= COLUMNS:
        return categorical
    mean, variance = moments_of(reference.rows, reference.balance[None] @ reference.members)
    changes = (moments_of(rows, np.ones((1, rows.shape[0])))[0] - mean) ** 2 / (variance + 1e-12)
    changed = categorical[np.argsort(-changes[0, categorical])[:FEW]]
    spaced = categorical[:: -(-len(categorical) // COLUMNS)]
    return np.unique([*changed, *spaced, *reference.source.categories])


def _raked(histograms: list[Histogram], weights: np.ndarray) -> np.ndarray:
    """Factors that match each histogram, by iterative proportional fitting (Deming and Stephan)."""
    factors = np.ones((len(histograms), len(weights)))
    for _ in range(10):
        for k, histogram in enumerate(histograms):
            factors[k] = 1
            factors[k] = histogram.raking_factors(_normalised(weights * factors.prod(axis=0)))
    return factors.prod(axis=0)


def _log_some(log_factors: np.ndarray, chance: float) -> float:
    """The log Bayes factor for a change in one column or more, if each has this prior chance."""
    log_odds = np.sum(np.logaddexp(0, log_factors + np.log(chance / (1 - chance))))
    if log_odds == 0:
        return -np.inf
    return log_odds + np.log(-np.expm1(-log_odds)) - np.log((1 - chance) ** -len(log_factors) - 1)


def _log_occam(z: np.ndarray, covariance: np.ndarray) -> float:
    """What Laplace's approximation adds to the log likelihood at the mode, for z ~ N(0, I)."""
    return (np.linalg.slogdet(covariance).logabsdet - z @ z) / 2


def _binned(cells: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(cells), len(edges) + 1, np.searchsorted(edges, cells))


def _normalised(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum()
