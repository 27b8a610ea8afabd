"""`validate`: does the closed form agree with NUTS on the model, and meet its constraints?"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy.special import stdtrit

from medppl import checks
from medppl.algebra.gaussian import Gaussian
from medppl.inference.comparisons import Comparison, compare_ep, compare_med, n_batches
from medppl.inference.draws import MOST_MARGINS, Draws, nuts_draws
from medppl.inference.nuts import Run
from medppl.inference.report import Report
from medppl.inference.sampling import check_size
from medppl.inference.subject import Subject, pooled_statistics
from medppl.med.posterior import MEDPosterior, precision_root

LEVEL = 0.001  # the nominal chance that a right update fails, over all comparisons together
MAX_RHAT = 1.01
MED_DRAWS, MED_LEAST_ESS, MED_TOLERANCE = 4000, 2000, 1e-4
EP_DRAWS, EP_LEAST_ESS, EP_TOLERANCE = 1000, 400, 0.15
COLUMNS = ["check", "kind", "value", "limit", "unit", "passed", "where"]


def validate(
    posterior: Any,
    *,
    mean: Any = None,
    precision: Any = None,
    alpha: Any = None,
    intercept: float | None = None,
    tolerance: float | None = None,
    draws: int | None = None,
    warmup: int = 200,
    chains: int = 4,
    seed: int | None = 0,
    progress: bool = True,
) -> Report:
    """Check the last update against NUTS on its NumPyro model. See docs/validation.md.

    For MED, moments must agree within Monte Carlo error, at a false-alarm level of 0.1% in all.
    They would agree for any α, so the optimality conditions are checked too, exactly. EP is an
    approximation, so its gaps to NUTS must be within `tolerance` plus Monte Carlo error.

    Parameters
    ----------
    posterior : the result of `update`, or a fitted classifier.
    mean, precision, alpha, intercept : your own μ, G, α and b̂ for an MED update, to be checked in
        place of the posterior's. A claimed α also enters the sampled density.
    tolerance : for MED's exact checks, 1e-4 by default; for EP, 0.15 sd in means and 15% in sds.
    draws, warmup, chains : per chain, as for `sample`; 4,000 draws for MED and 1,000 for EP.
    """
    subject = Subject.of(posterior)
    is_med = subject.is_med
    draws = (MED_DRAWS if is_med else EP_DRAWS) if draws is None else draws
    run = Run(checks.count("draws", draws, least=4), warmup, chains, progress)
    if tolerance is None:
        tolerance = MED_TOLERANCE if is_med else EP_TOLERANCE
    checks.number("tolerance", tolerance, least=0)
    check_size(subject, run, min(len(subject.posteriors[0].y), MOST_MARGINS))
    claims = subject.posteriors
    if any(value is not None for value in (mean, precision, alpha, intercept)):
        if len(claims) > 1 or not is_med:
            raise ValueError("Claims need one MED posterior, such as clf.posterior_[k].")
        claims = (_claimed(claims[0], mean, precision, alpha, intercept),)

    rng = np.random.default_rng(seed)
    # The claimed Gaussian stays out of the sampler, even as a preconditioner.
    targets = (
        replace(c, gaussian=p.gaussian) for c, p in zip(claims, subject.posteriors, strict=True)
    )
    found = [nuts_draws(target, run, rng) for target in targets]
    compare: Any = compare_med if is_med else compare_ep
    names = subject.coordinate_names
    comparisons = [compare(c, d, names, rng) for c, d in zip(claims, found, strict=True)]
    n_compared = sum(len(each.labels) for family in comparisons for each in family)
    critical = -stdtrit(n_batches(chains, draws) - 1, LEVEL / (2 * n_compared))

    tables = []
    for claim, drawn, family in zip(claims, found, comparisons, strict=True):
        if is_med:
            rows = [_in_standard_errors(each, critical) for each in family]
            for name, value in claim.residuals().items():
                rows.append((name, "exact", value, tolerance, "", value <= tolerance, ""))
        else:
            rows = [_within_tolerance(each, critical, tolerance) for each in family]
        rows += _chain_checks(drawn, MED_LEAST_ESS if is_med else EP_LEAST_ESS)
        tables.append(pd.DataFrame(rows, columns=COLUMNS).set_index("check"))
    table = tables[0]
    if subject.classifier and len(tables) > 1:
        table = pd.concat(tables, keys=subject.classifier.classes_, names=["class"])

    # Classes may have had different rows' margins sampled, and then share no axis for them.
    margin_rows = found[0].margin_rows
    aligned = len(margin_rows) and all(np.array_equal(d.margin_rows, margin_rows) for d in found)
    kept = [{n: x for n, x in d.sites.items() if aligned or n != "gamma"} for d in found]
    stats = pooled_statistics([each.stats for each in found])
    groups = {"posterior": subject.joined(kept), "sample_stats": stats}
    idata, theta = subject.to_arviz(groups, labelled=margin_rows), [d.sites["theta"] for d in found]
    return Report(table, idata, replace(subject, posteriors=claims), tuple(theta))


def _claimed(
    posterior: MEDPosterior, mean: Any, precision: Any, alpha: Any, intercept: Any
) -> MEDPosterior:
    p = len(posterior.mean)
    gaussian = Gaussian(
        posterior.mean if mean is None else checks.array("mean", mean, (p,)),
        posterior.gaussian.root if precision is None else precision_root(precision, p),
    )
    alpha = (
        posterior.alpha if alpha is None else checks.array("alpha", alpha, posterior.alpha.shape)
    )
    if np.any(alpha >= posterior.C):
        raise ValueError(f"alpha must stay below C = {posterior.C:g}, or γ's density is improper.")
    b = posterior.intercept if intercept is None else checks.array("intercept", intercept, ())
    return replace(posterior, gaussian=gaussian, alpha=alpha, intercept=float(b))


def _in_standard_errors(found: Comparison, critical: float) -> tuple[Any, ...]:
    z = np.abs(found.gaps) / found.errors
    worst = np.argmax(z)
    return (
        found.check,
        "mcmc",
        z[worst],
        critical,
        "MCSE",
        z[worst] <= critical,
        found.labels[worst],
    )


def _within_tolerance(found: Comparison, critical: float, tolerance: float) -> tuple[Any, ...]:
    gaps, limits = np.abs(found.gaps), tolerance + critical * found.errors
    worst = np.argmax(gaps / limits)
    passed = gaps[worst] <= limits[worst]
    return (
        f"gap in {found.check}",
        "mcmc",
        gaps[worst],
        limits[worst],
        "sd",
        passed,
        found.labels[worst],
    )


def _chain_checks(draws: Draws, least_ess: int) -> list[tuple[Any, ...]]:
    with np.errstate(all="ignore"):  # a chain that never moved gives NaN, which does not pass
        rhat = np.max(split_gelman_rubin(draws.coordinates))
        chains, length, _ = draws.coordinates.shape
        sizes = effective_sample_size(draws.coordinates)
    # NUTS can be so antithetic that the estimate overshoots and turns negative.
    ess = np.min(np.where(sizes < 0, chains * length, sizes))
    divergences = draws.stats["diverging"].sum()
    return [
        ("R-hat", "chains", rhat, MAX_RHAT, "", rhat <= MAX_RHAT, ""),
        ("ESS", "chains", ess, least_ess, "draws, at least", ess >= least_ess, ""),
        ("divergences", "chains", divergences, 0, "", divergences == 0, ""),
    ]
