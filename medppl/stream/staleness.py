"""When a posterior that was updated in passing has to be worked out afresh."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit, softmax

from medppl.ep.beliefs import Belief
from medppl.features.map import FeatureMap
from medppl.settings.prior import Prior
from medppl.settings.sample import Sample
from medppl.stream.context import GROWTH, Context

PROBE_ROWS = 200
STALE = 0.2  # in posterior sds


def _nothing() -> np.ndarray:
    return np.zeros((0, 0))


@dataclass(frozen=True, eq=False)
class Anchor:
    """The stream at its last fresh fit: its rows, and the class totals that call for the next.

    For a dense linear model, `probe` holds the features of some kept rows, `weights` the rows that
    each stands for, `mean` the weights' mean then, and `pull` the prior's slope there.
    """

    n_rows: int
    due_counts: np.ndarray
    probe: np.ndarray = field(default_factory=_nothing)
    weights: np.ndarray = field(default_factory=_nothing)
    mean: np.ndarray = field(default_factory=_nothing)
    pull: np.ndarray = field(default_factory=_nothing)

    @classmethod
    def at(
        cls, context: Context, features: FeatureMap, prior: Prior, sample: Sample, belief: Belief
    ) -> "Anchor":
        held = np.bincount(sample.codes, sample.weights, sample.n_classes)
        factors, memory = context.class_weights(), context.memory
        due = memory.counts + (GROWTH - 1) * held / np.where(factors > 0, factors, 1)
        if features.basis or features.is_sparse or len(sample) == 0:
            return cls(memory.n_rows, due)
        totals = np.cumsum(sample.weights)
        marks = (np.arange(PROBE_ROWS) + 0.5) * totals[-1] / PROBE_ROWS
        rows, hits = np.unique(np.searchsorted(totals, marks), return_counts=True)
        probe, weights = features.of_encoded(sample.columns[rows]), hits * totals[-1] / PROBE_ROWS
        pull = (belief.mean - prior.mean) / prior.sd**2
        return cls(memory.n_rows, due, probe, weights, belief.mean, pull)

    def is_due(self, context: Context, belief: Belief) -> bool:
        """Whether the rows have grown, the memory is full, or the belief has gone stale."""
        memory, options = context.memory, context.options
        return (
            self.n_rows < options.warmup_rows
            or memory.n_rows >= GROWTH * self.n_rows
            or bool((memory.counts > self.due_counts).any())
            or memory.n_bytes > options.budget
            or (len(self.probe) > 0 and self._error(belief, memory.n_rows) > STALE)
        )

    def _error(self, belief: Belief, n_rows: int) -> float:
        """How far a fresh fit could move any score, in its sds: √(hᵀΣh) for a pull h.

        A site takes the likelihood's slope as linear in the score, and one pull is all that this
        misses. The other is the prior's, as its scale may grow like the root of the rows.
        """
        then, now = self.probe @ self.mean.T, self.probe @ belief.mean.T
        if then.shape[1] == 1:
            chance = expit(then)
            missed = expit(now) - chance * (1 + (1 - chance) * (now - then))
        else:
            chance, moved = softmax(then, axis=1), now - then
            moved -= np.sum(chance * moved, axis=1, keepdims=True)
            missed = softmax(now, axis=1) - chance * (1 + moved)
        from_sites = belief.variance_of((missed.T * self.weights) @ self.probe)
        from_prior = belief.variance_of(self.pull) * (n_rows / self.n_rows - 1) ** 2
        return float(from_sites + from_prior) ** 0.5
