"""What EP is given, and what it has found after a sweep."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from medppl.ep.solvers import Mean, Spread
from medppl.likelihoods.binary import Likelihood, Match, ScoreMoments, Sites


@dataclass(frozen=True, eq=False)
class Labels:
    """The factor Π P(y_i | f_i)^w_i · exp(t_iᵀf_i), for y = `codes`, w = `weights` and t = `tilt`.

    A weight acts as that many copies of its row. The tilt stands for rows that were not kept.
    """

    likelihood: Likelihood
    codes: np.ndarray
    weights: np.ndarray
    n_scores: int
    tilt: np.ndarray | float = 0.0


class Start(NamedTuple):
    """A guess at the cavities, and the first sites. `is_matched` says that they go together.

    `damping` is the share of the way to the next sites that the first sweep goes.
    """

    cavity: ScoreMoments
    sites: Sites
    is_matched: bool
    damping: float = 1.0

    @classmethod
    def at(cls, cavity: ScoreMoments, labels: Labels) -> Start:
        return cls(cavity, labels.likelihood.match(cavity, labels.codes).sites, True)


@dataclass(frozen=True, eq=False)
class EPFit:
    """Where a sweep leaves EP. The sites are anchored at the scores' posterior mean."""

    labels: Labels
    sites: Sites
    mean: Mean
    spread: Spread
    damping: float

    @cached_property
    def cavity(self) -> ScoreMoments:
        """The posterior without one copy of each row's site."""
        at_mean = ScoreMoments(self.sites.anchor, self.spread.cavity)
        own = np.minimum(self.labels.weights, 1)[:, None] * at_mean.times(self.sites.slope)
        return ScoreMoments(at_mean.mean - own, at_mean.spread)

    @cached_property
    def matched(self) -> Match:
        return self.labels.likelihood.match(self.cavity, self.labels.codes)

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
