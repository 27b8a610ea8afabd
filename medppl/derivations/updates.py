"""`validate_update`: a function from data to a claim, on many data sets."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from medppl import checks
from medppl.derivations.claims import Claim, copied
from medppl.derivations.density import EPS, as_rows
from medppl.derivations.joint import Joint, in_full_precision
from medppl.derivations.judging import KINDS, Case
from medppl.derivations.validation import untested_verdict
from medppl.inference.containers import Sites
from medppl.inference.report import Check, Report, table_of, worst_rows
from medppl.inference.user_models import UserModel

ATTEMPTS = 1000  # at simulating one data set
RIVALS = 8  # data sets moved by rounding, when one fails
LARGEST = 2.0**53  # past this, neighbouring whole numbers are the same float


@in_full_precision
def validate_update(
    model: Callable[..., Any],
    arguments: Mapping[str, Any],
    update: Callable[[dict[str, Any]], Any],
    datasets: int = 100,
    *,
    kind: str = "exact",
    seed: int | None = 0,
) -> Report:
    """Check `update` on data sets simulated from `model(**arguments)`. See docs/derivations.md.

    Each gets the exact checks of `validate_model`. The report is of the first that fails, with its
    data in `report.observed`, or else has each check at its worst. A data set that rounding leaves
    undecided is replaced by another.

    Parameters
    ----------
    arguments : the model's. Observations among them give only the shapes of those simulated.
    update : takes a dict of each observed site's values, and gives a claim as for `validate_model`.
    datasets : how many to check.
    kind : "exact", "mean-field" or "laplace", as for `validate_model`.
    """
    checks.choice("kind", kind, KINDS)
    checks.count("datasets", datasets)
    if not callable(update):
        raise ValueError("update must be a function, from a dict of observed sites to a claim.")
    rng = np.random.default_rng(seed)
    joint = _with_observables(Joint.of(UserModel(model, arguments)))
    simulated = f"simulated for {', '.join(joint.observables)}"
    rows: list[Check] = []
    passed = 0
    undecided = 0
    while passed < datasets:
        state, observed = _simulated(joint, rng)
        case = _case(joint.given(observed), update, arguments, rng)
        case = replace(case, is_quick=passed > 0, witness=state)
        judgement = case.judged(kind)
        verdict = untested_verdict(case, judgement)
        if verdict.passed:
            rows += verdict.rows
            passed += 1
            continue
        undecided += 1
        if verdict.failed or judgement.tested != case.names or undecided > max(10, passed):
            return Report(
                table_of({None: verdict.rows}),
                f"data set {passed + undecided:,}, {simulated}, after {passed:,} had passed."
                + (f" {judgement.covered}." if judgement.tested else ""),
                tuple(verdict.hints),
                corrected=verdict.corrected,
                state=verdict.state,
                observed=copied(observed),
            )
    covered = f"{judgement.covered}, on {datasets:,} data sets {simulated}."
    if undecided:
        covered += f" Rounding left {undecided:,} more undecided."
    return Report(table_of({None: worst_rows(rows)}), covered, ())


def _with_observables(joint: Joint) -> Joint:
    """The model with its data, which an argument such as `y=None` makes look latent.

    Such a site is the one named after the argument or, failing that, the last.
    """
    user = joint.user
    defaults = {
        name: each.default for name, each in inspect.signature(user.model).parameters.items()
    }
    missing = [name for name, value in (defaults | dict(user.arguments)).items() if value is None]
    names = [name for name in joint.latents if name in missing]
    if missing and not names and not joint.observables:
        names = list(joint.latents)[-1:]
    joint = joint.observing(names)
    if not joint.observables or not joint.latents:
        raise ValueError(
            "The model has no observed site to simulate. Give it example data in arguments. A "
            "factor cannot be simulated: check such a model with validate_model."
        )
    return joint


def _simulated(joint: Joint, rng: np.random.Generator) -> tuple[Sites, Sites]:
    """A state and its data, drawn until floats can hold them."""
    for _ in range(ATTEMPTS):
        try:
            drawn = joint.simulate(rng, new_data=True)
        except OverflowError:
            continue
        state = {name: drawn[name] for name in joint.latents}
        observed = {
            name: drawn[name].astype(site.dtype) for name, site in joint.observables.items()
        }
        is_in_range = all(np.all(np.abs(x) < LARGEST) for x in drawn.values())
        if is_in_range and np.isfinite(joint.given(observed).log_density(as_rows(state))[0]):
            return state, observed
    raise ValueError(
        f"None of {ATTEMPTS:,} data sets simulated from the model had a finite density. Look for "
        "NaN in the arguments, and for a factor that rules the simulated values out."
    )


def _case(
    joint: Joint,
    update: Callable[[dict[str, Any]], Any],
    arguments: Mapping[str, Any],
    rng: np.random.Generator,
) -> Case:
    """The claim that `update` makes of the joint's data."""

    def case_of(observed: Sites) -> Case:
        current = dict(arguments) | {name: x for name, x in observed.items() if name in arguments}
        try:
            return Case.of(joint, update(copied(observed)), current, rng)
        except Exception as error:
            error.add_note(f"The update was given {copied(observed)}.")
            raise

    def rivals() -> Iterator[Claim]:
        for _ in range(RIVALS):
            moved = {
                name: x * (1 + 8 * EPS * rng.uniform(-1, 1, x.shape)) if x.dtype.kind == "f" else x
                for name, x in joint.data.items()
            }
            yield case_of(moved).claim

    return replace(case_of(joint.data), rivals=rivals)
