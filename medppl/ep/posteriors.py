"""Gaussians over the weights W, which have a row for each score. `condition` updates one.

Three forms share an interface. They differ only in how much of the covariance they can afford.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Protocol, Self

import numpy as np
from scipy import sparse

from medppl.algebra.gaussian import Gaussian, add_precision, add_rows
from medppl.algebra.linalg import (
    add_diagonal,
    inverse_root,
    row_blocks,
    squared_norms,
    times_root,
    weighted_gram,
)
from medppl.algebra.spaces import AmongColumns, AmongRows, Space, space_of
from medppl.algebra.wide import WideRows, used_columns
from medppl.ep.fit import EPFit, Labels, Start
from medppl.ep.solvers import AllClasses, ByScore, Solver, Wide, score_covariances
from medppl.ep.starts import from_guess, from_prior
from medppl.ep.sweeps import TOLERANCE, propagate
from medppl.likelihoods.binary import ScoreMoments

COARSE_ROWS = 1_200  # more rows than this start from the fit to a quarter of them
JOINT_WEIGHTS = 1_000  # the most weights that get one full covariance, with more than two classes


class Posterior(Protocol):
    @property
    def mean(self) -> np.ndarray:
        """E[W], of shape (scores, rank)."""

    @property
    def variance(self) -> np.ndarray:
        """Var(W), entry by entry."""

    def scores(self, X: np.ndarray) -> ScoreMoments:
        """The distribution of each row's scores Wx."""

    def variance_of(self, H: np.ndarray) -> float:
        """Var(Σ H_kj W_kj)."""

    def marginal(self, k: int) -> Gaussian:
        """The distribution of score k's weights."""

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draws of W, of shape (count, scores, rank)."""

    def condition(
        self,
        X: np.ndarray,
        labels: Labels,
        start: Start | None = None,
        tolerance: float = TOLERANCE,
    ) -> tuple[Self, EPFit]:
        """The belief given the labels of rows X, and what else EP found."""

    def widened(self, sds: np.ndarray) -> Self:
        """With independent N(0, sd²) coordinates added just before the last, the intercept."""

    def faded(self, prior: Self, share: float) -> Self:
        """The prior times this belief's evidence to the power `share`, which is above 0."""


def fit_ep(
    prior: Posterior,
    X: np.ndarray,
    labels: Labels,
    start: Start | None = None,
    tolerance: float = TOLERANCE,
) -> tuple[Posterior, EPFit]:
    """The posterior given the labels of rows X, and what else EP found."""
    return prior.condition(X, labels, start, tolerance)


def independent_prior(
    mean: np.ndarray, root: np.ndarray, labels: Labels, form: type | None = None
) -> Posterior:
    """Each score's weights N(mean, SSᵀ), independently, in the `form` that suits if none is given.

    A vector S = `root` stays diagonal.
    """
    n_scores = labels.n_scores
    means = np.broadcast_to(mean, (n_scores, len(root))).copy()
    if root.ndim == 1:
        return Diagonal(means, np.tile(root**2, (n_scores, 1)))
    is_small = n_scores == 1 or (means.size <= JOINT_WEIGHTS and labels.likelihood.is_likelihood)
    if form is FullCovariance or (form is None and is_small):
        return FullCovariance(means, np.kron(np.eye(n_scores), root) if n_scores > 1 else root)
    return ByClass(means, root, (np.zeros((0, len(root))),) * n_scores)


