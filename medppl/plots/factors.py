"""MED's four factors along a stream: each batch's prior beside its posterior."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from medppl.estimators.pipelines import last_step
from medppl.med.factors import Factors, factors_of
from medppl.med.margins import MARGINS
from medppl.med.posterior import MEDPosterior
from medppl.med.stream import updates_of
from medppl.plots.style import BLUE, GREY, VERMILION, colour, literal, score_column
from medppl.stream.sequential import Sequential

SHOWN_ENTRIES = 4
ONE_SD = 0.159, 0.841  # the quantiles that bound a Gaussian's mean ± sd


def factors(stream: Any, *, label: Any = None, ax: Sequence[Axes] | None = None) -> np.ndarray:
    """θ, b, γ and λ by batch, with the prior's mean hollow and the posterior's filled.

    Bars span the central 68%. θ shows its four largest entries among the first 20, or with a kernel
    its score at the stream's first rows. γ shows up to 100 labelled rows of a batch, in order, and
    marks the support points, whose α is positive. λ is shown beside E[θᵀMθ], which meets its mean
    where β was solved for.

    Parameters
    ----------
    stream : a list of the results of `update`, oldest first; one such result; or an
        `MEDClassifier`, which remembers its last 100 batches.
    label : with more than two classes, the one to show.
    ax : four axes to draw on. They are returned.
    """
    records, names, score = _records(stream, label)
    if ax is None:
        _, ax = plt.subplots(4, sharex=True, figsize=(9, 9), layout="constrained")
    panels = np.ravel(np.asarray(ax, dtype=object))
    if len(panels) != 4:
        raise ValueError(f"ax must hold four axes, for θ, b, γ and λ; got {len(panels)}.")
    _draw_theta(panels[0], records, score, names)
    _draw_intercept(panels[1], records, score)
    _draw_margins(panels[2], records, score)
    _draw_roughness(panels[3], records, score)
    for panel in panels:
        panel.set_xlim(records[0].batch - 0.6, records[-1].batch + 0.6)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    panels[3].set_xlabel("batch")
    return panels


def _records(stream: Any, label: Any) -> tuple[Sequence[Factors], Sequence[str] | None, int]:
    """The batches' summaries, the names of θ's entries if it weighs columns, and the score."""
    if isinstance(stream, MEDPosterior | list | tuple):
        if label is not None:
            raise ValueError("label picks a class of an MEDClassifier; a list has one score.")
        updates = updates_of([stream] if isinstance(stream, MEDPosterior) else stream)
        names = [f"θ[{j}]" for j in range(updates[0].n_features)]
        return factors_of(updates), None if updates[0].basis else names, 0
    classifier = last_step(stream)[0]
    state = classifier.state_ if hasattr(type(classifier), "state_") else None
    if not isinstance(state, Sequential):
        raise ValueError(
            "Only MED has these four factors. Pass a list of the results of medppl.update, or a "
            f"fitted MEDClassifier; got {type(classifier).__name__}."
        )
    # A file that an earlier version saved holds its last update alone.
    records = state.factors or state.with_factors(None).factors
    score = score_column(state.classes, label)
    if state.features.basis:
        return records, None, score
    return (
        records,
        [literal(name) for name in state.features.terms.effects(state.schema).names],
        score,
    )


def _draw_pairs(
    ax: Axes, x: np.ndarray, gap: float, means: np.ndarray, errors: np.ndarray, color: str
) -> list[Line2D]:
    """Priors hollow at x − gap and posteriors filled at x + gap, which are the arrays' two rows."""
    places = np.array([x - gap, x + gap])
    ax.plot(places, means, color=color, lw=0.7, alpha=0.6)
    carried = np.isclose(means[1, :-1], means[0, 1:])  # a posterior that is the next prior
    ends = np.array([places[1, :-1], places[0, 1:]])[:, carried]
    ax.hlines(means[0, 1:][carried], *ends, color=color, lw=0.7, alpha=0.6)
    markers = []
    for place, mean, error, fill in zip(places, means, errors, ("white", color), strict=True):
        ax.errorbar(place, mean, error, fmt="none", color=color, lw=0.8, alpha=0.5)
        markers += ax.plot(place, mean, "o", color=color, mfc=fill, ms=4)
    return markers


