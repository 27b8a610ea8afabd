"""The posterior with a covariance for each class, where one over them all would be too large."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from medppl.algebra.gaussian import Gaussian
from medppl.algebra.linalg import add_diagonal, inverse_root, row_blocks, squared_norms, times_root
from medppl.algebra.regression import (
    Factorisation,
    Factoriser,
    among_columns,
    among_rows,
    has_few_rows,
)
from medppl.ep.base import Posterior, widened_root, with_zeros
from medppl.ep.fit import Preconditioner, Solution, Solve
from medppl.likelihoods.base import Likelihood, ScoreMoments, Sites

ROUGH = 0.05  # the share of its error that a solve may leave, if it went on from the last
# The share of a class's precision that its variances may overlook: for each rival, and at most.
NEGLIGIBLE = 0.003
MOST_NEGLECTED = 0.08
JITTER = 1e-12  # of a prior variance


@dataclass(frozen=True, eq=False)
class ByClass(Posterior):
    """Class k's weights have the covariance S(I − B_kᵀB_k)Sᵀ, and classes are uncorrelated.

    S = `root` is the prior's, and B_k = `explained[k]` has at most a row for each label.
    """

    mean: np.ndarray
    root: np.ndarray
    explained: tuple[np.ndarray, ...]

    @property
    def variance(self) -> np.ndarray:  # type: ignore[override]
        lost = [squared_norms(times_root(each, self.root.T).T) for each in self.explained]
        return squared_norms(self.root) - np.array(lost)

    def solver(self, X: np.ndarray, likelihood: Likelihood) -> Solve[ByClass]:
        """It works on the whitened weights S⁻¹W, whose rows are A = XS."""
        A = times_root(X, self.root)
        distinct = self.explained if any(map(len, self.explained)) else self.explained[:1]
        factorisers: list[Factoriser]
        if has_few_rows(X):
            gram = A @ A.T
            lost = (A @ B.T for B in distinct)
            factorisers = [partial(among_rows, gram - each @ each.T) for each in lost]
        else:
            factorisers = [partial(among_columns, A, _complement(B)) for B in distinct]
        solve_scores = score_by_score(factorisers, likelihood)

        def solve(sites: Sites) -> Solution[ByClass]:
            scores, log_det, found, error, reusable = solve_scores(sites)
            return Solution(scores, log_det, lambda: self._updated(A, found()), error, reusable)

        return solve

    def _updated(self, A: np.ndarray, found: Regressions) -> ByClass:
        if not has_few_rows(A):
            mean = self.mean + found.coefficients.T @ self.root.T
            return ByClass(mean, self.root, tuple(map(_explained, found.roots)))
        shifts = []
        explained = []
        for B, root, alpha in zip(self.explained, found.roots, found.coefficients.T, strict=True):
            with_weights = A - (A @ B.T) @ B  # the scores' covariance with the whitened weights
            shifts.append(alpha @ with_weights)
            B = np.vstack([B, root.T @ with_weights])
            explained.append(np.linalg.qr(B, mode="r") if len(B) > 2 * B.shape[1] else B)
        return ByClass(self.mean + np.array(shifts) @ self.root.T, self.root, tuple(explained))

    def scores(self, X: np.ndarray) -> ScoreMoments:
        variance = np.empty((len(X), len(self.mean)))
        for block in row_blocks(len(X), 256):
            whitened = times_root(X[block], self.root)
            lost = np.column_stack([squared_norms(whitened @ each.T) for each in self.explained])
            variance[block] = squared_norms(whitened)[:, None] - lost
        return ScoreMoments(X @ self.mean.T, np.maximum(variance, 0))

    def variance_of(self, H: np.ndarray) -> float:
        return float(self.scores(H).covariance.trace())

    def marginal(self, k: int) -> Gaussian:
        return Gaussian(self.mean[k], self.root @ _complement(self.explained[k]))

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        roots = (self.marginal(k).root for k in range(len(self.mean)))
        noise = [rng.normal(size=(count, len(root))) @ root.T for root in roots]
        return self.mean + np.stack(noise, axis=1)

    def widened(self, sds: np.ndarray, groups: np.ndarray | None = None) -> ByClass:
        explained = tuple(with_zeros(each, len(sds)) for each in self.explained)
        return ByClass(with_zeros(self.mean, len(sds)), widened_root(self.root, sds), explained)

    def faded(self, prior: ByClass, share: float) -> ByClass:
        """By Woodbury's identity, with s = `share`: B becomes √s (I − (1 − s)BBᵀ)^(−1/2) B."""
        shifts = np.linalg.solve(self.root, (self.mean - prior.mean).T).T
        explained = []
        for shift, B in zip(shifts, self.explained, strict=True):
            C = inverse_root(add_diagonal((share - 1) * B @ B.T, 1.0)).T @ B
            shift[:] = share * (shift + (1 - share) * (C @ shift) @ C)
            explained.append(np.sqrt(share) * C)
        return ByClass(prior.mean + shifts @ self.root.T, self.root, tuple(explained))


