"""Given every row's Gaussian site, the scores' posterior: its spread, and apart from that its mean.

Scores are measured from their prior means, and row i's sites together are
exp(ν_iᵀf − ½fᵀΛ_i f), with ν = `pull` and Λ from `curvature`. `own` is the share of that which
one copy of the row contributes, and which its cavity leaves out.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from medppl.algebra.linalg import conjugate_gradients, row_blocks, weighted_gram
from medppl.algebra.spaces import AmongRows, Factor, Smoother, Space, narrowed
from medppl.algebra.wide import WideRows
from medppl.ep.margins import Cavity, Margin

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
    smooth: Smoother | None


class Mean(NamedTuple):
    """The scores' mean f, and K⁻¹f."""

    scores: np.ndarray
    coefficients: np.ndarray


@dataclass(frozen=True, eq=False)
class Solver(ABC):
    margin: Margin

    @property
    def order(self) -> int:
        """The size of the matrices that a spread factorises."""
        return 0

    @abstractmethod
    def spread(self, curvature: np.ndarray, own: np.ndarray, last: Spread | None) -> Spread: ...

    def guess(self, curvature: np.ndarray, cavity: np.ndarray) -> Spread | None:
        """A spread with these cavity variances and no `roots`, if that would save much."""
        return None

    def mean(
        self, spread: Spread, curvature: np.ndarray, pull: np.ndarray, last: Mean | None
    ) -> Mean:
        """The f with (K⁻¹ + Λ)f = ν: at once if the spread is for this Λ, or else by conjugate
        gradients. Those carry K⁻¹f beside f, so K is never inverted.
        """
        assert spread.smooth
        if spread.tau is curvature:
            return Mean(*spread.smooth(pull))
        start = np.array(last) if last else np.zeros((2, *pull.shape))

        def times(pair: np.ndarray) -> np.ndarray:
            return pair[1] + self.margin.bend(curvature, pair[0])

        return Mean(*start + conjugate_gradients(times, spread.smooth, pull - times(start), ROUGH))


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

    def spread(self, curvature: np.ndarray, own: np.ndarray, last: Spread | None) -> Spread:
        is_tied = self.margin.ties_scores
        tau = _without_weakest(self.margin.separate(curvature)) if is_tied else curvature
        pairs = [(self.spaces[k % len(self.spaces)], each) for k, each in enumerate(tau.T)]
        factors = [space.given(each) for space, each in pairs]
        if is_tied:
            smooth = self._guide(curvature)
        else:
            parts = zip(pairs, factors, strict=True)
            smooth = _side_by_side([space.smoother(t, f.root) for (space, t), f in parts])
        return separately(factors, tau, own, smooth)

    def guess(self, curvature: np.ndarray, cavity: np.ndarray) -> Spread | None:
        if not (self.margin.ties_scores or isinstance(self.spaces[0], AmongRows)):
            return None
        tau = self.margin.separate(curvature)
        return Spread(tau, cavity / (1 + tau * cavity), cavity, np.nan, (), self._guide(curvature))

    def _guide(self, curvature: np.ndarray) -> Smoother:
        tau = self.margin.separate(curvature).mean(axis=1)
        return _side_by_side([each.smoother(tau) for each in self.spaces])


@dataclass(frozen=True, eq=False)
class AllClasses(Solver):
    """The softmax, exactly, for rows X and the `root` of all classes' weights end to end."""

    X: np.ndarray
    root: np.ndarray

    @property
    def order(self) -> int:
        return len(self.root)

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
        root, log_det = narrowed(self.root, hessian)
        spread = score_covariances(X, root @ root.T)
        site = curvature[:, :, None] * np.eye(size) - across[:, :, None] * across[:, None]
        rest = np.eye(size) - own[:, :, None] * (spread @ site)
        log_det += np.sum(np.linalg.slogdet(rest).logabsdet / own[:, 0])

        def smooth(pull: np.ndarray) -> np.ndarray:
            scores = X @ (root @ ((pull.T @ X).ravel() @ root)).reshape(size, rank).T
            return np.array([scores, pull - self.margin.bend(curvature, scores)])

        variance = Cavity(curvature, spread).contrasts()[1]
        return Spread(curvature, variance, np.linalg.solve(rest, spread), log_det, [root], smooth)


@dataclass(frozen=True, eq=False)
class Wide(Solver):
    """Wide sparse rows. A mean's `coefficients` are the shifts of the weights."""

    rows: WideRows

    def spread(self, curvature: np.ndarray, own: np.ndarray, last: Spread | None) -> Spread:
        tau = self.margin.separate(curvature)
        factors = self.rows.given(tau, last.cavity if last else None)
        return separately(factors, tau, own, None)

    def mean(
        self, spread: Spread, curvature: np.ndarray, pull: np.ndarray, last: Mean | None
    ) -> Mean:
        rows, bend = self.rows, partial(self.margin.bend, curvature)
        scores, shift = last or (0 * pull, 0 * rows.variance)
        residual = rows.X.T @ (pull - bend(scores)) - shift / rows.variance
        shift = shift + rows.solve(bend, spread.tau, residual, ROUGH)
        return Mean(rows.X @ shift, shift)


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


def separately(
    factors: list[Factor], tau: np.ndarray, own: np.ndarray, smooth: Smoother | None
) -> Spread:
    """The spread from a factor for each score, whose sites had the precisions τ."""
    variance = np.array([each.variance for each in factors]).T
    rest = np.maximum(1 - own * tau * variance, 1e-12)
    log_det = sum(each.log_det for each in factors) + (np.log(rest) / own).sum()
    roots = [each.root for each in factors]
    return Spread(tau, variance, variance / rest, log_det, roots, smooth)


def _side_by_side(smoothers: list[Smoother]) -> Smoother:
    """One smoother for all scores, from one for each."""
    if len(smoothers) == 1:
        return smoothers[0]
    return lambda pull: np.dstack([s(pull[:, k, None]) for k, s in enumerate(smoothers)])


def _without_weakest(tau: np.ndarray) -> np.ndarray:
    """Most rows say next to nothing of most classes, and at exactly zero they cost nothing."""
    ordered = np.sort(tau, axis=0)
    share = min(NEGLIGIBLE * (tau.shape[1] - 1), MOST_NEGLECTED)
    dropped = np.cumsum(ordered, axis=0) < share * tau.sum(axis=0)
    return np.where(tau > np.max(ordered * dropped, axis=0), tau, 0.0)
