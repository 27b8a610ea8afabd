"""What every likelihood P(y | f) offers: Gaussian averages for EP, predictions and calibration.

Two classes have one score f, which favours the second. More have a score each.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np

from medppl.hyperparameters import Hyperprior, maximise

if TYPE_CHECKING:
    from jax import Array
    from numpyro.distributions import Distribution

# Leaving a row out moves its score against its label, which alone would put the slope below 1.
PLATT_SLOPE = Hyperprior(median=1.0, log_sd=0.25, floor=1.0)


class ScoreMoments(NamedTuple):
    """Each row's Gaussian scores: means (n, S), and covariances (n, S, S) or variances (n, S)."""

    mean: np.ndarray
    covariance: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        if self.covariance.ndim == 2:
            return self.covariance
        return np.einsum("ikk->ik", self.covariance)

    def taken(self, rows: np.ndarray) -> ScoreMoments:
        return ScoreMoments(self.mean[rows], self.covariance[rows])

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """Each row's covariance times its vector."""
        if self.covariance.ndim == 2:
            return self.covariance * vectors
        return np.einsum("ikl,il->ik", self.covariance, vectors)

    def widened(self, variance: np.ndarray) -> ScoreMoments:
        """With independent noise of this variance, one for each row, added to every score."""
        if self.covariance.ndim == 2:
            return ScoreMoments(self.mean, self.covariance + variance[:, None])
        noise = variance[:, None, None] * np.eye(self.mean.shape[1])
        return ScoreMoments(self.mean, self.covariance + noise)

    def contrasts(self) -> tuple[np.ndarray, np.ndarray]:
        """Each score's mean and variance, past two classes measured from the scores' average."""
        n_scores = self.mean.shape[1]
        if n_scores == 1:
            return self.mean, self.covariance
        with_average = self.times(np.full(self.mean.shape, 1 / n_scores))
        variance = self.variance - 2 * with_average + with_average.mean(axis=1, keepdims=True)
        return self.mean - self.mean.mean(axis=1, keepdims=True), variance.clip(0)


class Sites(NamedTuple):
    """A Gaussian factor exp(νᵀf − ½fᵀΛf) for each row, with ν = `natural_mean`.

    `precision` has an entry for each score, from which the likelihood builds Λ.
    """

    precision: np.ndarray
    natural_mean: np.ndarray


class Match(NamedTuple):
    """For each row: log Z, where Z = E P(y | f) under the cavity N(m, S), and its `gradient` in m.

    The `sites` give the cavity the moments that P(y | f) would. `leverage` is −tr(S ∇² log Z), the
    number of parameters that the row pins down.
    """

    log_z: np.ndarray
    gradient: np.ndarray
    leverage: np.ndarray
    sites: Sites


