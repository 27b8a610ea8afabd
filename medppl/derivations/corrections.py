"""Which parameters of a failed claim are wrong, and what they should have been."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from medppl.derivations import fitting
from medppl.derivations.claims import Chain, Mend, Mends, Points
from medppl.derivations.density import (
    SITE_POINTS,
    HeldClaim,
    Verdict,
    as_rows,
    row_of,
    site_error,
)
from medppl.derivations.families import Parameters
from medppl.derivations.members import Member
from medppl.inference.containers import Sites
from medppl.inference.exact import TOLERANCE

BASES = 3  # values of the earlier sites at which a conditional is examined
CHAIN_POINTS = 8
FITS = 4
MOST_SHOWN = 4  # entries of an array that a hint prints whole
NO_STATE = (
    "The claim puts its mass where the model has none. If its support is right, look for NaN in "
    "the data, and for observations outside their distribution's support."
)


def diagnosed(problem: HeldClaim, points: Points, verdict: Verdict) -> Verdict:
    """The failed verdict with its hints and corrections.

    A chain is taken a site at a time from the last, with the earlier ones held. Each wrong site is
    put right before the one before it is judged, or that one would be blamed for it.
    """
    if not points.members:
        return replace(verdict, hints=["A guide with scan or cond is not corrected site by site."])
    bases = _bases(problem, points)
    if not bases:
        return replace(verdict, hints=[NO_STATE])
    is_chain = isinstance(problem.claim, Chain)
    names = list(points.values)
    hints: dict[str, list[str]] = {}
    corrected = {}
    state: Sites = {}
    mends: dict[str, Mend] = {}
    for position, name in reversed(list(enumerate(names))):
        earlier = names[:position] if is_chain else []
        count = CHAIN_POINTS if is_chain and name != names[-1] else SITE_POINTS
        site = _Site(problem, name, dict(mends), count)
        examined = bases if earlier else bases[:1]
        failing = [base for base in examined if site.error(base) > TOLERANCE]
        if not failing:
            continue
        base = failing[0]
        member = base.member(name, 0)
        values = row_of(base.values, 0)
        true = site.true_member(member, values)
        is_mended = true is not None
        if true is None:
            hints[name] = [no_fit(name, member)]
        else:
            mended = only_wrong(member, true, partial(site.error, base))
            changes = {n: x for n, x in mended.parameters.items() if x is not member.parameters[n]}
            if not earlier or site.is_mended_by(changes, bases):
                corrected[name], hints[name] = described(name, member, mended)
                mends[name] = partial(_with, changes)
            else:
                given = {each: values[each] for each in earlier}
                corrected[name], hints[name] = described(name, member, mended, given)
                mends[name] = partial(site.refitted, values)
                # Fitting one conditional anew at each point is affordable. Nesting two is not.
                is_mended = not state
                state = given | state
                bases = [base, *(each for each in bases if each is not base)]  # to share the state
        if earlier and not is_mended:
            hints[name].append(f"Mend {name} first: it hides any error in {', '.join(earlier)}.")
            break
    wrong = [name for name in names if name in hints]
    lines = [line for name in wrong for line in hints[name]]
    rows = [row if row.passed else row._replace(where=", ".join(wrong)) for row in verdict.rows]
    lines = lines or ["The claim is right where it has its mass, but misses some of the posterior."]
    return Verdict(rows, lines, {n: corrected[n] for n in names if corrected.get(n)}, state)


def _bases(problem: HeldClaim, points: Points) -> list[Points]:
    """A few single points of positive density, at which to hold the other sites."""
    finite = np.flatnonzero(np.isfinite(problem.log_p(points.values)))
    states = [row_of(points.values, row) for row in finite[:BASES].tolist()]
    if not states:
        start = row_of(points.values, 0)
        # A state that holds other sites is itself of positive density.
        state = problem.held if set(start) <= set(problem.held) else None
        state = state or problem.joint.repaired(problem.held | start, problem.rng)
        states = [{name: state.get(name, x) for name, x in start.items()}] if state else []
    return [problem.claim.points(problem.rng, 1, as_rows(state)) for state in states]


@dataclass(frozen=True)
class _Site:
    """One site of a claim, tested at `count` points, with the `mends` of those after it."""

    problem: HeldClaim
    name: str
    mends: Mends
    count: int

    def error(self, base: Points, member: Member | None = None) -> float:
        """The error of the claim, or of another member, with the other sites at `base`."""
        target = self.problem.target(self.name, row_of(base.values, 0), self.mends)
        member = member or base.member(self.name, 0)
        return site_error(member, target, self.problem.rng, self.count)

    def is_mended_by(self, changes: Parameters, bases: list[Points]) -> bool:
        """Whether the same values put it right wherever the earlier sites are."""
        errors = (self.error(each, each.member(self.name, 0).changed(changes)) for each in bases)
        return len(bases) > 1 and all(error <= TOLERANCE for error in errors)

    def true_member(self, member: Member, state: Sites) -> Member | None:
        """The member of the claim's family that passes the test at this state, if there is one."""
        if not fitting.can_fit(member):
            return None
        rng = self.problem.rng
        target = self.problem.target(self.name, state, self.mends)
        each = fitting.entrywise(target, state[self.name], member)
        bounded = fitting.with_true_bounds(member, each, state[self.name], rng)
        has_moved = bounded is not member and not member.invalid
        if has_moved and site_error(bounded, target, rng, 2 * CHAIN_POINTS) <= TOLERANCE:
            return bounded
        true: Member | None = bounded
        # The first fit is where the claim has its mass, which may be far from the posterior's.
        for attempt in range(FITS):
            true = true and fitting.fitted(true, each, rng)
            if true and attempt and site_error(true, target, rng, 2 * CHAIN_POINTS) <= TOLERANCE:
                return true
        return None

    def refitted(self, base: Sites, member: Member, earlier: Sites) -> Member:
        """The true conditional at other values of the earlier sites."""
        drawn = member.test_points(self.problem.rng, 1)
        state = base | earlier
        if np.isfinite(self.problem.target(self.name, state, self.mends)(drawn)).all():
            state[self.name] = drawn[0]
        true = self.true_member(member, state)
        if true is None:
            raise ValueError(f"No conditional of {self.name} fits at these values.")
        return true