@dataclass(frozen=True, eq=False)
class FullCovariance(Gaussian):
    """One covariance over all scores' weights end to end. The mean has a row for each score."""

    @property
    def variance(self) -> np.ndarray:
        return squared_norms(self.root).reshape(self.mean.shape)

    def scores(self, X: np.ndarray) -> ScoreMoments:
        if len(self.mean) > 1:
            return ScoreMoments(X @ self.mean.T, score_covariances(X, self.covariance))
        return ScoreMoments(X @ self.mean.T, self.score_variance(X)[:, None])

    def variance_of(self, H: np.ndarray) -> float:
        return float(np.square(H.ravel() @ self.root).sum())

    def marginal(self, k: int) -> Gaussian:
        if len(self.mean) == 1:
            return Gaussian(self.mean[0], self.root)
        part = self.root.reshape(*self.mean.shape, -1)[k]
        return Gaussian(self.mean[k], np.linalg.cholesky(part @ part.T))

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        noise = rng.normal(size=(count, len(self.root))) @ self.root.T
        return self.mean + noise.reshape(count, *self.mean.shape)

    def condition(
        self,
        X: np.ndarray,
        labels: Labels,
        start: Start | None = None,
        tolerance: float = TOLERANCE,
    ) -> tuple[FullCovariance, EPFit]:
        likelihood, space = (
            labels.likelihood,
            space_of(X, self.root) if len(self.mean) == 1 else None,
        )
        solver = ByScore(likelihood, [space]) if space else AllClasses(likelihood, X, self.root)
        info = _propagate(self, solver, X, labels, start, tolerance)
        root, u = info.spread.roots[0], info.mean.coefficients.ravel()
        if isinstance(space, AmongRows):
            root, u = add_rows(self.root, X * np.sqrt(info.spread.tau)), (u @ X) @ self.root
        shift = self.root @ u
        return FullCovariance(self.mean + shift.reshape(self.mean.shape), root), info

    def with_row(self, x: np.ndarray, labels: Labels) -> tuple[FullCovariance, float]:
        """`condition` for one score and one copy of one row, with log P(y) for the info.

        The row's cavity is this belief, so one match is all of EP, and the update is Kalman's.
        """
        reach = x @ self.root
        v, gain = float(reach @ reach), self.root @ reach
        cavity = ScoreMoments((self.mean @ x)[None], np.array([[v]]))
        log_z, _, (tau, slope, _) = labels.likelihood.match(cavity, labels.codes)
        shrink = 1 + tau.item() * v
        root = self.root - gain[:, None] * (tau.item() / (shrink + shrink**0.5) * reach)
        return FullCovariance(self.mean + slope.item() / shrink * gain, root), log_z.item()

    def widened(self, sds: np.ndarray) -> FullCovariance:
        mean = _with_zeros(self.mean, len(sds))
        return FullCovariance(mean, widened_root(self.root, sds, len(mean)))

    def faded(self, prior: FullCovariance, share: float) -> FullCovariance:
        regained = (1 - share) * prior.precision
        root = add_precision(self.root / np.sqrt(share), regained)
        return FullCovariance(self.mean, root).shifted(regained @ (prior.mean - self.mean).ravel())


@dataclass(frozen=True, eq=False)
class ByClass:
    """Class k's weights have the covariance S(I − B_kᵀB_k)Sᵀ, and classes are uncorrelated.

    S = `root` is the prior's. B_k = `explained[k]` has a row for each label that told on class k.
    """

    mean: np.ndarray
    root: np.ndarray
    explained: tuple[np.ndarray, ...]

    @property
    def variance(self) -> np.ndarray:
        lost = [squared_norms(self.root @ each.T) for each in self.explained]
        return squared_norms(self.root) - np.array(lost)

    def scores(self, X: np.ndarray) -> ScoreMoments:
        variance = np.empty((len(X), len(self.mean)))
        for block in row_blocks(len(X), 256):
            whitened = times_root(X[block], self.root)
            lost = np.column_stack([squared_norms(whitened @ each.T) for each in self.explained])
            variance[block] = squared_norms(whitened)[:, None] - lost
        return ScoreMoments(X @ self.mean.T, np.maximum(variance, 0))

    def variance_of(self, H: np.ndarray) -> float:
        return float(self.scores(H).spread.trace())

    def marginal(self, k: int) -> Gaussian:
        left = add_diagonal(-self.explained[k].T @ self.explained[k], 1 + 1e-12)
        return Gaussian(self.mean[k], self.root @ np.linalg.cholesky(left))

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        roots = (self.marginal(k).root for k in range(len(self.mean)))
        return self.mean + np.stack([rng.normal(size=(count, len(s))) @ s.T for s in roots], 1)

    def condition(
        self,
        X: np.ndarray,
        labels: Labels,
        start: Start | None = None,
        tolerance: float = TOLERANCE,
    ) -> tuple[ByClass, EPFit]:
        A, spaces = times_root(X, self.root), list[Space]()
        if not any(map(len, self.explained)):
            spaces = [space_of(X, self.root)]
        elif len(X) <= len(self.root):
            gram = A @ A.T
            spaces = [AmongRows(gram - (B := A @ each.T) @ B.T) for each in self.explained]
        else:
            spaces = [AmongColumns(X, self.marginal(k).root) for k in range(len(self.mean))]
        info = _propagate(self, ByScore(labels.likelihood, spaces), X, labels, start, tolerance)
        u, roots = info.mean.coefficients.T, list[np.ndarray | None](info.spread.roots)
        if columns := [each for each in spaces if isinstance(each, AmongColumns)]:
            shifts = np.array([space.root @ each for space, each in zip(cycle(columns), u)])
            roots = [None] * len(u)
        else:
            whitened = [h - (B @ h) @ B for h, B in zip(u @ A, self.explained, strict=True)]
            shifts = np.array(whitened) @ self.root.T
        explained = map(
            partial(_explained, A), self.explained, info.spread.tau.T, roots, strict=False
        )
        return ByClass(self.mean + shifts, self.root, tuple(explained)), info

    def widened(self, sds: np.ndarray) -> ByClass:
        explained = tuple(_with_zeros(each, len(sds)) for each in self.explained)
        return ByClass(_with_zeros(self.mean, len(sds)), widened_root(self.root, sds), explained)

    def faded(self, prior: ByClass, share: float) -> ByClass:
        shifts, explained = np.linalg.solve(self.root, (self.mean - prior.mean).T).T, []
        for shift, B in zip(shifts, self.explained, strict=True):
            C = inverse_root(add_diagonal((share - 1) * B @ B.T, 1.0)).T @ B
            shift[:] = share * (shift + (1 - share) * (C @ shift) @ C)
            explained.append(np.sqrt(share) * C)
        return ByClass(prior.mean + shifts @ self.root.T, self.root, tuple(explained))


