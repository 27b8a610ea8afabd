"""Was a mean-field approximation derived rightly?

Each factor must satisfy log q_j(z_j) = E[log p(z, data)] + constant, with the expectation over the
other factors (Bishop, Pattern Recognition and Machine Learning, equation 10.9). That is the
density test, with log p averaged over common draws.

The draws' scores ∂ log q / ∂φ have mean 0, as do products of scores from different factors, so
they are control variates. In a conjugate model log p is a sum of such terms, and the average is
then exact. Otherwise what is left gives its standard error.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations
from operator import itemgetter
from typing import Any, NamedTuple
from warnings import catch_warnings

import numpy as np
from scipy import optimize
from scipy.linalg import LinAlgWarning

from medppl.derivations import corrections, fitting
from medppl.derivations.density import (
    SITE_POINTS,
    HeldClaim,
    Verdict,
    odds_error,
    probe_values,
    site_error,
)
from medppl.derivations.families import Finite, MultivariateNormal
from medppl.derivations.joint import Joint
from medppl.derivations.members import Member
from medppl.inference.containers import Sites
from medppl.inference.exact import TOLERANCE
from medppl.inference.report import Check

FACTOR_POINTS = 5
MOST_WORK = 2e8  # numbers in the rows for one site, past which it makes do with fewer draws
SWEEPS = 30
CRITICAL = 6.0  # standard errors; high, since there may be thousands of comparisons

type Factors = dict[str, Member]


class Effort(NamedTuple):
    """The least number of draws in an average, and the most control variates."""

    draws: int
    controls: int


# Each is tried in turn for a site, until its sampling error no longer matters.
EFFORTS = (Effort(64, 40), Effort(64, 600), Effort(4096, 600))
DRAWS_PER_CONTROL = 1.5


@dataclass(frozen=True)
class Average:
    """The expectation of log p over the factors, as `weights` on common `draws`.

    `basis` is an orthonormal basis of the control variates and the constant.
    """

    joint: Joint
    draws: Sites
    weights: np.ndarray
    basis: np.ndarray

    @classmethod
    def of(
        cls, joint: Joint, factors: Factors, effort: Effort, rng: np.random.Generator
    ) -> Average:
        """From draws of the factors, and as many varied points.

        Those show the effect of values too rare to be drawn. They enter only the regression.
        """
        sizes = {n: _scores(q, q.test_points(rng, 1)).shape[1:] for n, q in factors.items()}
        groups = _control_groups(sizes, effort.controls)
        count = max(effort.draws, int(DRAWS_PER_CONTROL * sum(groups.values())))
        draws = {}
        for name, member in factors.items():
            own = member.draw(rng, count)
            varied = member.varied_points(rng, count)
            is_lost = ~np.isfinite(member.log_density(own))  # to underflow
            own[is_lost] = varied[is_lost]
            draws[name] = np.concatenate([own, varied])
        scores = {name: _scores(member, draws[name]) for name, member in factors.items()}
        controls = np.hstack([np.zeros((2 * count, 0)), *(_controls(scores, g) for g in groups)])

        sds = controls.std(axis=0)
        controls = controls[:, sds > 0] / sds[sds > 0]
        left, singular, right = np.linalg.svd(controls - controls.mean(axis=0), full_matrices=False)
        is_kept = singular > 1e-7 * singular.max(initial=0)
        plain = np.repeat([1 / count, 0], count)
        weights = plain - left[:, is_kept] @ (
            right[is_kept] @ (plain @ controls) / singular[is_kept]
        )
        basis = np.column_stack([left[:, is_kept], np.full(2 * count, (2 * count) ** -0.5)])
        return cls(joint, draws, weights, basis)

    def at(self, name: str, member: Member, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """E[log p] at values x of each factor in a site, less that at x[0], and its standard error.

        Both have axes (point, *batch).
        """
        count = len(self.weights)
        own = self.draws[name].reshape(count, math.prod(member.batch_shape), -1)
        values = x.reshape(len(x), *own.shape[1:])
        length = max(1, fitting.BLOCK // own.size)
        log_p = np.empty((len(x) * own.shape[1], count))
        for start in range(0, len(log_p), length):
            index = np.arange(start, min(start + length, len(log_p)))
            point, entry = np.divmod(index, own.shape[1])
            rows = np.tile(own, (len(index), 1, 1, 1))
            rows[np.arange(len(index)), :, entry] = values[point, entry, None]
            tiled = {
                n: np.concatenate([each] * len(index))
                for n, each in self.draws.items()
                if n != name
            }
            found = self.joint.log_density(tiled | {name: rows.reshape(-1, *member.shape)})
            log_p[index] = found.reshape(len(index), count)
        by_point = log_p.reshape(len(x), -1, count)
        changes = by_point - by_point[0]
        is_finite = np.isfinite(changes).all(axis=-1)
        changes[~is_finite] = 0

        # The jackknife's error, and one draw's worth for an event too rare to have been seen.
        residuals = changes - changes @ self.basis @ self.basis.T
        leverage = np.minimum(np.sum(self.basis**2, axis=1), 0.99)
        errors = np.linalg.norm(residuals * self.weights / (1 - leverage), axis=-1)
        errors += np.abs(residuals).max(axis=-1) / count
        means = np.where(is_finite, changes @ self.weights, -np.inf)
        shape = (len(x), *member.batch_shape)
        return means.reshape(shape), errors.reshape(shape)

    def error(self, name: str, member: Member, rng: np.random.Generator) -> tuple[float, float]:
        """The worst gap of a site's factors beyond sampling error, and the most that allows."""
        is_finite = isinstance(member.family, Finite)
        drawn = 1 if is_finite else FACTOR_POINTS  # the probes are then every value
        x = member.test_points(rng, drawn)
        bounds = member.family.bounds(member.usable.parameters)
        if bounds is not None and any(np.isfinite(bound).any() for bound in bounds):
            probes = probe_values(member.usable, rng)
            x = np.concatenate([x, probes[1:-1] if is_finite else probes])
        model, errors = self.at(name, member, x)
        log_q = member.log_densities(x)
        claim = log_q - log_q[0]
        allowed = CRITICAL * errors
        nearest = np.where(
            np.isfinite(model), np.clip(claim, model - allowed, model + allowed), model
        )
        gaps = np.abs(nearest - claim)[:drawn]
        if not np.isfinite(gaps).all():
            return np.inf, 0.0
        # A difference of two points has √2 times the sd that the density test measures.
        worst = np.sqrt(np.sum(gaps**2, axis=0) / (2 * FACTOR_POINTS - 2)).max()
        probed = odds_error(nearest[drawn:], claim[drawn:])
        return max(float(worst), probed), float(allowed.max())


