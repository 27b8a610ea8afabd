"""`BayesianSVC`'s rule: the posterior is always prior × smoothness × the kept labels' likelihood.

A batch is conditioned on in passing. When the posterior has moved, or the rows have grown or
changed, everything is worked out afresh from the kept rows, which happens ever more seldom.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from medppl import checks
from medppl.ep.beliefs import Belief
from medppl.ep.margins import Hinge, Logistic, Margin
from medppl.ep.softmax import Softmax
from medppl.ep.sweeps import Info, Labels, Sites
from medppl.features.kernels import Rows
from medppl.features.map import FeatureMap
from medppl.settings.prior import Prior
from medppl.settings.sample import Sample
from medppl.stream.calibration import Calibration
from medppl.stream.context import GROWTH, Context
from medppl.stream.forgetting import Learner, leader, learned, learners_for
from medppl.stream.memory import Arrivals, Kept
from medppl.stream.staleness import Anchor
from medppl.stream.state import State
from medppl.stream.thinning import matching_tilt, thinned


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


class Evidence(NamedTuple):
    """The kept rows with a weight, at `rows` in the memory; `place` is theirs in the sample."""

    sample: Sample
    place: np.ndarray
    rows: np.ndarray
    labels: Labels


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
        return self.prior.graph and self.prior.graph.name

    @property
    def forgotten(self) -> float:
        return leader(self.learners).lost

    def detail(self, variance: np.ndarray) -> np.ndarray:
        return self.prior.detail(variance)

    def held_out(self) -> np.ndarray:
        kept, (evidence, info) = self.context.memory.kept, self.review
        scores = self.mean_scores(kept.rows) - kept.optimism
        if info:
            scores[evidence.rows] = info.cavity.mean[evidence.place]
        return scores

    @cached_property
    def review(self) -> tuple[Evidence, Info | None]:
        """The kept labels, with their cavities and evidence under today's settings."""
        evidence = _evidence(self.context, self.features, leader(self.learners))
        if len(evidence.rows) == 0:
            return evidence, None
        X = self.features.of_encoded(evidence.sample.columns)
        matched = evidence.labels.margin.match(self.belief.scores(X), evidence.labels.codes)
        prior = self.inherited or self.prior.belief(self.features, evidence.labels)
        return evidence, prior.condition(X, evidence.labels, Sites(*matched[1:]))[1]

    def problem(self) -> Problem:
        """The posterior's ingredients, for a NumPyro model. Nothing that EP found is among them."""
        context, prior, graph = self.context, self.prior, self.prior.graph
        weights, tilt = _weights(context, leader(self.learners))
        kept = context.memory.kept.taken(rows := np.flatnonzero(weights))
        return Problem(
            *(self.features(kept.rows), kept.codes, weights[rows], tilt[rows], kept.names),
            *(context.options.margin, context.options.C, prior.mean, prior.sd),
            *(graph and prior.graph_features(self.features), graph and graph.laplacian, self.beta),
            self.inherited,
        )

    @classmethod
    def _first(cls, context: Context) -> tuple[Self, np.ndarray]:
        state, evidence, info = cls._afresh(context, None)
        chances = np.full(
            (len(context.memory.kept.codes), len(context.classes)), 1 / len(context.classes)
        )
        if info and state.calibration:
            chances[evidence.rows] = state.chances(info.cavity.mean)[evidence.place]
        elif info:
            chances[evidence.rows] = state.link.probabilities(state.log_odds(info.cavity))[
                evidence.place
            ]
        return state._within_budget(evidence, info), chances

    def _next(self, context: Context, batch: Arrivals, labelled: Kept) -> Self:
        before, options = self.context, context.options
        changed = options != before.options or context.classes is not before.classes
        if changed and self.inherited and self.anchor.n_rows:
            _refuse_change(before, context)
        state = self
        if not changed and not self.features.encoding.is_surprised(batch.rows):
            state = self._in_passing(context, labelled)
            if not state._is_due():
                return state
        elif len(self.learners) > 1 and not changed:  # the rivals must still be scored
            state = self._in_passing(context, labelled)
        learners = tuple(each.aged(len(labelled.codes)) for each in self.learners)
        if state is not self:
            learners = state.learners
        elif options.forgetting != before.options.forgetting:
            learners = learners_for(options.forgetting, self.belief)
        fresh, evidence, info = self._afresh(context, replace(state, learners=learners), labelled)
        return fresh._within_budget(evidence, info)

    def _in_passing(self, context: Context, labelled: Kept) -> Self:
        """Condition on the batch alone, with the settings as they are."""
        state = self._grown(labelled.rows) if self.features.basis else self
        weights = labelled.weights * context.class_weights()[labelled.codes]
        used = weights > 0
        X = state.features(labelled.rows if used.all() else labelled.rows[np.flatnonzero(used)])
        labels = Labels(_margin(context), labelled.codes[used], weights[used], context.n_scores)
        prior = state.belief  # only forgetting looks at the prior
        if context.options.forgetting != 0:
            prior = state.inherited or state.prior.belief(state.features, labels)
        learners = learned(state.learners, prior, X, labels, self.context.memory.n_labels)
        calibration = self.calibration and self.calibration.extended(
            X @ state.belief.mean.T, labels.codes, labels.weights
        )
        return replace(state, context=context, learners=learners, calibration=calibration)

    def _grown(self, rows: Rows) -> Self:
        """With the rows in the basis, if it has room."""
        features = self.features.grown(self.features.encoding(rows), self.context.options.max_rank)
        if features.rank == self.features.rank:
            return self
        assert features.basis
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

    def _is_due(self) -> bool:
        memory, options, anchor = self.context.memory, self.context.options, self.anchor
        return (
            anchor.n_rows < options.warmup_rows
            or memory.n_rows >= GROWTH * anchor.n_rows
            or bool(np.any(memory.counts > anchor.due_counts))
            or sum(each.n_bytes for each in memory.parts) > options.memory_mb * 2**20
            or anchor.is_stale(self.learners[0].belief)
        )

    @classmethod
    def _afresh(
        cls, context: Context, old: "Conditioned | None", labelled: Kept | None = None
    ) -> tuple[Self, Evidence, Info | None]:
        """Choose the settings and condition on all kept rows; and what that found of the leader."""
        options, margin = context.options, _margin(context)
        learners = old.learners if old else learners_for(options.forgetting, None)  # type: ignore[arg-type]
        first, sites = leader(learners), None
        if old and old.inherited and old.anchor.n_rows and labelled:
            old = old._grown(labelled.rows) if old.features.basis else old
            features, prior, inherited = old.features, old.prior, old.inherited
            assert inherited
            renewed = features.encoding.renewed(
                context.encoding(np.ones(len(context.memory.kept.codes)))
            )
            features = replace(features, encoding=renewed or features.encoding)
            evidence = _evidence(context, features, first)
        else:
            retained = first.retention(context.memory.kept, context.memory)
            encoding = context.encoding(context.memory.kept.weights * retained)
            evidence = _evidence(context, FeatureMap(encoding, np.zeros(0)), first)
            if margin.is_likelihood:
                features, prior, sites = context.chosen(encoding, evidence.sample)
            else:
                features, prior, sites = context.chosen_for_hinge(
                    encoding, evidence.sample, margin.C
                )
            prior, inherited = prior.smoothed(features), None
        if not features.is_sparse:
            remedy = "Lower max_rank or memory_mb, or pass the rows to partial_fit in batches."
            checks.fits("The rows' features", (len(evidence.sample), features.rank), remedy)
        start = inherited or prior.belief(features, evidence.labels)

        def conditioned(found: Evidence, sites: Sites | None) -> tuple[Belief, Info | None]:
            if len(found.rows) == 0:
                return start, None
            return start.condition(features.of_encoded(found.sample.columns), found.labels, sites)

        belief, info = conditioned(evidence, sites if margin.C == 1 else None)
        learners = tuple(
            replace(
                each,
                belief=belief
                if each is first or not old
                else conditioned(_evidence(context, features, each), None)[0],
            )
            for each in learners
        )
        calibration = None
        if not margin.is_likelihood:
            calibration = (
                old.calibration if old and inherited else Calibration.blank(context.n_scores)
            )
            if info and calibration and not inherited:
                sample = evidence.sample
                calibration = calibration.extended(info.cavity.mean, sample.codes, sample.weights)
        kept = context.memory.kept
        held = np.bincount(
            kept.codes, kept.weights * first.retention(kept, context.memory), len(context.classes)
        )
        due = context.memory.counts + (GROWTH - 1) * held
        anchor = Anchor.at(
            features, evidence.sample, learners[0].belief, context.memory.n_rows, due, margin.C
        )
        state = cls(
            context=context,
            features=features,
            calibration=calibration,
            amplitude=prior.amplitude,
            prior=prior,
            learners=learners,
            anchor=anchor,
            inherited=inherited,
        )
        return state, evidence, info

    def _within_budget(self, evidence: Evidence, info: Info | None) -> Self:
        """Without the rows that are forgotten, and thinned to half the budget if they pass it."""
        context, memory = self.context, self.context.memory
        kept, budget = memory.kept, context.options.memory_mb * 2**20
        retained = np.max([each.retention(kept, memory) for each in self.learners], axis=0)
        if kept.n_bytes <= budget:
            alive = (retained > 0) | (kept.weights == 0)
            kept = kept if alive.all() else kept.taken(np.flatnonzero(alive))
            return replace(self, context=context._replace(memory=memory.keeping(kept)))
        rng = np.random.default_rng([context.options.seed, memory.n_rows, 1])
        count = int(len(kept.codes) * budget / (2 * kept.n_bytes))
        places, factors = thinned(kept, kept.weights * retained, count, rng)
        fewer = kept.taken(places)
        fewer = fewer._replace(weights=fewer.weights * factors, tilt=0 * fewer.tilt)
        if info and context.options.forgetting == 0:
            slope, bend = np.zeros(kept.tilt.shape), np.zeros(len(kept.codes))
            slope[evidence.rows] = info.sites.slope[evidence.place]
            bend[evidence.rows] = evidence.labels.margin.diagonal(info.sites.curvature).sum(axis=1)[
                evidence.place
            ]
            each = context.class_weights()[kept.codes]
            lacking = (each * kept.weights)[:, None] * slope + kept.tilt
            lacking[places] -= (each[places] * fewer.weights)[:, None] * slope[places]
            blocks = self.features.blocks(kept.rows)
            total = sum(self.features(kept.rows[b]).T @ lacking[b] for b in blocks)
            curvature = (each * bend)[places] * fewer.weights
            fewer = fewer._replace(tilt=matching_tilt(self.features(fewer.rows), curvature, total))
        return replace(self, context=context._replace(memory=memory.keeping(fewer)))


