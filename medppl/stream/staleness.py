"""When a posterior that was updated in passing has to be worked out afresh.

Let the weights have moved from w₀, at the last fresh fit, to w, with covariance Σ. A fresh fit
would change the gradient of the log posterior by some h, and so the mean by Σh. By Cauchy and
Schwarz, that moves no score xᵀw by more than √(hᵀΣh) of its sds. h has two parts.

The labels' part. An old row's site is the likelihood's quadratic about its score f₀, so it takes
the probability at f for p(f₀) + p′(f₀)(f − f₀). Then h = Σ x (p(f) − that line) over the old rows.

The prior's part. Its gradient is g = (w₀ − m)/s², for a learned scale s. If s² grows by a share δ,
then h = δg. The rows' growth bounds δ, and since s² follows |w − m|², so does 2gᵀ(w − w₀)/gᵀw₀.

The variances go stale too, as p′ changes. A row with a score of variance v holds the share p′v of
one direction's precision, so Σ v |Δp′| over the number of weights is the mean relative change.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from medppl.ep.posteriors import Posterior
from medppl.features.map import FeatureMap
from medppl.likelihoods.calibration import probabilities_of
from medppl.settings.prior import FixedPrior, Prior
from medppl.settings.sample import Sample
from medppl.stream.inputs import GROWTH, Inputs
from medppl.stream.memory import Memory

PROBE_ROWS = 200
STALE = 0.25  # in posterior sds
# A look costs more than one row's update. So many labels may pass without one, if they are under
# 1% of all and none moved its own score by more than SLIGHT.
UNCHECKED_LABELS = 1000
SLIGHT = 0.02


class Probes(NamedTuple):
    """The `features` of some kept rows, each of which stands for `weights` of them.

    At the last fresh fit the weights had this `mean`, these rows' scores this `variance`, and the
    prior this `gradient`, g.
    """

    features: np.ndarray
    weights: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    gradient: np.ndarray

    @classmethod
    def of(cls, features: FeatureMap, prior: Prior, sample: Sample, posterior: Posterior) -> Probes:
        """A systematic sample, in proportion to the rows' weights."""
        totals = np.cumsum(sample.weights)
        spacing = totals[-1] / PROBE_ROWS
        marks = (np.arange(PROBE_ROWS) + 0.5) * spacing
        rows, hits = np.unique(np.searchsorted(totals, marks), return_counts=True)
        X = features.of_encoded(sample.columns[rows])
        variance = posterior.scores(X).contrasts()[1]
        gradient = (posterior.mean - prior.means) / prior.sd**2
        return cls(X, hits * spacing, posterior.mean, variance, gradient)

    def error(self, posterior: Posterior, growth: float) -> float:
        """How far a fresh fit could move any score, in its sds; or thrice the change in precision.

        The rows have grown by the share `growth`.
        """
        old_scores = self.features @ self.mean.T
        new_scores = self.features @ posterior.mean.T
        from_labels = posterior.variance_of(self._labels_gradient(old_scores, new_scores))
        from_prior = (
            posterior.variance_of(self.gradient) * self._scale_change(posterior, growth) ** 2
        )
        shift = np.sqrt(from_labels + from_prior)
        return float(max(shift, 3 * self._precision_change(old_scores, new_scores)))

    def _labels_gradient(self, old_scores: np.ndarray, new_scores: np.ndarray) -> np.ndarray:
        n_scores = old_scores.shape[1]
        old = probabilities_of(old_scores)[:, -n_scores:]
        new = probabilities_of(new_scores)[:, -n_scores:]
        move = new_scores - old_scores
        common_move = np.sum(old * move, axis=1, keepdims=True)
        on_the_line = old + old * (move - common_move)
        return ((new - on_the_line).T * self.weights) @ self.features

    def _scale_change(self, posterior: Posterior, growth: float) -> float:
        """δ. The hyperprior holds the scale as four weights would, and damps the second part."""
        squared_length = np.vdot(self.gradient, self.mean)
        lengthening = np.vdot(self.gradient, posterior.mean - self.mean)
        return float(growth + 8 * abs(lengthening) / (4 + squared_length))

    def _precision_change(self, old_scores: np.ndarray, new_scores: np.ndarray) -> float:
        """An uncertain score's mean probability is that of a smaller one (MacKay, 1992)."""
        n_scores = old_scores.shape[1]
        moderation = 1 / np.sqrt(1 + np.pi / 8 * self.variance)
        old = probabilities_of(moderation * old_scores)[:, -n_scores:]
        new = probabilities_of(moderation * new_scores)[:, -n_scores:]
        change = np.abs(new * (1 - new) - old * (1 - old))
        return float(np.sum(self.weights @ (self.variance * change)) / self.mean.size)


@dataclass(frozen=True, eq=False)
class LastFit:
    """The stream at its last fresh fit: its rows, and the class totals that call for the next.

    `class_weights` were then in use. Only a dense linear model has `probes`.
    """

    n_rows: int
    due_counts: np.ndarray
    class_weights: np.ndarray
    probes: Probes | None = None

    @classmethod
    def at(
        cls,
        inputs: Inputs,
        features: FeatureMap,
        prior: Prior | FixedPrior,
        sample: Sample,
        posterior: Posterior,
    ) -> LastFit:
        class_weights = inputs.class_weights()
        held = np.bincount(sample.codes, sample.weights, sample.n_classes)
        held = held / np.where(class_weights > 0, class_weights, 1)
        due_counts = inputs.memory.counts + (GROWTH - 1) * held
        probes = None
        if isinstance(prior, Prior) and len(sample) and not (features.basis or features.is_sparse):
            probes = Probes.of(features, prior, sample, posterior)
        return cls(inputs.memory.n_rows, due_counts, class_weights, probes)

    def is_due(self, inputs: Inputs, posterior: Posterior) -> bool:
        """Whether the rows have grown, the memory is full, or the posterior has gone stale."""
        memory = inputs.memory
        if self.n_rows < inputs.options.warmup_rows or memory.n_bytes > inputs.options.budget:
            return True
        if memory.n_rows >= GROWTH * self.n_rows or (memory.counts > self.due_counts).any():
            return True
        if inputs.has_sampling_weights:
            ratio = (inputs.class_weights() + 1e-300) / (self.class_weights + 1e-300)
            if np.abs(np.log(ratio)).max() > np.log(GROWTH) / 2:
                return True
        if self.probes is None or not _is_checked(memory):
            return False
        return self.probes.error(posterior, memory.n_rows / self.n_rows - 1) > STALE


def _is_checked(memory: Memory) -> bool:
    """Whether to look after the last batch."""
    last = memory.parts[-1]
    interval = min(1 + memory.n_labels // 128, UNCHECKED_LABELS)
    has_passed_a_mark = memory.n_labels % interval < len(last.codes)
    return has_passed_a_mark or np.abs(last.optimism).max(initial=0) > SLIGHT
