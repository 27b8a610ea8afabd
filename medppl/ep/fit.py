"""What EP is given, and what it has found after a sweep."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from medppl.algebra.regression import conjugate_gradients
from medppl.likelihoods.base import Likelihood, LogOddsLikelihood, Match, ScoreMoments, Sites


@dataclass(frozen=True, eq=False)
class Labels:
    """The factor Π P(y_i | f_i)^w_i · exp(t_iᵀf_i), for y = `codes`, w = `weights` and t = `tilt`.

    A weight acts as that many copies of its row. The tilt stands for rows that were not kept.
    """

    likelihood: Likelihood
    codes: np.ndarray
    weights: np.ndarray
    tilt: np.ndarray | float = 0.0

    @property
    def n_scores(self) -> int:
        return self.likelihood.n_scores


class Start(NamedTuple):
    """The first sites, for one copy of each row, and the share of its first step that EP takes."""

    sites: Sites
    damping: float = 1.0

    @classmethod
    def at(cls, cavity: ScoreMoments, labels: Labels) -> Start:
        """From a guess at the rows' scores."""
        return cls(labels.likelihood.match(cavity, labels.codes).sites)


class Preconditioner(NamedTuple):
    """`times` multiplies by (K⁻¹ + diag τ)⁻¹, for the prior covariance K and τ = `precision`."""

    times: Callable[[np.ndarray], np.ndarray]
    precision: np.ndarray

    def newton_step(
        self,
        likelihood: Likelihood,
        sites: Sites,
        mean: np.ndarray | float,
        alpha: np.ndarray | float,
        share: float,
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """From a `mean` f with α = K⁻¹f to those that the sites give, and the error that is left.

        Conjugate gradients leave up to this `share` of the step.
        """

        def hessian_times(source: np.ndarray, f: np.ndarray) -> np.ndarray:
            return source + likelihood.precision_times(sites.precision, f) - self.precision * f

        mean = np.broadcast_to(mean, sites.precision.shape)
        residual = sites.natural_mean - likelihood.precision_times(sites.precision, mean) - alpha
        step = conjugate_gradients(hessian_times, self.times, residual, share)
        alpha = alpha + step.source - self.precision * step.solution
        return mean + step.solution, alpha, step.error


class Solution[P](NamedTuple):
    """The rows' scores given Gaussian sites, with the mean measured from the prior's.

    `log_det` is log |I + KΛ|, for the prior covariance K. `posterior` builds the whole posterior,
    which only the last sweep needs. `error` is the squared Mahalanobis distance by which an
    iterative solve may have missed the mean. There is a `preconditioner` if using one is far
    cheaper than another solve.
    """

    scores: ScoreMoments
    log_det: float
    posterior: Callable[[], P]
    error: float = 0.0
    preconditioner: Preconditioner | None = None


# Its sites are each row's copies together, as functions of the scores less their prior means.
type Solve[P] = Callable[[Sites], Solution[P]]


@dataclass(frozen=True, eq=False)
class EPFit:
    """Where a sweep leaves EP: a site for one copy of each row, and the posterior `scores`."""

    labels: Labels
    sites: Sites
    prior_mean: np.ndarray
    scores: ScoreMoments
    log_det: float
    damping: float

    @cached_property
    def gradient(self) -> np.ndarray:
        """The gradient of each log site at the posterior mean."""
        return self.gradient_of(self.sites)

    def gradient_of(self, sites: Sites) -> np.ndarray:
        likelihood = self.labels.likelihood
        return sites.natural_mean - likelihood.precision_times(sites.precision, self.scores.mean)

    @cached_property
    def cavity(self) -> ScoreMoments:
        """Each row's scores without one copy of its site; or without all of it, if that is less."""
        if self.scores.covariance.ndim == 2:
            covariance = self.scores.covariance / self._variance_ratio
        else:
            covariance = np.linalg.solve(self._variance_ratio, self.scores.covariance)
        shift = ScoreMoments(self.scores.mean, covariance).times(self._copy * self.gradient)
        return ScoreMoments(self.scores.mean - shift, covariance)

    @cached_property
    def matched(self) -> Match:
        return self.labels.likelihood.match(self.cavity, self.labels.codes)

    @property
    def resumed(self) -> Start:
        """The start of a run on the same labels under another prior."""
        return Start(self.matched.sites, self.damping)

    @cached_property
    def effective_parameters(self) -> float:
        """The number of weights that the labels pin down: the sum of the rows' leverages."""
        return float(self.labels.weights @ self.matched.leverage)

    @property
    def log_held_out(self) -> np.ndarray:
        """log P(y_i | the other labels), from the cavities (Opper and Winther, 2000)."""
        return self.matched.log_z

    @cached_property
    def calibrated(self) -> Likelihood:
        """The likelihood, calibrated on the cavities.

        A row's other copies would vouch for it, so a slope must also hold with all of them out.
        """
        codes = self.labels.codes
        weights = self.labels.weights
        found = self.labels.likelihood.calibrated(self.cavity, codes, weights)
        if not isinstance(found, LogOddsLikelihood) or found.slope == 1 or weights.max() <= 1:
            return found
        copies = np.maximum(weights, 1)[:, None]
        sites = Sites(copies * self.sites.precision, copies * self.sites.natural_mean)
        merged = replace(self, labels=replace(self.labels, weights=self._copy[:, 0]), sites=sites)
        return min(found, merged.calibrated, key=attrgetter("slope"))

    @cached_property
    def log_calibrated(self) -> np.ndarray:
        """`log_held_out`, as the calibrated likelihood predicts."""
        probabilities = self.calibrated.rough_probabilities(self.cavity)
        own = probabilities[np.arange(len(probabilities)), self.labels.codes]
        return np.log(own + 1e-300)

    @cached_property
    def log_evidence(self) -> float:
        """log P(y) = Σ w_i log(Z_i / Z̃_i) + log ∫ prior × sites, where Z̃_i is Z_i for the site.

        This is equation 3.65 of Rasmussen and Williams (2006), with each site expanded about the
        posterior mean, where it stays finite as a precision goes to 0.
        """
        if self.scores.covariance.ndim == 2:
            log_ratio = np.log(self._variance_ratio).sum(axis=1)
        else:
            log_ratio = np.linalg.slogdet(self._variance_ratio).logabsdet
        # A row of less than one copy stands for a fraction of its site, and Z is for all of it.
        quadratic = (self._copy - 0.5) * self.gradient * self.cavity.times(self.gradient)
        by_row = self.log_held_out + quadratic.sum(axis=1) - log_ratio / (2 * self._copy[:, 0])
        shift = self.scores.mean - self.prior_mean
        total_gradient = self.labels.weights[:, None] * self.gradient + self.labels.tilt
        log_prior = -np.vdot(shift, total_gradient) / 2
        log_tilt = np.sum(self.labels.tilt * self.scores.mean)
        return float(self.labels.weights @ by_row + log_prior + log_tilt - self.log_det / 2)

    @cached_property
    def _copy(self) -> np.ndarray:
        return np.minimum(self.labels.weights, 1)[:, None]

    @cached_property
    def _variance_ratio(self) -> np.ndarray:
        """I − ΣΛ, for the Λ that leaves: the posterior's covariance over the cavity's."""
        likelihood = self.labels.likelihood
        precision = self._copy * self.sites.precision
        covariance = self.scores.covariance
        if covariance.ndim == 2:
            return np.maximum(1 - covariance * likelihood.separate(precision), 1e-12)
        return np.eye(precision.shape[1]) - covariance @ likelihood.precision_matrices(precision)
