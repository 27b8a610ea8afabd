"""Expectation propagation: stand a Gaussian site in for each label, until the moments match."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from medppl import progress
from medppl.checks import ConvergenceError
from medppl.ep.margins import Cavity, Margin, Match, Sites
from medppl.ep.solvers import Mean, Solver, Spread

TOLERANCE = 0.02  # how far a sweep may still move the scores, in their own sds
MAX_SWEEPS = 300
DEAR_ORDER = 150  # a factorisation of this order costs more than several sweeps without one
SETTLED = 0.15  # a move, in sds, after which the curvature changes little more
# Changes in single sites mostly cancel in a variance, so they may come to several tolerances.
CANCELLING, STALE = 6, 0.3
PATIENCE = 20  # sweeps, after which no spread is held and the damping tightens, to break any cycle


@dataclass(frozen=True, eq=False)
class Labels:
    """The factor Π P(y_i | f_i)^w_i · exp(t_iᵀf_i), for y = `codes`, w = `weights` and t = `tilt`.

    A weight acts as that many copies of its row. The tilt stands for rows that were not kept.
    """

    margin: Margin
    codes: np.ndarray
    weights: np.ndarray
    n_scores: int
    tilt: np.ndarray | float = 0.0


class Start(NamedTuple):
    """A guess at the cavities, and the first sites. `is_matched` says that they go together."""

    cavity: Cavity
    sites: Sites
    is_matched: bool
    damping: float = 1.0

    @classmethod
    def at(cls, cavity: Cavity, labels: Labels) -> "Start":
        return cls(cavity, labels.margin.match(cavity, labels.codes).sites, True)


@dataclass(frozen=True, eq=False)
class Info:
    """Where a sweep leaves EP. The sites are anchored at the scores' posterior mean."""

    labels: Labels
    sites: Sites
    mean: Mean
    spread: Spread
    damping: float

    @cached_property
    def cavity(self) -> Cavity:
        """The posterior without one copy of each row's site."""
        at_mean = Cavity(self.sites.anchor, self.spread.cavity)
        own = np.minimum(self.labels.weights, 1)[:, None] * at_mean.times(self.sites.slope)
        return Cavity(at_mean.mean - own, at_mean.spread)

    @cached_property
    def matched(self) -> Match:
        return self.labels.margin.match(self.cavity, self.labels.codes)

    @property
    def resumed(self) -> Start:
        """The start of a run on the same labels under another prior."""
        return Start(self.cavity, self.matched.sites, True, self.damping)

    @property
    def freedom(self) -> float:
        """The effective number of weights, by the latest match.

        A spread's own count may be a few sweeps old, and separate variances count some twice.
        """
        return float(self.labels.weights @ self.matched.freedom)

    @property
    def log_held_out(self) -> np.ndarray:
        """log P(y_i | the other labels)."""
        return self.matched.log_z

    @property
    def log_evidence(self) -> float:
        """log P(y), with each site scaled to its row's Z."""
        labels, (_, slope, anchor), shift = self.labels, self.sites, self.mean.scores
        copy = np.minimum(labels.weights, 1)[:, None]
        each = slope * ((copy - 0.5) * self.cavity.times(slope) - shift / 2)
        rows = labels.weights @ (self.log_held_out + each.sum(axis=1))
        return float(rows + np.sum(labels.tilt * (anchor - shift / 2)) - self.spread.log_det / 2)


