"""`BayesianSVC`'s rule: the posterior is always prior × smoothness × the kept labels' likelihood.

A batch is conditioned on in passing. When the posterior has moved, or the rows have grown or
changed, everything is worked out afresh from the kept rows, which happens ever more seldom.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from medppl.ep.fit import EPFit, Labels, Start
from medppl.ep.posteriors import FullCovariance, Posterior, fit_ep
from medppl.ep.response import with_response
from medppl.features.kernels import Rows
from medppl.likelihoods.calibration import Calibration
from medppl.settings.prior import Prior
from medppl.settings.scales import Guess
from medppl.stream.forgetting import Learner, leader, learned, learners_for
from medppl.stream.inputs import Inputs
from medppl.stream.labels import KeptLabels, likelihood_of, weights_and_tilt
from medppl.stream.memory import Arrivals, LabelledRows
from medppl.stream.staleness import LastFit
from medppl.stream.state import State
from medppl.stream.thinning import still_kept


class Problem(NamedTuple):
    """All that defines the posterior of the weights W, whose rows give the scores f = Wφ.

    A row of W has the prior N(`prior_mean`, `prior_sd`²) times exp(−β fᵀLf) over the graph's rows;
    or, in a model from a format 1 file, `inherited`. Row i adds P(y_i | f_i)^w_i exp(t_iᵀf_i).
    """

    features: Rows
    codes: np.ndarray
    weights: np.ndarray
    tilt: np.ndarray
    names: np.ndarray
    margin: str
    C: float
    prior_mean: np.ndarray
    prior_sd: np.ndarray
    graph_features: np.ndarray | None
    laplacian: sparse.csr_array | None
    beta: float
    inherited: Posterior | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Conditioned(State):
    """`inherited` is a posterior whose rows are gone. It is the prior, and fixes the features."""

    prior: Prior
    learners: tuple[Learner, ...]
    last_fit: LastFit
    inherited: Posterior | None = None

    @cached_property
    def posterior(self) -> Posterior:  # type: ignore[override]
        return leader(self.learners).posterior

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

    @cached_property
    def review(self) -> tuple[KeptLabels, EPFit | None]:
        """The kept labels, with their cavities and evidence under today's settings."""
        kept_labels = KeptLabels.of(self.inputs, self.features.terms, leader(self.learners))
        if len(kept_labels.rows) == 0:
            return kept_labels, None
        X, labels = self.features.of_encoded(kept_labels.sample.columns), kept_labels.labels
        start = Start.at(self.posterior.scores(X), labels)
        return kept_labels, fit_ep(self._prior_gaussian(labels), X, labels, start)[1]

    @cached_property
    def moments(self) -> Posterior:  # type: ignore[override]
        """A skewed posterior is wider than EP's Gaussian, whose probabilities are the truer."""
        if self.calibration or not isinstance(self.posterior, FullCovariance):
            return self.posterior
        kept_labels, info = self.review
        X = self.features.of_encoded(kept_labels.sample.columns)
        return (
            with_response(self.posterior, X, kept_labels.labels, info) if info else self.posterior
        )

    def problem(self) -> Problem:
        """The posterior's ingredients, for a NumPyro model. Nothing that EP found is among them."""
        inputs, prior, graph = self.inputs, self.prior, self.prior.graph
        weights, tilt = weights_and_tilt(inputs, leader(self.learners))
        kept = inputs.memory.kept.taken(rows := np.flatnonzero(weights))
        return Problem(
            features=self.features(kept.rows),
            codes=kept.codes,
            weights=weights[rows],
            tilt=tilt[rows],
            names=kept.names,
            margin=inputs.options.margin,
            C=inputs.options.C,
            prior_mean=prior.mean,
            prior_sd=prior.sd,
            graph_features=prior.graph_features(self.features) if graph else None,
            laplacian=graph.laplacian if graph else None,
            beta=self.beta,
            inherited=self.inherited,
        )

    @classmethod
    def _first(cls, inputs: Inputs) -> tuple[Self, np.ndarray]:
        state, kept_labels, info = cls._afresh(inputs, None)
        size = len(inputs.classes)
        chances = np.full((len(inputs.memory.kept.codes), size), 1 / size)
        if info and state.calibration:
            chances = kept_labels.by_kept_row(state.chances(info.cavity.mean), chances)
        elif info:
            found = state.link.probabilities(state.log_odds(info.cavity))
            chances = kept_labels.by_kept_row(found, chances)
        return state, chances

    def _next(
        self, inputs: Inputs, batch: Arrivals, labelled: LabelledRows
    ) -> tuple[Self, np.ndarray]:
        before, learners = self.inputs, self.learners
        if inputs.options != before.options or inputs.classes is not before.classes:
            if self._is_pinned:
                _refuse_change(before, inputs)
            if inputs.options.forgetting != before.options.forgetting:
                learners = learners_for(inputs.options.forgetting, self.posterior)
        elif not self.features.terms.is_surprised(batch.rows):
            state, chances = self._in_passing(inputs, labelled)
            is_due = self.last_fit.is_due(state.inputs, state.learners[0].posterior)
            return self._afresh(state.inputs, state)[0] if is_due else state, chances
        state = self._in_passing(inputs, labelled)[0] if self._is_pinned else self
        learners = tuple(each.aged(len(labelled.codes)) for each in learners)
        state = self._afresh(inputs, replace(state, learners=learners))[0]
        return state, self.probabilities(labelled.rows)

    @property
    def _is_pinned(self) -> bool:
        """Whether the features must stay. A file's warm-up still has all of its rows."""
        return self.inherited is not None and self.last_fit.n_rows > 0

    def _prior_gaussian(self, labels: Labels) -> Posterior:
        """In the form of the posterior, which stays as it is while a basis grows."""
        return self.inherited or self.prior.gaussian(self.features, labels, type(self.posterior))

    def _start(self, inputs: Inputs, learner: Learner, kept_labels: KeptLabels) -> Start | None:
        """A linear model's fit, if it has seen the last batch. A fresh one is a few sweeps away."""
        is_plain = not (self.features.basis or self.calibration) and inputs.options.C == 1
        if not (is_plain and inputs is self.inputs):
            return None
        rows = np.empty(len(kept_labels.sample), dtype=int)
        rows[kept_labels.place] = kept_labels.rows
        scores = self._scores(learner.posterior, inputs.memory.kept.rows[rows])
        return Start.at(scores, kept_labels.labels)

    def _in_passing(self, inputs: Inputs, labelled: LabelledRows) -> tuple[Self, np.ndarray]:
        """Condition on the batch alone, with the settings as they are; and forecast it first."""
        state, (rows, codes, weights, *_) = self._grown(labelled.rows), labelled
        X = state.features(rows)
        used: slice | np.ndarray = slice(None)
        if inputs.options.class_weight:
            weights = weights * inputs.class_weights()[codes]
            used = np.flatnonzero(weights)
        labels = Labels(likelihood_of(inputs), codes[used], weights[used])
        prior = None if inputs.options.forgetting == 0 else state._prior_gaussian(labels)
        learners = learned(state.learners, prior, X[used], labels, self.inputs.memory.n_labels)
        if self.features.basis or self.calibration:
            forecast, chances = X @ state.posterior.mean.T, self.probabilities(rows)
        else:  # the features hold all there is to these rows
            scores = self.posterior.scores(X)
            forecast, chances = scores.mean, self.link.probabilities(self.log_odds(scores))
        memory = inputs.memory.with_last_optimism(X @ leader(learners).posterior.mean.T - forecast)
        calibration = self.calibration and self.calibration.extended(forecast, codes, weights)
        inputs = inputs._replace(memory=memory)
        return replace(state, inputs=inputs, learners=learners, calibration=calibration), chances

    def _grown(self, rows: Rows) -> Self:
        """With the rows in the basis, if there is one and it has room."""
        if not self.features.basis:
            return self
        features = self.features.grown(self.features.terms(rows), self.inputs.options.max_rank)
        if not features.basis or features.rank == self.features.rank:
            return self
        # A new coordinate is a bump at one row, whose height is the inverse of W's diagonal.
        bumps = features.basis.whitener.diagonal()[self.features.rank - features.rank :] ** -2.0
        sds = np.sqrt(self.prior.detail(bumps) / bumps)
        return replace(
            self,
            features=features,
            prior=self.prior.widened(sds),
            learners=tuple(replace(e, posterior=e.posterior.widened(sds)) for e in self.learners),
            inherited=self.inherited and self.inherited.widened(sds),
        )

    @classmethod
    def _afresh(
        cls, inputs: Inputs, old: Conditioned | None
    ) -> tuple[Self, KeptLabels, EPFit | None]:
        """Choose the settings and condition on all kept rows. The rest is the leader's."""
        best, margin = leader(old.learners) if old else None, likelihood_of(inputs)
        if old and old._is_pinned:
            features = old.features
            kept_labels, start = KeptLabels.of(inputs, features.terms, best), None
            prior, inherited = old.prior, old.inherited
        else:
            kept = inputs.memory.kept
            retained = best.retention(kept, inputs.memory) if best else 1
            terms = inputs.terms(kept.weights * retained)
            kept_labels = KeptLabels.of(inputs, terms, best)
            start = old._start(inputs, best, kept_labels) if old and best else None
            guess = Guess(old.features.scales, start) if old and start else None
            features, prior, start = inputs.chosen(terms, kept_labels.sample, guess)
            prior, inherited = prior.smoothed(features), None
        before = inherited or prior.gaussian(features, kept_labels.labels)
        posterior, info = kept_labels.applied(before, features, start if margin.C == 1 else None)

        def refitted(old: Conditioned, learner: Learner) -> Learner:
            if learner is best:
                return replace(learner, posterior=posterior)
            own = KeptLabels.of(inputs, features.terms, learner)
            start = old._start(inputs, learner, own)
            return replace(learner, posterior=own.applied(before, features, start)[0])

        if old:
            learners = tuple(refitted(old, each) for each in old.learners)
        else:
            learners = learners_for(inputs.options.forgetting, posterior)
        calibration = old.calibration if old and inherited else None
        if not margin.is_likelihood and not inherited:
            calibration = Calibration.blank(inputs.n_scores)
            if info:
                calibration = calibration.extended(
                    info.cavity.mean, kept_labels.sample.codes, kept_labels.sample.weights
                )
        kept = still_kept(inputs, features, learners, kept_labels, info)
        state = cls(
            inputs=inputs._replace(memory=inputs.memory.keeping(kept)),
            features=features,
            calibration=calibration,
            amplitude=prior.amplitude,
            prior=prior,
            learners=learners,
            last_fit=LastFit.at(inputs, features, prior, kept_labels.sample, learners[0].posterior),
            inherited=inherited,
        )
        return state, kept_labels, info


def _refuse_change(before: Inputs, after: Inputs) -> None:
    free = ("C", "max_rank", "memory_mb", "class_weight", "seed", "n_neighbors", "warmup_rows")
    old, new = vars(before.options), vars(after.options)
    names = [name for name in old if name not in free and old[name] != new[name]]
    if names or after.classes is not before.classes:
        raise ValueError(
            "This model comes from a file without its training rows, so its "
            f"{names[0] if names else 'classes'} cannot change. Fit it afresh."
        )
