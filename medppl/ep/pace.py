"""EP's pace: how far to go towards the new sites, when to find the spread again, and when to stop.

While the cavities' spread is held, a sweep is a Newton step for the mean. So a spread that is dear
to find waits until the mean has settled, and is needed only two or three times.
"""

from dataclasses import dataclass

import numpy as np

from medppl.ep.fit import EPFit
from medppl.likelihoods.binary import ScoreMoments

DEAR_ORDER = 150  # a factorisation of this order costs more than several sweeps without one
SETTLED = 0.15  # a move, in sds, after which the curvature changes little more
# Changes in single sites mostly cancel in a variance, so they may come to several tolerances.
CANCELLING, STALE = 6, 0.3
PATIENCE = 20  # sweeps, after which no spread is held and the damping tightens, to break any cycle


@dataclass
class Pace:
    """`matched_at` holds the cavities that the present sites match, if they are undamped."""

    tolerance: float
    is_dear: bool
    damping: float
    matched_at: ScoreMoments | None
    wants_spread: bool = False
    sweep: int = 0
    last: EPFit | None = None
    last_step: np.ndarray | None = None
    spread_sweep: int = -1  # the last sweep that found a spread
    spread_curvature: np.ndarray | None = None

    def is_done(self, info: EPFit, is_fresh: bool) -> bool:
        """Whether EP may end at this sweep, whose spread `is_fresh` or was held."""
        self.sweep, last, self.last = self.sweep + 1, self.last, info
        # A new spread moves the mean only at the next sweep.
        has_told = not is_fresh or self.spread_sweep == self.sweep - 1
        if is_fresh:
            self.spread_sweep, self.spread_curvature = self.sweep, info.sites.curvature
            if self.matched_at and _next_move(info, self.matched_at) <= self.tolerance:
                return True
        self.wants_spread = not self.is_dear or self.sweep >= PATIENCE
        if last:
            step = (info.mean.scores - last.mean.scores) / np.sqrt(info.spread.variance + 1e-300)
            step /= self.damping
            # Quasi-random averages are a little rough, and can keep a long run from settling.
            move, enough = np.sqrt(np.mean(step**2)), self.tolerance * max(self.sweep / 40, 1)
            is_stale = not is_fresh and self._change(info) > min(CANCELLING * enough, STALE)
            if move <= enough and has_told and not is_stale:
                return True
            self.wants_spread |= is_stale and move <= max(SETTLED, enough)
            self._relax(step)
        self.matched_at = info.cavity if self.damping == 1 else None
        return False

    def _relax(self, step: np.ndarray) -> None:
        """Take the damping that would have cancelled a swing, as in Aitken's method."""
        last, self.last_step = self.last_step, step
        swing = 0 if last is None else min(np.vdot(step, last) / (np.vdot(last, last) + 1e-300), 0)
        damping = self.damping / (1 - swing) if swing else 1.3 * self.damping
        self.damping = float(min(max(damping, 0.02), PATIENCE / self.sweep, 1))

    def _change(self, info: EPFit) -> float:
        """The share of the curvature that has changed since the spread, by each site's leverage."""
        if self.spread_curvature is None:
            return np.inf
        then, now = map(
            info.labels.likelihood.diagonal, (self.spread_curvature, info.sites.curvature)
        )
        reach = info.labels.weights[:, None] * info.spread.variance
        return float(np.vdot(np.abs(now - then), reach) / (np.vdot(now, reach) + 1e-100))


def _next_move(info: EPFit, matched_at: ScoreMoments) -> float:
    """A bound on what another sweep could change: a score in its sds, or an sd as a share.

    A site follows its row's slope to first order in the cavity's mean, and when a score moves by δ
    a logistic curvature grows by no more than exp(Cδ). The hinge has no such bound.
    """
    likelihood, (mean, _) = info.labels.likelihood, info.cavity
    shift = likelihood.C * np.abs(mean - matched_at.mean)
    if not likelihood.is_likelihood or shift.max(initial=0) > 20:
        return np.inf
    tau = info.labels.weights[:, None] * likelihood.diagonal(info.sites.curvature)
    growth, leverage = np.expm1(shift), tau * info.spread.variance
    widening = likelihood.C**2 * np.abs(info.cavity.variance - matched_at.variance)
    missed = (growth - shift + (1 + growth) * widening / 2) / likelihood.C
    return max(
        np.vdot(tau, missed**2) ** 0.5, np.vdot(leverage, growth) / max(2 * leverage.sum(), 2)
    )
