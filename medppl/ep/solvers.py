"""Given every row's Gaussian site, the scores' posterior means and their cavities' spread.

Scores are measured from their prior means, and row i's sites together are
exp(ν_iᵀf − ½fᵀΛ_i f), with ν = `pull` and Λ from `curvature`. `own` is the share of that which
one copy of the row contributes, and which its cavity leaves out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from medppl.algebra.linalg import row_blocks, weighted_gram
from medppl.algebra.spaces import AmongColumns, AmongRows, Factor, narrowed
from medppl.ep.margins import Cavity, Margin

# The share of a class's precision that its weakest sites may take with them, for each rival class.
NEGLIGIBLE, MOST_NEGLECTED = 0.003, 0.08


class Solution(NamedTuple):
    """`log_det` is log |I + KΛ| less each row's own part of it. The rest is for the posterior."""

    mean: np.ndarray
    variance: np.ndarray
    cavity_spread: np.ndarray
    log_det: float
    roots: Sequence[np.ndarray]
    tau: np.ndarray
    coefficients: np.ndarray  # K⁻¹ · mean
    overcount: float = 1.0  # separate variances count some degrees of freedom more than once


class Solver(Protocol):
    def __call__(
        self, curvature: np.ndarray, pull: np.ndarray, own: np.ndarray, last: Solution | None
    ) -> Solution: ...


@dataclass(frozen=True)
class ScoreByScore:
    """Exact where no label ties scores together: two classes, or each against the rest.

    There is one space for all scores if they share their prior, or else one for each.
    """

    spaces: Sequence[AmongRows | AmongColumns]

    def __call__(
        self, curvature: np.ndarray, pull: np.ndarray, own: np.ndarray, last: Solution | None
    ) -> Solution:
        mean, factors = np.empty(pull.shape), []
        for k, tau in enumerate(curvature.T):
            space = self.spaces[k % len(self.spaces)]
            factors.append(space.given(tau))
            mean[:, k] = space.mean(factors[k], tau, pull[:, k])
        return separately(mean, factors, curvature, own, curvature, pull - curvature * mean)


@dataclass(frozen=True)
class ClassByClass:
    """The joint mean, by conjugate gradients, with variances that take the classes one by one.

    There is one space for all classes if they share their prior, or else one for each.
    """

    spaces: Sequence[AmongRows | AmongColumns]
    margin: Margin

    def __call__(
        self, curvature: np.ndarray, pull: np.ndarray, own: np.ndarray, last: Solution | None
    ) -> Solution:
        tau = self.margin.separate(curvature)
        smoothers = [each.smoother(tau.mean(axis=1)) for each in self.spaces]

        def smooth(residual: np.ndarray) -> np.ndarray:
            parts = np.split(residual, len(smoothers), axis=1)
            return np.concatenate([s(part) for s, part in zip(smoothers, parts, strict=True)], 2)

        start = np.array([last.mean, last.coefficients]) if last else np.zeros((2, *pull.shape))
        mean, coefficients = _conjugate_gradients(
            smooth, lambda scores: self.margin.bend(curvature, scores), pull, start
        )
        tau = _without_weakest(tau)
        factors = [self.spaces[k % len(self.spaces)].given(each) for k, each in enumerate(tau.T)]
        return separately(mean, factors, tau, own, self.margin.diagonal(curvature), coefficients)


@dataclass(frozen=True)
class AllClasses:
    """The softmax, exactly, for rows X and the `root` of all classes' weights end to end."""

    X: np.ndarray
    root: np.ndarray

    def __call__(
        self, curvature: np.ndarray, pull: np.ndarray, own: np.ndarray, last: Solution | None
    ) -> Solution:
        X, (size, rank) = self.X, (pull.shape[1], self.X.shape[1])
        across = curvature / np.sqrt(curvature.sum(axis=1, keepdims=True))
        hessian = np.zeros((size * rank, size * rank))
        for block in row_blocks(len(X), min(size * rank, 256)):
            rows = (across[block, :, None] * X[block, None]).reshape(-1, size * rank)
            hessian -= rows.T @ rows
        for k in range(size):
            part = slice(k * rank, (k + 1) * rank)
            hessian[part, part] += weighted_gram(X, curvature[:, k])
        root, log_det = narrowed(self.root, hessian)
        weights = root @ ((pull.T @ X).ravel() @ root)
        spread = score_covariances(X, root @ root.T)
        site = curvature[:, :, None] * np.eye(size) - across[:, :, None] * across[:, None]
        rest = np.eye(size) - own[:, :, None] * (spread @ site)
        log_det += np.sum(np.linalg.slogdet(rest).logabsdet / own[:, 0])
        mean = X @ weights.reshape(size, rank).T
        variance = Cavity(mean, spread).contrasts()[1]
        coefficients = pull - np.einsum("ikl,il->ik", site, mean)
        return Solution(
            mean, variance, np.linalg.solve(rest, spread), log_det, [root], curvature, coefficients
        )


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
    mean: np.ndarray,
    factors: list[Factor],
    tau: np.ndarray,
    own: np.ndarray,
    diagonal: np.ndarray,
    coefficients: np.ndarray,
) -> Solution:
    """The solution from a factor for each score, which took the precision τ for Λ's `diagonal`."""
    variance = np.array([each.variance for each in factors]).T
    rest = np.maximum(1 - own * tau * variance, 1e-12)
    log_det = sum(each.log_det for each in factors) + np.sum(np.log(rest) / own)
    overcount = float((np.vdot(variance, tau) + 1e-100) / (np.vdot(variance, diagonal) + 1e-100))
    roots = [each.root for each in factors]
    return Solution(mean, variance, variance / rest, log_det, roots, tau, coefficients, overcount)


def _without_weakest(tau: np.ndarray) -> np.ndarray:
    """Most rows say next to nothing of most classes, and at exactly zero they cost nothing."""
    ordered = np.sort(tau, axis=0)
    share = min(NEGLIGIBLE * (tau.shape[1] - 1), MOST_NEGLECTED)
    dropped = np.cumsum(ordered, axis=0) < share * tau.sum(axis=0)
    return np.where(tau > np.max(ordered * dropped, axis=0), tau, 0.0)


def _conjugate_gradients(
    smooth: Callable[[np.ndarray], np.ndarray],
    bend: Callable[[np.ndarray], np.ndarray],
    pull: np.ndarray,
    start: np.ndarray,
) -> np.ndarray:
    """The pair (f, K⁻¹f) with (K⁻¹ + Λ)f = ν. Carrying both means that K is never inverted.

    It cuts the starting residual thirtyfold, and the next sweep goes on from there.
    """
    pair, direction = start, 0 * start
    residual = pull - pair[1] - bend(pair[0])
    first = last = np.inf
    for _ in range(200):
        smoothed = smooth(residual)
        size = float(np.vdot(residual, smoothed[0]))
        first = size if np.isinf(first) else first
        if size <= max(1e-3 * first, 1e-20):
            break
        direction, last = smoothed + (size / last) * direction, size
        pushed = direction[1] + bend(direction[0])
        length = size / np.vdot(direction[0], pushed)
        pair, residual = pair + length * direction, residual - length * pushed
    return pair
