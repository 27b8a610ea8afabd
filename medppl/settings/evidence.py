"""The marginal likelihood of a sample's labels, as a function of their scores' covariance K."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from medppl.algebra.regression import among_rows
from medppl.ep.by_class import score_by_score
from medppl.ep.fit import EPFit, Start
from medppl.ep.sweeps import propagate
from medppl.hyperparameters import Hyperprior, Mode, maximise
from medppl.likelihoods.base import ScoreMoments
from medppl.settings.sample import Sample

ROUGH = 0.05  # EP's tolerance during a search. The evidence errs by its square.


class Gram(NamedTuple):
    """K at some log scales h, and `traces`, the function from Q to each ½ tr(Q ∂K/∂h_j).

    `shares` is a rough guess at each h_j's Fisher information, for each effective parameter.
    """

    matrix: np.ndarray
    traces: Callable[[np.ndarray], np.ndarray]
    shares: np.ndarray


class KernelFit(NamedTuple):
    fit: EPFit
    log_evidence: float
    gradient: np.ndarray
    information: np.ndarray


@dataclass
class Evidence:
    """EP on a sample, for one K after another. Each run resumes from the `last`.

    `prior_mean` has a column for each score, or one for them all.
    """

    sample: Sample
    prior_mean: np.ndarray
    last: EPFit | None = None
    tolerance: float = ROUGH

    def __call__(self, gram: Gram) -> KernelFit:
        """The gradient is ½ tr(Q ∂K), where Q sums ααᵀ − (K + diag 1/τ)⁻¹ over the scores.

        α is K⁻¹ times the mean. See Rasmussen and Williams (2006), equation 5.27.
        """
        labels = self.sample.labels
        n_rows = len(self.sample)
        mean = self.prior_mean.reshape(n_rows, -1)[:, : labels.n_scores]
        mean = np.broadcast_to(mean, (n_rows, labels.n_scores))
        if self.last:
            start = self.last.resumed
        else:
            start = Start.at(ScoreMoments(mean, np.ones(mean.shape)), labels)
        solve = score_by_score([partial(among_rows, gram.matrix)], labels.likelihood)
        solution, fit = propagate(solve, mean, labels, start, self.tolerance)
        self.last = fit

        alpha, roots = solution.posterior()
        inverse = sum(root @ root.T for root in roots)
        if labels.likelihood.ties_scores:  # scores taken one by one count some parameters twice
            inverse *= fit.effective_parameters / (np.vdot(inverse, gram.matrix) + 1e-100)
        gradient = gram.traces(alpha @ alpha.T - inverse)
        return KernelFit(fit, fit.log_evidence, gradient, fit.effective_parameters * gram.shares)

    @property
    def least_gain(self) -> float:
        """A twentieth of a percent of a nat for each row and score, which EP cannot resolve."""
        return max(len(self.sample) * self.sample.n_scores / 2000, 0.1)

    @property
    def resolution(self) -> float:
        """The least difference between two modes' heights that means anything.

        Past two classes the values are rough, and each mode is found only to `least_gain`.
        """
        return 2 * self.least_gain if self.sample.labels.likelihood.ties_scores else 0.0

    def maximised(
        self,
        gram_at: Callable[[np.ndarray], Gram],
        hyperpriors: Sequence[Hyperprior],
        starts: Sequence[np.ndarray] = (),
    ) -> Mode[KernelFit]:
        """The most probable log scales, sought from the best of the `starts`. `last` ends there."""
        mode = maximise(
            lambda log_scales: self(gram_at(log_scales)),
            hyperpriors,
            starts,
            self.least_gain,
            trusts_values=not self.sample.labels.likelihood.ties_scores,
        )
        self.last = mode.evaluation.fit
        return mode

    def of_amplitude(
        self, gram: np.ndarray, fixed: np.ndarray | float, median: float, sd: float
    ) -> tuple[float, float]:
        """The best s for K = s² · gram + fixed, where log s has this hyperprior; and its height."""
        mode = self.maximised(partial(scaled_gram, gram, fixed), [Hyperprior(median, sd)])
        return float(np.exp(mode.log_scales[0])), mode.height


def scaled_gram(gram: np.ndarray, fixed: np.ndarray | float, log_scale: np.ndarray) -> Gram:
    """K = s² · gram + fixed."""
    scaled = np.exp(2 * log_scale[0]) * gram
    return Gram(fixed + scaled, lambda Q: np.array([np.vdot(Q, scaled)]), np.array([1 / 2]))
