"""The values that a parameter may take, and a map from those to unconstrained ones."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

LARGEST_LOG = 700.0  # stands for the log odds of a probability of exactly 0 or 1


class Domain(NamedTuple):
    """`unconstrain` keeps a value's shape, and is not finite for a value outside the domain.

    `event_dim` counts the trailing axes that make up one value.
    """

    event_dim: int
    unconstrain: Callable[[np.ndarray], np.ndarray]
    constrain: Callable[[np.ndarray], np.ndarray]

    @property
    def is_real(self) -> bool:
        return self.constrain is np.asarray


def cholesky(matrix: np.ndarray) -> np.ndarray:
    """The lower factor of the matrix's symmetric part, or NaN if it is not positive definite."""
    try:
        return np.linalg.cholesky((matrix + matrix.mT) / 2)
    except np.linalg.LinAlgError:
        return np.full(matrix.shape, np.nan)


def _logit(probability: np.ndarray) -> np.ndarray:
    return np.clip(special.logit(probability), -LARGEST_LOG, LARGEST_LOG)


def _log_shares(shares: np.ndarray) -> np.ndarray:
    adds_up = np.abs(shares.sum(axis=-1, keepdims=True) - 1) < 1e-5
    return np.where(adds_up, np.maximum(np.log(shares), -LARGEST_LOG), np.nan)


def _from_lower(lower: np.ndarray) -> np.ndarray:
    """The log of the diagonal and, below it, each row relative to its diagonal entry."""
    diagonal = np.linalg.diagonal(lower)[..., None]
    return np.tril(lower / diagonal, -1) + np.log(diagonal) * np.eye(lower.shape[-1])


def _to_lower(free: np.ndarray) -> np.ndarray:
    diagonal = np.exp(np.linalg.diagonal(free))[..., None]
    return diagonal * (np.tril(free, -1) + np.eye(free.shape[-1]))


def _to_positive_definite(free: np.ndarray) -> np.ndarray:
    lower = _to_lower(free)
    return lower @ lower.mT


REAL = Domain(0, np.asarray, np.asarray)
REAL_VECTOR = Domain(1, np.asarray, np.asarray)
REAL_MATRIX = Domain(2, np.asarray, np.asarray)
POSITIVE = Domain(0, np.log, np.exp)
POSITIVE_VECTOR = Domain(1, np.log, np.exp)
PROBABILITY = Domain(0, _logit, special.expit)
SIMPLEX = Domain(1, _log_shares, lambda free: special.softmax(free, axis=-1))
CHOLESKY = Domain(2, _from_lower, _to_lower)
POSITIVE_DEFINITE = Domain(2, lambda matrix: _from_lower(cholesky(matrix)), _to_positive_definite)
# A logit may be infinite.
LOGIT = Domain(0, lambda logits: np.clip(logits, -LARGEST_LOG, LARGEST_LOG), np.asarray)
LOGITS = Domain(1, lambda logits: np.maximum(logits, -np.finfo(float).max), np.asarray)
