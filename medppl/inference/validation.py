"""`validate`: does the closed form agree with NUTS on the model, and meet its constraints?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from medppl import checks
from medppl.algebra.gaussian import Gaussian
from medppl.inference import comparisons, exact, med_checks, med_draws
from medppl.inference.nuts import Draws, Run
from medppl.inference.report import Check, Marginals, Report, table_of
from medppl.inference.subject import Subject
from medppl.med.posterior import MEDPosterior, precision_root

MED_DRAWS, MED_LEAST_ESS = 4000, 2000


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
    run = Run(
        checks.count("draws", MED_DRAWS if draws is None else draws, least=4),
        warmup,
        chains,
        progress,
    )
    tolerance = exact.TOLERANCE if tolerance is None else tolerance
    rng = np.random.default_rng(seed)
    given = mean, precision, alpha, intercept
    if isinstance(posterior, Sequence):
        return _stream(posterior, run, tolerance, rng)
    subject = Subject.of(posterior)
    own = subject.posteriors[0]
    found = _update(_claimed(own, *given), own, run, tolerance, comparisons.LEVEL, rng)
    idata = subject.to_arviz(
        {"posterior": found.draws.sites, "sample_stats": found.draws.stats},
        labelled=found.draws.margin_rows,
    )
    return Report(
        table_of({None: found.rows}), "x", tuple(found.hints), idata, {None: found.marginals}
    )


class Findings(NamedTuple):
    rows: list[Check]
    hints: list[str]
    draws: Draws
    marginals: Marginals


def _update(claim, own, run, tolerance, level, rng):
    names = [f"theta[{j}]" for j in range(len(claim.mean))]
    rows, hints = med_checks.exact_checks(claim, names, tolerance, rng)
    draws = med_draws.nuts_draws(replace(claim, gaussian=own.gaussian), run, rng)
    rows += comparisons.judged(med_checks.moment_gaps(claim, draws, names, rng), level)
    rows += comparisons.chain_checks(draws.coordinates, draws.stats["diverging"], MED_LEAST_ESS)
    return Findings(rows, hints, draws, None)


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
    if np.any(np.abs(alpha) >= posterior.margin_prior.limit):
        raise ValueError(f"alpha must stay below C = {posterior.C:g}, or γ's density is improper.")
    b = posterior.intercept if intercept is None else checks.array("intercept", intercept, ())
    return replace(posterior, gaussian=gaussian, alpha=alpha, intercept=float(b))
