"""The decision boundary in a plane, with its uncertainty."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from medppl import checks
from medppl.ep.posteriors import ByClass
from medppl.estimators.base import StreamingClassifier
from medppl.estimators.pipelines import last_step
from medppl.estimators.predictor import Predictor
from medppl.estimators.risks import POPULATION
from medppl.features.kernels import Rows
from medppl.likelihoods.base import ScoreMoments
from medppl.plots.slices import NUMBERS, Slices, sample
from medppl.plots.style import (
    GREY,
    MARKERS,
    axes,
    class_name,
    colour,
    event_code,
    finish,
    literal,
)
from medppl.stream.review import NoUncertaintyError
from medppl.stream.state import State
from medppl.tables import labels
from medppl.uncertainty.mixture import Mixture
from medppl.uncertainty.scales import Node

GRID = 90
BAND = "#7B68A6"


class Lead(NamedTuple):
    """How far one class is ahead of the best other at each row.

    That is by the model's `decision`, in posterior sds `z` if it has any, and in some `draws`.
    A `caveat` says why z is no calibrated uncertainty.
    """

    decision: np.ndarray
    z: np.ndarray | None = None
    draws: Sequence[np.ndarray] = ()
    caveat: str = ""


def boundary(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    columns: Sequence[Any] | None = None,
    label: Any = None,
    level: float = 0.95,
    draws: int = 10,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """The mean boundary, the band where the score's interval holds 0, and posterior draws.

    Without a likelihood the band is no calibrated uncertainty, and is hatched. Rings then mark the
    support points, the labelled rows on or inside the margin. Of many rows a sample is shown.

    Parameters
    ----------
    model : a classifier, an adapted one, a Pipeline that ends in one, or the result of `update`.
    columns : the plane's two columns, by name or position; by default the first two of numbers.
        The others are held at their median or commonest level, and pooled ones at no level.
    label : past two classes, the one whose boundary against the rest is drawn; by default the last.
    level : the probability of the band's interval.
    """
    tails = checks.tails(level)
    count = checks.count("draws", draws, least=0)
    rng = np.random.default_rng(seed)
    clf = last_step(model)[0]
    slices = Slices.of(X)
    plane = _plane(slices, columns)
    points = np.column_stack([slices.numbers(j) for j in plane])
    mesh = _mesh(points)
    grid = slices.through(GRID**2, {j: each.ravel() for j, each in zip(plane, mesh, strict=True)})
    grid = last_step(model, grid)[1]

    if isinstance(clf, Predictor):
        classes = clf.classes_
        event = event_code(clf.state_, label)
        k = event if len(classes) > 2 else 0
        rows = clf._read(grid)
        pooled = slices.free_pooled_columns(model, {j: np.nanmax(slices.numbers(j)) for j in plane})
        if pooled:
            rows = rows.copy()
            rows[:, pooled] = POPULATION
        lead = _lead(clf, rows, k, tails, count, rng)
    else:
        classes = np.array([-1, 1])
        k = 0
        lead = _lead_of_update(clf, grid, count, rng)
    codes = np.full(slices.n_rows, -1)
    if y is not None:
        found = labels.labels_of(X, slices.n_rows, y, getattr(clf, "unlabeled", None))
        codes = labels.encode(*found, classes)

    ax = axes(ax)
    name = f"boundary of {class_name(classes[k])}" if len(classes) > 2 else "mean boundary"
    _draw_lead(ax, mesh, lead, name, level)

    shown = sample(len(points))
    codes = codes[slices.rows[shown]]

    def scatter(is_drawn: np.ndarray, **style: Any) -> None:
        ax.scatter(points[shown[is_drawn], 0], points[shown[is_drawn], 1], **style)

    if np.any(codes < 0):
        scatter(codes < 0, s=6, color=GREY, linewidths=0, label="unlabelled")
    for code in np.unique(codes[codes >= 0]):
        style: dict[str, Any] = {"color": colour(code), "marker": MARKERS[code % len(MARKERS)]}
        scatter(codes == code, s=16, zorder=3, label=literal(classes[code]), **style)
    if not isinstance(clf, Predictor) or not clf.state_.likelihood.is_likelihood:
        scores = _mean_score(*last_step(model, slices.changed(slices.frame.iloc[shown], {})), k)
        is_support = (codes >= 0) & (labels.signs(codes, len(classes))[k] * scores <= 1)
        if is_support.any():
            scatter(is_support, s=60, fc="none", ec="black", lw=0.6, label="support")
    titles = map(slices.title, plane)
    return finish(ax, *titles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _plane(slices: Slices, columns: Sequence[Any] | None) -> list[int]:
    numbers = [j for j in range(slices.frame.shape[1]) if slices.holds(j, NUMBERS)]
    plane = numbers[:2] if columns is None else [slices.position(each) for each in columns]
    if len(plane) != 2 or len(set(plane) & set(numbers)) != 2:
        raise ValueError(
            f"A boundary needs two different columns of numbers; got {columns or len(plane)!r}. "
            "plots.risk shows one column of any kind."
        )
    return plane


def _mesh(points: np.ndarray) -> tuple[np.ndarray, ...]:
    low = np.nanmin(points, axis=0)
    high = np.nanmax(points, axis=0)
    margin = 0.08 * np.where(high > low, high - low, 1)
    start = np.where(low > 0, np.maximum(low - margin, low / 2), low - margin)  # may be logged
    return np.meshgrid(*np.linspace(start, high + margin, GRID).T)


def _draw_lead(ax: Axes, mesh: Sequence[np.ndarray], lead: Lead, name: str, level: float) -> None:
    hatch = "///" if lead.caveat else None
    if lead.z is not None:
        z = lead.z.reshape(GRID, GRID)
        ends = ndtri(checks.tails(level))
        band = ax.contourf(*mesh, z, ends, colors=[(BAND, 0.18)], hatches=[hatch])
        band.set(edgecolor=(BAND, 0.3), linewidth=0)
        ax.contour(*mesh, z, ends, colors=BAND, linewidths=1, linestyles="dashed")
    for scores in lead.draws:
        ax.contour(*mesh, scores.reshape(GRID, GRID), [0], colors=GREY, linewidths=0.5, alpha=0.7)
    ax.contour(*mesh, lead.decision.reshape(GRID, GRID), [0], colors="black", linewidths=2)

    # Contours have no entries in a legend.
    ax.plot([], [], color="black", lw=2, label=name)
    if lead.z is not None:
        name = f"{100 * level:g}% band" + f", {lead.caveat}" * bool(lead.caveat)
        ax.fill([], [], fc=(BAND, 0.18), ec=BAND, ls="--", hatch=hatch, label=name)
    if len(lead.draws):
        ax.plot([], [], color=GREY, lw=0.5, label="posterior draws")


def _mean_score(model: Any, X: Any, k: int) -> np.ndarray:
    if isinstance(model, StreamingClassifier):
        return model.state_.mean_scores(model._read(X))[:, k]
    if isinstance(model, Predictor):
        return model._latent(model._read(X)).mean[:, k]
    return model.decision_function(X)


def _lead_of_update(posterior: Any, X: Any, count: int, rng: np.random.Generator) -> Lead:
    """For MED's posterior, whose b is given."""
    rows = np.asarray(X, dtype=float)
    mean = posterior.decision_function(X)
    noise = rng.normal(size=(count, len(posterior.mean))) @ (rows @ posterior.gaussian.root).T
    z = mean / np.sqrt(posterior.score_variance(rows) + 1e-300)
    return Lead(mean, z, list(mean + noise), "uncalibrated")


