"""`sample`, and the way from a posterior to its NumPyro model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from medppl import checks
from medppl.estimators.pipelines import last_step
from medppl.features.kernels import dense
from medppl.inference import med_stream, predictive
from medppl.inference.conditional import Conditional
from medppl.inference.containers import InferenceData, Sites
from medppl.inference.nuts import Draws, Run
from medppl.inference.problem import Problem
from medppl.inference.target import NewRows, SamplingTarget, pooled_statistics
from medppl.med.posterior import MEDPosterior
from medppl.med.stream import updates_of
from medppl.models import semi_supervised_model
from medppl.tables.frames import row_labels


def sample(
    posterior: Any,
    method: str = "nuts",
    *,
    draws: int = 1000,
    warmup: int = 200,
    chains: int = 4,
    var_names: Sequence[str] | str | None = None,
    X: Any = None,
    prior: bool = False,
    log_likelihood: bool = False,
    posterior_predictive: bool = False,
    seed: int | None = 0,
    progress: bool = True,
) -> InferenceData:
    """Draws for ArviZ: of `BayesianSVC` given all kept rows, or of MED's updates.

    The sites are theta and b, in the columns' own units for a classifier without a basis. Those of
    `BayesianSVC` have the event and the references of its `summary`, and "sd" has the sd of each
    pooled or smooth term. MED adds gamma and lambda; its flat b is centred on b̂, with an sd of 1.

    Parameters
    ----------
    posterior : the result of `update`, a fitted classifier, or a Pipeline that ends in one. A
        list of results of `update`, oldest first, gives every site a `batch` dimension.
    method : "nuts" samples the NumPyro model, and "exact" the closed form, which for `BayesianSVC`
        is the posterior that `summary` reports.
    draws, warmup, chains : the size of the run; `draws` and `warmup` are per chain.
    var_names : the sites to keep; all by default.
    X : rows at which to add draws of "score", and for a classifier of "probability". MED's score
        is xᵀθ + b̂. Without a likelihood, the probabilities are centred on `predict_proba`.
    prior : whether to add a group of draws from the prior. It omits a flat b.
    log_likelihood : whether to add each label's log probability, for `arviz.loo`, and the log
        prior, for prior sensitivity.
    posterior_predictive : whether to add labels drawn afresh for the labelled rows. Like the
        observed ones, they are positions in `classes_`. With `prior`, it adds the prior's too.
    progress : whether a run of more than a few seconds shows a bar.
    """
    run = Run(draws, warmup, chains, progress)
    rng = np.random.default_rng(seed)
    checks.choice("method", method, ("nuts", "exact"))
    coords = {"row": None if X is None else row_labels(X)}
    posterior, X = last_step(posterior, X)
    if hasattr(posterior, "_draws"):  # an adapted classifier has a model of its own
        return posterior._draws(run, rng, var_names, X)
    updates = updates_of(posterior) if isinstance(posterior, list | tuple) else None
    target = SamplingTarget.of(updates[-1] if updates else posterior)
    names = _kept_names(target, var_names, with_scores=X is not None)
    rows = None if X is None else target.new_rows(X)
    n_rows = len(rows.outside) if rows else 0
    problem = _with_likelihood(target) if log_likelihood or posterior_predictive else None

    if updates:

        def groups_of(update: MEDPosterior, run: Run) -> dict[str, Sites]:
            own = SamplingTarget.of(update)
            rows = None if X is None else own.new_rows(X)
            return _groups(own, _draws(own, method, prior, run, rng), names, rows, rng)

        med_stream.check_size(updates, run, names, n_rows)
        return med_stream.sample_stream(updates, groups_of, run, rng, _usable(coords))

    n_margins = target.parts[0].n_margins if "gamma" in names else 0
    target.check_size(run, n_margins + 3 * n_rows)
    if problem:
        n_groups = log_likelihood + posterior_predictive * (1 + prior)
        size = (n_groups, chains, draws, len(problem.codes))
        checks.fits("The draws for each labelled row", size, "Lower draws, or use medppl.compare.")
    found = _draws(target, method, prior, run, rng)
    groups = _groups(target, found, names, rows, rng)

    if problem:
        sites = {group: each[0].sites for group, each in found.items()}
        groups["observed_data"] = {"y": problem.codes}
        coords["labelled"] = problem.names
        if log_likelihood:
            weights = sites["posterior"]["weights"]
            groups["log_likelihood"] = {"y": predictive.log_likelihood(problem, weights)}
            groups["log_prior"] = predictive.log_prior(problem, sites["posterior"], target.effects)
        if posterior_predictive:
            for group, own in sites.items():
                labels = predictive.labels(problem, own["weights"], rng)
                groups[f"{group}_predictive"] = {"y": labels}
    return target.to_arviz(groups, **_usable(coords))


def _draws(
    target: SamplingTarget, method: str, prior: bool, run: Run, rng: np.random.Generator
) -> dict[str, list[Draws]]:
    """Each part's draws, for the "posterior" and if it is wanted the "prior"."""
    shape = (run.chains, run.draws)
    if method == "nuts":
        found = {"posterior": [part.nuts_draws(run, rng) for part in target.parts]}
    else:
        found = {"posterior": [part.exact_draws(shape, rng) for part in target.parts]}
    if prior:
        found["prior"] = [part.prior().exact_draws(shape, rng) for part in target.parts]
    return found


