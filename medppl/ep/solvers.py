"""Given every row's Gaussian site, the scores' posterior: its spread, and apart from that its mean.

Scores are measured from their prior means, and row i's sites together are
exp(ν_iᵀf − ½fᵀΛ_i f), with ν = `pull` and Λ from `curvature`. `own` is the share of that which
one copy of the row contributes, and which its cavity leaves out.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from medppl.algebra.linalg import row_blocks, weighted_gram
from medppl.algebra.spaces import AmongRows, Guide, Space, iterated, narrowed, whitened_form
from medppl.algebra.wide import WideRows
from medppl.likelihoods.binary import Likelihood, ScoreMoments

ROUGH = 0.05  # the share of its error that a solve may leave, as the next sweep goes on from it
# The share of a class's precision that its weakest sites may take with them, for each rival class.
NEGLIGIBLE, MOST_NEGLECTED = 0.003, 0.08


class Spread(NamedTuple):
    """The scores' variances and their cavities', where each score's sites had the precisions `tau`.

    `log_det` is log |I + KΛ| less each row's own part of it. `roots` are for the posterior.
    """

    tau: np.ndarray
    variance: np.ndarray
    cavity: np.ndarray
    log_det: float
    roots: Sequence[np.ndarray]
    guide: Guide
    is_exact: bool = False  # whether the guide is, for a Λ of the curvature `tau`


class Mean(NamedTuple):
    """The scores' mean, and the space's stack for it, which ends in the coefficients."""

    scores: np.ndarray
    stack: np.ndarray

    @property
    def coefficients(self) -> np.ndarray:
        return self.stack[-1]


@dataclass(frozen=True, eq=False)
class Solver(ABC):
    """`scores` and `pulled` are those of a space, for all scores at once."""

    likelihood: Likelihood

    @property
    @abstractmethod
    def order(self) -> int:
        """The size of the matrices that a spread factorises."""

    @abstractmethod
    def scores(self, first: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def pulled(self, pull: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def spread(self, curvature: np.ndarray, own: np.ndarray, last: Spread | None) -> Spread: ...

    def guess(self, curvature: np.ndarray, cavity: np.ndarray) -> Spread | None:
        """A spread with these cavity variances and no `roots`, if that would save much."""
        return None

    def mean(
        self, spread: Spread, curvature: np.ndarray, pull: np.ndarray, last: Mean | None
    ) -> Mean:
        """The f with (K⁻¹ + Λ)f = ν: at once if the spread is for this Λ, or else by iteration."""
        if spread.is_exact and spread.tau is curvature:
            stack = spread.guide(self.pulled(pull))
        else:
            bend = partial(self.likelihood.bend, curvature)
            pull, known = (pull - bend(last.scores), last.stack) if last else (pull, np.zeros(1))
            stack = known + iterated(self, spread.guide, bend, self.pulled(pull) - known[-1], ROUGH)
        return Mean(self.scores(stack[0]), stack)


@dataclass(frozen=True, eq=False)
class ByScore(Solver):
    """The joint mean, with variances that take the scores one by one.

    That is exact where no label ties scores together: two classes, or each against the rest. There
    is one space for all scores if they share their prior, or else one for each.
    """

    spaces: Sequence[Space]

    @property
    def order(self) -> int:
        return self.spaces[0].order

    def scores(self, first: np.ndarray) -> np.ndarray:
        return _side_by_side([each.scores for each in self.spaces], first)

    def pulled(self, pull: np.ndarray) -> np.ndarray:
        return _side_by_side([each.pulled for each in self.spaces], pull)

    def spread(self, curvature: np.ndarray, own: np.ndarray, last: Spread | None) -> Spread:
        is_tied = self.likelihood.ties_scores
        tau = _without_weakest(self.likelihood.separate(curvature)) if is_tied else curvature
        factors = (self.spaces[k % len(self.spaces)].given(each) for k, each in enumerate(tau.T))
        variances, log_dets, roots, guides = zip(*factors, strict=True)
        guide = self._rough_guide(curvature) if is_tied else partial(_side_by_side, guides)
        found = _separately(np.array(variances).T, sum(log_dets), tau, own)
        return Spread(*found, roots, guide, not is_tied)

    def guess(self, curvature: np.ndarray, cavity: np.ndarray) -> Spread | None:
        if not (self.likelihood.ties_scores or isinstance(self.spaces[0], AmongRows)):
            return None
        tau, guide = self.likelihood.separate(curvature), self._rough_guide(curvature)
        return Spread(tau, cavity / (1 + tau * cavity), cavity, np.nan, (), guide)

    def _rough_guide(self, curvature: np.ndarray) -> Guide:
        tau = self.likelihood.separate(curvature).mean(axis=1)
        return partial(_side_by_side, [each.rough_guide(tau) for each in self.spaces])


@dataclass(frozen=True, eq=False)
class AllClasses(Solver):
    """The softmax, exactly, for rows X and the `root` of all classes' weights end to end."""

    X: np.ndarray
    root: np.ndarray

    @property
    def order(self) -> int:
        return len(self.root)

    def scores(self, first: np.ndarray) -> np.ndarray:
        return self.X @ (self.root @ first).reshape(-1, self.X.shape[1]).T

    def pulled(self, pull: np.ndarray) -> np.ndarray:
        return (pull.T @ self.X).ravel() @ self.root

    def spread(self, curvature: np.ndarray, own: np.ndarray, last: Spread | None) -> Spread:
        X, (size, rank) = self.X, (curvature.shape[1], self.X.shape[1])
        across = curvature / np.sqrt(curvature.sum(axis=1, keepdims=True))
        hessian = np.zeros((size * rank, size * rank))
        for block in row_blocks(len(X), min(size * rank, 256)):
            rows = (across[block, :, None] * X[block, None]).reshape(-1, size * rank)
            hessian -= rows.T @ rows
        for k in range(size):
            part = slice(k * rank, (k + 1) * rank)
            hessian[part, part] += weighted_gram(X, curvature[:, k])
        root, log_det, guide = narrowed(self.root, whitened_form(hessian, self.root))
        spread = score_covariances(X, root @ root.T)
        site = curvature[:, :, None] * np.eye(size) - across[:, :, None] * across[:, None]
        rest = np.eye(size) - own[:, :, None] * (spread @ site)
        log_det += np.sum(np.linalg.slogdet(rest).logabsdet / own[:, 0])
        variance, cavity = (
            ScoreMoments(curvature, spread).contrasts()[1],
            np.linalg.solve(rest, spread),
        )
        return Spread(curvature, variance, cavity, log_det, [root], guide, is_exact=True)


