"""Each reading of a target as a NumPyro problem, and the search for its peaks."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from medppl.adaptation.density import Units, score_density
from medppl.adaptation.modes import Arguments, Mode
from medppl.adaptation.movement import Columns, View
from medppl.adaptation.reference import Reference
from medppl.features.kernels import Rows
from medppl.inference.span import padded
from medppl.models.drift import Target, balances, drifts

BINS, POINTS = 64, 1024  # that stand for scores on a line, and in more dimensions
MOST_LABELS = 256  # in the drift's likelihood; more are stood for by these
LEAST_ROWS = 20.0  # that a target counts as, however unlike the source: fewer show no shape


class Reading(NamedTuple):
    """The names of two priors, and a view with the target's `scores` about their mean `pivot`."""

    drift: str
    balance: str
    view: View
    scores: np.ndarray
    pivot: np.ndarray


class Peak(NamedTuple):
    """A mode of one reading, and the part of its log density that the model leaves out."""

    reading: Reading
    mode: Mode
    log_prior: float

    @property
    def shares(self) -> np.ndarray:
        return self.mode.sites(self.mode.centre)["balance"]


class Readings:
    """The priors that suit a target, given its encoded rows and the labelled ones among them."""

    def __init__(
        self,
        reference: Reference,
        columns: Rows,
        labelled: Rows,
        codes: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.reference, self.rows = reference, columns
        self.units, self.columns = Units.of(reference), Columns(reference, columns)
        self.density = score_density(reference, self.units)
        self.labelled = labelled[:MOST_LABELS]
        self.labels = np.eye(len(reference.balance))[codes[:MOST_LABELS]]
        self.labels *= max(len(codes) / MOST_LABELS, 1)
        self._views: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}
        self.centre = self._viewed(View.unchanged(columns.shape[1]))[1]
        self.moved = self.columns.movement(self._scores, rng)
        self.drifts = drifts(self.moved, self.units.spread)
        counts = reference.balance * reference.size(reference.balance)
        likeliest = np.argmax(self.centre @ self.density.slopes + self.density.biases)
        self.balances = balances(counts, int(likeliest))

    def peaks(self) -> list[Peak]:
        """The peaks of every reading.

        The reference is a sample too, so M new rows count as 1 / (1/M + 1/N); and as fewer if, at
        every balance found, their correlations differ from the reference's more than that explains.
        """
        matched = min(self.rows.shape[0], POINTS if len(self.centre) > 1 else np.inf)
        rows = 1 / (1 / matched + 1 / self.reference.size(self.columns.balance))
        found = [self._found(*start, rows) for start in self._starts()]
        shares = np.unique([peak.shares.round(2) + 1e-3 for peak in found], axis=0)
        likeness = max(LEAST_ROWS, *(self.columns.likeness(each / each.sum()) for each in shares))
        if likeness < rows:
            return [self._climbed(peak.reading, peak.shares, likeness) for peak in found]
        return found

    def _starts(self) -> Iterator[tuple[str, str, np.ndarray]]:
        source = self.reference.balance
        new = [source, 0.9 * self.columns.balance + 0.1 / len(source)]
        if len(source) == 2:  # where one class is easily taken for the other
            new += [np.array([0.15, 0.85]), np.array([0.85, 0.15])]
        for drift, start in product(self.drifts, new):
            yield drift, "new", start
        for drift, prior in self.drifts.items():
            yield drift, "same", source
            if prior.rescaling is None:  # rescaled, any one heap of rows looks like either class
                alone = self.balances["one class"].shares.concentration
                yield drift, "one class", alone / alone.sum()

    def _found(self, drift: str, balance: str, shares: np.ndarray, rows: float) -> Peak:
        """A view needs a balance and the balance a view, so the two take turns."""
        rescaling = self.drifts[drift].rescaling
        for _ in range(3 if balance == "new" and rescaling is not None else 1):
            view = self.columns.view(shares, rescaling)
            reading = Reading(drift, balance, view, *self._viewed(view))
            peak, before = self._climbed(reading, shares, rows), shares
            if np.abs((shares := peak.shares) - before).max() < 0.02:
                break
        return peak

    def _climbed(self, reading: Reading, shares: np.ndarray, rows: float) -> Peak:
        drift, balance = self.drifts[reading.drift], self.balances[reading.balance]
        points, weights = _compressed(reading.scores)
        labelled = self._scores(reading.view(self.labelled)) - reading.pivot
        target = Target(
            self.centre,
            points,
            rows * weights,
            _padded(labelled, 16, 16),
            _padded(self.labels, 16, 16),
            self.units.back,
            self.units.origin - np.log(self.reference.balance),
        )
        arguments = Arguments(drift.offset, drift.gain, balance.shares, self.density, target)
        mode = Mode.climbed(arguments, 0.999 * shares + 0.001 / len(shares))
        log_prior = np.log(drift.probability * balance.probability)
        return Peak(reading, mode, log_prior + rows * _log_volume(reading.scores))

    def _viewed(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        """The rows' scores about a pivot, and the pivot: their mean, with wild cells tamed."""
        if (key := np.array(view).tobytes()) not in self._views:
            scores, wild = self._scores(view(self.rows)), self.columns.wild
            tamed = scores.copy()
            tamed[wild] = self._scores(view(self.columns.tamed[wild]))
            self._views[key] = scores - tamed.mean(axis=0), tamed.mean(axis=0)
        return self._views[key]

    def _scores(self, columns: Rows) -> np.ndarray:
        return self.units(self.reference.log_odds(columns))


def _log_volume(scores: np.ndarray) -> float:
    """A view's log Jacobian. Views give different scores, which compare only at equal spread."""
    n, d = scores.shape
    inner = np.clip(scores, *np.quantile(scores, [0.025, 0.975], axis=0))
    return np.linalg.slogdet(np.cov(inner.T, ddof=0) + np.eye(d) * d / n).logabsdet / 2


def _compressed(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points and their shares of the rows. On a line, means of bins that widen in the tails."""
    if scores.shape[1] > 1:
        n = min(len(scores), POINTS)
        return _padded(scores[:n], 64, 4), _padded(np.full(n, 1 / n), 64, 4)
    place = np.arcsinh(scores[:, 0] - np.median(scores)).clip(-4, 4)
    bins = np.digitize(place, np.linspace(place.min(), place.max(), BINS + 1)[1:-1])
    counts = np.bincount(bins, minlength=BINS)
    means = np.bincount(bins, scores[:, 0], BINS) / np.maximum(counts, 1)
    return means[:, None], counts / len(scores)


def _padded(values: np.ndarray, size: int, growth: int) -> np.ndarray:
    """Zeros added up to one of a few sizes, so that few are ever compiled."""
    while size < len(values):
        size *= growth
    return padded(values, size, *values.shape[1:])
