"""The marginal likelihood of a linear model, as a function of its prior's scales."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.ep.fit import EPFit, Labels, Start
from medppl.ep.grouped import SplitRows
from medppl.ep.posteriors import Posterior, fit_ep, independent_prior
from medppl.ep.sweeps import TOLERANCE
from medppl.features.kernels import Rows
from medppl.hyperparameters import LEAST_GAIN, Hyperprior, maximise
from medppl.settings.evidence import ROUGH
from medppl.settings.laplace import softmax_start


class ScaledFit(NamedTuple):
    """EP at some log scales, with the gradient of its log evidence in them.

    Near the mode, `information` is their Fisher information, were the weights uncorrelated.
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
    form: type[Posterior] | None = None

    @property
    def is_wide(self) -> bool:
        return self.groups is None and sparse.issparse(self.X)

    @cached_property
    def _rows(self) -> Rows:
        return self.X if self.groups is None else SplitRows(self.X, self.groups)

    def prior(self, log_scales: np.ndarray) -> Posterior:
        sd = self._sds(log_scales)
        return independent_prior(
            self.mean, sd, self.labels, self.groups, is_wide=self.is_wide, form=self.form
        )

    def __call__(self, log_scales: np.ndarray) -> ScaledFit:
        """The gradient in log s is Σ (E[(W − mean)²] / prior variance − 1), over its weights.

        That is MacKay's (1992) |W − mean|² / prior variance − γ, where γ counts the weights that
        the labels determine. It is exact at a fixed point of EP (Seeger, 2005).
        """
        prior = self.prior(log_scales)
        tolerance = self.tolerance
        if self.groups is not None:  # L levels fix their scale to about 1/√L, and EP must do too
            tolerance = min(tolerance, 0.5 / np.sqrt(len(self.groups)))
        posterior, fit = fit_ep(prior, self._rows, self.labels, self.start, tolerance)
        self.start = fit.resumed

        squares = (posterior.mean - prior.mean) ** 2 / prior.variance
        determined = 1 - posterior.variance / prior.variance
        if self.labels.likelihood.ties_scores:  # the sites' restricted shape miscounts them
            determined *= fit.effective_parameters / (determined.sum() + 1e-100)

        def by_scale(values: np.ndarray) -> np.ndarray:
            return self._by_scale(values.sum(axis=0), len(log_scales))

        length = by_scale(squares)
        count = by_scale(determined)
        gradient = length - count
        # With this factor, a Newton step from afar is nearly MacKay's own, ½ log(length / count).
        information = by_scale(2 * determined**2) * np.sqrt((length + 1) / (count + 1))
        return ScaledFit(log_scales, posterior, fit, fit.log_evidence, gradient, information)

    def maximised(
        self, hyperpriors: Sequence[Hyperprior], start: np.ndarray | None = None
    ) -> ScaledFit:
        """At the most probable log scales, sought from `start` or else from the medians.

        If there is only the shared scale, EP is left rough, for the caller to finish from `start`.
        """
        if self.start is None and self._is_tall_softmax:
            start = self._near_mode(hyperpriors, start)
        search = self
        least_gain = LEAST_GAIN
        if len(hyperpriors) == 1:
            # The shared scale is not reported, and a thousandth of a nat a weight moves no score.
            search = replace(self, tolerance=ROUGH)
            n_weights = self.labels.n_scores * self.X.shape[1]
            least_gain = max(min(n_weights, self.X.shape[0] / 2) / 1000, LEAST_GAIN)
        starts = [] if start is None else [start]
        trusts_values = not self.labels.likelihood.ties_scores
        found = maximise(search, hyperpriors, starts, least_gain, trusts_values).evaluation
        self.start = found.fit.resumed
        return found

    @property
    def _is_tall_softmax(self) -> bool:
        """Whether there are several rows for each weight, so that the mode is near the mean."""
        n_rows, rank = self.X.shape
        is_tall = not sparse.issparse(self.X) and n_rows > 2 * rank * self.labels.n_scores
        return is_tall and self.labels.likelihood.ties_scores

    def _near_mode(self, hyperpriors: Sequence[Hyperprior], start: np.ndarray | None) -> np.ndarray:
        """Log scales by Laplace's approximation, whose sites become EP's `start`."""
        median, log_sd, floor = np.transpose(hyperpriors)
        log_scales = np.log(median) if start is None else start.copy()

        def rescaled(squares: np.ndarray, determined: np.ndarray) -> np.ndarray:
            length, count = (self._by_scale(each, len(median)) for each in (squares, determined))
            moved = log_scales + (log_sd > 0) * np.log((length + 1) / (count + 1)) / 2
            log_scales[:] = np.maximum(moved, np.log(floor + 1e-300))
            return self._sds(log_scales)

        self.start = softmax_start(self.X, self.labels, self.mean, self._sds(log_scales), rescaled)
        return log_scales

    def _sds(self, log_scales: np.ndarray) -> np.ndarray:
        return self.sd * np.exp(np.append(log_scales, 0))[self.scale]

    def _by_scale(self, values: np.ndarray, n_scales: int) -> np.ndarray:
        """The sum of each scale's weights' values."""
        return np.bincount(self.scale + 1, values, n_scales + 1)[1:]
