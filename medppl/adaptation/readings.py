"""Each reading of a target's scores as a NumPyro problem, and the search for its modes."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from medppl.adaptation.correction import DriftDraws, Rescaling
from medppl.adaptation.density import Units, local_calibration, score_density
from medppl.adaptation.laplace import Approximation, Arguments
from medppl.adaptation.movement import ColumnMoments
from medppl.features.kernels import Rows
from medppl.models.drift import Target, balances, drifts

BINS = 64  # that stand for scores on a line
POINTS = 1024  # that stand for scores in more dimensions
MOST_LABELS = 256  # in the drift's likelihood; more are stood for by these
LEAST_ROWS = 20.0  # that a target counts as, however unlike the source: fewer show no shape
NEGLIGIBLE = 15.0  # nats below the highest comparable peak


class Labelled(NamedTuple):
    """The target's rows that have a label."""

    rows: Rows
    codes: np.ndarray


class Reading(NamedTuple):
    """The names of two priors, and the rescaled target's `scores` about their mean, `pivot`."""

    drift: str
    balance: str
    rescaling: Rescaling
    scores: np.ndarray
    pivot: np.ndarray


class Peak(NamedTuple):
    """A mode of one reading, and the part of its log density that the model leaves out."""

    reading: Reading
    mode: Approximation
    log_prior: float

    @property
    def shares(self) -> np.ndarray:
        return self.mode.sites(self.mode.peak)["balance"]

    @property
    def height(self) -> float:
        return self.log_prior + self.mode.log_evidence

    def rivals(self, peaks: list[Peak]) -> list[Approximation]:
        """The other modes of the same reading."""
        return [p.mode for p in peaks if p is not self and p.reading[:2] == self.reading[:2]]


