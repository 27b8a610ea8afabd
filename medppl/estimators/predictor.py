"""Predictions from scores: what a fitted classifier and an adapted one have in common."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags
from sklearn.utils.validation import validate_data

from medppl import checks
from medppl.estimators.calibration import logits
from medppl.estimators.columns import read_rows
from medppl.estimators.state import State
from medppl.features.kernels import Rows
from medppl.tables import labels


class Predictor(ABC):
    """Subclasses give the decision scores and the latent moments, with a column per posterior."""

    _state: State
    unlabeled: Any

    @abstractmethod
    def _scores(self, rows: Rows) -> np.ndarray: ...

    @abstractmethod
    def _latent(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]: ...

    @property
    def state_(self) -> State:
        """All that has been learned. Its layout is internal."""
        if "_state" not in vars(self):
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted yet. Call fit or partial_fit first."
            )
        return self._state

    @property
    def classes_(self) -> np.ndarray:
        """The classes, sorted."""
        return self.state_.classes

    @property
    def n_features_in_(self) -> int:
        """The number of columns."""
        return len(self.state_.scaler.centre)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The columns' names, if the first batch had any."""
        if self.state_.feature_names is None:
            raise AttributeError("feature_names_in_ exists only after fitting on named columns.")
        return self.state_.feature_names

    def __sklearn_tags__(self) -> Tags:
        inputs, target = InputTags(sparse=True), TargetTags(required=True)
        return Tags("classifier", target, classifier_tags=ClassifierTags(), input_tags=inputs)

    def decision_function(self, X: Any) -> np.ndarray:
        """The mean score: of shape (n,) and positive for `classes_[1]`, or (n, classes)."""
        return _squeezed(self._checked_scores(X))

    def latent_mean_and_variance(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and variance of the score f(x), shaped as `decision_function`."""
        mean, variance = self._latent(self._read(X))
        return _squeezed(mean), _squeezed(variance)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Class probabilities, calibrated on held-out scores, in the order of `classes_`."""
        return self.state_.calibration.probabilities(self._checked_scores(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row."""
        best = logits(self._checked_scores(X)).argmax(axis=1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy over the rows that have a label."""
        predicted = self.predict(X)
        codes, found = labels.read_labels(y, self.unlabeled)
        checks.same_length(len(predicted), len(codes))
        if not found:
            raise ValueError("No row of y has a label, so there is nothing to score.")
        labels.refuse_phantoms(found, self.classes_, self.unlabeled)
        known = codes >= 0
        right = np.array(found, dtype=object)[codes[known]] == predicted[known]
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return float(np.average(right, weights=weights))

    def _read(self, X: Any, check_finite: bool = True) -> Rows:
        """X as an array, refused unless it has the columns that were fitted."""
        state, rows = self.state_, read_rows(X)
        if rows is not X or state.feature_names is not None or X.shape[1] != self.n_features_in_:
            validate_data(self, X, reset=False, skip_check_array=True)
        if check_finite:
            checks.finite("X", rows, state.feature_names)
        return rows

    def _checked_scores(self, X: Any) -> np.ndarray:
        # NaN and infinity carry through a linear score, which saves a pass over X.
        rows = self._read(X, check_finite=self.state_.basis is not None)
        with np.errstate(invalid="ignore", over="ignore"):
            scores = self._scores(rows)
        if not np.isfinite(scores).all():
            checks.finite("X", rows, self.state_.feature_names)
            raise ValueError("X has values so large that their scores overflow.")
        return scores


def _squeezed(columns: np.ndarray) -> np.ndarray:
    return columns[:, 0] if columns.shape[1] == 1 else columns