class Regressions(NamedTuple):
    """A column of coefficients and a root for each score, as its `Factorisation` defines them."""

    coefficients: np.ndarray
    roots: list[np.ndarray]


def score_by_score(factorisers: Sequence[Factoriser], likelihood: Likelihood) -> Solve[Regressions]:
    """The joint mean, with variances that take the scores one by one.

    That is exact where no label ties scores together: two classes, or each against the rest. There
    is one factoriser for all scores if they share their prior, or else one for each.
    """
    last_mean: np.ndarray | float = 0.0
    last_alpha: np.ndarray | float = 0.0

    def solve(sites: Sites) -> Solution[Regressions]:
        nonlocal last_mean, last_alpha
        tau = likelihood.separate(sites.precision)
        strong = _without_weakest(tau) if likelihood.ties_scores else tau
        factors = [factorisers[k % len(factorisers)](each) for k, each in enumerate(strong.T)]
        variance = np.column_stack([each.variance for each in factors])
        narrowing = 1 + (tau - strong) * variance  # a weak site still acts on its own row
        variance /= narrowing
        log_det = sum(each.log_det for each in factors) + np.log(narrowing).sum()
        roots = [each.root for each in factors]

        natural_mean = sites.natural_mean
        error = 0.0
        if likelihood.ties_scores:  # one precision for all leaves the scores' common level alone
            tau = tau.mean(axis=1, keepdims=True)
            factors = [each(tau[:, 0]) for each in factorisers]
        preconditioner = Preconditioner(partial(_scores, factors), tau)
        if likelihood.ties_scores:
            share = ROUGH if np.any(last_mean) else ROUGH / 10
            last_mean, last_alpha, error = preconditioner.newton_step(
                likelihood, sites, last_mean, last_alpha, share
            )
            natural_mean = last_alpha + tau * last_mean  # gives the joint mean under τ

        def posterior() -> Regressions:
            parts = np.hsplit(natural_mean, len(factors))
            coefficients = [f.coefficients(part) for f, part in zip(factors, parts, strict=True)]
            return Regressions(np.hstack(coefficients), roots)

        scores = ScoreMoments(preconditioner.times(natural_mean), variance)
        reusable = preconditioner if factors[0].is_large else None
        return Solution(scores, log_det, posterior, error, reusable)

    return solve


def _without_weakest(tau: np.ndarray) -> np.ndarray:
    """Most rows say next to nothing of most classes, and at exactly zero they cost nothing.

    With 26 classes and a kernel, keeping them all triples the time.
    """
    ordered = np.sort(tau, axis=0)
    share = min(NEGLIGIBLE * (tau.shape[1] - 1), MOST_NEGLECTED)
    is_negligible = np.cumsum(ordered, axis=0) < share * tau.sum(axis=0)
    return np.where(tau > np.max(ordered * is_negligible, axis=0), tau, 0.0)


def _scores(factors: Sequence[Factorisation], natural_mean: np.ndarray) -> np.ndarray:
    """By one factor for all the columns, or by each for its own."""
    parts = np.hsplit(natural_mean, len(factors))
    return np.hstack([factor.scores(part) for factor, part in zip(factors, parts, strict=True)])


def _explained(root: np.ndarray) -> np.ndarray:
    """The B with I − BᵀB = RRᵀ, for R = `root`."""
    left, axes = np.linalg.eigh(root @ root.T)
    return (axes * np.sqrt(1 - left.clip(0, 1))).T


def _complement(B: np.ndarray) -> np.ndarray:
    """The lower triangular root of I − BᵀB."""
    return np.linalg.cholesky(add_diagonal(-B.T @ B, 1 + JITTER))