@dataclass(frozen=True, eq=False)
class Wide(Solver):
    """For wide sparse rows. A spread's one root is the weights' sds."""

    rows: WideRows

    @property
    def order(self) -> int:
        return 0

    def scores(self, first: np.ndarray) -> np.ndarray:
        return self.rows.scores(first)

    def pulled(self, pull: np.ndarray) -> np.ndarray:
        return self.rows.pulled(pull)

    def spread(self, curvature: np.ndarray, own: np.ndarray, last: Spread | None) -> Spread:
        tau = self.likelihood.separate(curvature)
        guess, steps = (last.cavity, 1) if last else (0.0, 2)
        variance, log_det, left = self.rows.given(tau, guess, steps)
        found = _separately(variance, float(log_det), tau, own)
        return Spread(*found, [np.sqrt(left)], self.rows.rough_guide(tau))


def score_covariances(X: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Each row's covariance between the classes' scores, given that of all weights end to end."""
    rank = X.shape[1]
    size = len(covariance) // rank
    found = np.empty((len(X), size, size))
    for block in row_blocks(len(X), len(covariance)):
        for k in range(size):
            reach = X[block] @ covariance[k * rank : (k + 1) * rank, k * rank :]
            part = np.einsum("ilr,ir->il", reach.reshape(len(reach), size - k, rank), X[block])
            found[block, k, k:] = found[block, k:, k] = part
    return found


def _separately(
    variance: np.ndarray, log_det: float, tau: np.ndarray, own: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """A spread's first fields, from the variances and log |I + K diag τ| of scores taken apart."""
    rest = np.maximum(1 - own * tau * variance, 1e-12)
    return tau, variance, variance / rest, log_det + float((np.log(rest) / own).sum())


def _side_by_side(functions: Sequence[Callable], columns: np.ndarray) -> np.ndarray:
    """One function of all the columns, or each function of its own."""
    if len(functions) == 1:
        return functions[0](columns)
    return np.concatenate([f(columns[:, k, None]) for k, f in enumerate(functions)], axis=-1)


def _without_weakest(tau: np.ndarray) -> np.ndarray:
    """Most rows say next to nothing of most classes, and at exactly zero they cost nothing."""
    ordered = np.sort(tau, axis=0)
    share = min(NEGLIGIBLE * (tau.shape[1] - 1), MOST_NEGLECTED)
    dropped = np.cumsum(ordered, axis=0) < share * tau.sum(axis=0)
    return np.where(tau > np.max(ordered * dropped, axis=0), tau, 0.0)