def _margin(context: Context) -> Margin:
    if context.options.margin == "exponential":
        return Hinge(context.options.C)
    return (Logistic if context.n_scores == 1 else Softmax)(context.options.C)


def _weights(context: Context, learner: Learner) -> tuple[np.ndarray, np.ndarray]:
    """Each kept row's weight and tilt, as the learner has them."""
    kept = context.memory.kept
    retained = learner.retention(kept, context.memory)
    return kept.weights * retained * context.class_weights()[kept.codes], kept.tilt * retained[
        :, None
    ]


def _evidence(context: Context, features: FeatureMap, learner: Learner) -> Evidence:
    kept, (weights, tilt) = context.memory.kept, _weights(context, learner)
    rows = np.flatnonzero(weights)
    columns = features.encoding(kept.rows if len(rows) == len(weights) else kept.rows[rows])
    sample, place = Sample.merged(columns, kept.codes[rows], weights[rows], len(context.classes))
    totals = np.zeros((len(sample), context.n_scores))
    if tilt.any():
        np.add.at(totals, place, tilt[rows])
    labels = Labels(_margin(context), sample.codes, sample.weights, context.n_scores, totals)
    return Evidence(sample, place, rows, labels)


def _refuse_change(before: Context, after: Context) -> None:
    fixed = (
        "kernel",
        "margin",
        "gamma",
        "degree",
        "prior_sd",
        "intercept_sd",
        "standardize",
        "priors",
        "beta",
        "forgetting",
    )
    names = [
        name for name in fixed if getattr(before.options, name) != getattr(after.options, name)
    ]
    if names or after.classes is not before.classes:
        raise ValueError(
            f"This model comes from a file without its training rows, so its "
            f"{names[0] if names else 'classes'} cannot change. Fit it afresh."
        )