@dataclass(frozen=True, eq=False)
class Diagonal:
    """The joint mean, and a variance for each weight. It serves wide sparse rows."""

    mean: np.ndarray
    variance: np.ndarray

    def scores(self, X: sparse.csr_array) -> ScoreMoments:
        return ScoreMoments(X @ self.mean.T, X.power(2) @ self.variance.T)

    def variance_of(self, H: np.ndarray) -> float:
        return float(np.vdot(H**2, self.variance))

    def marginal(self, k: int) -> Gaussian:
        raise ValueError("A model of wide sparse rows holds no covariance matrix. See summary().")

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.normal(self.mean, np.sqrt(self.variance), (count, *self.mean.shape))

    def condition(
        self,
        X: sparse.csr_array,
        labels: Labels,
        start: Start | None = None,
        tolerance: float = TOLERANCE,
    ) -> tuple[Diagonal, EPFit]:
        used, narrower = used_columns(X)
        mean, variance = self.mean.copy(), self.variance.copy()
        prior = Diagonal(mean.take(used, 1), variance.take(used, 1))
        rows = WideRows(narrower, np.sqrt(prior.variance.T, order="C"))
        info = _propagate(prior, Wide(labels.likelihood, rows), narrower, labels, start, tolerance)
        mean[:, used] += (rows.sd * info.mean.coefficients).T
        variance[:, used] = info.spread.roots[0].T ** 2
        return Diagonal(mean, variance), info

    def widened(self, sds: np.ndarray) -> Diagonal:
        variance = np.insert(self.variance, [-1] * len(sds), sds**2, axis=1)
        return Diagonal(_with_zeros(self.mean, len(sds)), variance)

    def faded(self, prior: Diagonal, share: float) -> Diagonal:
        kept, regained = share / self.variance, (1 - share) / prior.variance
        variance = 1 / (kept + regained)
        return Diagonal(variance * (kept * self.mean + regained * prior.mean), variance)


def widened_root(root: np.ndarray, sds: np.ndarray, n_scores: int = 1) -> np.ndarray:
    """The root with independent coordinates added before each score's last."""
    rank = len(root) // n_scores
    diagonal = np.tile(np.r_[np.zeros(rank - 1), sds, 0], n_scores)
    larger, old = np.diag(diagonal), np.flatnonzero(diagonal == 0)
    larger[np.ix_(old, old)] = root
    return larger


def _propagate(
    prior: Posterior,
    solver: Solver,
    X: np.ndarray,
    labels: Labels,
    start: Start | None,
    tolerance: float,
) -> EPFit:
    if not start and X.shape[0] > max(COARSE_ROWS, 1.5 * X.shape[1]) and not sparse.issparse(X):
        fewer = replace(labels, codes=labels.codes[::4], weights=labels.weights[::4], tilt=0.0)
        scores = prior.condition(X[::4], fewer, tolerance=0.2)[0].scores(X)
        start = from_guess(ScoreMoments(scores.mean, scores.contrasts()[1] / 2), labels)
    start = start or from_prior(solver, prior.scores(X), labels, X.shape[1])
    return propagate(solver, X @ prior.mean.T, labels, start, tolerance)


def _with_zeros(rows: np.ndarray, count: int) -> np.ndarray:
    return np.hstack([rows[:, :-1], np.zeros((len(rows), count)), rows[:, -1:]])


def _explained(
    A: np.ndarray, B: np.ndarray, tau: np.ndarray, root: np.ndarray | None
) -> np.ndarray:
    """B with the Kalman downdate for whitened rows A that gain precisions τ.

    `root` is that of (K + diag 1/τ)⁻¹ among the rows with τ > 0, if it is known.
    """
    rows, noise = A[tau > 0], 1 / tau[tau > 0]
    if root is None and len(rows) > A.shape[1]:  # fewer rows with the same precision
        values, vectors = np.linalg.eigh(weighted_gram(A, tau))
        rows, noise = (vectors * np.sqrt(values.clip(0))).T, np.ones(len(values))
    reach = rows - (rows @ B.T) @ B if len(B) else rows
    root = inverse_root(add_diagonal(reach @ rows.T, noise)) if root is None else root
    B = np.vstack([B, times_root(reach.T, root).T])
    return np.asarray(np.linalg.qr(B, mode="r")) if len(B) > 2 * B.shape[1] else B