def _groups(
    target: SamplingTarget,
    found: dict[str, list[Draws]],
    names: Sequence[str],
    rows: NewRows | None,
    rng: np.random.Generator,
) -> dict[str, Sites]:
    """The named sites and the rows' scores in each group, and the sampler's statistics."""
    groups = {}
    for group, each in found.items():
        own = target
        if group == "prior":
            own = replace(target, parts=[part.prior() for part in target.parts])
        pairs = zip(own.parts, each, strict=True)
        sites = own.joined([part.reported(draws, names, rng) for part, draws in pairs])
        groups[group] = {name: sites[name] for name in names if name in sites}
        if not rows:
            continue
        scores = own.scores(rows, [draws.sites for draws in each], rng)
        groups[group]["score"] = scores if target.n_scores > 1 else scores[..., 0]
        if target.classifier:
            state = target.classifier.state_
            probabilities = state.likelihood.link(scores, scores.mean(axis=(0, 1)))
            if group == "posterior" and not state.likelihood.is_likelihood:
                probabilities = predictive.with_mean(probabilities, state.probabilities(rows.raw))
            groups[group]["probability"] = probabilities
    if "prior" in groups and target.parts[0].has_flat_prior:
        groups["prior"].pop("b", None)
    groups["sample_stats"] = pooled_statistics([draws.stats for draws in found["posterior"]])
    return groups


def _usable(coords: dict[str, Any]) -> dict[str, Any]:
    """An index that repeats, as over the batches of a stream, names no row: positions serve."""
    return {dim: x for dim, x in coords.items() if x is not None and pd.Index(x).is_unique}


def get_model(
    posterior: Any, X_new: Any = None, reference: Any = None
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The NumPyro model behind `sample` and its keyword arguments, for `MCMC`, `SVI` and so on.

    With unlabelled rows `X_new`, it is `semi_supervised_model`, which infers whether they form
    clusters, or else draws their scores towards those in `reference`.
    """
    posterior, X_new = last_step(posterior, X_new)
    target = SamplingTarget.of(posterior)
    if len(target.parts) > 1:
        raise ValueError("There is a model for each class. Pass one of them: clf.posterior_[k].")
    model, arguments = target.parts[0].model()
    if X_new is None:
        return model, arguments
    if target.n_scores > 1:
        raise ValueError("X_new needs a model of two classes. For more, use medppl.adapt.")
    rows = target.new_rows(X_new).features
    checks.fits("The features of X_new", rows.shape, "Pass fewer rows.")
    if reference is not None:
        reference = checks.array("reference", reference, (None,))
    rows = dense(rows)[:, :-1]
    if not rows.size:
        raise ValueError("X_new has no rows.")
    spread = np.sqrt(rows.clip(*np.quantile(rows, [0.05, 0.95], axis=0)).var(axis=0).mean())
    if reference is None and not spread:
        raise ValueError("X_new needs rows that differ, to show whether they form clusters.")
    matching = {"supervised": model, "X_new": rows, "reference": reference, "spread": spread}
    return semi_supervised_model, arguments | matching


def _kept_names(target: SamplingTarget, var_names: Any, with_scores: bool) -> list[str]:
    sites = list(target.parts[0].sites)
    if var_names is None:
        return sites
    names = [var_names] if isinstance(var_names, str) else list(var_names)
    for name in names:
        checks.choice("Each of var_names", name, sites + ["score", "probability"] * with_scores)
    return names


def _with_likelihood(target: SamplingTarget) -> Problem:
    part = target.parts[0]
    if not isinstance(part, Conditional) or not part.problem.likelihood.is_likelihood:
        raise ValueError(
            "log_likelihood and posterior_predictive need a likelihood, which neither MED nor the "
            'hinge has. Use BayesianSVC with its default, margin="logistic".'
        )
    return part.problem
