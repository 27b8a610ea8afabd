"""`validate`: is a posterior of ours, or a claim about one, what its NumPyro model says it is?"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from medppl import checks
from medppl.algebra.gaussian import Gaussian
from medppl.inference.comparisons import LEVEL
from medppl.inference.containers import InferenceData
from medppl.inference.med_checks import link_check
from medppl.inference.med_update import MOST_MARGINS, MEDUpdate
from medppl.inference.nuts import Draws, Run
from medppl.inference.report import Check, Report, table_of
from medppl.inference.target import SamplingTarget, pooled_statistics
from medppl.med.posterior import MEDPosterior
from medppl.med.stream import checked_stream
from medppl.med.update import precision_root
from medppl.tables.labels import as_list


def validate(
    posterior: Any,
    *,
    mean: Any = None,
    precision: Any = None,
    alpha: Any = None,
    intercept: float | None = None,
    mcmc: bool = True,
    tolerance: float | None = None,
    draws: int | None = None,
    warmup: int = 200,
    chains: int = 4,
    seed: int | None = 0,
    progress: bool = True,
) -> Report:
    """Check a posterior against its NumPyro model. See docs/validation.md.

    An MED update gets the exact density test and its optimality conditions, and its moments must
    agree with NUTS within Monte Carlo error, at a false-alarm level of 0.1% in all. `BayesianSVC`'s
    EP is an approximation, so its gaps to NUTS on the full hierarchical model must be within
    `tolerance` plus Monte Carlo error: in means, in sds and in the ends of 95% intervals.

    Parameters
    ----------
    posterior : the result of `update`; a list of such results, in order, to check each update and
        each link of a stream; a fitted classifier; or a Pipeline that ends in one.
    mean, precision, alpha, intercept : your own μ, G, α and b̂ for an MED update, to be checked in
        place of the posterior's. A claimed α also enters the model.
    mcmc : whether to run NUTS. Without it an MED update gets the exact checks alone. EP has none.
    tolerance : for MED's exact checks, 1e-3 by default; for EP, 0.15 sd.
    draws, warmup, chains : per chain, as for `sample`; 4,000 draws for MED and 1,000 for EP.
    """
    stream = checked_stream(posterior) if isinstance(posterior, list | tuple) else None
    target = SamplingTarget.of(stream[-1] if stream else posterior)
    first = target.parts[0]
    rng = np.random.default_rng(seed)
    draws = first.default_draws if draws is None else draws
    run = Run(checks.count("draws", draws, least=4), warmup, chains, progress) if mcmc else None
    tolerance = first.default_tolerance if tolerance is None else tolerance
    checks.number("tolerance", tolerance, least=0)
    if run:
        target.check_size(run, min(first.n_margins, MOST_MARGINS))
    elif not isinstance(first, MEDUpdate):
        raise ValueError(
            "BayesianSVC's posterior is an approximation, so it has no exact check and only NUTS "
            "can judge it. Leave mcmc=True."
        )
    if any(value is not None for value in (mean, precision, alpha, intercept)):
        if stream or len(target.parts) > 1 or not isinstance(first, MEDUpdate):
            raise ValueError("Claims need one MED posterior, such as clf.posterior_[k].")
        claim = _claimed(first.posterior, mean, precision, alpha, intercept)
        target = replace(target, parts=[replace(first, posterior=claim)])
    if stream:
        return _stream_report(stream, target, run, tolerance, rng)

    names = [f"theta[{name}]" for name in target.coordinate_names]
    parts: dict[Hashable, Any] = {None: target.parts[0]}
    by_class = len(target.parts) > 1
    if target.classifier and by_class:
        parts = dict(zip(as_list(target.classifier.classes_), target.parts, strict=True))
    found = {
        k: p.findings(names, run, tolerance, LEVEL / len(parts), rng) for k, p in parts.items()
    }
    return Report(
        table_of({k: each.rows for k, each in found.items()}, "class" if by_class else ""),
        first.covered if run else first.covered.replace("exactly and against NUTS", "exactly"),
        tuple(f"Class {k}: {h}" if by_class else h for k, f in found.items() for h in f.hints),
        _in_arviz(target, [each.draws for each in found.values() if each.draws], rng),
        {k: each.marginals for k, each in found.items() if each.marginals},
    )


def _stream_report(
    stream: Sequence[MEDPosterior],
    target: SamplingTarget,
    run: Run | None,
    tolerance: float,
    rng: np.random.Generator,
) -> Report:
    """Each update and link, by position. It keeps the draws of the first to fail, or the last."""
    updates = {i: MEDUpdate.of(each) for i, each in enumerate(stream) if each.batch}
    rows: dict[Hashable, list[Check]] = {}
    hints = []

    def names_of(posterior: MEDPosterior) -> list[str]:
        return [f"theta[{j}]" for j in range(len(posterior.mean))]

    level = LEVEL / len(updates)
    quiet = replace(run, progress=False) if run else None
    for i in tqdm(updates, "Updates", delay=3, leave=False, disable=not (run and run.progress)):
        found = updates[i].findings(names_of(stream[i]), quiet, tolerance, level, rng)
        if all(row.passed for each in rows.values() for row in each):
            shown = i
            kept = found
        links = [link_check(updates[i].before, stream[i - 1], tolerance)] if i else []
        rows[i] = links + found.rows
        hints += [f"Update {i} did not start from entry {i - 1}." for x in links if not x.passed]
        hints += [f"Update {i}: {hint}" for hint in found.hints]
    covered = (
        f"{len(updates)} updates, {'exactly and against NUTS' if run else 'exactly'}, and "
        f"{len(stream) - 1} links. The first one's prior is taken as given."
    )
    if kept.draws is None or kept.marginals is None:
        return Report(table_of(rows, "update"), covered, tuple(hints))
    covered += f" The draws and plots are of update {shown}."
    idata = _in_arviz(replace(target, parts=[updates[shown]]), [kept.draws], rng)
    return Report(table_of(rows, "update"), covered, tuple(hints), idata, {None: kept.marginals})


def _in_arviz(
    target: SamplingTarget, found: list[Draws], rng: np.random.Generator
) -> InferenceData | None:
    """NUTS's own draws. Classes that had different rows' margins sampled share no axis for γ."""
    if not found:
        return None
    each = [part.reported(d, (), rng) for part, d in zip(target.parts, found, strict=True)]
    rows = found[0].margin_rows
    if len(rows) and all(np.array_equal(draws.margin_rows, rows) for draws in found):
        each = [sites | {"gamma": d.sites["gamma"]} for sites, d in zip(each, found, strict=True)]
    stats = pooled_statistics([draws.stats for draws in found])
    groups = {"posterior": target.joined(each), "sample_stats": stats}
    return target.to_arviz(groups, labelled=rows)


def _claimed(
    posterior: MEDPosterior, mean: Any, precision: Any, alpha: Any, intercept: Any
) -> MEDPosterior:
    p = len(posterior.mean)
    limit = posterior.margin_prior.limit
    gaussian = Gaussian(
        posterior.mean if mean is None else checks.array("mean", mean, (p,)),
        posterior.gaussian.root if precision is None else precision_root(precision, p),
    )
    alpha = posterior.alpha if alpha is None else checks.array("alpha", alpha, posterior.y.shape)
    if np.any(np.abs(alpha) >= limit):
        raise ValueError(
            f"alpha must stay below C = {limit:g} in size, or γ's density is improper."
        )
    b = posterior.intercept if intercept is None else checks.array("intercept", intercept, ())
    return replace(posterior, gaussian=gaussian, alpha=alpha, intercept=float(b))