def propagate(
    solver: Solver,
    prior_mean: np.ndarray,
    labels: Labels,
    start: Start,
    tolerance: float = TOLERANCE,
) -> Info:
    """Damped parallel EP, for scores whose prior has this mean and the solver's covariance.

    While the cavities' spread is held, a sweep is a Newton step for the mean. So a spread that is
    dear to find waits until the mean has settled, and is needed only two or three times.
    """
    weights, is_dear = labels.weights[:, None], solver.order > DEAR_ORDER
    cavity, sites, is_matched, damping = start
    spread = solver.guess(weights * sites.curvature, cavity.variance) if is_dear else None
    factorised = last = last_step = None
    is_due = is_fresh = False
    for sweep in range(1, MAX_SWEEPS + 1):
        progress.tick("EP sweep")
        curvature = weights * sites.curvature
        if spread is None or is_due:
            try:
                spread = solver.spread(factorised := curvature, 1 / np.maximum(weights, 1), spread)
            except np.linalg.LinAlgError:
                break
        pull = weights * sites.at(prior_mean, labels.margin).slope + labels.tilt
        mean = solver.mean(spread, curvature, pull, last.mean if last else None)
        sites = sites.at(prior_mean + mean.scores, labels.margin)
        info = Info(labels, sites, mean, spread, damping)
        was_fresh, is_fresh, is_due = is_fresh, factorised is curvature, not is_dear
        if is_fresh and is_matched and _next_move(info, cavity) <= tolerance:
            return info
        if last:
            step = (mean.scores - last.mean.scores) / (np.sqrt(spread.variance + 1e-300) * damping)
            # Quasi-random averages are a little rough, and can keep a long run from settling.
            move, enough = np.sqrt(np.mean(step**2)), tolerance * max(sweep / 40, 1)
            is_stale = is_dear and _change(factorised, info) > min(CANCELLING * enough, STALE)
            # A new spread moves the mean only at the next sweep.
            if move <= enough and not is_stale and (was_fresh or not is_fresh):
                return info
            is_due |= is_stale and move <= max(SETTLED, enough)
            damping, last_step = min(_relaxed(damping, step, last_step), PATIENCE / sweep), step
        is_dear &= sweep < PATIENCE
        cavity, last, is_matched = info.cavity, info, damping == 1
        sites = _blended(sites, info.matched.sites, damping, labels.margin)
    raise ConvergenceError(
        f"Expectation propagation did not converge in {sweep} sweeps. Lower C, which is too "
        "high for labels this noisy, or standardise the columns."
    )


def _next_move(info: Info, matched_at: Cavity) -> float:
    """A bound on what another sweep could change: a score in its sds, or an sd as a share.

    A site follows its row's slope to first order in the cavity's mean, and when a score moves by δ
    a logistic curvature grows by no more than exp(Cδ). The hinge has no such bound.
    """
    margin, (mean, _) = info.labels.margin, info.cavity
    shift = margin.C * np.abs(mean - matched_at.mean)
    if not margin.is_likelihood or shift.max(initial=0) > 20:
        return np.inf
    tau = info.labels.weights[:, None] * margin.diagonal(info.sites.curvature)
    growth, leverage = np.expm1(shift), tau * info.spread.variance
    widening = margin.C**2 * np.abs(info.cavity.variance - matched_at.variance)
    missed = (growth - shift + (1 + growth) * widening / 2) / margin.C
    return max(
        np.vdot(tau, missed**2) ** 0.5, np.vdot(leverage, growth) / max(2 * leverage.sum(), 2)
    )


def _change(factorised: np.ndarray | None, info: Info) -> float:
    """The share by which the curvature differs from that, with sites weighed by their leverage."""
    if factorised is None:
        return np.inf
    diagonal, variance = info.labels.margin.diagonal, info.spread.variance
    then, now = diagonal(factorised), info.labels.weights[:, None] * diagonal(info.sites.curvature)
    return float(np.vdot(np.abs(now - then), variance) / (np.vdot(now, variance) + 1e-100))


def _blended(old: Sites, new: Sites, share: float, margin: Margin) -> Sites:
    """That share of the way from the old sites to the new, at the old anchor."""
    if share == 1:
        return new
    new = new.at(old.anchor, margin)
    return Sites(*(a + share * (b - a) for a, b in zip(old, new, strict=True)))


def _relaxed(damping: float, step: np.ndarray, last: np.ndarray | None) -> float:
    """The damping that would have cancelled a swing between two steps, as in Aitken's method."""
    swing = 0.0 if last is None else min(np.vdot(step, last) / (np.vdot(last, last) + 1e-300), 0)
    return float(min(max(damping / (1 - swing) if swing else 1.3 * damping, 0.02), 1.0))
