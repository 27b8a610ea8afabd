"""The posterior with one pooled block eliminated, as lme4 does (Bates and others, 2015).

A row touches at most one level, so given the other weights the levels are independent. A Schur
complement then gives the exact mean and variances in O(n p²), for p other weights.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl import checks
from medppl.algebra.gaussian import Gaussian
from medppl.algebra.linalg import row_blocks
from medppl.ep.base import Posterior, with_zeros
from medppl.ep.fit import Solution, Solve
from medppl.ep.full import FullCovariance, joint_precision
from medppl.features.kernels import Rows
from medppl.likelihoods.base import Likelihood, ScoreMoments, Sites


class _Split(NamedTuple):
    """Rows as their other columns x and their level's columns z, which are 0 if there is none.

    `levels` are the distinct levels, and `place` is each row's among them.
    """

    x: np.ndarray
    z: np.ndarray
    levels: np.ndarray
    place: np.ndarray


class SplitRows:
    """Rows that are split once, to be fitted under many priors with the same `groups`."""

    def __init__(self, X: Rows, groups: np.ndarray) -> None:
        self.X = X
        self.shape = X.shape
        self.split = _split(X, groups)

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        return self.X @ weights


@dataclass(frozen=True, eq=False)
class Grouped(Posterior):
    """p(w) Π_l p(u_l | w), where u_l | w ~ N(a_l + M_l w, D_l).

    w is all the `others`, and u_l all weights at the coordinates `groups[l]`, each with the scores
    end to end. a is `offset`, M `coupling` and D `conditional`.
    """

    others: FullCovariance
    groups: np.ndarray
    offset: np.ndarray
    coupling: np.ndarray
    conditional: np.ndarray

    @classmethod
    def independent(cls, mean: np.ndarray, sd: np.ndarray, groups: np.ndarray) -> Grouped:
        """Weights N(mean, sd²), for a mean of shape (scores, weights)."""
        columns = _other_columns(len(sd), groups)
        others = FullCovariance(mean[:, columns], np.diag(np.tile(sd[columns], len(mean))))
        offset = _by_level(mean, groups)
        shape = (*offset.shape, others.mean.size)
        checks.fits("The pooled levels' covariances", shape, "Use fewer columns or classes.")
        conditional = _diagonal_blocks(np.tile(sd[groups] ** 2, len(mean)))
        return cls(others, groups, offset, np.zeros(shape), conditional)

    @cached_property
    def other_columns(self) -> np.ndarray:
        return _other_columns(self.others.mean.shape[1] + self.groups.size, self.groups)

    @cached_property
    def mean(self) -> np.ndarray:  # type: ignore[override]
        levels = self.offset + _times(self.coupling, self.others.mean.ravel())
        return self._joined(self.others.mean, levels)

    @cached_property
    def variance(self) -> np.ndarray:  # type: ignore[override]
        through_others = _times(self.coupling, self.others.root)
        levels = np.einsum("laa->la", self.conditional) + np.vecdot(through_others, through_others)
        return self._joined(self.others.variance, levels)

    def with_others(self, others: FullCovariance) -> Grouped:
        """With another p(w), which the levels follow."""
        return replace(self, others=others)

    def reduced(self, X: Rows) -> np.ndarray:
        """x + Mᵀz: how each row's mean scores depend on w, with the axes (row, score, weight)."""
        x, z, levels, place = self._split(X)
        n_scores = len(self.others.mean)
        coupling = self.coupling[levels[place]].reshape(len(x), n_scores, z.shape[1], -1)
        direct = np.einsum("km,ij->ikmj", np.eye(n_scores), x).reshape(len(x), n_scores, -1)
        return direct + np.einsum("ia,ikaj->ikj", z, coupling)

    def solver(self, X: Rows, likelihood: Likelihood) -> Solve[Grouped]:
        """With P = D⁻¹, sites that add A to u's precision, B between u and w, and H to w's give

            D′ = (P + A)⁻¹,    M′ = D′(PM − B),

        and add the Schur complement H + MᵀPM − M′ᵀ(P + A)M′ to the precision of p(w).
        """
        rows = self._split(X)
        n_scores = len(self.others.mean)
        level_sums = _LevelSums(rows, n_scores)
        prior_precision = _inverted(self.conditional[rows.levels])
        prior_coupling = self.coupling[rows.levels]
        prior_cross = _product(prior_precision, prior_coupling)
        prior_schur = _flat(prior_coupling).T @ _flat(prior_cross)
        prior_log_det = _log_det(prior_precision)

        def solve(sites: Sites) -> Solution[Grouped]:
            A, B, level_gradient = level_sums(sites, likelihood)
            precision = prior_precision + A
            conditional = _inverted(precision)
            cross = prior_cross - B
            coupling = _product(conditional, cross)

            schur = joint_precision(rows.x, sites.precision, likelihood)
            schur += prior_schur - _flat(coupling).T @ _flat(cross)
            gradient = (sites.natural_mean.T @ rows.x).ravel()
            gradient += level_gradient.ravel() @ _flat(coupling)
            others, log_det = self.others.conditioned(schur, gradient)
            log_det += _log_det(precision) - prior_log_det

            shift = others.mean - self.others.mean
            own_shift = np.einsum("lab,lb->la", conditional, level_gradient)
            level_shift = own_shift + _times(coupling, shift.ravel())
            by_row = level_shift.reshape(len(rows.levels), n_scores, -1).take(rows.place, axis=0)
            mean = rows.x @ shift.T + np.einsum("ika,ia->ik", by_row, rows.z)
            scores = ScoreMoments(mean, _score_covariance(rows, others, coupling, conditional))
            if not likelihood.ties_scores:
                scores = ScoreMoments(mean, scores.variance)

            def posterior() -> Grouped:
                change = own_shift + _times(prior_coupling - coupling, self.others.mean.ravel())
                return Grouped(
                    others,
                    self.groups,
                    _replaced(self.offset, rows.levels, self.offset[rows.levels] + change),
                    _replaced(self.coupling, rows.levels, coupling),
                    _replaced(self.conditional, rows.levels, conditional),
                )

            return Solution(scores, log_det, posterior)

        return solve

    def scores(self, X: Rows) -> ScoreMoments:
        rows = self._split(X)
        coupling = self.coupling[rows.levels]
        covariance = _score_covariance(rows, self.others, coupling, self.conditional[rows.levels])
        return ScoreMoments(X @ self.mean.T, covariance)

    def variance_of(self, H: np.ndarray) -> float:
        on_levels = _by_level(H, self.groups)
        on_others = H[:, self.other_columns].ravel() + on_levels.ravel() @ _flat(self.coupling)
        own = np.einsum("la,lab,lb->", on_levels, self.conditional, on_levels)
        return self.others.variance_of(on_others) + float(own)

    def marginal(self, k: int) -> Gaussian:
        size = self.mean.shape[1]
        checks.fits("The covariance of every level", (3, size, size), "See summary().")
        part = slice(k * self.groups.shape[1], (k + 1) * self.groups.shape[1])
        loadings = np.empty((size, len(self.others.root)))
        loadings[self.other_columns] = np.split(self.others.root, len(self.mean))[k]
        loadings[self.groups] = self.coupling[:, part] @ self.others.root
        covariance = loadings @ loadings.T
        covariance[self.groups[:, :, None], self.groups[:, None]] += self.conditional[:, part, part]
        return Gaussian(self.mean[k], np.linalg.cholesky(covariance))

    def draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        others = self.others.draws(rng, count)
        noise = np.linalg.cholesky(self.conditional) @ rng.normal(size=(*self.offset.shape, count))
        levels = _times(self.coupling, others.reshape(count, -1).T) + noise
        return self._joined(others, self.offset + np.moveaxis(levels, -1, 0))

    def widened(self, sds: np.ndarray, groups: np.ndarray | None = None) -> Grouped:
        n_scores, rank = self.others.mean.shape
        groups = self.groups[:0] if groups is None else groups
        among_new = groups - (rank + self.groups.size - 1)
        other_sds = np.delete(sds, among_new.ravel())
        coupling = self.coupling.reshape(*self.offset.shape, n_scores, rank)
        coupling = with_zeros(coupling, len(other_sds)).reshape(*self.offset.shape, -1)
        conditional = _diagonal_blocks(np.tile(sds[among_new] ** 2, n_scores))
        return Grouped(
            self.others.widened(other_sds),
            np.vstack([self.groups, groups]),
            np.pad(self.offset, [(0, len(groups)), (0, 0)]),
            np.pad(coupling, [(0, len(groups)), (0, 0), (0, 0)]),
            np.concatenate([self.conditional, conditional]),
        )

    def faded(self, prior: Grouped, share: float) -> Grouped:
        """Each level's two conditionals multiply, and leave a factor on w for their gap."""
        own = self.conditional / share
        gap_precision = (1 - share) * _inverted((1 - share) * own + prior.conditional)
        gain = own @ gap_precision
        gap_offset = prior.offset - self.offset
        gap_coupling = prior.coupling - self.coupling
        others = self.others.faded(prior.others, share)
        gap = gap_offset + _times(gap_coupling, others.mean.ravel())
        weighted = _flat(_product(gap_precision, gap_coupling))
        others, _ = others.conditioned(_flat(gap_coupling).T @ weighted, -gap.ravel() @ weighted)
        return Grouped(
            others,
            self.groups,
            self.offset + np.matvec(gain, gap_offset),
            self.coupling + _product(gain, gap_coupling),
            own - gain @ own,
        )

    def _split(self, X: Rows) -> _Split:
        return X.split if isinstance(X, SplitRows) else _split(X, self.groups)

    def _joined(self, others: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Values for w (..., score, weight) and for u (..., level, entry), in W's layout."""
        n_scores = others.shape[-2]
        joined = np.empty((*others.shape[:-1], others.shape[-1] + self.groups.size))
        joined[..., self.other_columns] = others
        by_score = levels.reshape(*levels.shape[:-1], n_scores, -1)
        joined[..., self.groups] = by_score.swapaxes(-3, -2)
        return joined


def _split(X: Rows, groups: np.ndarray) -> _Split:
    X = sparse.csr_array(X)
    n_rows = X.shape[0]
    other_columns = _other_columns(X.shape[1], groups)
    n_others = len(other_columns)
    per_level = groups.shape[1]
    # A column's slot is its place in (x, z).
    slot = np.empty(X.shape[1], dtype=X.indices.dtype)
    slot[other_columns] = np.arange(n_others)
    slot[groups] = n_others + np.arange(per_level)
    entries = (X.data, slot.take(X.indices), X.indptr)
    both = sparse.csr_array(entries, (n_rows, n_others + per_level)).toarray()

    level_of_column = np.zeros(X.shape[1], dtype=int)
    level_of_column[groups] = np.arange(len(groups))[:, None]
    in_block = np.flatnonzero((entries[1] >= n_others) & (X.data != 0))
    row_of_entry = np.repeat(np.arange(n_rows), np.diff(X.indptr))
    level = np.zeros(n_rows, dtype=int)
    level[row_of_entry[in_block]] = level_of_column[X.indices[in_block]]
    is_used = np.bincount(level, minlength=1) > 0
    place = (np.cumsum(is_used) - 1)[level]
    x = np.ascontiguousarray(both[:, :n_others])
    return _Split(x, both[:, n_others:].copy(), np.flatnonzero(is_used), place)


class _LevelSums:
    """A = Σ Λ ⊗ zzᵀ, B = Σ Λ ⊗ zxᵀ and Σ ν ⊗ z, over each level's rows."""

    def __init__(self, rows: _Split, n_scores: int) -> None:
        self.rows = rows
        n_rows, per_level = rows.z.shape
        self.shape = (len(rows.levels), n_scores * per_level)
        # One sparse matrix, with an entry Λ_km z_a for each row, sums them all.
        entries = n_scores * per_level * n_scores
        indices = (rows.place[:, None] * entries + np.arange(entries)).ravel()
        parts = (np.ones(len(indices)), indices, entries * np.arange(n_rows + 1))
        self.summing = sparse.csc_array(parts, (len(rows.levels) * entries, n_rows))
        self.entry = (rows.place[:, None] * self.shape[1] + np.arange(self.shape[1])).ravel()

    def __call__(self, sites: Sites, likelihood: Likelihood) -> tuple[np.ndarray, ...]:
        x, z, _, _ = self.rows
        matrices = likelihood.precision_matrices(sites.precision)
        self.summing.data = (matrices[:, :, None] * z[:, None, :, None]).ravel()
        A = (self.summing @ z).reshape(*self.shape, -1)
        B = (self.summing @ x).reshape(*self.shape, -1)
        by_row = sites.natural_mean[:, :, None] * z[:, None]
        return A, B, np.bincount(self.entry, by_row.ravel()).reshape(self.shape)


def _score_covariance(
    rows: _Split, others: FullCovariance, coupling: np.ndarray, conditional: np.ndarray
) -> np.ndarray:
    """Cov(xᵀw + zᵀu) = xᵀΣx + 2zᵀMΣx + zᵀ(D + MΣMᵀ)z, for M and D of the rows' levels."""
    x, z, _, place = rows
    n_scores, rank = others.mean.shape
    cross = _times(coupling, others.covariance)
    own = conditional + np.einsum("laj,lbj->lab", cross, coupling)
    cross = cross.reshape(len(cross), n_scores, z.shape[1], n_scores, rank)
    own = own.reshape(len(own), n_scores, z.shape[1], n_scores, z.shape[1])
    covariance = np.empty((len(x), n_scores, n_scores))
    for block in row_blocks(len(x), n_scores**2 * z.shape[1] * rank):
        half = np.einsum("ikamj,ij->ikam", cross.take(place[block], axis=0), x[block])
        half += np.einsum("ikamb,ib->ikam", own.take(place[block], axis=0), z[block]) / 2
        half = np.einsum("ikam,ia->ikm", half, z[block])
        covariance[block] = half + half.swapaxes(1, 2)
    direct = others.scores(x).covariance
    return direct + covariance if n_scores > 1 else np.maximum(direct + covariance[:, 0], 0)


def _other_columns(size: int, groups: np.ndarray) -> np.ndarray:
    return np.delete(np.arange(size), groups.ravel())


def _by_level(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """From W's layout to u's."""
    return values[:, groups].swapaxes(0, 1).reshape(len(groups), -1)


def _replaced(values: np.ndarray, levels: np.ndarray, new: np.ndarray) -> np.ndarray:
    values = values.copy()
    values[levels] = new
    return values


# Algebra on a stack of small matrices, one for each level. NumPy's own loops over the stack, which
# is slow for the commonest case, where each is one number.


def _diagonal_blocks(diagonals: np.ndarray) -> np.ndarray:
    return diagonals[:, :, None] * np.eye(diagonals.shape[1])


def _flat(stack: np.ndarray) -> np.ndarray:
    return stack.reshape(-1, stack.shape[-1])


def _times(stack: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """Each matrix times one vector or matrix."""
    return (_flat(stack) @ shared).reshape(*stack.shape[:-1], *shared.shape[1:])


def _product(square: np.ndarray, stack: np.ndarray) -> np.ndarray:
    return square * stack if square.shape[1] == 1 else square @ stack


def _inverted(square: np.ndarray) -> np.ndarray:
    return 1 / square if square.shape[1] == 1 else np.linalg.inv(square)


def _log_det(square: np.ndarray) -> float:
    each = np.log(square) if square.shape[1] == 1 else np.linalg.slogdet(square).logabsdet
    return float(each.sum())
