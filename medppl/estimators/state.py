"""Everything that a fitted classifier knows, in one immutable object."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from medppl.algebra.linalg import row_blocks
from medppl.ep.hinge import EPPosterior
from medppl.estimators.calibration import Calibration
from medppl.estimators.columns import Scaler
from medppl.estimators.reservoir import Reservoir
from medppl.features.basis import Basis
from medppl.features.kernels import Kernel, Rows
from medppl.med.posterior import MEDPosterior

Posterior: TypeAlias = MEDPosterior | EPPosterior


@dataclass(frozen=True, eq=False)
class State:
    """A batch makes a new state, so a refused or interrupted one cannot leave half an update.

    There is one posterior per class, or one in all for two classes. Arrays of scores have a column
    for each. `basis` is None where θ weighs the standardised columns themselves.
    """

    classes: np.ndarray
    feature_names: np.ndarray | None
    scaler: Scaler
    kernel: Kernel
    basis: Basis | None
    default_C: float
    posteriors: tuple[Posterior, ...]
    calibration: Calibration
    reservoir: Reservoir
    class_counts: np.ndarray
    smoothing_errors: np.ndarray
    history: np.ndarray
    n_rows: int = 0
    novelty: float = 0.0  # the running evidence that rows have left the basis behind
    buffer: tuple[Rows, np.ndarray] | None = None  # the raw rows and classes of the warm-up

    @cached_property
    def means(self) -> np.ndarray:
        return np.column_stack([each.mean for each in self.posteriors])

    @cached_property
    def intercepts(self) -> np.ndarray:
        return np.array([each.intercept for each in self.posteriors])

    @cached_property
    def _landmark_weights(self) -> np.ndarray:
        assert self.basis is not None
        return self.basis.whitener @ self.means

    def in_user_units(self, theta: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A linear model's θ (along the last axis) and b, as they apply to the raw columns."""
        theta = theta * self.scaler.weight
        return theta, b - theta @ self.scaler.centre

    def features(self, scaled: Rows) -> tuple[np.ndarray, np.ndarray]:
        """φ(x) of standardised rows, and the prior variance of the score that φ leaves out."""
        if self.basis is None:
            return scaled, np.zeros(len(scaled))
        features = self.basis.features(scaled)
        return features, self.basis.missed(scaled, features)

    def scaled_scores(self, scaled: Rows) -> np.ndarray:
        """The mean scores of standardised rows."""
        if self.basis is None:
            return scaled @ self.means + self.intercepts
        return self.kernel(scaled, self.basis.landmarks) @ self._landmark_weights + self.intercepts

    def scores(self, X: Rows) -> np.ndarray:
        """The mean scores of raw rows."""
        if self.basis is None:
            theta, b = self.in_user_units(self.means.T, self.intercepts)
            return X @ theta.T + b
        return np.concatenate([self.scaled_scores(self.scaler(X[b])) for b in self._blocks(X)])

    def variances(self, X: Rows) -> np.ndarray:
        """The variances of the scores of raw rows."""
        distinct = {id(each.gaussian.root): each for each in self.posteriors}
        variances = np.empty((X.shape[0], len(self.posteriors)))
        for block in self._blocks(X):
            features, missed = self.features(self.scaler(X[block]))
            found = {key: each.score_variance(features) + missed for key, each in distinct.items()}
            variances[block].T[:] = [found[id(each.gaussian.root)] for each in self.posteriors]
        return variances

    def _blocks(self, X: Rows) -> list[slice]:
        return list(row_blocks(X.shape[0], len(self.means)))