def _lead(
    clf: Predictor, rows: Rows, k: int, tails: list[float], count: int, rng: np.random.Generator
) -> Lead:
    state = clf.state_
    likelihood = state.likelihood
    decision = _ahead(clf._decisions(rows), k)
    caveat = _caveat(state)
    if not isinstance(clf, StreamingClassifier):
        return Lead(decision, _in_sds(clf._latent(rows), k), caveat=caveat)
    mixture = Mixture([Node.alone(state.posterior, state.features.scales)])
    try:
        mixture = mixture if caveat else state.uncertainty
    except NoUncertaintyError:
        return Lead(decision)

    coordinates = state.features.terms(rows)
    features = state.features.of_encoded(coordinates)
    outside = state.detail(state.features.outside_basis(coordinates, features))
    scores = mixture.scores(features, lambda scales: outside)
    log_odds = likelihood.log_odds(scores)
    z = _in_sds(log_odds, k)
    if scores.mean.shape[1] == 1 and not caveat:
        # A skewed interval's ends then reach 0 just where z reaches the normal quantiles.
        (score,) = mixture.marginals(features, np.ones((1, 1)), tails, lambda scales: outside)
        lower, upper = log_odds.mean[:, 0] + likelihood.C * (score.quantiles - score.mean)
        z = ndtri(tails[1]) * (upper + lower) / (upper - lower + 1e-300)

    drawn = []
    # The skewness of a few draws cannot be set, so many are made and a few are kept.
    for weights in mixture.draws(rng, max(count, 100)).weights[:count] if count else ():
        f = features @ weights.T
        if likelihood.is_likelihood:
            drawn.append(_ahead(log_odds.mean + likelihood.C * (f - scores.mean), k))
        else:
            drawn.append(_ahead(state.mean_log_odds(f), k))
    return Lead(decision, z, drawn, caveat)


def _caveat(state: State) -> str:
    """Why the band is from the posterior that predicts, and not the one that `summary` reports."""
    if not state.likelihood.is_likelihood:
        return "uncalibrated"
    # A covariance between all classes' weights would take a refit far slower than the fit.
    return "approximate" if isinstance(state.posterior, ByClass) else ""


def _in_sds(scores: ScoreMoments, k: int) -> np.ndarray:
    """Score k's lead over its best rival, in sds of that difference."""
    variance = scores.variance[:, k]
    if scores.mean.shape[1] > 1:
        rows = np.arange(len(variance))
        rival = np.where(np.arange(scores.mean.shape[1]) == k, -np.inf, scores.mean).argmax(axis=1)
        shared = scores.covariance[rows, k, rival] if scores.covariance.ndim == 3 else 0
        variance = variance + scores.variance[rows, rival] - 2 * shared
    return _ahead(scores.mean, k) / np.sqrt(variance.clip(1e-300))


def _ahead(scores: np.ndarray, k: int) -> np.ndarray:
    others = np.delete(scores, k, axis=1)
    return scores[:, k] - (others.max(axis=1) if others.size else 0)
