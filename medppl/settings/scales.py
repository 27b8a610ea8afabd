"""The marginal likelihood of a linear model, as a function of its prior's scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.ep.fit import EPFit, Labels, Start
from medppl.ep.posteriors import Posterior, fit_ep, independent_prior
from medppl.ep.sweeps import TOLERANCE
from medppl.features.kernels import Rows
from medppl.hyperparameters import LEAST_GAIN, Hyperprior, maximise
from medppl.settings.sample import Sample
from medppl.terms.model import FIXED
from medppl.terms.priors import WeightPrior


class ScaledFit(NamedTuple):
    """EP at some log scales, with the gradient of its log evidence in them.

    `information` is the diagonal of their Fisher information, were the weights uncorrelated.
    """

    log_scales: np.ndarray
    posterior: Posterior
    fit: EPFit
    log_evidence: float
    gradient: np.ndarray
    information: np.ndarray


@dataclass(eq=False)
class LinearEvidence:
    """The labels of rows X, under independent weights W_kj ~ N(`mean`_kj, (`sd`_j s)²).

    s is the scale numbered `scale`_j, or 1 where that is −1. `groups` holds the coordinates of a
    pooled block, a level to a row. Each run of EP leaves the `start` for the next.
    """

    X: Rows
    labels: Labels
    mean: np.ndarray
    sd: np.ndarray
    scale: np.ndarray
    groups: np.ndarray | None = None
    start: Start | None = None
    tolerance: float = TOLERANCE

    @property
    def is_wide(self) -> bool:
        return self.groups is None and sparse.issparse(self.X)

    def prior(self, log_scales: np.ndarray) -> Posterior:
        sd = self.sd * np.exp(np.append(log_scales, 0))[self.scale]
        return independent_prior(self.mean, sd, self.labels, self.groups, is_wide=self.is_wide)

    def __call__(self, log_scales: np.ndarray) -> ScaledFit:
        """The gradient in log s is Σ (E[(W − mean)²] / prior variance − 1), over its weights.

        That is MacKay's (1992) |W − mean|² / prior variance − γ, where γ counts the weights that
        the labels determine. It is exact at a fixed point of EP (Seeger, 2005).
        """
        prior = self.prior(log_scales)
        posterior, fit = fit_ep(prior, self.X, self.labels, self.start, self.tolerance)
        self.start = fit.resumed

        squares = (posterior.mean - prior.mean) ** 2 / prior.variance
        determined = 1 - posterior.variance / prior.variance
        if self.labels.likelihood.ties_scores:  # the sites' restricted shape miscounts them
            determined *= fit.effective_parameters / (determined.sum() + 1e-100)

        def by_scale(values: np.ndarray) -> np.ndarray:
            return np.bincount(self.scale + 1, values.sum(axis=0), len(log_scales) + 1)[1:]

        gradient = by_scale(squares - determined)
        information = by_scale(2 * determined**2)
        return ScaledFit(log_scales, posterior, fit, fit.log_evidence, gradient, information)

    def maximised(
        self, hyperpriors: Sequence[Hyperprior], start: np.ndarray | None = None
    ) -> ScaledFit:
        """At the most probable log scales, sought from `start` or else from the medians."""
        mode = maximise(
            self,
            hyperpriors,
            [] if start is None else [start],
            # Wide rows report no scale, and this much changes no prediction.
            least_gain=max(self.X.shape[0] / 2000, 0.1) if self.is_wide else LEAST_GAIN,
            trusts_values=not self.labels.likelihood.ties_scores,
        )
        self.start = mode.evaluation.fit.resumed
        return mode.evaluation


class Guess(NamedTuple):
    """Where an earlier fit ended: its scales, and a start for today's sample."""

    scales: np.ndarray
    start: Start


def hyperprior(features: Rows, block: np.ndarray, n_labels: float) -> tuple[np.ndarray, ...]:
    """The centre, the sd and the least value of each block's log scale.

    A few columns say little of their scale, and null ones must not shrink a real effect away: so
    together they are always allowed an sd of 1.5 in log odds. Labels that are few for their columns
    cannot correct a scale that is too wide, so then it is lower.
    """
    size, count = max(block.max(), 0) + 1, max(int(np.sum(block == 0)), 1)
    centre, sd, lowest = np.full(size, np.log(0.5)), np.ones(size), np.full(size, -np.inf)
    if sparse.issparse(features):  # not standardised, so start from the rows' own length
        length = np.sum(features.data**2) / max(features.shape[0], 1) - 1
        centre[0], sd[0] = np.log(2) - np.log(length if length > 0 else 1) / 2, 2.0
    else:
        few = max(n_labels, 1) / (max(n_labels, 1) + 10 * count)
        centre[0], lowest[0] = np.log([2 * count**-0.25, 1.5 * count**-0.5]) + np.log(few) / 2
    return centre, sd, lowest


def choose_scales(
    features: Rows,
    sample: Sample,
    given: WeightPrior,
    shared: float | None,
    guess: Guess | None,
) -> tuple[np.ndarray, Start | None]:
    """Each block's scale s, and where EP can resume. `shared`, if given, is block 0's."""
    centre, sd, lowest = hyperprior(features, given.scale[:-1], sample.weights.sum())
    if shared:
        centre[0], sd[0] = np.log(shared), 0
    sd[np.bincount(given.scale[given.scale != FIXED], minlength=len(sd)) == 0] = 0
    resumed = guess.start if guess else None
    start = np.log(guess.scales) if guess and len(guess.scales) == len(sd) else None
    if not (sd.any() and len(sample)):
        return np.exp(centre), resumed
    mean = np.outer(given.contrast, given.mean)
    evidence = LinearEvidence(features, sample.labels, mean, given.sd, given.scale, start=resumed)
    hyperpriors = list(map(Hyperprior, np.exp(centre), sd, np.exp(lowest), strict=True))
    found = evidence.maximised(hyperpriors, start)
    return np.exp(found.log_scales), evidence.start
