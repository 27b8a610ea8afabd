"""`BayesianSVC`'s rule: the posterior is always prior × smoothness × the kept labels' likelihood.

A batch is conditioned on in passing. When the posterior has moved, or the rows have grown or
changed, everything is worked out afresh from the kept rows, which happens ever more seldom.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from medppl.ep.beliefs import Belief, Joint
from medppl.ep.info import Info, Labels, Start
from medppl.ep.response import with_response
from medppl.features.kernels import Rows
from medppl.settings.prior import Prior
from medppl.settings.scales import Guess
from medppl.stream.calibration import Calibration
from medppl.stream.context import Context
from medppl.stream.forgetting import Learner, leader, learned, learners_for
from medppl.stream.likelihood import Likelihood, margin_of, weights_and_tilt
from medppl.stream.memory import Arrivals, Kept
from medppl.stream.staleness import Anchor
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
    inherited: Belief | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Conditioned(State):
    """`inherited` is a posterior whose rows are gone. It is the prior, and fixes the features."""

    prior: Prior
    learners: tuple[Learner, ...]
    anchor: Anchor
    inherited: Belief | None = None

    @cached_property
    def belief(self) -> Belief:  # type: ignore[override]
        return leader(self.learners).belief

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
    def review(self) -> tuple[Likelihood, Info | None]:
        """The kept labels, with their cavities and evidence under today's settings."""
        likelihood = Likelihood.of(self.context, self.features.encoding, leader(self.learners))
        if len(likelihood.rows) == 0:
            return likelihood, None
        X, labels = self.features.of_encoded(likelihood.sample.columns), likelihood.labels
        start = Start.at(self.belief.scores(X), labels)
        return likelihood, self._prior_belief(labels).condition(X, labels, start)[1]

    @cached_property
    def moments(self) -> Belief:  # type: ignore[override]
        """A skewed posterior is wider than EP's Gaussian, whose probabilities are the truer."""
        if self.calibration or not isinstance(self.belief, Joint):
            return self.belief
        likelihood, info = self.review
        X = self.features.of_encoded(likelihood.sample.columns)
        return with_response(self.belief, X, likelihood.labels, info) if info else self.belief

    def problem(self) -> Problem:
        """The posterior's ingredients, for a NumPyro model. Nothing that EP found is among them."""
        context, prior, graph = self.context, self.prior, self.prior.graph
        weights, tilt = weights_and_tilt(context, leader(self.learners))
        kept = context.memory.kept.taken(rows := np.flatnonzero(weights))
        return Problem(
            features=self.features(kept.rows),
            codes=kept.codes,
            weights=weights[rows],
            tilt=tilt[rows],
            names=kept.names,
            margin=context.options.margin,
            C=context.options.C,
            prior_mean=prior.mean,
            prior_sd=prior.sd,
            graph_features=prior.graph_features(self.features) if graph else None,
            laplacian=graph.laplacian if graph else None,
            beta=self.beta,
            inherited=self.inherited,
        )

    @classmethod
    def _first(cls, context: Context) -> tuple[Self, np.ndarray]:
        state, likelihood, info = cls._afresh(context, None)
        size = len(context.classes)
        chances = np.full((len(context.memory.kept.codes), size), 1 / size)
        if info and state.calibration:
            chances = likelihood.by_kept_row(state.chances(info.cavity.mean), chances)
        elif info:
            found = state.link.probabilities(state.log_odds(info.cavity))
            chances = likelihood.by_kept_row(found, chances)
        return state, chances

    def _next(self, context: Context, batch: Arrivals, labelled: Kept) -> tuple[Self, np.ndarray]:
        before, learners = self.context, self.learners
        if context.options != before.options or context.classes is not before.classes:
            if self._is_pinned:
                _refuse_change(before, context)
            if context.options.forgetting != before.options.forgetting:
                learners = learners_for(context.options.forgetting, self.belief)
        elif not self.features.encoding.is_surprised(batch.rows):
            state, chances = self._in_passing(context, labelled)
            is_due = self.anchor.is_due(state.context, state.learners[0].belief)
            return self._afresh(state.context, state)[0] if is_due else state, chances
        state = self._in_passing(context, labelled)[0] if self._is_pinned else self
        learners = tuple(each.aged(len(labelled.codes)) for each in learners)
        state = self._afresh(context, replace(state, learners=learners))[0]
        return state, self.probabilities(labelled.rows)

    @property
    def _is_pinned(self) -> bool:
        """Whether the features must stay. A file's warm-up still has all of its rows."""
        return self.inherited is not None and self.anchor.n_rows > 0

    def _prior_belief(self, labels: Labels) -> Belief:
        """In the form of the posterior, which stays as it is while a basis grows."""
        return self.inherited or self.prior.belief(self.features, labels, type(self.belief))

    def _start(self, context: Context, learner: Learner, likelihood: Likelihood) -> Start | None:
        """A linear model's fit, if it has seen the last batch. A fresh one is a few sweeps away."""
        is_plain = not (self.features.basis or self.calibration) and context.options.C == 1
        if not (is_plain and context is self.context):
            return None
        rows = np.empty(len(likelihood.sample), dtype=int)
        rows[likelihood.place] = likelihood.rows
        scores = self._scores(learner.belief, context.memory.kept.rows[rows])
        return Start.at(scores, likelihood.labels)

    def _in_passing(self, context: Context, labelled: Kept) -> tuple[Self, np.ndarray]:
        """Condition on the batch alone, with the settings as they are; and forecast it first."""
        state, (rows, codes, weights, *_) = self._grown(labelled.rows), labelled
        X = state.features(rows)
        used: slice | np.ndarray = slice(None)
        if context.options.class_weight:
            weights = weights * context.class_weights()[codes]
            used = np.flatnonzero(weights)
        labels = Labels(margin_of(context), codes[used], weights[used], context.n_scores)
        prior = None if context.options.forgetting == 0 else state._prior_belief(labels)
        learners = learned(state.learners, prior, X[used], labels, self.context.memory.n_labels)
        if self.features.basis or self.calibration:
            forecast, chances = X @ state.belief.mean.T, self.probabilities(rows)
        else:  # the features hold all there is to these rows
            scores = self.belief.scores(X)
            forecast, chances = scores.mean, self.link.probabilities(self.log_odds(scores))
        memory = context.memory.with_last_optimism(X @ leader(learners).belief.mean.T - forecast)
        calibration = self.calibration and self.calibration.extended(forecast, codes, weights)
        context = context._replace(memory=memory)
        return replace(state, context=context, learners=learners, calibration=calibration), chances

    def _grown(self, rows: Rows) -> Self:
        """With the rows in the basis, if there is one and it has room."""
        if not self.features.basis:
            return self
        features = self.features.grown(self.features.encoding(rows), self.context.options.max_rank)
        if not features.basis or features.rank == self.features.rank:
            return self
        # A new coordinate is a bump at one row, whose height is the inverse of W's diagonal.
        bumps = features.basis.whitener.diagonal()[self.features.rank - features.rank :] ** -2.0
        sds = np.sqrt(self.prior.detail(bumps) / bumps)
        return replace(
            self,
            features=features,
            prior=self.prior.widened(sds),
            learners=tuple(replace(e, belief=e.belief.widened(sds)) for e in self.learners),
            inherited=self.inherited and self.inherited.widened(sds),
        )

    @classmethod
    def _afresh(
        cls, context: Context, old: "Conditioned | None"
    ) -> tuple[Self, Likelihood, Info | None]:
        """Choose the settings and condition on all kept rows. The rest is the leader's."""
        best, margin = leader(old.learners) if old else None, margin_of(context)
        if old and old._is_pinned:
            suited = context.encoding(np.ones(len(context.memory.kept.codes)))
            features = replace(old.features, encoding=old.features.encoding.awakened(suited))
            likelihood, start = Likelihood.of(context, features.encoding, best), None
            prior, inherited = old.prior, old.inherited
        else:
            kept = context.memory.kept
            retained = best.retention(kept, context.memory) if best else 1
            encoding = context.encoding(kept.weights * retained)
            likelihood = Likelihood.of(context, encoding, best)
            start = old._start(context, best, likelihood) if old and best else None
            guess = Guess(old.features.unseen_sd, start) if old and start else None
            features, prior, start = context.chosen(encoding, likelihood.sample, guess)
            prior, inherited = prior.smoothed(features), None
        before = inherited or prior.belief(features, likelihood.labels)
        belief, info = likelihood.applied(before, features, start if margin.C == 1 else None)

        def refitted(old: Conditioned, learner: Learner) -> Learner:
            if learner is best:
                return replace(learner, belief=belief)
            own = Likelihood.of(context, features.encoding, learner)
            start = old._start(context, learner, own)
            return replace(learner, belief=own.applied(before, features, start)[0])

        if old:
            learners = tuple(refitted(old, each) for each in old.learners)
        else:
            learners = learners_for(context.options.forgetting, belief)
        calibration = old.calibration if old and inherited else None
        if not margin.is_likelihood and not inherited:
            calibration = Calibration.blank(context.n_scores)
            if info:
                calibration = calibration.extended(
                    info.cavity.mean, likelihood.sample.codes, likelihood.sample.weights
                )
        kept = still_kept(context, features, learners, likelihood, info)
        state = cls(
            context=context._replace(memory=context.memory.keeping(kept)),
            features=features,
            calibration=calibration,
            amplitude=prior.amplitude,
            prior=prior,
            learners=learners,
            anchor=Anchor.at(context, features, prior, likelihood.sample, learners[0].belief),
            inherited=inherited,
        )
        return state, likelihood, info


def _refuse_change(before: Context, after: Context) -> None:
    free = ("C", "max_rank", "memory_mb", "class_weight", "seed", "n_neighbors", "warmup_rows")
    old, new = vars(before.options), vars(after.options)
    names = [name for name in old if name not in free and old[name] != new[name]]
    if names or after.classes is not before.classes:
        raise ValueError(
            "This model comes from a file without its training rows, so its "
            f"{names[0] if names else 'classes'} cannot change. Fit it afresh."
        )
