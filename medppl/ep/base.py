"""A Gaussian over the weights W, which have a row for each score. It serves as a prior too."""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np

from medppl.algebra.gaussian import Gaussian
from medppl.ep.fit import Solve
from medppl.features.kernels import Rows
from medppl.likelihoods.base import Likelihood, ScoreMoments


class Posterior(ABC):
    """Its forms differ only in how they hold the covariance, and so in how they solve for it.

    `mean` is E[W], of shape (scores, weights), and `variance` is Var(W), entry by entry.
    """

    mean: np.ndarray
    variance: np.ndarray

    @abstractmethod
    def solver(self, X: Rows, likelihood: Likelihood) -> Solve[Self]:
        """The function that multiplies this Gaussian by Gaussian sites on the scores of rows X."""

    @abstractmethod
    def scores(self, X: Rows) -> ScoreMoments:
        """The distribution of each row's scores Wx."""

    @abstractmethod
    def variance_of(self, H: np.ndarray) -> float:
        """Var(Σ H_kj W_kj)."""

    @abstractmethod
    def marginal(self, k: int) -> Gaussian:
        """The distribution of score k's weights."""

    @abstractmethod
    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draws of W, of shape (count, scores, weights)."""

    @abstractmethod
    def widened(self, sds: np.ndarray, groups: np.ndarray | None = None) -> Self:
        """With independent N(0, sd²) coordinates added just before the last, the intercept.

        `groups` numbers those of them that are new levels of a pooled block, a level to a row.
        """

    @abstractmethod
    def faded(self, prior: Self, share: float) -> Self:
        """prior^(1 − share) · self^share: the labels' likelihood to a power, which is above 0."""


def with_zeros(values: np.ndarray, count: int) -> np.ndarray:
    """With so many zeros before the last entry of the last axis."""
    zeros = np.zeros((*values.shape[:-1], count))
    return np.concatenate([values[..., :-1], zeros, values[..., -1:]], axis=-1)


def widened_root(root: np.ndarray, sds: np.ndarray, n_scores: int = 1) -> np.ndarray:
    """The root with independent coordinates added before each score's last."""
    rank = len(root) // n_scores
    is_old = np.tile(with_zeros(np.ones(rank), len(sds)), n_scores) > 0
    larger = np.diag(np.tile(np.r_[np.zeros(rank - 1), sds, 0], n_scores))
    larger[np.ix_(is_old, is_old)] = root
    return larger
