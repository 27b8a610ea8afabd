"""The decision boundary in a plane, with its uncertainty."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from medppl import checks
from medppl.estimators.base import StreamingClassifier
from medppl.estimators.pipelines import last_step
from medppl.estimators.predictor import Predictor
from medppl.plots.slices import NUMBERS, Slices
from medppl.plots.style import GREY, MARKERS, axes, colour, finish, literal, score_column
from medppl.tables import labels

GRID = 90
BAND = "#7B68A6"


class Lead(NamedTuple):
    """How far one class is ahead of the best other at each row: by the model's decision, in
    posterior sds, and in some draws.
    """

    decision: np.ndarray
    z: np.ndarray
    draws: Sequence[np.ndarray]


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
        The others are held at their median or commonest level.
    label : with more than two classes, the one whose boundary against the rest is drawn.
    level : the probability of the band's interval.
    """
    z, rng = ndtri(checks.tails(level)[1]), np.random.default_rng(seed)
    clf, slices = last_step(model)[0], Slices.of(X, rng)
    is_classifier = isinstance(clf, Predictor)
    classes = clf.classes_ if is_classifier else np.array([-1, 1])
    codes, k = np.full(slices.n_rows, -1), score_column(classes, label)
    if y is not None:
        found = labels.labels_of(X, slices.n_rows, y, getattr(clf, "unlabeled", None))
        codes = labels.encode(*found, classes)
    codes, plane = codes[slices.shown], _plane(slices, columns)
    points = np.column_stack([slices.numbers(j) for j in plane])
    low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
    margin = 0.08 * np.where(high > low, high - low, 1)
    start = np.where(low > 0, np.maximum(low - margin, low / 2), low - margin)  # may be logged
    mesh = np.meshgrid(*np.linspace(start, high + margin, GRID).T)
    grid = slices.through(GRID**2, {j: each.ravel() for j, each in zip(plane, mesh, strict=True)})
    lead = _lead(*last_step(model, grid), k, checks.count("draws", draws, least=0), rng)

    ax, hinged = axes(ax), not is_classifier or not clf.state_.likelihood.is_likelihood
    sureness, hatch = lead.z.reshape(GRID, GRID), "///" if hinged else None
    band = ax.contourf(*mesh, sureness, [-z, z], colors=[(BAND, 0.18)], hatches=[hatch])
    band.set(edgecolor=(BAND, 0.3), linewidth=0)
    ax.contour(*mesh, sureness, [-z, z], colors=BAND, linewidths=1, linestyles="dashed")
    for scores in lead.draws:
        ax.contour(*mesh, scores.reshape(GRID, GRID), [0], colors=GREY, linewidths=0.5, alpha=0.7)
    ax.contour(*mesh, lead.decision.reshape(GRID, GRID), [0], colors="black", linewidths=2)
    ax.plot([], [], color="black", lw=2, label="mean boundary")
    name = f"{level:.0%} band" + ", uncalibrated" * hinged
    ax.fill([], [], fc=(BAND, 0.18), ec=BAND, ls="--", hatch=hatch, label=name)
    if len(lead.draws):
        ax.plot([], [], color=GREY, lw=0.5, label="posterior draws")

    def scatter(rows: np.ndarray, **style: Any) -> None:
        ax.scatter(points[rows, 0], points[rows, 1], **style)

    if np.any(codes < 0):
        scatter(codes < 0, s=6, color=GREY, linewidths=0, label="unlabelled")
    for code in np.unique(codes[codes >= 0]):
        style: dict[str, Any] = {"color": colour(code), "marker": MARKERS[code % len(MARKERS)]}
        scatter(codes == code, s=16, zorder=3, label=literal(classes[code]), **style)
    if hinged:
        scores = _mean_score(*last_step(model, slices.as_given(slices.frame)), k)
        if np.any(support := (codes >= 0) & (labels.signs(codes, len(classes))[k] * scores <= 1)):
            scatter(support, s=60, fc="none", ec="black", lw=0.6, label="support")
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


def _mean_score(model: Any, X: Any, k: int) -> np.ndarray:
    if isinstance(model, Predictor):
        return model._latent(model._read(X)).mean[:, k]
    return model.decision_function(X)


def _lead(model: Any, X: Any, k: int, count: int, rng: np.random.Generator) -> Lead:
    if not isinstance(model, Predictor):  # MED's posterior, whose b is given
        rows, mean = np.asarray(X, dtype=float), model.decision_function(X)
        noise = rng.normal(size=(count, len(model.mean))) @ (rows @ model.gaussian.root).T
        return Lead(mean, mean / np.sqrt(model.score_variance(rows) + 1e-300), list(mean + noise))
    rows, state, drawn = model._read(X), model.state_, []
    scores = model._latent(rows)
    if isinstance(model, StreamingClassifier):
        features, scores = state.features(rows), state.likelihood.log_odds(scores)
        each = (features @ weights.T for weights in state.posterior.draws(rng, count))
        drawn = [_ahead(state.mean_log_odds(f), k) for f in each]
    variance = scores.variance[:, k]
    if scores.mean.shape[1] > 1:
        at = np.arange(len(variance))
        rival = np.where(np.arange(scores.mean.shape[1]) == k, -np.inf, scores.mean).argmax(axis=1)
        shared = scores.covariance[at, k, rival] if scores.covariance.ndim == 3 else 0
        variance = variance + scores.variance[at, rival] - 2 * shared
    z = _ahead(scores.mean, k) / np.sqrt(variance.clip(1e-300))
    return Lead(_ahead(model._decisions(rows), k), z, drawn)


def _ahead(scores: np.ndarray, k: int) -> np.ndarray:
    others = np.delete(scores, k, axis=1)
    return scores[:, k] - (others.max(axis=1) if others.size else 0)
