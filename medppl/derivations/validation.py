"""`validate_model`: one claim against its model, exactly and against NUTS."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from medppl import checks
from medppl.derivations.claims import Product
from medppl.derivations.density import Verdict
from medppl.derivations.joint import Joint, in_full_precision
from medppl.derivations.judging import KINDS, Case, Judgement
from medppl.derivations.sampled import Sampled, kl_divergence
from medppl.inference import comparisons
from medppl.inference.nuts import Run
from medppl.inference.report import Check, Report, table_of
from medppl.inference.user_models import NoStartError, UserModel


@in_full_precision
def validate_model(
    model: Callable[..., Any],
    arguments: Mapping[str, Any],
    claim: Mapping[str, Any] | Callable[..., Any],
    mcmc: bool = True,
    kind: str = "exact",
    *,
    tolerance: float | None = None,
    draws: int = 4000,
    warmup: int = 500,
    chains: int = 4,
    seed: int | None = 0,
    progress: bool = True,
    **nuts_options: Any,
) -> Report:
    """Check a claimed posterior of `model(**arguments)`. See docs/derivations.md.

    The exact density test judges a joint claim of every latent site, and those marginals that the
    model makes independent of all else. Where it fails, `report.corrected` has the true value of
    each wrong parameter. The report's `covered` says which reading the claim got.

    Parameters
    ----------
    claim : a dict with a SciPy or NumPyro distribution for each of some sites, read as its
        marginal. A joint claim is a guide, which takes the model's arguments or none; or a dict in
        which a later site has a function, from a dict of the earlier ones to a distribution.
    mcmc : whether to compare the claim with NUTS too, in mean, spread and tails.
    kind : "exact", or "mean-field" or "laplace" to check that such an approximation was derived
        rightly. `report.distance` then says how far it is from the posterior.
    tolerance : how far an approximation may be from the posterior: this many sds in its means, and
        this share in its sds, beyond Monte Carlo error. It replaces the density test.
    draws, warmup, chains, nuts_options : as for `sample_model`.
    """
    checks.choice("kind", kind, KINDS)
    if not isinstance(mcmc, bool | np.bool_):
        raise ValueError(f"mcmc must be True or False; got {mcmc!r}.")
    run = Run(checks.count("draws", draws, least=4), warmup, chains, progress)
    if tolerance is not None:
        checks.number("tolerance", tolerance, least=0)
        if not mcmc:
            raise ValueError("Only NUTS can judge a tolerance. Leave mcmc=True, or leave it out.")
    joint = Joint.of(UserModel(model, arguments))
    case = Case.of(joint, claim, arguments, np.random.default_rng(seed))
    is_loose = kind == "exact" and tolerance is not None
    judgement = Judgement(Verdict([]), [], "") if is_loose else case.judged(kind)

    untested = [name for name in case.names if name not in judgement.tested]
    sampled = None
    note = ""
    if mcmc and joint.has_discrete_sites and not untested and tolerance is None:
        note = "NUTS was not run, since it cannot move a discrete site."
    elif mcmc:
        try:
            sampled = Sampled.of(case, run, nuts_options)
        except NoStartError as error:
            if not judgement.tested or tolerance is not None:
                raise
            note = f"NUTS was not run. {error}"
    report = _report(case, judgement, sampled, kind, tolerance, note)
    return report if kind == "exact" else _with_distance(report, case, sampled)


def untested_verdict(case: Case, judgement: Judgement) -> Verdict:
    """The verdict, left undecided on any site that only sampling could check."""
    verdict = judgement.verdict
    untested = ", ".join(name for name in case.names if name not in judgement.tested)
    if not untested:
        return verdict
    row = Check("no exact test", "undecided", np.nan, np.nan, "", False, untested)
    hint = (
        f"No exact test applies to {untested}, since {_why_untested(case)}. Claim all latent sites "
        "jointly, name the kind of approximation, or use validate_model with mcmc=True."
    )
    return replace(verdict, rows=[*verdict.rows, row], hints=[*verdict.hints, hint])


def _why_untested(case: Case) -> str:
    if isinstance(case.claim, Product):
        return "the model ties them to other quantities"
    return "the claim is not of the latent sites, all and only"


def _report(
    case: Case,
    judgement: Judgement,
    sampled: Sampled | None,
    kind: str,
    tolerance: float | None,
    note: str,
) -> Report:
    verdict = judgement.verdict if sampled else untested_verdict(case, judgement)
    untested = [name for name in case.names if name not in judgement.tested]
    rows = list(verdict.rows)
    is_compared = sampled is not None and (kind == "exact" or tolerance is not None)
    if is_compared and sampled and not sampled.has_mixed and not untested and tolerance is None:
        is_compared = False  # poor chains add nothing to an exact test of every site
        note = "NUTS's chains were too poor to compare with, and are left out."
    if is_compared and sampled:
        rows += comparisons.judged(sampled.gaps, comparisons.LEVEL, tolerance) + sampled.chains

    covered = []
    if judgement.tested:
        covered.append(judgement.covered + (" and against NUTS." if is_compared else "."))
    if sampled and (untested or tolerance is not None):
        names = untested or case.names
        reading = f"as marginals, against NUTS alone, since {_why_untested(case)}"
        if tolerance is not None:
            reading = f"as an approximation within {tolerance:g}, against NUTS"
        covered.append(f"{', '.join(names)}, {reading}.")
        covered.append(f"That could have missed {sampled.could_miss(names, tolerance)}.")
    unclaimed = [name for name in case.joint.latents if name not in case.names]
    if unclaimed:
        covered.append(f"Nothing is claimed of {', '.join(unclaimed)}.")
    return Report(
        table_of({None: rows}),
        " ".join([*covered, note]).strip() or "nothing.",
        tuple(verdict.hints),
        sampled.idata if sampled else None,
        {None: sampled.marginals} if sampled else {},
        log_evidence=verdict.constant,
        corrected=verdict.corrected,
        state=verdict.state,
    )


def _with_distance(report: Report, case: Case, sampled: Sampled | None) -> Report:
    """The report, with how far the approximation is from the posterior."""
    distance = {"kl": kl_divergence(case)}
    words = f"Its KL divergence from the posterior is about {distance['kl']:.2g} nats, or more."
    if sampled and sampled.has_mixed:
        distance |= sampled.distance()
        words += (
            f" Against NUTS, its worst mean is out by {distance['mean']:.2g} sds, and its worst sd "
            f"by {distance['sd']:+.0%}."
        )
    elif sampled:
        words += " NUTS's chains were too poor to measure its moments by."
    return replace(report, covered=f"{report.covered} {words}", distance=distance)