def _scores(member: Member, x: np.ndarray) -> np.ndarray:
    """Statistics of mean 0 that span each factor's scores, with axes (draw, factor, statistic)."""
    family = member.family
    entries = math.prod(member.batch_shape)
    if isinstance(family, MultivariateNormal):
        white, _ = family.whitened(x, member.parameters)
        i, j = np.triu_indices(white.shape[-1])
        scores = np.concatenate([white, white[..., i] * white[..., j] - (i == j)], axis=-1)
    elif isinstance(family, Finite):
        shares = np.exp(family.log_probabilities(member.parameters))
        scores = ((x[..., None] == np.arange(shares.shape[-1])) - shares)[..., 1:]
    elif family.domains:

        def log_q(free: np.ndarray) -> np.ndarray:
            return family.log_density(x, member.constrained(free).parameters).reshape(len(x), -1)

        free = member.unconstrained()
        scores = fitting.jacobian(log_q, free, np.full(free.shape, 1e-5)).swapaxes(0, 1)
    else:
        return np.zeros((len(x), entries, 0))
    return scores.reshape(len(x), entries, -1)


def _control_groups(sizes: dict[str, tuple[int, ...]], most: int) -> dict[tuple[str, ...], int]:
    """The groups of control variates that fit in `most`, and how many each has.

    A group is one site's scores, or products from two sites or from two factors of one.
    """
    counts = {name: factors * each for name, (factors, each) in sizes.items()}
    singles = {(name,): count for name, count in counts.items()}
    across = {(a, b): counts[a] * counts[b] for a, b in combinations(sizes, 2)}
    within = {(name, name): math.comb(n, 2) * each**2 for name, (n, each) in sizes.items()}
    chosen: dict[tuple[str, ...], int] = {}
    for groups in singles, across | within:
        for group, count in sorted(groups.items(), key=lambda item: item[1]):
            if count and sum(chosen.values()) + count <= most:
                chosen[group] = count
    return chosen


def _controls(scores: Sites, group: tuple[str, ...]) -> np.ndarray:
    first = scores[group[0]]
    last = scores[group[-1]]
    if len(group) == 1:
        return first.reshape(len(first), -1)
    if first is last:
        i, j = np.triu_indices(first.shape[1], k=1)
        return (first[:, i, :, None] * first[:, j, None, :]).reshape(len(first), -1)
    return np.einsum("nia,njb->niajb", first, last).reshape(len(first), -1)


