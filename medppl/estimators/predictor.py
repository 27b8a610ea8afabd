"""Predictions: what a fitted classifier and an adapted one have in common."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

from medppl import checks
from medppl.features.kernels import Rows
from medppl.likelihoods.base import ScoreMoments
from medppl.likelihoods.calibration import logits
from medppl.stream.state import State
from medppl.tables import labels
from medppl.tables.frames import check_aligned


class NoLikelihoodError(ValueError, AttributeError):
    """What was asked for needs a likelihood, and the model has none."""


class Predictor(ABC):
    """Subclasses answer for rows that have been read, with a column for each score or class."""

    _state: State
    unlabeled: Any

    @abstractmethod
    def _decisions(self, rows: Rows) -> np.ndarray:
        """Scores whose largest is the most probable class's."""

    @abstractmethod
    def _latent(self, rows: Rows) -> ScoreMoments: ...

    @abstractmethod
    def _probabilities(self, rows: Rows) -> np.ndarray: ...

    @abstractmethod
    def _quantiles(self, rows: Rows, levels: list[float]) -> np.ndarray:
        """Quantiles of the probabilities, with axes (level, row, class)."""

    @property
    def state_(self) -> State:
        """All that has been learned. Its layout is internal."""
        if not self.__sklearn_is_fitted__():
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
        return self.state_.schema.width

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The columns' names, if the first batch had any and all are text."""
        names = self.state_.schema.names
        if not names or not all(isinstance(name, str) for name in names):
            raise AttributeError("feature_names_in_ exists only after fitting on named columns.")
        return np.array([str(name) for name in names], dtype=object)

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        inputs = InputTags(sparse=True, allow_nan=True)
        target = TargetTags(required=True)
        return Tags("classifier", target, classifier_tags=ClassifierTags(), input_tags=inputs)

    def decision_function(self, X: Any) -> np.ndarray:
        """Of shape (n,) and positive for `classes_[1]`; or (n, classes), largest for the best."""
        return _squeezed(_finite(self._decisions, self._read(X)))

    def latent_mean_and_variance(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and variance of the score f(x), shaped as `decision_function`."""
        found = self._latent(self._read(X))
        return _squeezed(found.mean), _squeezed(found.variance)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Class probabilities, in the order of `classes_`."""
        return _finite(self._probabilities, self._read(X))

    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The ends of each probability's central credible interval, shaped as `predict_proba`."""
        self._need_likelihood("Intervals")
        lower, upper = self._quantiles(self._read(X), checks.tails(level))
        return lower, upper

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row."""
        best = self._best(X)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy over the rows that have a label."""
        best = self._best(X)
        codes, found = labels.labels_of(X, len(best), y, self.unlabeled)
        if not found:
            raise ValueError("No row of y has a label, so there is nothing to score.")
        labels.refuse_phantoms(found, self.classes_, self.unlabeled)
        known = codes >= 0
        right = np.array(labels.positions(found, self.classes_))[codes[known]] == best[known]
        return float(np.average(right, weights=read_weights(X, sample_weight, len(best))[known]))

    def _best(self, X: Any) -> np.ndarray:
        return logits(_finite(self._decisions, self._read(X))).argmax(axis=1)

    def _read(self, X: Any) -> Rows:
        return self.state_.schema.read(X)

    def _need_likelihood(self, what: str) -> None:
        if not self.state_.likelihood.is_likelihood:
            raise NoLikelihoodError(
                f"{what} need a likelihood, which neither MED nor the hinge has. Use BayesianSVC "
                'with its default, margin="logistic".'
            )


def read_weights(X: Any, sample_weight: Any, n_rows: int) -> np.ndarray:
    """One weight for each row."""
    if sample_weight is None:
        return np.ones(n_rows)
    check_aligned(X, sample_weight, "sample_weight")
    weights = np.full(n_rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = checks.array("sample_weight", np.asarray(weights), (n_rows,))
    if np.any(weights < 0):
        raise ValueError("Negative values are not allowed in sample_weight.")
    return weights


def _finite(answer: Any, rows: Rows) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        found = answer(rows)
    if not np.isfinite(found).all():
        raise ValueError("X has values so large that their scores overflow.")
    return found


def _squeezed(columns: np.ndarray) -> np.ndarray:
    return columns[:, 0] if columns.shape[1] == 1 else columns
