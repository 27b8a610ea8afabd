"""Everything that a fitted classifier knows, in one immutable object, and one step of a stream."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from medppl.ep.posteriors import Posterior
from medppl.features.kernels import Rows
from medppl.features.map import FeatureMap
from medppl.likelihoods.base import ScoreMoments
from medppl.likelihoods.calibration import Calibration, probabilities_of
from medppl.likelihoods.logistic import Logistic
from medppl.likelihoods.softmax import Softmax
from medppl.stream import history
from medppl.stream.history import Record
from medppl.stream.inputs import Inputs
from medppl.stream.memory import Arrivals, LabelledRows
from medppl.tables.labels import as_list, positions
from medppl.tables.schema import Schema

LINKS = Logistic(), Softmax()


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
    past that. `calibration` is None where the rule has a likelihood, which makes scores log odds.
    `amplitude` is the prior sd of a coordinate of the basis.
    """

    inputs: Inputs
    features: FeatureMap
    calibration: Calibration | None
    amplitude: float
    history: tuple[Record, ...] = ()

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
    def moments(self) -> Posterior:
        """The Gaussian with the posterior's own mean and spread, for sds, intervals and draws."""
        return self.posterior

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
        memory, places = inputs.memory, None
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

    @property
    def link(self) -> Logistic | Softmax:
        """From log odds to probabilities."""
        return LINKS[len(self.classes) > 2]

    def mean_scores(self, X: Rows) -> np.ndarray:
        """E[f(x)] for each row."""
        return self.features.times(X, self.posterior.mean)

    def scores(self, X: Rows) -> ScoreMoments:
        """The distribution of f(x) for each row, with the variance that the weights leave out."""
        parts = [self._scores(self.moments, X[block]) for block in self.features.blocks(X)]
        return ScoreMoments(*map(np.concatenate, zip(*parts, strict=True)))

    def seen(self, X: Rows, columns: Rows | None = None) -> tuple[Rows, np.ndarray]:
        """φ(X), and the variance of each score that no weight stands for.

        `columns` take the place of X's encoding.
        """
        columns = self.features.terms(X) if columns is None else columns
        features, missed = self.features.of_encoded(columns), self.features.unseen_variance(X)
        if self.features.basis:
            missed += self.detail(self.features.outside_basis(columns, features))
        return features, missed

    def log_odds(self, scores: ScoreMoments) -> ScoreMoments:
        """The distribution of the log odds that goes with that of the scores."""
        if self.calibration:
            return self.calibration.log_odds(scores)
        C = self.inputs.options.C
        return scores if C == 1 else ScoreMoments(C * scores.mean, C**2 * scores.covariance)

    def chances(self, scores: np.ndarray) -> np.ndarray:
        """The class probabilities of given scores, along the last axis."""
        if self.calibration:
            return self.calibration.chances(
                self.calibration.slope * self.calibration.decisions(scores)
            )
        return probabilities_of(self.inputs.options.C * scores)

    def probabilities(self, X: Rows) -> np.ndarray:
        """The posterior's mean probabilities; or without a likelihood, the calibration's."""
        if self.calibration:
            return self.chances(self.mean_scores(X))
        if len(blocks := self.features.blocks(X)) > 1:
            return np.concatenate([self.probabilities(X[block]) for block in blocks])
        return self.link.probabilities(self.log_odds(self._scores(self.posterior, X)))

    def reference(self) -> HeldOutRows:
        """What `adapt` matches new rows to."""
        kept, factors = self.inputs.memory.kept, self.inputs.class_weights()
        scores, counts = (
            self.mean_scores(kept.rows) - kept.optimism,
            factors * self.inputs.memory.counts,
        )
        log_odds = self.log_odds(ScoreMoments(scores, 0 * scores)).mean
        weights = np.where(kept.weights > 0, kept.weights, 1.0)
        return HeldOutRows(kept.rows, kept.codes, weights, log_odds, counts / (counts.sum() or 1))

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
