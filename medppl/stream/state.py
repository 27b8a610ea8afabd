"""Everything that a fitted classifier knows, in one immutable object, and one step of a stream."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from medppl.ep.posteriors import Posterior
from medppl.features.kernels import Rows
from medppl.features.map import FeatureMap
from medppl.likelihoods.base import Likelihood, ScoreMoments
from medppl.stream import history
from medppl.stream.history import Record
from medppl.stream.inputs import Inputs
from medppl.stream.memory import Arrivals, LabelledRows
from medppl.tables.labels import as_list, positions
from medppl.tables.schema import Schema
from medppl.uncertainty.mixture import Missed, Mixture
from medppl.uncertainty.scales import Node


class HeldOutRows(NamedTuple):
    """Kept rows with the log odds that they have without their own labels, and the class balance.

    The balance is the one that the log odds assume.
    """

    rows: Rows
    codes: np.ndarray
    weights: np.ndarray
    log_odds: np.ndarray
    balance: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class State(ABC):
    """A batch makes a new state, so a refused or interrupted one cannot leave half an update.

    Each subclass is an update rule. Scores have one column for two classes, and one for each class
    past that, and the `likelihood` makes probabilities of them.
    `amplitude` is the prior sd of a coordinate of the basis.
    """

    inputs: Inputs
    features: FeatureMap
    amplitude: float
    history: tuple[Record, ...] = ()

    if TYPE_CHECKING:

        @property
        def likelihood(self) -> Likelihood: ...

    @classmethod
    @abstractmethod
    def _first(cls, inputs: Inputs) -> tuple[Self, np.ndarray]:
        """The state for a first batch, and that batch's held-out probabilities."""

    @abstractmethod
    def _next(
        self, inputs: Inputs, batch: Arrivals, labelled: LabelledRows
    ) -> tuple[Self, np.ndarray]:
        """The state after a later batch, which `inputs` already holds, and this one's forecast."""

    @property
    @abstractmethod
    def posterior(self) -> Posterior:
        """The Gaussian over the weights of `features` that predicts, and takes the next batch."""

    @property
    def uncertainty(self) -> Mixture:
        """The posterior that sds, intervals and draws report."""
        return Mixture([Node.alone(self.posterior, self.features.scales)])

    @property
    @abstractmethod
    def beta(self) -> float:
        """β in the last update."""

    @property
    @abstractmethod
    def graph(self) -> str | None:
        """The name of the graph that β goes with."""

    @property
    def forgotten(self) -> float:
        """The share of the earlier evidence that the last update let go on purpose."""
        return 0.0

    @abstractmethod
    def detail(self, variance: np.ndarray) -> np.ndarray:
        """The prior variance of the scores outside the basis, given the kernel's."""

    @classmethod
    def started(cls, inputs: Inputs, batch: Arrivals) -> Self:
        """The state after a first batch."""
        memory, labelled = inputs.memory.extended(batch, inputs.options.seed)
        state, chances = cls._first(inputs._replace(memory=memory))
        return state._recorded((), batch, labelled, chances)

    def advanced(self, inputs: Inputs, batch: Arrivals) -> Self:
        """The state after a later batch. `inputs` may have new levels, classes or options."""
        memory = inputs.memory
        places = None
        if inputs.classes is not self.classes:
            places = np.array(positions(as_list(self.classes), inputs.classes))
            memory = memory.renumbered(places, len(inputs.classes))
        memory, labelled = memory.extended(batch, inputs.options.seed)
        state, chances = self._next(inputs._replace(memory=memory), batch, labelled)
        if places is not None:
            chances = chances @ np.eye(len(inputs.classes))[places]
        return state._recorded(self.history, batch, labelled, chances)

    @property
    def schema(self) -> Schema:
        return self.inputs.schema

    @property
    def classes(self) -> np.ndarray:
        return self.inputs.classes

    def mean_scores(self, X: Rows) -> np.ndarray:
        """E[f(x)] for each row."""
        return self.features.times(X, self.posterior.mean)

    def scores(self, X: Rows) -> ScoreMoments:
        """The mean and covariance of f(x) for each row, with all that the weights leave out."""
        parts = [self.uncertainty.scores(*self._seen(X[b])) for b in self.features.blocks(X)]
        return ScoreMoments(*map(np.concatenate, zip(*parts, strict=True)))

    def seen(self, X: Rows, columns: Rows | None = None) -> tuple[Rows, np.ndarray]:
        """φ(X), and the variance of each score that no weight stands for.

        `columns` take the place of X's coordinates.
        """
        features, missed = self._seen(X, columns)
        return features, missed(self.features.scales)

    def probabilities(self, X: Rows) -> np.ndarray:
        """The posterior's mean probabilities; or without a likelihood, the calibration's."""
        if not self.likelihood.is_likelihood:
            return self.likelihood.link(self.mean_scores(X))
        blocks = self.features.blocks(X)
        if len(blocks) > 1:
            return np.concatenate([self.probabilities(X[block]) for block in blocks])
        return self.likelihood.probabilities(self._scores(self.posterior, X))

    def probability_quantiles(self, X: Rows, levels: list[float]) -> np.ndarray:
        """The probabilities' quantiles at two mirrored `levels`, with axes (level, row, class)."""
        if self.inputs.n_scores > 1:
            return self.likelihood.quantiles(self.scores(X), levels)
        parts = []
        for block in self.features.blocks(X):
            features, missed = self._seen(X[block])
            (score,) = self.uncertainty.marginals(features, np.ones((1, 1)), levels, missed)
            parts.append(self.likelihood.link(score.quantiles[..., None], score.mean[:, None]))
        return np.sort(np.concatenate(parts, axis=1), axis=0)

    def mean_log_odds(self, scores: np.ndarray) -> np.ndarray:
        """Those that predictions give to these mean scores."""
        return self.likelihood.log_odds(ScoreMoments(scores, np.zeros(scores.shape))).mean

    def reference(self) -> HeldOutRows:
        """What `adapt` matches new rows to."""
        kept = self.inputs.memory.kept
        log_odds = self.mean_log_odds(self.mean_scores(kept.rows) - kept.optimism)
        weights = np.where(kept.weights > 0, kept.weights, 1.0)
        counts = self.inputs.class_weights() * self.inputs.memory.counts
        return HeldOutRows(kept.rows, kept.codes, weights, log_odds, counts / (counts.sum() or 1))

    def _seen(self, X: Rows, columns: Rows | None = None) -> tuple[Rows, Missed]:
        columns = self.features.terms(X) if columns is None else columns
        features = self.features.of_encoded(columns)
        outside: np.ndarray | float = 0.0
        if self.features.basis:
            outside = self.detail(self.features.outside_basis(columns, features))
        return features, lambda scales: outside + self.features.unseen_variance(X, scales)

    def _scores(self, posterior: Posterior, X: Rows) -> ScoreMoments:
        features, missed = self.seen(X)
        return posterior.scores(features).widened(missed)

    def _recorded(
        self,
        earlier: tuple[Record, ...],
        batch: Arrivals,
        labelled: LabelledRows,
        chances: np.ndarray,
    ) -> Self:
        record = Record(
            self.inputs.memory.n_batches,
            len(batch.codes),
            len(labelled.codes),
            self.features.rank,
            self.beta,
            self.forgotten,
            *history.held_out_scores(chances, labelled.codes),
            history.recorded_weights(self.features, self.posterior, self.schema.width),
        )
        return replace(self, history=(*earlier[1 - history.MAX_BATCHES :], record))