class Readings:
    """The priors that suit the target's `rows`, given their moments beside the reference's."""

    def __init__(
        self, moments: ColumnMoments, rows: Rows, likeliest: int, rng: np.random.Generator
    ) -> None:
        self.moments = moments
        self.reference = reference = moments.reference
        self.rows = rows
        self.units = Units.of(reference)
        self.density = score_density(reference, self.units)
        self._known_scores: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}
        scores, self.centre = self._centred_scores(Rescaling())
        points = self.centre + _compressed(scores)[0]
        self.recalibration = local_calibration(reference, self.units, self.density, points)
        self.movement = moments.movement(self._scores, rng)
        self.drifts = drifts(self.movement, self.units.sd)
        counts = reference.balance * reference.size(reference.balance)
        # A target of one class is the columns' `likeliest`, but after a drift the scores'.
        by_scores = int(np.argmax(self.centre @ self.density.slopes + self.density.biases))
        self.balances = {
            drift: balances(counts, likeliest if drift == "none" else by_scores)
            for drift in self.drifts
        }

    def peaks(self, labelled: Labelled) -> list[Peak]:
        """The distinct peaks of every reading.

        The reference is a sample too, so M new rows count as 1 / (1/M + 1/N); and as fewer if, at
        every balance found, their correlations differ from the reference's more than that explains.
        """
        matched = min(self.rows.shape[0], POINTS if len(self.centre) > 1 else np.inf)
        size = 1 / (1 / matched + 1 / self.reference.size(self.moments.balance))
        found = [self._searched(*start, size, labelled) for start in self._starts()]
        shares = np.unique([peak.shares.round(2) + 1e-3 for peak in found], axis=0)
        likeness = max(LEAST_ROWS, *(self.moments.likeness(each / each.sum()) for each in shares))
        if likeness < size:
            found = [self._peak(p.reading, p.shares, likeness, labelled) for p in found]
        return _distinct(found)

    def draws(self, peak: Peak, points: np.ndarray) -> DriftDraws:
        """A mode's points, from standard units to log odds."""
        sites = peak.mode.sites(points)
        gain = sites["gain"][..., None]
        offset = (self.centre + sites["offset"] - gain * peak.reading.pivot) @ self.units.back
        offset += (1 - gain) * self.units.origin
        tilt = np.log(sites["balance"] / self.reference.balance)
        return DriftDraws(sites["gain"], as_log_odds(offset), as_log_odds(tilt), sites["balance"])

    def _starts(self) -> Iterator[tuple[str, str, np.ndarray]]:
        source = self.reference.balance
        new = [source, 0.9 * self.moments.balance + 0.1 / len(source)]
        if len(source) == 2:  # where one class is easily taken for the other
            new += [np.array([0.15, 0.85]), np.array([0.85, 0.15])]
        for drift, start in product(self.drifts, new):
            if drift != "none" or start is new[1]:  # without drift, π has one mode
                yield drift, "new", start
        for drift, prior in self.drifts.items():
            yield drift, "same", source
            if prior.rescaling is None:  # rescaled, any one heap of rows looks like either class
                alone = self.balances[drift]["one class"].shares.concentration
                yield drift, "one class", alone / alone.sum()

    def _searched(
        self, drift: str, balance: str, shares: np.ndarray, size: float, labelled: Labelled
    ) -> Peak:
        """A rescaling needs a balance and the balance a rescaling, so the two take turns."""
        limit = self.drifts[drift].rescaling
        for _ in range(3 if balance == "new" and limit is not None else 1):
            rescaling = self.moments.rescaling(shares, limit)
            reading = Reading(drift, balance, rescaling, *self._centred_scores(rescaling))
            peak = self._peak(reading, shares, size, labelled)
            if np.abs(peak.shares - shares).max() < 0.02:
                break
            shares = peak.shares
        return peak

    def _peak(self, reading: Reading, shares: np.ndarray, size: float, labelled: Labelled) -> Peak:
        drift = self.drifts[reading.drift]
        balance = self.balances[reading.drift][reading.balance]
        points, weights = _compressed(reading.scores)
        known = self._scores(reading.rescaling(labelled.rows[:MOST_LABELS])) - reading.pivot
        labels = np.eye(len(shares))[labelled.codes[:MOST_LABELS]]
        labels *= max(len(labelled.codes) / MOST_LABELS, 1)
        target = Target(
            centre=self.centre,
            scores=points,
            counts=size * weights,
            recalibration=self.recalibration ** (reading.drift == "none"),
            labelled=_padded(known, 16, 16),
            labels=_padded(labels, 16, 16),
            slopes=self.units.back,
            biases=self.units.origin - np.log(self.reference.balance),
        )
        arguments = Arguments(drift.offset, drift.gain, balance.shares, self.density, target)
        mode = Approximation.nearest(arguments, 0.999 * shares + 0.001 / len(shares))
        log_prior = np.log(drift.probability * balance.probability)
        return Peak(reading, mode, log_prior + size * _log_volume(reading.scores))

    def _centred_scores(self, rescaling: Rescaling) -> tuple[np.ndarray, np.ndarray]:
        """The rows' scores about a pivot, and the pivot: their mean, with wild cells tamed."""
        key = np.concatenate([rescaling.scale, rescaling.shift]).tobytes()
        if key not in self._known_scores:
            scores = self._scores(rescaling(self.rows))
            tamed = scores.copy()
            tamed[self.moments.wild] = self._scores(rescaling(self.moments.tamed))
            self._known_scores[key] = scores - tamed.mean(axis=0), tamed.mean(axis=0)
        return self._known_scores[key]

    def _scores(self, rows: Rows) -> np.ndarray:
        if rows.shape[0] == 0:
            return np.zeros((0, len(self.units.sd)))
        return self.units(self.reference.source.mean_log_odds(rows))


def as_log_odds(logits: np.ndarray) -> np.ndarray:
    """Two classes have one score, the second logit less the first."""
    return np.diff(logits) if logits.shape[-1] == 2 else logits


def _distinct(peaks: list[Peak]) -> list[Peak]:
    """Each peak once, if it has no drift or matters among drifts, or those of a new balance."""
    kept: list[Peak] = []
    for peak in sorted(peaks, key=lambda each: -each.height):
        peers = [each for each in peaks if each.reading.drift != "none"]
        if peak.reading.balance == "new":
            peers = [each for each in peers if each.reading.balance == "new"]
        highest = max(each.height for each in peers)
        matters = peak.reading.drift == "none" or peak.height > highest - NEGLIGIBLE
        if matters and not any(mode.holds(peak.mode) for mode in peak.rivals(kept)):
            kept.append(peak._replace(mode=peak.mode.with_curvature()))
    return kept


def _log_volume(scores: np.ndarray) -> float:
    """A rescaling's log Jacobian. Each gives other scores, which compare only at equal spread."""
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
    return np.concatenate([values, np.zeros((size - len(values), *values.shape[1:]))])
