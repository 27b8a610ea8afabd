"""What the two classifiers share, which is everything but the update rule."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin

from medppl import checks
from medppl.estimators import defaults, history, smoothing, storage
from medppl.estimators.calibration import WINDOW, Calibration
from medppl.estimators.columns import Scaler, column_names, read_rows
from medppl.estimators.predictor import Predictor
from medppl.estimators.reservoir import Reservoir
from medppl.estimators.state import Posterior, State
from medppl.estimators.stream import Rule, learn
from medppl.features.basis import Basis
from medppl.features.kernels import KERNELS, Kernel, Rows, dense, stack
from medppl.tables import labels


class StreamingClassifier(Predictor, ClassifierMixin, BaseEstimator):
    """A max-margin classifier that learns from partly labelled batches.

    Parameters
    ----------
    kernel : "linear", "rbf", "poly", or a callable k(A, B) on standardised rows.
    C : the rate of the margins' prior: the cost of a violated margin.
    beta : β, the weight of smoothness along each batch's graph. "auto" picks it and the graph by
        leave-one-out error, and leaves fully labelled batches alone.
    gamma : γ of the "rbf" and "poly" kernels; "auto" takes it from the first rows.
    degree : the degree of the "poly" kernel.
    prior_sd : the prior sd of each standardised weight, or with a basis of the score itself.
        With a basis, "auto" here and for C suits the model to the noise in the labels.
    intercept_sd : σ, the prior sd of b. "auto" is 1, or less where MED narrows its whole prior.
    n_neighbors : k of the graph.
    max_rank : the most landmarks in the kernel basis. A linear model has no basis up to twice as
        many columns.
    standardize : whether to centre and scale the columns.
    warmup_rows : until this many rows have come, each batch refits the model on all of them. Then
        the scales are frozen.
    unlabeled : a further marker of rows without a label, such as -1. None means that there is
        none; "auto" too, but it refuses labels that look like one.
    random_state : the seed for the samples of rows that large batches need.
    """

    _update_each: Callable[..., list[Posterior]]
    _forgets: bool
    _default_C: float

    def __init__(
        self,
        kernel: str | Callable[[Rows, Rows], Any] = "linear",
        *,
        C: float | str = "auto",
        beta: float | str = "auto",
        gamma: float | str = "auto",
        degree: int = 3,
        prior_sd: float | str = "auto",
        intercept_sd: float | str = "auto",
        n_neighbors: int = 7,
        max_rank: int = 1500,
        standardize: bool = True,
        warmup_rows: int = 200,
        unlabeled: Any = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.beta = beta
        self.gamma = gamma
        self.degree = degree
        self.prior_sd = prior_sd
        self.intercept_sd = intercept_sd
        self.n_neighbors = n_neighbors
        self.max_rank = max_rank
        self.standardize = standardize
        self.warmup_rows = warmup_rows
        self.unlabeled = unlabeled
        self.random_state = random_state

    @abstractmethod
    def _priors(self, rank: int, sd: float, count: int) -> tuple[Posterior, ...]:
        """`count` priors with θ ~ N(0, sd² I)."""

    @abstractmethod
    def _default_sd(self, unit_kernel: Kernel | None, rows: Rows) -> float:
        """The default prior sd, for a model with this kernel or without a basis."""

    @abstractmethod
    def _retuned(self, state: State, rows: Rows, codes: np.ndarray) -> State:
        """A state that has a basis, with its defaults suited to the noise in the labels."""

    def _checked_C(self, C: Any) -> float:
        return checks.number("C", C, above=0)

    def fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Start afresh and learn from all rows in one update. y may have missing labels."""
        self._state = self._started(X, y, classes)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn from one more batch. Name `classes` at first if a class may come only later."""
        if not self.__sklearn_is_fitted__():
            self._state = self._started(X, y, classes)
            return self
        state, rows = self._state, self._read(X)
        if classes is not None:
            named = labels.read_labels(classes, self.unlabeled)[1]
            if set(named) != set(state.classes.tolist()):
                raise ValueError(f"classes={named} differs from {state.classes.tolist()} before.")
        codes = labels.encode(*labels.read_labels(y, self.unlabeled), state.classes)
        checks.same_length(rows.shape[0], len(codes))
        if len(codes):
            self._state = self._advanced(state, rows, codes)
        return self

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to one file, which `medppl.load` opens. See docs/saving.md."""
        storage.write(path, type(self).__name__, self.get_params(), self.state_)

    @property
    def posterior_(self) -> Posterior | tuple[Posterior, ...]:
        """The posterior in standardised or basis coordinates; one per class past two classes."""
        posteriors = self.state_.posteriors
        return posteriors[0] if len(posteriors) == 1 else posteriors

    @property
    def history_(self) -> pd.DataFrame:
        """Held-out accuracy and log score, sizes and β for each of the last 500 batches."""
        return history.as_frame(self.state_.history)

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's mean weights in the columns' own units, a row per posterior."""
        return self._linear_weights()[0]

    @property
    def intercept_(self) -> np.ndarray:
        """The mean intercepts that go with `coef_`."""
        return self._linear_weights()[1]

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in vars(self)

    def _scores(self, rows: Rows) -> np.ndarray:
        return self.state_.scores(rows)

    def _latent(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        return self.state_.scores(rows), self.state_.variances(rows)

    def _linear_weights(self) -> tuple[np.ndarray, np.ndarray]:
        if self.state_.basis is not None:
            raise AttributeError("coef_ and intercept_ exist only for a model without a basis.")
        return self.state_.in_user_units(self.state_.means.T, self.state_.intercepts)

    def _started(self, X: Any, y: Any, classes: Any) -> State:
        """The state after a first batch."""
        rows, names = read_rows(X, min_rows=1), column_names(X)
        checks.finite("X", rows, names)
        codes, found = labels.read_labels(y, self.unlabeled)
        checks.same_length(rows.shape[0], len(codes))
        named = found if classes is None else labels.read_labels(classes, self.unlabeled)[1]
        classes = labels.find_classes(named, self.unlabeled, declared=classes is not None)
        codes = labels.encode(codes, found, classes)
        state, held_out = self._from_scratch(rows, codes, classes, names)
        log_odds = state.calibration.slope * held_out
        record = history.extended(state.history, state, len(codes), log_odds, codes[codes >= 0])
        return replace(state, history=record)

    def _advanced(self, state: State, rows: Rows, codes: np.ndarray) -> State:
        """The state after a later batch."""
        known = codes[codes >= 0]
        forecast = state.scores(rows[np.flatnonzero(codes >= 0)])
        if state.buffer is not None:
            earlier = state.buffer[0]
            alike = sparse.csr_array(rows) if sparse.issparse(earlier) else dense(rows)
            everything = stack([earlier, alike]), np.append(state.buffer[1], codes)
            after, _ = self._from_scratch(*everything, state.classes, state.feature_names)
        else:
            after, held_out = self._learned(state, rows, codes)
            # A forecast is held out even from rows of the same subject, but says little about the
            # new model if this batch holds most of its labels.
            current = len(known) <= state.class_counts.sum()
            growth = _growth(state, after) if self._forgets else 1.0
            after = replace(after, calibration=after.calibration.rescaled(growth))
            after = self._calibrated(after, growth * forecast if current else held_out, known)
        log_odds = state.calibration.slope * forecast
        return replace(
            after, history=history.extended(state.history, after, len(codes), log_odds, known)
        )

    def _from_scratch(
        self, rows: Rows, codes: np.ndarray, classes: np.ndarray, names: np.ndarray | None
    ) -> tuple[State, np.ndarray]:
        """The state after one update of the prior, and the rows' leave-one-out scores."""
        state, held_out = self._learned(self._blank_state(rows, classes, names), rows, codes)
        if len(codes) < checks.count("warmup_rows", self.warmup_rows, least=0):
            state = replace(state, buffer=(rows.copy(), codes))
        return self._calibrated(state, held_out, codes[codes >= 0]), held_out

    @staticmethod
    def _calibrated(state: State, scores: np.ndarray, codes: np.ndarray) -> State:
        # The rows of a large batch may be sorted by class, so take them evenly.
        taken = np.linspace(0, len(codes) - 1, min(len(codes), WINDOW)).astype(int)
        return replace(state, calibration=state.calibration.extended(scores[taken], codes[taken]))

    def _blank_state(self, rows: Rows, classes: np.ndarray, names: np.ndarray | None) -> State:
        """The prior, with scales and defaults taken from the rows."""
        if not callable(self.kernel):
            checks.choice("kernel, if not a callable,", self.kernel, KERNELS)
        max_rank, p = checks.count("max_rank", self.max_rank), rows.shape[1]
        wide, count = p > 2 * max_rank, 1 if len(classes) == 2 else len(classes)
        needs_basis = wide or self.kernel != "linear"
        self._check_size(max_rank if needs_basis else p, count)
        if not (keep_sparse := wide and sparse.issparse(rows)):
            checks.fits("A standardised X", rows.shape, "Pass it to partial_fit in batches.")
        scaler = Scaler.fitted(rows, self.standardize, keep_sparse)
        probe = scaler(defaults.probe(rows))

        gamma = checks.number_or_auto("gamma", self.gamma, above=0)
        kernel = Kernel(self.kernel, 1.0, gamma or 1.0, checks.count("degree", self.degree))
        if needs_basis:
            kernel = defaults.unit_kernel(kernel, probe, choose_gamma=gamma is None)
        sd = self._default_sd(kernel if needs_basis else None, probe)
        sd = checks.number_or_auto("prior_sd", self.prior_sd, above=0) or sd
        kernel = replace(kernel, variance=kernel.variance * sd**2)
        no_scores, no_codes = np.zeros((0, count)), np.zeros(0, dtype=int)
        return State(
            classes=classes,
            feature_names=names,
            scaler=scaler,
            kernel=kernel,
            basis=Basis(kernel, probe[:0], np.zeros((0, 0))) if needs_basis else None,
            default_C=self._default_C,
            posteriors=self._priors(0 if needs_basis else p, sd, count),
            calibration=Calibration(no_scores, no_codes),
            reservoir=Reservoir(probe[:0], no_codes, np.zeros(0), no_scores),
            class_counts=np.zeros(len(classes), dtype=int),
            smoothing_errors=np.zeros(smoothing.N_CANDIDATES),
            history=np.zeros((0, len(history.FIELDS))),
        )

    def _check_size(self, rank: int, count: int) -> None:
        checks.fits("The covariances with their workspace", (5, rank, rank), "Lower max_rank.")

    def _learned(self, state: State, rows: Rows, codes: np.ndarray) -> tuple[State, np.ndarray]:
        if state.basis is not None:
            state = self._retuned(state, rows, codes)
        rule = Rule(
            type(self)._update_each,
            self._forgets,
            C=state.default_C if self.C == "auto" else self._checked_C(self.C),
            beta=checks.number_or_auto("beta", self.beta, least=0),
            n_neighbors=checks.count("n_neighbors", self.n_neighbors),
            max_rank=checks.count("max_rank", self.max_rank),
            seed=checks.count("random_state", self.random_state or 0, least=0),
        )
        return learn(state, rows, codes, rule)


def _growth(before: State, after: State) -> float:
    """How much larger the scores have become. A model that forgets can change scale at will."""
    rows = before.reservoir.rows[before.reservoir.sample(64)]
    old, new = (np.linalg.norm(state.scaled_scores(rows)) for state in (before, after))
    return float(new / old) if old and new else 1.0
