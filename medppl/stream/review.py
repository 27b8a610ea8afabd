"""EP on all kept rows once more, for what a prediction does without: evidence and uncertainty."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from medppl.ep.fit import EPFit, Start
from medppl.ep.posteriors import ByClass, Diagonal, FullCovariance, Posterior, fit_ep
from medppl.features.kernels import Rows
from medppl.features.map import FeatureMap
from medppl.hyperparameters import Hyperprior
from medppl.likelihoods.base import ScoreMoments
from medppl.settings.linear import evidence_of, own_hyperpriors
from medppl.settings.prior import FixedPrior, Prior
from medppl.stream.forgetting import Learner
from medppl.stream.inputs import Inputs
from medppl.stream.labels import KeptLabels
from medppl.uncertainty.mixture import Mixture
from medppl.uncertainty.row_span import RowSpan
from medppl.uncertainty.scales import Node, averaged

JOINT_WEIGHTS = 5_000  # the most for which intervals are worth a covariance between the classes
SPANNED_ROWS = 3_000  # the most labels of wide sparse rows whose span is worth a covariance


class NoUncertaintyError(ValueError):
    """The model is too large for a posterior whose sds would be true."""


@dataclass(frozen=True, eq=False)
class Review:
    """Of the posterior that this `learner` holds. Each part is worked out when first asked for."""

    inputs: Inputs
    features: FeatureMap
    prior: Prior | FixedPrior
    learner: Learner

    @cached_property
    def kept(self) -> KeptLabels:
        return KeptLabels.of(self.inputs, self.features.terms, self.learner)

    @cached_property
    def fit(self) -> EPFit | None:
        """The labels' cavities and evidence under today's settings; None without a label."""
        if len(self.kept.rows) == 0:
            return None
        X = self.kept.features(self.features)
        return self._refit(X, type(self.learner.posterior))[1]

    @property
    def hyperpriors(self) -> list[Hyperprior]:
        """Of the terms' scales. One that is taken as given has a `log_sd` of 0."""
        given = [Hyperprior(scale, log_sd=0) for scale in self.features.scales]
        is_linear = self.inputs.options.reports_effects and not self.features.basis
        if not is_linear or self.prior.graph or isinstance(self.learner.posterior, Diagonal):
            return given
        if isinstance(self.prior, Prior) and self.prior.has_fixed_scales:
            return given
        terms = self.features.terms
        return given[:1] + own_hyperpriors(terms, self.inputs.weight_prior(terms))

    @cached_property
    def uncertainty(self) -> Mixture:
        """What sds, intervals and draws report."""
        return self._uncertainty(self.inputs.has_sampling_weights)

    @property
    def model_uncertainty(self) -> Mixture:
        """The same without the sandwich: the posterior of the NumPyro model."""
        return self._uncertainty(False) if self.inputs.has_sampling_weights else self.uncertainty

    def _uncertainty(self, is_sandwich: bool) -> Mixture:
        posterior = self.learner.posterior
        scales = self.features.scales
        labels = self.kept.labels
        is_exact = not isinstance(posterior, Diagonal)
        if len(self.kept.rows) == 0 or (is_exact and not labels.likelihood.is_likelihood):
            return Mixture([Node.alone(posterior, scales)])

        X = self.kept.features(self.features)
        if isinstance(posterior, Diagonal):
            return Mixture([Node.alone(self._in_row_span(X, is_sandwich), scales)])
        if isinstance(posterior, ByClass):
            self._check_joint_size(posterior.mean.size)
        form = FullCovariance if isinstance(posterior, ByClass) else type(posterior)
        squares = self._squared_weights() if is_sandwich else None

        hyperpriors = self.hyperpriors
        if any(each.log_sd for each in hyperpriors):
            given = self.inputs.weight_prior(self.features.terms)
            evidence = evidence_of(self.features, X, labels, given, self._start(X))
            evidence.form = form
            mode = evidence.maximised(hyperpriors, np.log(scales))
            mixture = Mixture(*averaged(evidence, hyperpriors, mode))
            return mixture.corrected(mode.posterior, X, mode.fit, squares)

        fit = self.fit
        if isinstance(posterior, ByClass) or is_sandwich:
            posterior, fit = self._refit(X, form)
        assert fit
        return Mixture([Node.alone(posterior, scales)]).corrected(posterior, X, fit, squares)

    def _refit(self, X: Rows, form: type[Posterior]) -> tuple[Posterior, EPFit]:
        prior = self.prior.gaussian(self.features, self.kept.labels, form)
        return fit_ep(prior, X, self.kept.labels, self._start(X))

    def _start(self, X: Rows) -> Start:
        """Each row's cavity is about its score without the move that its own label made."""
        mean, covariance = self.learner.posterior.scores(X)
        optimism = self.inputs.memory.kept.optimism[self.kept.examples]
        return Start.at(ScoreMoments(mean - optimism, covariance), self.kept.labels)

    def _squared_weights(self) -> np.ndarray:
        """Σw² over the observations that each row of the sample stands for."""
        memory = self.inputs.memory
        kept = memory.kept.taken(self.kept.rows)
        weights = kept.weights * self.inputs.class_weights()[kept.codes]
        observations = kept.weights if memory.has_counts else kept.stands_for
        squares = weights**2 / observations * self.learner.retention(kept, memory)
        return np.bincount(self.kept.place, squares)

    def _in_row_span(self, X: Rows, is_sandwich: bool) -> RowSpan:
        labels = self.kept.labels
        if X.shape[0] > SPANNED_ROWS or is_sandwich:
            raise NoUncertaintyError(
                f"A model of {X.shape[1] - 1:,} sparse coordinates has true sds and intervals only "
                f"up to {SPANNED_ROWS:,} labels, and without sampling weights. Its probabilities "
                "and coef_ stand, and medppl.sample draws from its posterior. Or use fewer columns."
            )
        if labels.likelihood.ties_scores:
            self._check_joint_size(X.shape[0] * labels.n_scores)
        assert isinstance(self.prior, Prior)
        mean = np.broadcast_to(self.prior.means, self.learner.posterior.mean.shape)
        return RowSpan.fitted(mean, self.prior.sd, X, labels)

    def _check_joint_size(self, size: int) -> None:
        if size > JOINT_WEIGHTS:
            raise NoUncertaintyError(
                f"True sds and intervals need the covariance of all classes' {size:,} weights, "
                f"and the limit is {JOINT_WEIGHTS:,}. The probabilities stand, and medppl.sample "
                "draws from the posterior. Or lower max_rank, or use fewer columns or classes."
            )
