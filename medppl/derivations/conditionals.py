"""`validate_conditionals`: each step of a Gibbs sampler against its model.

A full conditional q(z_j | rest) is right if log p(z) − log q(z_j | rest) is constant in z_j, at
every value of the rest (Grosse and Duvenaud, "Testing MCMC code", 2014).
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from medppl import checks
from medppl.derivations.claims import copied
from medppl.derivations.density import Verdict, as_rows, row_of
from medppl.derivations.joint import Joint, in_full_precision
from medppl.derivations.judging import Case
from medppl.inference.containers import Sites
from medppl.inference.report import Report, table_of, worst_rows
from medppl.inference.user_models import UserModel

SWEEPS = 5  # from one draw from the prior, before the next
MOVES = 8  # draws of a conditional, among which one of positive density is sought

type Block = str | tuple[str, ...]
type Conditional = Callable[[dict[str, Any]], Any]


@in_full_precision
def validate_conditionals(
    model: Callable[..., Any],
    arguments: Mapping[str, Any],
    conditionals: Mapping[Any, Conditional],
    states: int = 50,
    *,
    seed: int | None = 0,
) -> Report:
    """Check the full conditionals of a Gibbs sampler for `model(**arguments)`.

    Each gets the density test at many states: draws from the prior, and the sampler's own sweeps
    from those. The report names each wrong one, and corrects it at `report.state`. See
    docs/derivations.md.

    Parameters
    ----------
    conditionals : for each of some latent sites, a function from a dict of the other sites, latent
        and observed, to a SciPy or NumPyro distribution. For a block, the key is a tuple of sites,
        and the function gives a joint claim as for `validate_model`.
    states : how many to check each conditional at.
    """
    checks.count("states", states)
    given = conditionals.values() if isinstance(conditionals, Mapping) else []
    if not given or not all(map(callable, given)):
        raise ValueError("conditionals must be a dict of site names and functions of the state.")
    joint = Joint.of(UserModel(model, arguments))
    for name in (name for block in conditionals for name in _names(block)):
        checks.choice("Each conditional's site", name, joint.latents)
    rng = np.random.default_rng(seed)
    sampler = _Sampler(joint, conditionals, rng)

    verdicts: dict[Block, list[Verdict]] = {block: [] for block in conditionals}
    failures: dict[Block, Verdict] = {}
    state = sampler.start()
    if state is None:
        raise ValueError(
            "No state of positive density was found, from the prior or by these conditionals. Look "
            "for NaN in the data, and for a conditional whose support is not the model's."
        )
    for sweep in range(states):
        if sweep and sweep % SWEEPS == 0:
            state = sampler.start() or state
        for block in conditionals:
            if block not in failures:
                case = replace(sampler.case(block, state), is_quick=sweep > 0)
                verdict = case.density_verdict(state)
                verdicts[block].append(verdict)
                if verdict.failed:
                    failures[block] = replace(verdict, state=state | verdict.state)
                else:
                    state = sampler.moved(case, state)
        if len(failures) == len(conditionals):
            break
    return _report(joint, verdicts, _at_one_state(sampler, failures), states)


def _at_one_state(sampler: _Sampler, failures: dict[Block, Verdict]) -> dict[Block, Verdict]:
    """The failures, corrected at one state if there is one among theirs at which all fail."""
    for state in [each.state for each in failures.values()] if len(failures) > 1 else []:
        again = {block: sampler.case(block, state).density_verdict(state) for block in failures}
        if all(each.failed for each in again.values()):
            return {block: replace(each, state=state | each.state) for block, each in again.items()}
    # Otherwise a later one keeps its hints, but has no correction to go with the first's state.
    first = next(iter(failures), None)
    return {b: each if b == first else replace(each, corrected={}) for b, each in failures.items()}


def _names(block: Block) -> tuple[str, ...]:
    return block if isinstance(block, tuple) else (block,)


class _Sampler:
    """The user's Gibbs sampler. A state has every latent and observed site."""

    def __init__(
        self, joint: Joint, conditionals: Mapping[Block, Conditional], rng: np.random.Generator
    ) -> None:
        self.joint = joint
        self.conditionals = conditionals
        self.rng = rng

    def case(self, block: Block, state: Sites) -> Case:
        """What a block's function claims at a state."""
        others = copied({name: x for name, x in state.items() if name not in _names(block)})
        try:
            stated = self.conditionals[block](others)
        except Exception as error:
            error.add_note(f"The conditional of {block!r} was given {others}.")
            raise
        stated = stated if isinstance(block, tuple) else {block: stated}
        case = Case.of(self.joint, stated, self.joint.user.arguments, self.rng)
        if set(case.names) != set(_names(block)):
            raise ValueError(f"The conditional of {block!r} is a claim of {case.names} instead.")
        return case

    def moved(self, case: Case, state: Sites) -> Sites:
        """The state after one step: to a draw of positive density, if there is one."""
        for _ in range(MOVES):
            drawn = row_of(case.claim.points(self.rng, 1).values, 0)
            moved = state | {name: drawn[name] for name in case.names}
            if self._is_possible(moved):
                return moved
        return state if self._is_possible(state) else moved

    def start(self) -> Sites | None:
        """A draw from the prior, brought to a positive density by the sampler or by a search."""
        drawn = self.joint.simulate(self.rng)
        state = drawn
        for block in [*self.conditionals] * 2:
            if self._is_possible(state):
                return state
            state = self.moved(self.case(block, state), state)
        repaired = self.joint.repaired(drawn, self.rng)
        return drawn | repaired if repaired else None

    def _is_possible(self, state: Sites) -> bool:
        return bool(np.isfinite(self.joint.log_density(as_rows(state))[0]))


def _report(
    joint: Joint, verdicts: dict[Block, list[Verdict]], failures: dict[Block, Verdict], states: int
) -> Report:
    rows = []
    hints = []
    notes = []
    for block, each in verdicts.items():
        label = ", ".join(_names(block))
        shown = [verdict for verdict in each if verdict.passed]
        if block in failures:
            shown = [failures[block]]
            hints += [f"The conditional of {label} is wrong.", *failures[block].hints]
        elif 2 * len(shown) < len(each):
            shown = [next(verdict for verdict in each if not verdict.passed)]
            hints += [f"For {label}: {hint}" for hint in shown[0].hints]
        elif len(shown) < len(each):
            notes.append(f"Rounding left {len(each) - len(shown)} states undecided for {label}.")
        own = worst_rows([row for verdict in shown for row in verdict.rows])
        rows += [row._replace(check=f"{label} {row.check}", where=label) for row in own]

    checked = [name for block in verdicts for name in _names(block)]
    covered = f"the full conditionals of {', '.join(checked)}, at up to {states:,} states each."
    unchecked = [name for name in joint.latents if name not in checked]
    if unchecked:
        notes.append(f"Nothing is claimed of {', '.join(unchecked)}.")
    first = next(iter(failures.values()), None)
    return Report(
        table_of({None: rows}),
        " ".join([covered, *notes]),
        tuple(hints),
        corrected={name: x for each in failures.values() for name, x in each.corrected.items()},
        state=copied(first.state) if first else {},
    )