def _with(changes: Parameters, member: Member, earlier: Sites) -> Member:
    return member.changed(changes)


def only_wrong(
    claimed: Member, true: Member, error: Callable[[Member], float], limit: float = TOLERANCE
) -> Member:
    """`claimed`, with the true value of each parameter that would fail the test on its own."""
    errors = {
        name: error(true.changed({name: value}))
        for name, value in claimed.parameters.items()
        if not np.all(value == true.parameters[name])
    }
    wrong = [name for name, size in errors.items() if not size <= limit]
    if errors and not wrong:
        wrong = [max(errors, key=errors.__getitem__)]
    return claimed.changed(
        {n: shaped_like(true.parameters[n], claimed.parameters[n]) for n in wrong}
    )


def shaped_like(true: np.ndarray, claimed: np.ndarray) -> np.ndarray:
    """The true value, shared along the axes where the claim shared it, if it is the same there."""
    if true.ndim < claimed.ndim:
        return true
    padded = (1,) * (true.ndim - claimed.ndim) + claimed.shape
    shared = true[tuple(slice(0, 1 if size == 1 else None) for size in padded)]
    is_shared = shared.size == claimed.size and np.allclose(shared, true, rtol=1e-6, atol=0)
    return shared.reshape(claimed.shape) if is_shared else true


def no_fit(name: str, member: Member) -> str:
    """The hint for a site that no values of its parameters put right."""
    family = member.family.name
    if fitting.can_fit(member):
        return f"In {name}, no member of the {family} family fits."
    return f"The claim for {name} is wrong. Its {family} has too many parameters to fit, or none."


def described(
    name: str, claimed: Member, mended: Member, given: Sites | None = None
) -> tuple[dict[str, Any], list[str]]:
    """The true value of each parameter that was mended, as the claim states it, and their hints."""
    before = claimed.family.stated(claimed.parameters)
    after = claimed.family.stated(mended.parameters)
    wrong = [each for each in after if not np.allclose(before[each], after[each], 1e-12, 0)]
    place = f"In {name}"
    if given:
        place += " given " + " and ".join(f"{each} = {_shown(x)}" for each, x in given.items())
    corrected = {
        each: after[each] if np.ndim(after[each]) else float(after[each]) for each in wrong
    }
    return corrected, [f"{place}, {_contrast(each, before[each], after[each])}" for each in wrong]


def _contrast(name: str, claimed: np.ndarray, true: np.ndarray) -> str:
    """Such as "rate should be 8, and is 4." A large array is shown by its worst entry."""
    if np.size(true) <= MOST_SHOWN:
        digits = next((n for n in range(5, 12) if _shown(true, n) != _shown(claimed, n)), 12)
        sentence = f"{name} should be {_shown(true, digits)}, and is {_shown(claimed, digits)}."
    claimed, true = np.broadcast_arrays(claimed, true)
    is_wrong = ~np.isclose(
        claimed, true, rtol=1e-6, atol=1e-9 * np.abs(true[np.isfinite(true)]).max(initial=0)
    )
    if true.size > MOST_SHOWN:
        errors = np.where(is_wrong, np.nan_to_num(np.abs(claimed - true), nan=np.inf), 0)
        worst = np.unravel_index(np.argmax(errors), true.shape)
        sentence = _contrast(f"{name}{list(map(int, worst))}", claimed[worst], true[worst])
        sentence += f" In all, {is_wrong.sum():,} of {true.size:,} entries differ."
    ratios = (claimed / true)[is_wrong]
    is_multiple = len(ratios) > 1 and np.isfinite(ratios).all() and ratios[0] != 0
    if is_multiple and np.ptp(ratios) < 1e-5 * abs(ratios[0]):
        sentence += f" Each wrong entry is {ratios[0]:.5g} times its true value."
    return sentence


def _shown(value: Any, digits: int = 5) -> str:
    if np.size(value) > 2 * MOST_SHOWN:
        return "report.state's"
    if np.ndim(value):
        return f"[{', '.join(_shown(each, digits) for each in value)}]"
    return f"{value:.{digits}g}"