def _draw_theta(
    ax: Axes, records: Sequence[Factors], score: int, names: Sequence[str] | None
) -> None:
    # Records from before a new level joined are in other coordinates.
    records = [each for each in records if each.size == records[-1].size]
    batch = np.array([each.batch for each in records])
    means, sds = np.stack([each.theta[:, :, score] for each in records], axis=-1).swapaxes(0, 1)
    entries = np.sort(np.argsort(-np.abs(means[1, :, -1]))[:SHOWN_ENTRIES])
    for order, j in enumerate(entries):
        x = batch + 0.06 * (order - (len(entries) - 1) / 2)
        markers = _draw_pairs(ax, x, 0.2, means[:, j], sds[:, j], colour(order))
        markers[1].set_label(f"at row {j}" if names is None else names[j])
    ax.plot([], "o", color=GREY, mfc="white", ms=4, label="prior")
    ax.plot([], "o", color=GREY, ms=4, label="posterior")
    ax.axhline(0, color="black", lw=0.6)
    ax.set_ylabel("θ, as the score φ(x)ᵀθ" if names is None else "weights θ")


def _draw_intercept(ax: Axes, records: Sequence[Factors], score: int) -> None:
    batch = np.array([each.batch for each in records])
    means = np.transpose([each.intercept[:, score] for each in records])
    sd = np.array([each.intercept_sd for each in records])
    is_flat = np.isinf(sd)
    errors = np.tile(np.where(is_flat, 0, sd), (2, 1))
    prior, posterior = _draw_pairs(ax, batch, 0.2, means, errors, BLUE)
    prior.set_label("flat prior, last b̂" if is_flat.all() else "prior")
    posterior.set_label("b̂" if is_flat.all() else "posterior")
    ax.set_ylabel("intercept b")


def _draw_margins(ax: Axes, records: Sequence[Factors], score: int) -> None:
    priors = []
    rows = []
    for each in records:
        margin = MARGINS[each.margin](each.C)
        prior = margin.posterior(np.zeros(()))
        priors.append([each.batch, prior.mean(), *prior.ppf(ONE_SD)])
        alpha = each.alpha[score]
        gamma = margin.posterior(alpha)
        x = each.batch + 0.8 * ((each.labelled + 0.5) / max(each.n_labelled, 1) - 0.5)
        rows.append(np.vstack([x, alpha, margin.mean(alpha), *map(gamma.ppf, ONE_SD)]))
    batch, prior_mean, prior_low, prior_high = np.transpose(priors)
    x, alpha, mean, low, high = np.concatenate(rows, axis=1)
    support = alpha > 0

    ax.bar(batch, prior_high - prior_low, 0.9, prior_low, color=GREY, alpha=0.2, label="prior")
    ax.hlines(prior_mean, batch - 0.45, batch + 0.45, color=GREY, lw=0.6)
    ax.vlines(x[support], low[support], high[support], color=VERMILION, lw=0.6, alpha=0.3)
    ax.plot(x[~support], mean[~support], ".", color=GREY, ms=3, label="α = 0: as the prior")
    ax.plot(x[support], mean[support], ".", color=VERMILION, ms=5, label="support point, α > 0")
    ax.axhline(0, color="black", lw=0.6)
    ax.use_sticky_edges = False
    ax.set_ylabel("margins γ")


def _draw_roughness(ax: Axes, records: Sequence[Factors], score: int) -> None:
    batch = np.array([each.batch for each in records])
    means = 1 / np.transpose([[each.nu, each.nu - each.beta] for each in records])
    ends = -np.log1p(-np.array(ONE_SD))  # of Exp(1)
    errors = means[:, None, :] * np.abs(ends - 1)[:, None]
    prior, posterior = _draw_pairs(ax, batch, 0.2, means, errors, BLUE)
    prior.set_label("prior")
    posterior.set_label("posterior")
    roughness = np.array([each.roughness[score] for each in records])
    name = "E[θᵀMθ]" if np.isfinite(roughness).any() else "E[θᵀMθ]: no graph"
    ax.plot(batch + 0.2, roughness, "x", color=VERMILION, ms=8, label=name)
    ax.set_yscale("log")
    ax.set_ylabel("roughness bound λ")
