"""When sites that were fitted under an earlier posterior have to be fitted again."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from medppl.ep.beliefs import Belief
from medppl.features.map import FeatureMap
from medppl.settings.sample import Sample

PROBE_ROWS = 200
import os

STALE = float(os.environ.get("STALE", 0.25))  # in posterior sds


@dataclass(frozen=True, eq=False)
class Anchor:
    """The stream at its last fresh fit: its rows, and the class totals that call for the next.

    For a dense linear model, `probe` holds the features of some kept rows times C, `weights` the
    rows that each stands for, and `mean` the weights' mean then.
    """

    n_rows: int
    due_counts: np.ndarray
    probe: np.ndarray
    weights: np.ndarray
    mean: np.ndarray

    @classmethod
    def at(
        cls,
        features: FeatureMap,
        sample: Sample,
        belief: Belief,
        n_rows: int,
        due: np.ndarray,
        C: float,
    ) -> "Anchor":
        if features.basis or features.is_sparse or len(sample) == 0:
            return cls(n_rows, due, np.zeros((0, 0)), np.zeros(0), np.zeros((0, 0)))
        totals = np.cumsum(sample.weights)
        marks = (np.arange(PROBE_ROWS) + 0.5) * totals[-1] / PROBE_ROWS
        rows, hits = np.unique(np.searchsorted(totals, marks), return_counts=True)
        probe = min(C, 2) * features.of_encoded(sample.columns[rows])
        return cls(n_rows, due, probe, hits * totals[-1] / PROBE_ROWS, belief.mean)

    def is_stale(self, belief: Belief) -> bool:
        """Whether fitting the sites again could move any score by STALE of its sd.

        A site takes the likelihood's slope as linear in the score. What that misses, summed over
        the rows, is a pull h on the weights, which moves no score by more than √(hᵀΣh) sds.
        """
        if len(self.probe) == 0:
            return False
        then, now = self.probe @ self.mean.T, self.probe @ belief.mean.T
        if then.shape[1] == 1:
            chance = expit(then)
            missed = expit(now) - chance * (1 + (1 - chance) * (now - then))
        else:
            chance, moved = softmax(then, axis=1), now - then
            moved -= np.sum(chance * moved, axis=1, keepdims=True)
            missed = softmax(now, axis=1) - chance * (1 + moved)
        return belief.variance_of((missed.T * self.weights) @ self.probe) > STALE**2
