"""`BayesianSVC`'s rule: the posterior is always prior × smoothness × the kept labels' likelihood.

A batch is conditioned on in passing. When the posterior has moved, or the rows have grown or
changed, everything is worked out afresh from the kept rows, which happens ever more seldom.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from medppl.ep.fit import EPFit, Labels, Start
from medppl.ep.posteriors import Posterior
from medppl.features.kernels import Rows
from medppl.features.map import FeatureMap
from medppl.likelihoods.base import Likelihood
from medppl.settings.linear import Guess
from medppl.settings.prior import FixedPrior, Prior
from medppl.stream.forgetting import Learner, leader, learned, learners_for
from medppl.stream.inputs import Inputs
from medppl.stream.labels import KeptLabels
from medppl.stream.memory import Arrivals, LabelledRows
from medppl.stream.review import Review
from medppl.stream.staleness import LastFit
from medppl.stream.state import State
from medppl.stream.thinning import still_kept
from medppl.uncertainty.mixture import Mixture

# The settings that shape neither the features nor the prior.
FREE = (
    *("C", "max_rank", "memory_mb", "seed", "n_neighbors", "warmup_rows"),
    *("class_weight", "rescales_class_weights"),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conditioned(State):
    """Each of the `learners` holds a posterior, and the most probable of them answers."""

    likelihood: Likelihood
    prior: Prior | FixedPrior
    learners: tuple[Learner, ...]
    last_fit: LastFit

    @cached_property
    def posterior(self) -> Posterior:  # type: ignore[override]
        return leader(self.learners).posterior

    @cached_property
    def review(self) -> Review:
        return Review(self.inputs, self.features, self.prior, leader(self.learners))

    @property
    def uncertainty(self) -> Mixture:
        return self.review.uncertainty

    @property
    def beta(self) -> float:
        return self.prior.graph.beta if self.prior.graph else 0.0

    @property
    def graph(self) -> str | None:
        return self.prior.graph.name if self.prior.graph else None

    @property
    def forgotten(self) -> float:
        return leader(self.learners).lost

    def detail(self, variance: np.ndarray) -> np.ndarray:
        return self.prior.detail(variance)

    @classmethod
    def _first(cls, inputs: Inputs) -> tuple[Self, np.ndarray]:
        state, kept, fit = cls._afresh(inputs, None)
        n_classes = len(inputs.classes)
        held_out = np.full((len(inputs.memory.kept.codes), n_classes), 1 / n_classes)
        if fit:
            held_out = kept.by_kept_row(state.likelihood.rough_probabilities(fit.cavity), held_out)
        return state, held_out

    def _next(
        self, inputs: Inputs, batch: Arrivals, labelled: LabelledRows
    ) -> tuple[Self, np.ndarray]:
        changes = inputs.changes_since(self.inputs)
        refused = [name for name in changes if name not in FREE]
        if refused and isinstance(self.prior, FixedPrior):
            raise ValueError(
                f"This model comes from a file without its training rows, so its {refused[0]} "
                "cannot change. Fit it afresh."
            )
        ready = None if changes else self._with_room(inputs, batch.rows, labelled.rows)
        if ready:
            state, forecast = ready._in_passing(inputs, labelled, self)
            if self.last_fit.is_due(state.inputs, state.learners[0].posterior):
                state = self._afresh(state.inputs, state)[0]
            return state, forecast

        learners = self.learners
        if "forgetting" in changes:
            learners = learners_for(inputs.options.forgetting, self.posterior)
        learners = tuple(each.aged(len(labelled.codes)) for each in learners)
        state = self._afresh(inputs, replace(self, learners=learners))[0]
        return state, self.probabilities(labelled.rows)

    def _with_room(self, inputs: Inputs, rows: Rows, labelled: Rows) -> Self | None:
        """With coordinates for a batch's new levels or landmarks; None if its terms must change."""
        state = self if self.features.groups is None else self._with_levels(inputs, rows)
        if not state or (isinstance(self.prior, Prior) and state.features.terms.is_surprised(rows)):
            return None
        return state._with_landmarks(labelled) if self.features.basis else state

    def _with_levels(self, inputs: Inputs, rows: Rows) -> Self | None:
        """With the rows' new pooled levels at their prior, unless another block becomes largest."""
        old = self.features.terms
        terms = old.with_levels(rows)
        if terms is old:
            return self
        if terms.groups[0, 0] != old.groups[0, 0]:
            return None
        sds = inputs.weight_prior(terms).sds(self.features.scales)[len(old) : -1]
        new_levels = terms.groups[len(old.groups) :]
        return self._widened(replace(self.features, terms=terms), sds, new_levels)

    def _with_landmarks(self, rows: Rows) -> Self:
        """With the rows in the basis, as far as it has room."""
        features = self.features.grown(self.features.terms(rows), self.inputs.options.max_rank)
        added = features.rank - self.features.rank
        if not features.basis or added == 0:
            return self
        # A new coordinate is a bump at one row, whose height is the inverse of W's diagonal.
        variances = features.basis.whitener.diagonal()[-added:] ** -2.0
        return self._widened(features, np.sqrt(self.prior.detail(variances) / variances))

    def _widened(
        self, features: FeatureMap, sds: np.ndarray, groups: np.ndarray | None = None
    ) -> Self:
        learners = tuple(
            replace(each, posterior=each.posterior.widened(sds, groups)) for each in self.learners
        )
        return replace(self, features=features, prior=self.prior.widened(sds), learners=learners)

    def _in_passing(
        self, inputs: Inputs, labelled: LabelledRows, before: Self
    ) -> tuple[Self, np.ndarray]:
        """Condition on the batch alone, which the state `before` it had room forecasts."""
        X = self.features(labelled.rows)
        if self.features.basis or not self.likelihood.is_likelihood:
            old_scores = X @ self.posterior.mean.T
            forecast = before.probabilities(labelled.rows)
        else:  # the features hold all there is to these rows
            scores = self.posterior.scores(X)
            old_scores = scores.mean
            forecast = self.likelihood.probabilities(scores)

        weights = labelled.weights
        used: slice | np.ndarray = slice(None)
        if inputs.has_sampling_weights:
            weights = weights * inputs.class_weights()[labelled.codes]
            used = np.flatnonzero(weights)
        labels = Labels(self.likelihood, labelled.codes[used], weights[used])
        prior = None
        if inputs.options.forgetting != 0:
            prior = self.prior.gaussian(self.features, labels, type(self.posterior))
        learners = learned(self.learners, prior, X[used], labels, self.inputs.memory.n_labels)

        optimism = X @ leader(learners).posterior.mean.T - old_scores
        state = replace(
            self,
            inputs=inputs._replace(memory=inputs.memory.with_last_optimism(optimism)),
            learners=learners,
            likelihood=self.likelihood.extended(old_scores, labelled.codes, weights),
        )
        return state, forecast

    @classmethod
    def _afresh(
        cls, inputs: Inputs, old: Conditioned | None
    ) -> tuple[Self, KeptLabels, EPFit | None]:
        """Choose the settings and condition on all kept rows, as the leading learner holds them."""
        best = leader(old.learners) if old else None
        prior: Prior | FixedPrior
        if old and isinstance(old.prior, FixedPrior):
            features = old.features
            prior = old.prior
            kept = KeptLabels.of(inputs, features.terms, best)
            start = None
        else:
            features, prior, kept, start = _chosen(inputs, old)
        gaussian = prior.gaussian(features, kept.labels)
        posterior, fit = kept.applied(gaussian, features, start)

        likelihood = inputs.likelihood
        if old and isinstance(prior, FixedPrior):  # its calibration rests on the lost rows too
            likelihood = replace(old.likelihood, C=likelihood.C)
        elif fit:
            likelihood = fit.calibrated

        learners = []
        for learner in old.learners if old else learners_for(inputs.options.forgetting, posterior):
            own = posterior
            if old and learner is not best:
                held = KeptLabels.of(inputs, features.terms, learner)
                own, _ = held.applied(gaussian, features, old._start(inputs, learner, held))
            learners.append(replace(learner, posterior=own))

        memory = inputs.memory.keeping(still_kept(inputs, features, learners, kept, fit))
        state = cls(
            inputs=inputs._replace(memory=memory),
            features=features,
            likelihood=likelihood,
            amplitude=prior.amplitude,
            prior=prior,
            learners=tuple(learners),
            last_fit=LastFit.at(inputs, features, prior, kept.sample, learners[0].posterior),
        )
        return state, kept, fit

    def _start(self, inputs: Inputs, learner: Learner, kept: KeptLabels) -> Start | None:
        """A linear model's fit, if it has seen the last batch. A fresh one is a few sweeps away."""
        if inputs is not self.inputs or self.features.basis or not _is_standard(inputs):
            return None
        rows = inputs.memory.kept.rows[kept.examples]
        return Start.at(self._scores(learner.posterior, rows), kept.labels)


def _chosen(
    inputs: Inputs, old: Conditioned | None
) -> tuple[FeatureMap, Prior, KeptLabels, Start | None]:
    """The features and the prior that suit the kept rows, their labels, and a start for EP."""
    rows = inputs.memory.kept
    best = leader(old.learners) if old else None
    retained = best.retention(rows, inputs.memory) if best else 1.0
    terms = inputs.terms(rows.weights * retained)
    kept = KeptLabels.of(inputs, terms, best)
    start = old._start(inputs, best, kept) if old and best else None
    guess = Guess(old.features.scales, start) if old and start else None
    features, prior, start = inputs.chosen(terms, kept.sample, guess)
    return features, prior.smoothed(features), kept, start if _is_standard(inputs) else None


def _is_standard(inputs: Inputs) -> bool:
    """Whether the likelihood is the one that chooses the settings, so EP's sites carry over."""
    return inputs.options.margin == "logistic" and inputs.options.C == 1
