"""`sample`, and the way from a posterior to its NumPyro model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from medppl import checks
from medppl.inference.containers import InferenceData
from medppl.inference.med_draws import model_arguments, all_margins, exact_draws, nuts_draws
from medppl.inference.nuts import Draws, Run
from medppl.inference.subject import Sites, Subject, pooled_statistics
from medppl.models import med_model, semi_supervised_model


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
    seed: int | None = 0,
    progress: bool = True,
) -> InferenceData:
    """Draws from the posterior of the last update, given the one before, in ArviZ's container.

    The sites are theta and b, and for MED gamma and lambda. A flat b is centred on b̂, with a
    nominal sd of 1. A classifier without a basis reports theta and b in the columns' own units.

    Parameters
    ----------
    posterior : the result of `update`, or a fitted classifier.
    method : "nuts" samples the NumPyro model, and "exact" the closed form (EP's Gaussian for
        `BayesianSVC`).
    draws, warmup, chains : the size of the run; `draws` and `warmup` are per chain.
    var_names : the sites to keep; all by default.
    X : rows at which to add draws of "score", and for a classifier of "probability". MED's score
        is xᵀθ + b̂.
    prior : whether to add a group of draws from the last update's prior. It omits a flat b.
    progress : whether a run of more than a few seconds shows a bar.
    """
    subject, run = Subject.of(posterior), Run(draws, warmup, chains, progress)
    checks.choice("method", method, ("nuts", "exact"))
    names = _kept_names(subject, var_names, with_scores=X is not None)
    n_margins = len(subject.posteriors[0].y) if "gamma" in names else 0
    check_size(subject, run, n_margins + (0 if X is None else 3 * np.shape(X)[0]))
    rows = None if X is None else subject.features(X)
    rng = np.random.default_rng(seed)

    def group(posteriors: Sequence[Any], found: list[Draws]) -> Sites:
        per_class = [dict(each.sites) for each in found]
        scores = _score_draws(subject, posteriors, per_class, *rows, rng) if rows else {}
        if n_margins:
            for sites, each, drawn in zip(per_class, posteriors, found, strict=True):
                sites["gamma"] = all_margins(each, drawn, rng)
        joined = subject.joined(per_class)
        return {name: joined[name] for name in names if joined.get(name, np.zeros(0)).size} | scores

    draw = (
        nuts_draws if method == "nuts" else lambda p, r, g: exact_draws(p, (r.chains, r.draws), g)
    )
    found = [draw(each, run, rng) for each in subject.posteriors]
    groups = {
        "posterior": group(subject.posteriors, found),
        "sample_stats": pooled_statistics([each.stats for each in found]),
    }
    if prior:
        priors = [each.before_update() for each in subject.posteriors]
        groups["prior"] = group(
            priors, [exact_draws(each, (chains, draws), rng) for each in priors]
        )
        if np.isinf(priors[0].intercept_sd):
            groups["prior"].pop("b", None)
    return subject.to_arviz(groups)


def check_size(subject: Subject, run: Run, n_others: int) -> None:
    """Refuse a run whose draws of θ and of `n_others` quantities per class would not fit."""
    checks.fits(
        "The draws",
        (len(subject.posteriors), run.chains, run.draws, subject.rank + n_others),
        "Lower draws, leave gamma out of var_names, or pass fewer rows as X.",
    )


def get_model(
    posterior: Any, X_new: Any = None, reference: Any = None
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The NumPyro model of the last update and its keyword arguments, for `MCMC`, `SVI` and so on.

    With unlabelled rows `X_new`, an MED posterior gives `semi_supervised_model`. Its `reference`
    scores are by default the leave-one-out scores of the last batch's labelled rows.
    """
    subject = Subject.of(posterior)
    if len(subject.posteriors) > 1:
        raise ValueError("There is a model for each class. Pass one of them: clf.posterior_[k].")
    if X_new is None:
        return med_model, model_arguments(subject.posteriors[0])
    if not subject.is_med:
        raise ValueError("X_new needs an MED posterior. For BayesianSVC, use medppl.adapt.")
    if reference is None:
        reference = subject.posteriors[0].leave_one_out()[0]
    matching = {
        "X_new": subject.features(X_new)[0],
        "reference": checks.array("reference", reference, (None,)),
    }
    return semi_supervised_model, model_arguments(subject.posteriors[0]) | matching


def _kept_names(subject: Subject, var_names: Any, with_scores: bool) -> list[str]:
    sites = ["theta", "b", "gamma", "lambda"] if subject.is_med else ["theta", "b"]
    if var_names is None:
        return sites
    names = [var_names] if isinstance(var_names, str) else list(var_names)
    for name in names:
        checks.choice("Each of var_names", name, sites + ["score", "probability"] * with_scores)
    return names


def _score_draws(
    subject: Subject,
    posteriors: Sequence[Any],
    per_class: list[Sites],
    features: np.ndarray,
    missed: np.ndarray,
    rng: np.random.Generator,
) -> Sites:
    """f(x) for each draw. What the basis misses is added independently for each row."""
    columns = []
    for each, sites in zip(posteriors, per_class, strict=True):
        b = each.intercept if subject.is_med else sites["b"][..., None]
        columns.append(sites["theta"] @ features.T + b)
    scores = np.stack(columns, axis=-1)
    if missed.any():
        scores += np.sqrt(missed)[:, None] * rng.normal(size=scores.shape)
    found = {"score": scores if len(columns) > 1 else scores[..., 0]}
    if subject.classifier:
        found["probability"] = subject.classifier.state_.calibration.probabilities(scores)
    return found
