"""When a posterior that was updated in passing has to be worked out afresh."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit, softmax

from medppl.ep.posteriors import Posterior
from medppl.features.map import FeatureMap
from medppl.settings.prior import Prior
from medppl.settings.sample import Sample
from medppl.stream.inputs import GROWTH, Inputs
from medppl.stream.memory import Memory

PROBE_ROWS = 200
STALE = 0.25  # in posterior sds
# So many labels may pass without a look, if they are under 1% of all and each moved its score less.
UNCHECKED_LABELS, SLIGHT = 1000, 0.02


def _nothing() -> np.ndarray:
    return np.zeros((0, 0))


@dataclass(frozen=True, eq=False)
class LastFit:
    """The stream at its last fresh fit: its rows, and the class totals that call for the next.

    For a dense linear model, `probe` holds the features of some kept rows, `weights` the rows that
    each stands for, `mean` the weights' mean then, `variance` their scores', and `pull` the prior's
    slope there.
    """

    n_rows: int
    due_counts: np.ndarray
    probe: np.ndarray = field(default_factory=_nothing)
    weights: np.ndarray = field(default_factory=_nothing)
    mean: np.ndarray = field(default_factory=_nothing)
    variance: np.ndarray = field(default_factory=_nothing)
    pull: np.ndarray = field(default_factory=_nothing)

    @classmethod
    def at(
        cls,
        inputs: Inputs,
        features: FeatureMap,
        prior: Prior,
        sample: Sample,
        posterior: Posterior,
    ) -> LastFit:
        held = np.bincount(sample.codes, sample.weights, sample.n_classes)
        factors, memory = inputs.class_weights(), inputs.memory
        due = memory.counts + (GROWTH - 1) * held / np.where(factors > 0, factors, 1)
        if features.basis or features.is_sparse or len(sample) == 0:
            return cls(memory.n_rows, due)
        totals = np.cumsum(sample.weights)
        marks = (np.arange(PROBE_ROWS) + 0.5) * totals[-1] / PROBE_ROWS
        rows, hits = np.unique(np.searchsorted(totals, marks), return_counts=True)
        probe, weights = features.of_encoded(sample.columns[rows]), hits * totals[-1] / PROBE_ROWS
        pull = (posterior.mean - prior.mean) / prior.sd**2
        return cls(
            memory.n_rows,
            due,
            probe,
            weights,
            posterior.mean,
            posterior.scores(probe).contrasts()[1],
            pull,
        )

    def is_due(self, inputs: Inputs, posterior: Posterior) -> bool:
        """Whether the rows have grown, the memory is full, or the belief has gone stale."""
        memory, options = inputs.memory, inputs.options
        return (
            self.n_rows < options.warmup_rows
            or memory.n_rows >= GROWTH * self.n_rows
            or bool((memory.counts > self.due_counts).any())
            or memory.n_bytes > options.budget
            or (
                len(self.probe) > 0
                and _is_checked(memory)
                and self._error(posterior, memory.n_rows) > STALE
            )
        )

    def _error(self, posterior: Posterior, n_rows: int) -> float:
        """How far a fresh fit could move any score, in its sds, or twice any sd's relative change.

        A pull h moves no score by more than √(hᵀΣh) sds. A site takes the likelihood's slope as
        linear in the score, and one pull is all that this misses. The other is the prior's, whose
        scale follows the weights' length, and may grow like the root of the rows.
        """
        then, now = self.probe @ self.mean.T, self.probe @ posterior.mean.T
        before, after = _chances(then), _chances(now)
        moved = now - then
        if moved.shape[1] > 1:
            moved -= np.sum(before * moved, axis=1, keepdims=True)
        else:
            moved *= 1 - before
        missed = (after - before * (1 + moved)).T * self.weights
        length = np.vdot(self.pull, self.mean)
        stretch = abs(np.vdot(self.pull, posterior.mean) - length) / (1 + length / 4)
        from_prior = (
            posterior.variance_of(self.pull) * (n_rows / self.n_rows - 1 + 2 * stretch) ** 2
        )
        # Each row's leverage, as its score's uncertainty moderates it, shows a change in precision.
        old, new = (_chances(f / np.sqrt(1 + np.pi / 8 * self.variance)) for f in (then, now))
        bent = self.weights @ (self.variance * np.abs(new * (1 - new) - old * (1 - old)))
        shift = np.sqrt(posterior.variance_of(missed @ self.probe) + from_prior)
        return float(max(shift, 3 * bent.sum() / self.mean.size))


def _is_checked(memory: Memory) -> bool:
    """Whether to look after the last batch. A look costs more than one row's update."""
    last = memory.parts[-1]
    step = min(1 + memory.n_labels // 128, UNCHECKED_LABELS)
    return memory.n_labels % step < len(last.codes) or np.abs(last.optimism).max(initial=0) > SLIGHT


def _chances(scores: np.ndarray) -> np.ndarray:
    return expit(scores) if scores.shape[1] == 1 else softmax(scores, axis=1)
