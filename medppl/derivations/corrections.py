"""Which parameters of a failed claim are wrong, and what they should have been."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from medppl.derivations import fitting
from medppl.derivations.claims import Chain, Mends, Points
from medppl.derivations.density import (
    SITE_POINTS,
    Problem,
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
MOST_SHOWN = 4  # entries of an array that a hint prints whole
NO_STATE = (
    "The claim puts its mass where the model has none. If its support is right, look for NaN in "
    "the data, and for observations outside their distribution's support."
)


def diagnosed(problem: Problem, points: Points, verdict: Verdict) -> Verdict:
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
    mends: dict[str, Callable[[Member, Sites], Member]] = {}
    for position, name in reversed(list(enumerate(names))):
        earlier = names[:position] if is_chain else []
        count = CHAIN_POINTS if is_chain and name != names[-1] else SITE_POINTS
        cases = [(row_of(each.values, 0), each.member(name, 0)) for each in bases]
        cases = cases if earlier else cases[:1]
        errors = [
            site_error(q, problem.target(name, at, mends), problem.rng, count) for at, q in cases
        ]
        if max(errors) <= TOLERANCE:
            continue
        base, member = cases.pop(int(np.argmax(errors)))
        true = _true_member(problem, name, member, base, mends)
        if true is None:
            hints[name] = [no_fit(name, member)]
            is_mended = False
        else:
            target = problem.target(name, base, mends)
            mended = only_wrong(
                member, true, partial(site_error, target=target, rng=problem.rng, count=count)
            )
            changes = {n: x for n, x in mended.parameters.items() if x is not member.parameters[n]}
            is_constant = all(
                site_error(q.changed(changes), problem.target(name, at, mends), problem.rng, count)
                <= TOLERANCE
                for at, q in cases
            )
            given = {} if is_constant else {each: base[each] for each in earlier}
            corrected[name], hints[name] = described(name, member, mended, given)
            # Fitting one conditional anew at each point is affordable. Nesting two is not.
            is_mended = is_constant or not state
            state |= given
            refit = partial(_refitted, problem, name, base, dict(mends))
            mends[name] = partial(_with, changes) if is_constant else refit
        if earlier and not is_mended:
            hints[name].append(f"Mend that first: it hides any error in {', '.join(earlier)}.")
            break
    wrong = [name for name in names if name in hints]
    lines = [line for name in wrong for line in hints[name]]
    rows = [row if row.passed else row._replace(where=", ".join(wrong)) for row in verdict.rows]
    lines = lines or ["The claim is right where it has its mass, but misses some of the posterior."]
    return Verdict(rows, lines, {n: corrected[n] for n in names if corrected.get(n)}, state)


def _bases(problem: Problem, points: Points) -> list[Points]:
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


def _true_member(
    problem: Problem, name: str, member: Member, base: Sites, mends: Mends
) -> Member | None:
    """The member of the claim's family that passes the test for this site, if there is one."""
    if not fitting.can_fit(member):
        return None
    rng = problem.rng
    target = problem.target(name, base, mends)
    each = fitting.entrywise(target, base[name], member)
    true: Member | None = fitting.with_true_bounds(member, each, base[name], rng)
    # The first fit is where the claim has its mass, which may be far from the posterior's.
    for attempt in range(4):
        true = true and fitting.fitted(true, each, rng)
        if true and attempt and site_error(true, target, rng, 2 * CHAIN_POINTS) <= TOLERANCE:
            return true
    return None


def _with(changes: Parameters, member: Member, earlier: Sites) -> Member:
    return member.changed(changes)


def _refitted(
    problem: Problem, name: str, base: Sites, mends: Mends, member: Member, earlier: Sites
) -> Member:
    """The true conditional at other values of the earlier sites."""
    state = base | earlier
    state[name] = member.test_points(problem.rng, 1)[0]
    if not np.isfinite(problem.target(name, state, mends)(state[name][None])).all():
        state[name] = base[name]
    true = _true_member(problem, name, member, state, mends)
    if true is None:
        raise ValueError(f"No conditional of {name} fits at these values.")
    return true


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