@dataclass(frozen=True)
class Likelihood(ABC):
    """A likelihood of sharpness C. Its calibration acts on predictions alone, never on the model.

    One that is not normalised over y has a false `is_likelihood`, and no evidence. Its mean
    probabilities read only the scores' means. `ties_scores` says that Λ is not diagonal.
    """

    C: float = 1.0
    n_scores: int = 1
    is_likelihood: ClassVar[bool] = True
    ties_scores: ClassVar[bool] = False

    # The model.

    @abstractmethod
    def log_prob(self, scores: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """log P(y | f), for scores with the axes (..., row, score)."""

    @abstractmethod
    def distribution(self, scores: Array) -> Distribution:
        """The same for NumPyro, as a distribution of the codes."""

    @abstractmethod
    def match(self, cavity: ScoreMoments, codes: np.ndarray) -> Match:
        """EP's moment matching, for each row."""

    # The sites' precisions Λ_i.

    def precision_times(self, precision: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Λ_i f_i for each row."""
        return precision * scores

    def precision_matrices(self, precision: np.ndarray) -> np.ndarray:
        """Each Λ_i."""
        return precision[:, :, None] * np.eye(precision.shape[1])

    def diagonal(self, precision: np.ndarray) -> np.ndarray:
        """The diagonal of each Λ_i."""
        return precision

    def separate(self, precision: np.ndarray) -> np.ndarray:
        """Precisions for each score on its own that pin the scores' contrasts as Λ_i does."""
        return precision

    # Prediction.

    @abstractmethod
    def log_odds(self, scores: ScoreMoments) -> ScoreMoments:
        """The distribution of the log odds that goes with that of the scores."""

    @abstractmethod
    def link(self, scores: np.ndarray, mean: np.ndarray | None = None) -> np.ndarray:
        """The classes' probabilities along the last axis, for mean scores or draws about `mean`."""

    @abstractmethod
    def probabilities(self, scores: ScoreMoments) -> np.ndarray:
        """The classes' mean probabilities."""

    def rough_probabilities(self, scores: ScoreMoments) -> np.ndarray:
        """The same to EP's own accuracy, which is enough for a score over many rows."""
        return self.probabilities(scores)

    @abstractmethod
    def quantiles(self, scores: ScoreMoments, levels: list[float]) -> np.ndarray:
        """Quantiles of each class's probability, with the axes (level, row, class)."""

    def decisions(self, scores: np.ndarray) -> np.ndarray:
        """Mean scores, in their own units, as the calibration ranks them."""
        return scores

    @abstractmethod
    def calibrated(self, held_out: ScoreMoments, codes: np.ndarray, weights: np.ndarray) -> Self:
        """With the calibration that suits these rows' scores, each found without its own label."""

    def extended(self, forecasts: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> Self:
        """With a later batch's mean scores in the calibration, if that keeps any."""
        return self


class _SlopeFit(NamedTuple):
    log_evidence: float
    gradient: np.ndarray
    information: np.ndarray


@dataclass(frozen=True)
class LogOddsLikelihood(Likelihood):
    """One for which Cf is the log odds. Predictions stretch f's mean by `slope` (Platt, 1999).

    Where the prior dominates, the mean is shrunk and the variance is hardly reduced, so held-out
    labels agree with the mean more often than the posterior expects. Elsewhere the slope is 1.
    """

    slope: float = 1.0

    @abstractmethod
    def _inverse_link(self, log_odds: np.ndarray) -> np.ndarray: ...

    def log_odds(self, scores: ScoreMoments) -> ScoreMoments:
        if self.C == self.slope == 1:
            return scores
        return ScoreMoments(self.C * self.slope * scores.mean, self.C**2 * scores.covariance)

    def link(self, scores: np.ndarray, mean: np.ndarray | None = None) -> np.ndarray:
        stretch = (self.slope - 1) * (scores if mean is None else mean)
        return self._inverse_link(self.C * (scores + stretch))

    def calibrated(self, held_out: ScoreMoments, codes: np.ndarray, weights: np.ndarray) -> Self:
        def log_probability(log_slope: np.ndarray) -> _SlopeFit:
            mean = np.exp(log_slope) * held_out.mean
            match = self.match(ScoreMoments(mean, held_out.covariance), codes)
            by_row = np.einsum("ik,ik->i", match.gradient, mean)
            gradient = np.array([weights @ by_row])
            return _SlopeFit(weights @ match.log_z, gradient, np.array([weights @ by_row**2]))

        at_one = log_probability(np.zeros(1))
        mode = maximise(lambda h: log_probability(h) if h.any() else at_one, [PLATT_SLOPE])
        # One more parameter is worth a nat (Akaike). The slope must gain that much to leave 1, and
        # does so without a jump, as in Breiman's (1995) garrote.
        share = 1 - 1 / max(mode.height - at_one.log_evidence, 1)
        return replace(self, slope=float(np.exp(share * mode.log_scales[0])))


class MarginLikelihood(Likelihood):
    """A product over the scores of P(γ ≤ yf), for y = ±1 and a margin γ with a prior of its own."""

    @abstractmethod
    def averaged(self, m: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """log Z, (log Z)′ and −(log Z)″, for yf ~ N(m, v)."""

    def match(self, cavity: ScoreMoments, codes: np.ndarray) -> Match:
        """Seeger (2005), *Expectation propagation for exponential families*, section 4."""
        y = signs(codes, cavity.mean.shape[1])
        log_z, slope, curvature = self.averaged(y * cavity.mean, cavity.variance)
        gradient = y * slope
        leverage = cavity.variance * curvature
        variance_left = np.maximum(1 - leverage, 1e-12)
        precision = np.maximum(curvature / variance_left, 1e-100)
        sites = Sites(precision, gradient / variance_left + precision * cavity.mean)
        return Match(log_z.sum(axis=1), gradient, leverage.sum(axis=1), sites)


def signs(codes: np.ndarray, n_scores: int) -> np.ndarray:
    """y = ±1 for each row and score: the second class against the first, or each against all."""
    classes = np.arange(n_scores) if n_scores > 1 else 1
    return 2.0 * (codes[..., None] == classes) - 1
