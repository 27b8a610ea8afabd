"""The density test of a user's claim, with its two blind spots covered.

log p − log q is constant only where the claim has mass, so the model is also probed where it has
none. And a gap that rounding could explain is no failure.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import expit

from medppl.derivations.claims import Chain, Claim, Mends, Points
from medppl.derivations.joint import Joint
from medppl.derivations.members import ROUNDING_MARGIN, Member, was_single
from medppl.inference.containers import Sites
from medppl.inference.exact import TOLERANCE, variation
from medppl.inference.report import Check

SITE_POINTS = 32
MOST_PROBED = 256  # entries of one site
MOST_VALUES = 32  # of a discrete entry that is probed at every value
EPS = float(np.finfo(float).eps)

type LogDensity = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Verdict:
    """The exact checks of one claim. `constant` is log p − log q, if that is constant.

    `state` holds the earlier sites at which a conditional was corrected.
    """

    rows: list[Check]
    hints: list[str] = field(default_factory=list)
    corrected: dict[str, dict[str, Any]] = field(default_factory=dict)
    state: Sites = field(default_factory=dict)
    constant: float | None = None

    @property
    def passed(self) -> bool:
        return all(row.passed for row in self.rows)

    @property
    def failed(self) -> bool:
        return any(row.kind == "exact" and not row.passed for row in self.rows)

    def allowing(self, rounding: float) -> Verdict:
        """The verdict, left undecided if an error of this size in log q could explain it."""
        failing = [row for row in self.rows if not row.passed]
        if any(row.value > ROUNDING_MARGIN * rounding for row in failing):
            return self
        rows = [row if row.passed else row._replace(kind="undecided") for row in self.rows]
        hint = (
            "The claim's precision is too low to judge it: rounding alone moves the log density by "
            f"{rounding:.2g}. Compute it in float64, with NumPy or inside jax.enable_x64(True)."
        )
        return replace(self, rows=rows, hints=[hint])


@dataclass(frozen=True)
class HeldClaim:
    """A claim about some sites of a model, with the rest `held` at one value each."""

    joint: Joint
    claim: Claim
    rng: np.random.Generator
    held: Sites = field(default_factory=dict)

    def log_p(self, values: Sites) -> np.ndarray:
        return self.joint.log_density(as_rows(self.held) | values)

    def target(self, name: str, base: Sites, mends: Mends | None = None) -> LogDensity:
        """The log density that the claim for one site should have, up to a constant.

        The sites before it are held at `base`. Those after it are integrated out, since where
        their claims are right p(z, later) / q(later | z) is p(z) at any value of them.
        """
        names = list(base)
        earlier = names[: names.index(name)]
        later = names[names.index(name) + 1 :]
        claim = self.claim
        if not later or not isinstance(claim, Chain):
            return lambda x: self.log_p(as_rows(base) | {name: x})

        def target(x: np.ndarray) -> np.ndarray:
            passes = {}
            for i, value in enumerate(x):
                given = {each: base[each] for each in earlier} | {name: value}
                try:
                    passes[i] = claim.points(self.rng, 1, as_rows(given), mends)
                except ValueError:  # the claim's functions may refuse a probe outside the support
                    continue
            result = np.full(len(x), -np.inf)
            if passes:
                values = {n: np.concatenate([p.values[n] for p in passes.values()]) for n in names}
                log_q = [sum(p.log_densities[n][0] for n in later) for p in passes.values()]
                result[list(passes)] = self.log_p(values) - log_q
            return np.where(np.isnan(result), -np.inf, result)

        return target


def as_rows(state: Sites) -> Sites:
    """One state as a batch of one."""
    return {name: np.asarray(value)[None] for name, value in state.items()}


def row_of(values: Sites, row: int) -> Sites:
    """One state out of a batch."""
    return {name: x[row] for name, x in values.items()}


def density_test(
    problem: HeldClaim, points: Points, witness: Sites | None = None, *, is_quick: bool = False
) -> Verdict:
    """The test at `points`, and at probes beside the first of them and at a `witness` state.

    A test that `is_quick` probes only the last site of a chain, since the others need whole runs.
    """
    log_p = problem.log_p(points.values)
    log_q = points.log_q
    gaps = log_p - log_q
    is_stuck = any(_is_stuck(points, name) for name in points.values)
    density = Check.exact("density", np.inf if is_stuck else variation(gaps), TOLERANCE, "nats")
    if not density.passed:
        return Verdict([density])

    errors = {}
    base = row_of(points.values, 0)
    probed = list(base) if points.members else []
    for name in probed[-1:] if is_quick and isinstance(problem.claim, Chain) else probed:
        member = points.member(name, 0)
        errors[name] = probe_error(member, problem.target(name, base), base[name], problem.rng)
    if witness is not None and not problem.claim.auxiliary:
        given = as_rows({name: witness[name] for name in base})
        there = problem.claim.points(problem.rng, 1, given)
        errors[""] = odds_error(problem.log_p(given) - log_p[0], there.log_q - log_q[0])
    support = Check.exact("support", max(errors.values(), default=0.0), TOLERANCE)
    return Verdict([density, support], constant=float(gaps.mean()) if support.passed else None)


def _is_stuck(points: Points, name: str) -> bool:
    """Whether a continuous site has one value at every point, where any claim would pass."""
    x = points.values[name]
    return x.dtype.kind == "f" and bool(np.all(x == x[0]))


def site_error(member: Member, target: LogDensity, rng: np.random.Generator, count: int) -> float:
    """The density test and the probes, for one site alone."""
    if not member.has_support:
        return np.inf
    x = member.test_points(rng, count)
    if x.dtype.kind == "f" and member.family.name != "Delta" and np.all(x == x[0]):
        return np.inf
    error = variation(target(x) - member.log_density(x))
    return error if error > TOLERANCE else max(error, probe_error(member, target, x[0], rng))


def odds_error(model: np.ndarray, claim: np.ndarray) -> float:
    """The worst disagreement between log odds of probes against one base point.

    It is taken on the probability scale, so that a probe which neither gives any mass counts for
    nothing. The factor 4 makes it the error in the log odds where those are even.
    """
    errors = 4 * np.abs(expit(model) - expit(claim))
    return float(np.nan_to_num(errors, nan=0).max(initial=0))


def probe_error(
    member: Member, target: LogDensity, base: np.ndarray, rng: np.random.Generator
) -> float:
    """The `odds_error` of probes that each move one entry of `base`."""
    values = probe_values(member, rng)
    if not len(values):
        return 0.0
    entries = rng.permutation(np.size(base))[:MOST_PROBED]
    rows = np.tile(np.ravel(base), (len(values), len(entries), 1))
    rows[:, np.arange(len(entries)), entries] = values.reshape(len(values), -1)[:, entries]
    x = np.concatenate([np.asarray(base)[None], rows.reshape(-1, *member.shape)])
    log_p = target(x)
    log_q = member.log_density(x)
    return odds_error(log_p[1:] - log_p[0], log_q[1:] - log_q[0])


def probe_values(member: Member, rng: np.random.Generator) -> np.ndarray:
    """Values of each entry that draws would miss: beside a bound, in a tail, or of a rare class."""
    bounds = member.family.bounds(member.parameters)
    if bounds is None:
        return np.zeros((0, *member.shape))
    lower, upper = (np.broadcast_to(each, member.shape) for each in bounds)
    draws = np.sort(member.test_points(rng, SITE_POINTS), axis=0)
    if member.family.is_discrete:
        if np.max(upper - lower) < MOST_VALUES:
            steps = np.arange(-1, np.max(upper - lower) + 2)
            return np.add.outer(steps, lower).astype(int)
        return np.stack([draws[0] - 2, draws[0] - 1, draws[-1] + 1, draws[-1] + 2])
    low, high = draws[[SITE_POINTS // 6, -1 - SITE_POINTS // 6]]
    width = high - low  # about two sds
    values = []
    for bound, tail in (lower, low - 1.25 * width), (upper, high + 1.25 * width):
        if np.isinf(bound).all():
            values.append(tail)
        else:
            beside = (bound - TOLERANCE * width, bound + TOLERANCE * width)
            values += [np.where(np.isinf(bound), tail, each) for each in beside]
    return np.stack(values)


def rounding(problem: HeldClaim, points: Points, rivals: Iterable[Claim] = ()) -> float:
    """How far rounding alone moves log p − log q at the points.

    It is measured by moving the points and the claim's parameters in their last places. `rivals`
    are the claims made of data so moved, which show cancellation inside the user's own function.
    """
    log_p = problem.log_p(points.values)
    is_finite = np.isfinite(log_p)
    stretch = 1 + 4 * EPS * problem.rng.uniform(-1, 1, len(log_p))
    moved = {n: (x.T * stretch).T if x.dtype.kind == "f" else x for n, x in points.values.items()}
    changes = problem.log_p(moved) - log_p
    found = [
        EPS * np.abs(log_p[is_finite]).max(initial=0),
        np.abs(changes[np.isfinite(changes)]).max(initial=0),
    ]
    if len(points.members) == 1:
        found += [_claim_rounding(points.members[0], points.values, problem, is_chain=False)]
    else:
        for i, members in enumerate(points.members):
            row = as_rows(row_of(points.values, i))
            found += [_claim_rounding(members, row, problem, is_chain=True)]
    for rival in rivals:
        log_q = rival.points(problem.rng, len(log_p), points.values).log_q
        changes = log_q - points.log_q
        # Rounding alone may decide whether a variance comes out positive.
        has_turned = np.any(np.isfinite(log_q) != np.isfinite(points.log_q))
        found += [np.inf if has_turned else np.abs(changes[np.isfinite(changes)]).max(initial=0)]
    return float(max(found))


def _claim_rounding(
    members: dict[str, Member], values: Sites, problem: HeldClaim, is_chain: bool
) -> float:
    # A chain multiplies its float32 arrays by float64 draws, which hides what they were.
    is_single = is_chain and any(
        was_single(value) for member in members.values() for value in member.parameters.values()
    )
    changes = [
        member.rounding(values[name], problem.rng, is_single) for name, member in members.items()
    ]
    return float(np.nan_to_num(np.abs(changes), nan=np.inf, posinf=np.inf).max())
