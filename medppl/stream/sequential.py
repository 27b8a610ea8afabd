"""`MEDClassifier`'s rule: each batch is one MED update of the last posterior.

It starts again from the kept rows only during the warm-up, or when its coordinates no longer suit
the columns: a new level, a first gap, or a changed scale.

`beta="auto"` smooths only such a start. The published rule shrinks what earlier labels taught again
at each batch, which on most tables costs accuracy. So while labels are few, "auto" starts again
from time to time, and asks of all the rows so far whether smoothing helps. While it does, every
batch is a start: smoothing leaves few directions free, and one update would overwrite them all.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from medppl.algebra.gaussian import Gaussian
from medppl.ep.posteriors import ByClass, Posterior
from medppl.features.basis import Basis
from medppl.features.kernels import Linear, Rows, stack
from medppl.likelihoods.calibration import Calibration
from medppl.likelihoods.hinge import Hinge
from medppl.med.factors import PROBE_ROWS, Factors
from medppl.med.posterior import MEDPosterior
from medppl.settings.choice import graph_rows
from medppl.settings.prior import Graph, Prior
from medppl.settings.sample import Sample, fair_shares, spread_out
from medppl.settings.smoothing import GRAPH_ROWS, Smoothing
from medppl.stream.inputs import GROWTH, Inputs
from medppl.stream.memory import Arrivals, LabelledRows, Memory
from medppl.stream.state import State
from medppl.stream.step import Step
from medppl.terms.model import Terms

KEPT_ROWS = 2_000
KEPT_CELLS = 2**23
LEAST_PER_CLASS = 20
KEPT_FACTORS = 100  # batches
RECONSIDERED = 1.2  # the growth in rows at which beta="auto" asks again
FIXED = ("kernel", "gamma", "degree", "prior_sd", "intercept_sd", "standardize")


@dataclass(frozen=True, eq=False, kw_only=True)
class Sequential(State):
    """One posterior for each score, all with one covariance.

    `reviewed` is the number of rows at the last look at the columns' scales.
    `is_settled` ends the warm-up. `factors` sums up the latest updates, and where θ is in a basis
    it does so by the scores of the rows `probes`.
    """

    calibration: Calibration
    posteriors: tuple[MEDPosterior, ...]
    graph_name: str | None
    reviewed: int
    is_settled: bool
    factors: tuple[Factors, ...] = ()
    probes: Rows | None = None

    @cached_property
    def posterior(self) -> Posterior:  # type: ignore[override]
        """θ's Gaussian, with b at its mean."""
        root = np.zeros((self.features.rank + 1,) * 2)
        root[:-1, :-1] = self.posteriors[0].gaussian.root
        return ByClass(self._mean, root, (np.zeros((0, len(root))),) * len(self.posteriors))

    @property
    def likelihood(self) -> Hinge:
        """Scores that hold a margin, of whichever kind, predict as the hinge's do."""
        return Hinge(self.inputs.options.C, self.inputs.n_scores, self.calibration)

    @property
    def beta(self) -> float:
        return self.posteriors[0].beta

    @property
    def graph(self) -> str | None:
        return self.graph_name

    def detail(self, variance: np.ndarray) -> np.ndarray:
        return self.amplitude**2 * variance

    def mean_scores(self, X: Rows) -> np.ndarray:
        return self.features.times(X, self._mean)

    def with_factors(self, earlier: Self | None) -> Self:
        """With the summary of the last update added to those of the state before it."""
        memory = self.inputs.memory
        probes = earlier.probes if earlier else None
        seen = None
        if self.features.basis:
            if probes is None or probes.shape[0] < PROBE_ROWS:
                probes = memory.kept.rows[:PROBE_ROWS].copy()
            features, missed = self.seen(probes)
            seen = features[:, :-1], missed
        latest = Factors.of(memory.n_batches, self.posteriors, seen)
        older = earlier.factors[1 - KEPT_FACTORS :] if earlier else ()
        return replace(self, factors=(*older, latest), probes=probes)

    @cached_property
    def _mean(self) -> np.ndarray:
        return np.array([np.append(each.mean, each.intercept) for each in self.posteriors])

    @classmethod
    def _first(cls, inputs: Inputs) -> tuple[Self, np.ndarray]:
        state, chances = cls._afresh(inputs, inputs.terms(_standing_for(inputs.memory)))
        return state.with_factors(None), chances

    @classmethod
    def _afresh(cls, inputs: Inputs, terms: Terms) -> tuple[Self, np.ndarray]:
        """One update of the prior on all kept rows, and their held-out probabilities."""
        memory = inputs.memory
        options = inputs.options
        is_early = memory.n_batches == 1 or memory.n_labels < options.warmup_rows
        found = cls._from_prior(inputs, terms, options.beta if is_early else options.beta or 0.0)
        if options.beta is not None or not found[0].graph:
            return found
        # The evidence chose that graph for the logistic model. MED's held-out scores must agree.
        plain = cls._from_prior(inputs, terms, 0.0)
        rows = np.arange(len(memory.kept.codes))
        return max(plain, found, key=lambda each: np.log(each[1][rows, memory.kept.codes]).sum())

    @classmethod
    def _from_prior(
        cls, inputs: Inputs, terms: Terms, beta: float | None
    ) -> tuple[Self, np.ndarray]:
        """`_afresh` at this β, where None leaves it to the evidence."""
        memory = inputs.memory
        kept = memory.kept
        options = inputs.options
        columns = terms(kept.rows)
        sample, place = Sample.merged(columns, kept.codes, kept.weights, len(inputs.classes))
        asked = inputs._replace(options=replace(options, beta=beta))
        features, prior, _ = asked.chosen(terms, sample)
        if features.is_sparse:  # the basis is then built for each update
            sds = prior.sd[:-1] if terms.scaled else prior.sd[0]
            features = replace(features, basis=Basis.empty(Linear(sds), columns))
            prior = Prior(prior.mean[-1:], prior.sd[-1:])
        theta = Gaussian(prior.mean[:-1], np.diag(prior.sd[:-1]))
        priors = (MEDPosterior(theta, 0.0, prior.sd[-1]),) * inputs.n_scores
        originals = _originals(sample, place) if features.basis else np.arange(len(place))
        distinct, position = np.unique(originals, return_inverse=True)
        codes = kept.codes[distinct]
        step = Step(
            inputs, features, priors, prior.amplitude, columns[distinct], codes, prior.graph
        )
        features, posteriors, held_out, optimism, _ = step.taken()
        held_out = held_out[position]
        # Settings that were chosen without labels, or on one class, must not last.
        enough = memory.n_labels >= options.warmup_rows / 4 and np.count_nonzero(memory.counts) > 1
        is_settled = not options.warmup_rows or (memory.n_rows >= options.warmup_rows and enough)
        is_settled = is_settled and not (prior.graph and options.beta is None)
        kept = kept._replace(optimism=optimism[position])
        state = cls(
            inputs=inputs._replace(
                memory=memory.keeping(_latest(kept, bool(is_settled), options.warmup_rows))
            ),
            features=features,
            calibration=Calibration.blank(inputs.n_scores).extended(
                held_out, kept.codes, _standing_for(memory)
            ),
            posteriors=posteriors,
            amplitude=prior.amplitude,
            graph_name=prior.graph and prior.graph.name,
            reviewed=memory.n_rows,
            is_settled=bool(is_settled),
        )
        return state, state.likelihood.link(held_out)

    def _next(
        self, inputs: Inputs, batch: Arrivals, labelled: LabelledRows
    ) -> tuple[Self, np.ndarray]:
        forecast = self.mean_scores(labelled.rows)
        state = self._updated(inputs, batch, labelled, forecast)
        return state.with_factors(self), self.likelihood.link(forecast)

    def _updated(
        self, inputs: Inputs, batch: Arrivals, labelled: LabelledRows, forecast: np.ndarray
    ) -> Self:
        memory = inputs.memory
        options = inputs.options
        terms = self.features.terms
        if not self.is_settled:
            return self._afresh(inputs, inputs.terms(_standing_for(memory)))[0]
        for name in FIXED:
            if getattr(options, name) != getattr(self.inputs.options, name):
                raise ValueError(
                    f"{name} has changed, but MED cannot undo the updates that it made under the "
                    "old value. Call fit to start afresh, or use BayesianSVC, which can."
                )
        is_due = memory.n_rows >= GROWTH * self.reviewed
        if self._reconsiders_smoothing(inputs):
            restarted = self._afresh(inputs, inputs.terms(_standing_for(memory)))[0]
            # A kernel has a width and relevances, which more labels have now chosen better.
            if restarted.graph or options.kernel != "linear":
                return restarted
            is_due = True
        if is_due or terms.is_surprised(batch.rows):
            suited = inputs.terms(_standing_for(memory))
            renewed = terms.renewed(suited)
            if not renewed:
                return self._afresh(inputs, suited)[0]
            terms = renewed

        columns = terms(labelled.rows)
        features = replace(self.features, terms=terms)
        shuffled = columns[spread_out(len(labelled.codes))]
        others = columns[:0]
        if options.beta:
            unlabelled = np.flatnonzero(batch.codes < 0)
            others = terms(batch.rows[unlabelled[spread_out(len(unlabelled))[:GRAPH_ROWS]]])
        step = Step(inputs, features, self.posteriors, self.amplitude, columns, labelled.codes)
        step = step.with_room(shuffled, others)
        if options.beta:
            joined = graph_rows(shuffled, others)
            smoothing = Smoothing("L", options.beta)
            graph = Graph.over(joined, smoothing, len(batch.codes), options, step.features.rank)
            step = replace(step, graph=graph)
        features, posteriors, held_out, optimism, constraints = step.taken()

        # Each constraint overwrites about one old coordinate, or half of one if it brought its own.
        added = max(features.rank - self.features.rank, 0)
        rank = len(terms) if step.is_wide else features.rank
        retention = np.clip(1 - (constraints - added / 2) / (rank + 1), 0, 1)
        earlier = self.inputs.memory.kept
        kept = memory.kept._replace(optimism=np.vstack([earlier.optimism * retention, optimism]))
        state = replace(
            self,
            inputs=inputs._replace(memory=memory.keeping(_latest(kept, True, 0))),
            features=features,
            posteriors=posteriors,
            graph_name=step.graph and step.graph.name,
            reviewed=memory.n_rows if is_due else self.reviewed,
        )
        calibration = self._calibration_for(state, labelled, held_out, forecast)
        return replace(state, calibration=calibration)

    def _reconsiders_smoothing(self, inputs: Inputs) -> bool:
        """Whether labels are still few, and there are enough new rows to change "auto"'s answer."""
        memory = inputs.memory
        return (
            inputs.options.beta is None
            and memory.n_labels < inputs.options.warmup_rows
            and memory.n_rows - memory.n_labels > memory.n_labels / 2
            and memory.n_rows >= RECONSIDERED * self.reviewed
        )

    def _calibration_for(
        self, new: Self, labelled: LabelledRows, held_out: np.ndarray, forecast: np.ndarray
    ) -> Calibration:
        """The calibration after a batch, given the leave-one-out scores of its labelled rows."""
        kept = self.inputs.memory.kept
        # MED can change its scale at will, so old forecasts are rescaled.
        some = kept.rows[:: 1 + len(kept.codes) // 64]
        before, after = (np.linalg.norm(each.mean_scores(some)) for each in (self, new))
        growth = float(after / before) if before and after else 1.0
        calibration = self.calibration.rescaled(growth)
        # A forecast is held out even from rows of the same subject, but says little of the new
        # model if this batch holds most of its labels.
        if len(labelled.codes) <= self.inputs.memory.n_labels:
            held_out = growth * forecast
        fresh = np.ones(len(held_out), dtype=bool)
        if self.features.basis:  # a kernel has seen the answer to a copy of an earlier row
            columns = new.features.terms(stack([kept.rows, labelled.rows]))
            codes = np.append(kept.codes, labelled.codes)
            merged = Sample.merged(columns, codes, np.ones(len(codes)), len(self.classes))
            fresh = _originals(*merged)[len(kept.codes) :] >= len(kept.codes)
        return calibration.extended(held_out[fresh], labelled.codes[fresh], labelled.weights[fresh])


def _originals(sample: Sample, place: np.ndarray) -> np.ndarray:
    """For each row, the first row that it is a copy of, or else itself.

    A copy repeats a constraint and is no new evidence, but a kernel would fit it as if it were.
    Equal rows are copies if their labels all agree, unless they are common enough to be a pattern
    of discrete columns.
    """
    agree = np.bincount(sample.group)[sample.group] == 1
    is_copy = agree & (sample.weights < sample.weights.sum() / 20)
    first = np.unique(place, return_index=True)[1]
    return np.where(is_copy[place], first[place], np.arange(len(place)))


def _standing_for(memory: Memory) -> np.ndarray:
    """Weights of mean 1 that give the kept rows the stream's class balance."""
    codes = memory.kept.codes
    counts = memory.counts
    return (counts[codes] / np.bincount(codes)[codes]) * len(codes) / max(counts.sum(), 1)


def _latest(kept: LabelledRows, is_settled: bool, warmup_rows: int) -> LabelledRows:
    """The latest rows of each class."""
    most = (
        KEPT_ROWS
        if sparse.issparse(kept.rows)
        else min(KEPT_ROWS, KEPT_CELLS // kept.rows.shape[1])
    )
    most = most if is_settled else max(most, 2 * warmup_rows)
    if len(kept.codes) <= most:
        return kept
    stays = np.ones(len(kept.codes), dtype=bool)
    for code, quota in enumerate(fair_shares(np.bincount(kept.codes), most)):
        members = np.flatnonzero(kept.codes == code)
        stays[members[: -max(quota, LEAST_PER_CLASS)]] = False
    return kept.taken(np.flatnonzero(stays))
