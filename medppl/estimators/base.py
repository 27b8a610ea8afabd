"""What the two classifiers share, which is everything but the update rule."""

import threading
import warnings
from abc import abstractmethod
from numbers import Integral
from os import PathLike
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state

from medppl import checks, progress
from medppl.estimators import effects, summaries
from medppl.estimators.predictor import Predictor, read_weights
from medppl.features.kernels import Rows, dense
from medppl.likelihoods.base import ScoreMoments
from medppl.likelihoods.hinge import Hinge
from medppl.settings.options import Options
from medppl.storage import files
from medppl.stream import history
from medppl.stream.inputs import Inputs
from medppl.stream.memory import Arrivals, Memory
from medppl.stream.state import State
from medppl.tables import labels
from medppl.tables.frames import row_labels
from medppl.tables.schema import Schema
from medppl.terms.building import with_declared_levels
from medppl.terms.gaps import GapFlags
from medppl.terms.numbers import FarSlopes

# This is outside the estimator, so that it pickles, and a refused batch leaves it as it was.
_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class StreamingClassifier(Predictor, ClassifierMixin, BaseEstimator):
    """A max-margin classifier that learns from partly labelled batches."""

    _rule: ClassVar[type[State]]
    _takes_new_classes: ClassVar[bool]
    random_state: Any
    progress: bool

    @abstractmethod
    def _options(self, seed: int) -> Options:
        """The parameters, checked."""

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to one file, which `medppl.load` opens. See docs/saving.md."""
        files.save(path, self)

    @property
    def history_(self) -> pd.DataFrame:
        """Held-out accuracy and log score, sizes, β and forgetting for the last 500 batches."""
        return history.as_frame(self.state_.history)

    @property
    def settings_(self) -> dict[str, Any]:
        """The settings in use, whether given or chosen. docs/settings.md lists them."""
        return summaries.settings(self.state_)

    @property
    def stray_cells_(self) -> pd.DataFrame:
        """The `row`, `column` and `value` of each kept, labelled cell far beyond the others."""
        return summaries.stray_cells(self.state_)

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's mean weights in the columns' own units, a row for each score.

        The effects of gaps are left to `summary`, so a table of numbers has one weight a column,
        as scikit-learn's selectors need.
        """
        return self._linear_weights()[:, self._in_coef()]

    @property
    def coef_names_(self) -> list[str]:
        """What each column of `coef_` weighs, such as "age" or "sex[M]"."""
        names = self.state_.features.terms.effects(self.state_.schema).names
        return [names[j] for j in self._in_coef()]

    @property
    def feature_importances_(self) -> np.ndarray:
        """For each column, the sd of the part of the log odds that depends on it."""
        if self.n_features_in_ > self.state_.inputs.options.widest:
            raise AttributeError(
                "feature_importances_ needs a larger max_rank for so many columns."
            )
        return summaries.column_relevances(self.state_)

    @property
    def intercept_(self) -> np.ndarray:
        """The mean intercepts that go with `coef_`."""
        return self._linear_weights()[:, -1]

    def summary(self, level: float = 0.95, event: Any = None) -> pd.DataFrame:
        """Each effect in log odds, per unit or against the first level, with its sd and interval.

        The intercept follows, and then each pooled or smooth term's sd and its parts. The log odds
        are those of `event` against the first of the other classes, in y's declared order if it has
        one. By default they are those of every class but the first.

        A kernel model has no single effect for a column, and gives its `relevance`: the sd of the
        part of the log odds that depends on it.
        """
        tails = checks.tails(level)
        if self.state_.inputs.options.kernel != "linear":
            return summaries.relevances(self.state_, tails, event)
        self._need_likelihood("Intervals for effects")
        return effects.effects(self.state_, tails, event)

    def _read(self, X: Any) -> Rows:
        state = self.state_
        rows = super()._read(X)
        far = state.features.terms.far_columns(rows)
        if far:
            warnings.warn(
                f"Column {state.schema.label(far[0])!r} has cells over a hundred times farther out "
                "than any in training. They are taken at face value: make them NaN if wrong.",
                stacklevel=3,
            )
        return rows

    def _decisions(self, rows: Rows) -> np.ndarray:
        state = self.state_
        if not state.likelihood.ties_scores:
            return state.likelihood.decisions(state.mean_scores(rows))
        return np.log(state.probabilities(rows))  # the mean scores can rank close classes otherwise

    def _latent(self, rows: Rows) -> ScoreMoments:
        return self.state_.scores(rows)

    def _probabilities(self, rows: Rows) -> np.ndarray:
        return self.state_.probabilities(rows)

    def _quantiles(self, rows: Rows, levels: list[float]) -> np.ndarray:
        return self.state_.probability_quantiles(rows, levels)

    def _in_coef(self) -> np.ndarray:
        """The effects but for gaps and far cells: selectors read `coef_` as one weight a column."""
        terms = self.state_.features.terms
        is_shown = np.array([not isinstance(term, GapFlags | FarSlopes) for term in terms.all])
        return np.flatnonzero(is_shown[terms.effects(self.state_.schema).term])

    def _linear_weights(self) -> np.ndarray:
        state = self.state_
        if state.features.basis:
            raise AttributeError("coef_ and intercept_ exist only for a model without a basis.")
        weights = state.features.terms.in_user_units(state.posterior.mean, state.schema)
        likelihood = state.likelihood
        if isinstance(likelihood, Hinge) and likelihood.calibration:
            weights = likelihood.calibration.mixing.T @ weights
            weights[:, -1] += likelihood.calibration.offset
        return weights

    def _learn(self, X: Any, y: Any, classes: Any, sample_weight: Any, afresh: bool) -> Self:
        with _LOCKS.setdefault(self, threading.Lock()), progress.watched(self.progress):
            old = None if afresh else vars(self).get("_state")
            inputs, batch = self._batch(old, X, y, classes, sample_weight)
            if old is None:
                new = self._rule.started(inputs, batch)
            else:
                new = old.advanced(inputs, batch) if len(batch.codes) else old
            notice = summaries.new_strays(old, new)
            if notice:
                warnings.warn(notice, stacklevel=3)
            self._state = new
        return self

    def _batch(
        self, old: State | None, X: Any, y: Any, classes: Any, sample_weight: Any
    ) -> tuple[Inputs, Arrivals]:
        """The batch as arrays, and the context with its new levels and classes."""
        options = self._options(self._seed(old))
        schema, rows = old.schema.extended(X) if old else Schema.with_rows(X)
        schema = with_declared_levels(schema, options.priors) if options.priors else schema
        codes, found = labels.labels_of(X, rows.shape[0], y, self.unlabeled)
        weights = read_weights(X, sample_weight, len(codes))
        n_labelled = int(np.count_nonzero(codes >= 0))
        named = None if classes is None else labels.read_labels(classes, self.unlabeled)[1]
        declared = named is not None or bool(old and old.inputs.declared)
        if old is None:
            if not weights.any():
                raise ValueError("Every sample weight is zero, so there is nothing to learn from.")
            known = labels.find_classes(named or found, self.unlabeled, declared, n_labelled)
        elif named is not None and not labels.are_all(named, old.classes):
            raise ValueError(f"classes={named} differs from {labels.as_list(old.classes)} before.")
        elif declared or not self._takes_new_classes:
            known = old.classes
        else:
            known = labels.joined(old.classes, found, self.unlabeled, n_labelled)

        # The first batch decides whether the rows are kept sparse.
        first = old.inputs.memory.unlabelled if old else rows
        if sparse.issparse(first) and (old or schema.width > options.widest):
            rows = sparse.csr_array(rows)
            checks.finite("X", rows)
        else:
            checks.fits("A dense X", rows.shape, "Pass it to partial_fit in batches.")
            rows = dense(rows)
        batch = Arrivals(rows, labels.encode(codes, found, known), weights, row_labels(X))
        if not weights.all():  # a row without weight is no row at all
            batch = Arrivals._make(x if x is None else x[np.flatnonzero(weights)] for x in batch)
        memory = old.inputs.memory if old else Memory.empty(rows, len(known))
        order = old.inputs.class_order if old else ()
        order = order or tuple(labels.declared_order(y) or named or ())
        return Inputs(schema, known, declared, options, memory, order), batch

    def _seed(self, old: State | None) -> int:
        """A generator is drawn from once, when the stream starts. None stands for 0."""
        given = self.random_state
        if given is None or isinstance(given, Integral):
            return checks.count("random_state", given or 0, least=0)
        if old:
            return old.inputs.options.seed
        generator = given if isinstance(given, np.random.Generator) else check_random_state(given)
        return int(generator.random() * 2**32)