def mean_field_test(
    problem: HeldClaim, factors: Factors
) -> tuple[Verdict, dict[str, Effort], float]:
    """The test of every factor, each site's effort, and the gap that sampling could have hidden."""
    usable = {name: member.usable for name, member in factors.items()}
    average = cache(partial(Average.of, problem.joint, usable, rng=problem.rng))
    rows = []
    efforts = {}
    hidden = 0.0
    for name, member in factors.items():
        work = 2 * FACTOR_POINTS * math.prod(member.batch_shape) * problem.joint.size
        most = max(EFFORTS[0].draws, int(MOST_WORK / work))
        affordable = [
            Effort(min(draws, most), min(controls, int(most / DRAWS_PER_CONTROL)))
            for draws, controls in EFFORTS
        ]
        for effort in dict.fromkeys(affordable):
            error, allowed = average(effort).error(name, member, problem.rng)
            if allowed < TOLERANCE:
                break
        rows.append(Check.exact(f"{name} factor", error, TOLERANCE, "nats")._replace(where=name))
        efforts[name] = effort
        hidden = max(hidden, allowed)
    return Verdict(rows), efforts, hidden


def diagnosed(
    joint: Joint, factors: Factors, verdict: Verdict, efforts: dict[str, Effort], seed: int
) -> Verdict:
    """The failed verdict with the fixed point of the factors that failed, the others held.

    A wrong factor makes its neighbours fail too, but the fixed point leaves those as they were.
    Every average starts from the one `seed`, so that the iteration can converge.
    """
    failing = [row.where for row in verdict.rows if not row.passed]
    start = {name: member.usable for name, member in factors.items()}
    rng = np.random.default_rng(seed)

    def average(name: str, current: Factors) -> Average:
        return Average.of(joint, current, efforts[name], np.random.default_rng(seed))

    def update(name: str, member: Member, mean: Average) -> Member | None:
        if not fitting.can_fit(member):
            return None
        fresh = np.random.default_rng(seed)
        return fitting.fitted(member, lambda x: mean.at(name, member, x)[0], fresh)

    allowed = {}
    misfits = []
    for name in failing:
        mean = average(name, start)
        first = update(name, start[name], mean)
        second = first and update(name, first, mean)
        error, allowed[name] = mean.error(name, second, rng) if second else (np.inf, 0.0)
        if error > TOLERANCE:
            misfits.append(corrections.no_fit(name, factors[name]))
    if misfits:
        return Verdict(verdict.rows, misfits)

    def packed(current: Factors) -> np.ndarray:
        return np.concatenate([current[name].unconstrained().ravel() for name in failing])

    def unpacked(flat: np.ndarray) -> Factors:
        current = dict(start)
        for name in failing:
            like = start[name].unconstrained()
            own, flat = np.split(flat, [like.size])
            current[name] = start[name].constrained(own.reshape(like.shape))
        return current

    def sweep(flat: np.ndarray) -> np.ndarray:
        current = {name: member.usable for name, member in unpacked(flat).items()}
        for name in failing:
            current[name] = update(name, current[name], average(name, current)) or start[name]
        return packed(current)

    accuracy = max(1e-7, max(allowed.values()) / CRITICAL)  # no finer than the averages' own
    true = unpacked(_fixed_point(sweep, packed(start), accuracy))
    hints = []
    corrected = {}
    for name in failing:
        limit = max(TOLERANCE, allowed[name])
        gap = partial(_gap, true[name], rng)
        if gap(factors[name]) > limit / 2:
            mended = corrections.only_wrong(factors[name], true[name], gap, limit)
            corrected[name], lines = corrections.described(name, factors[name], mended)
            hints += lines
            if allowed[name] > TOLERANCE:
                hints.append(f"The values for {name} have Monte Carlo error.")
    return Verdict(verdict.rows, hints, corrected)


def _gap(true: Member, rng: np.random.Generator, other: Member) -> float:
    return site_error(true, other.log_density, rng, SITE_POINTS)


def _fixed_point(
    sweep: Callable[[np.ndarray], np.ndarray], start: np.ndarray, accuracy: float
) -> np.ndarray:
    """By Anderson's acceleration: updating correlated factors all at once can diverge."""
    visited = []

    def change(flat: np.ndarray) -> np.ndarray:
        swept = sweep(flat)
        visited.append((np.abs(swept - flat).max(), swept))
        return swept - flat

    with suppress(optimize.NoConvergence), catch_warnings(action="ignore", category=LinAlgWarning):
        settings: dict[str, Any] = {"alpha": 1, "w0": 1e-6, "M": SWEEPS, "line_search": None}
        optimize.anderson(change, sweep(start), maxiter=SWEEPS, f_tol=accuracy, **settings)
    return min(visited, key=itemgetter(0))[1]
