"""The decision boundary in a plane, with its uncertainty."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from medppl import checks
from medppl.adaptation.adapted import Correction
from medppl.estimators.columns import column_names
from medppl.estimators.predictor import Predictor
from medppl.features.kernels import dense
from medppl.plots.style import GREY, MARKERS, axes, colour, finish, literal, score_column
from medppl.tables import labels

GRID = 90
MAX_POINTS = 3_000


def boundary(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    columns: Sequence[Any] = (0, 1),
    label: Any = None,
    level: float = 0.95,
    draws: int = 10,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """The mean boundary, the band where the score's interval holds 0, and posterior draws.

    Rings mark the support points, the labelled rows on or inside the margin. Of more than 3,000
    rows a sample is shown.

    Parameters
    ----------
    model : a classifier, an adapted one, or the result of `update`.
    columns : the plane's two columns, by name or position. The others are held at their medians.
    label : with more than two classes, the one whose boundary against the rest is drawn.
    level : the probability of the band's interval.
    """
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1; got {level!r}.")
    is_classifier, rng = isinstance(model, Predictor), np.random.default_rng(seed)
    rows = model._read(X) if is_classifier else checks.array("X", X, (None, len(model.mean)))
    classes = model.classes_ if is_classifier else np.array([-1, 1])
    codes = np.full(rows.shape[0], -1)
    if y is not None:
        codes = labels.encode(*labels.read_labels(y, getattr(model, "unlabeled", None)), classes)
        checks.same_length(rows.shape[0], len(codes))
    shown = rng.permutation(len(codes))[:MAX_POINTS]
    checks.fits("The plane", (GRID**2, rows.shape[1]), "Plot a model of fewer columns.")
    rows, codes, k = dense(rows[shown]), codes[shown], score_column(classes, label)

    names = column_names(X)
    plane = [_position(each, names, rows.shape[1]) for each in columns]
    if len(set(plane)) != 2:
        raise ValueError(f"columns must name two different columns; got {columns!r}.")
    points = rows[:, plane]
    margin = 0.08 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    mesh = np.meshgrid(*np.linspace(points.min(0) - margin, points.max(0) + margin, GRID).T)
    grid = np.tile(np.median(rows, axis=0), (GRID**2, 1))
    grid[:, plane] = np.column_stack([each.ravel() for each in mesh])

    ax = axes(ax)
    mean, variance = (each.reshape(GRID, GRID) for each in _latent(model, grid, k))
    z = ndtri((1 + level) / 2)
    ax.contourf(*mesh, mean / np.sqrt(variance + 1e-300), [-z, z], colors=GREY, alpha=0.2)
    for scores in _score_draws(model, grid, k, checks.count("draws", draws, least=0), rng):
        ax.contour(*mesh, scores.reshape(GRID, GRID), [0], colors=GREY, linewidths=0.5, alpha=0.7)
    ax.contour(*mesh, mean, [0], colors="black", linewidths=2)
    ax.plot([], [], color="black", lw=2, label="mean boundary")
    ax.fill([], [], color=GREY, alpha=0.2, label=f"{level:.0%} band")
    if draws:
        ax.plot([], [], color=GREY, lw=0.5, label="posterior draws")

    across, up = points.T
    if np.any(codes < 0):
        ax.scatter(
            across[codes < 0], up[codes < 0], s=6, color=GREY, linewidths=0, label="unlabelled"
        )
    for code in np.unique(codes[codes >= 0]):
        style: dict[str, Any] = {"color": colour(code), "marker": MARKERS[code % len(MARKERS)]}
        here = codes == code
        ax.scatter(across[here], up[here], s=20, zorder=3, label=literal(classes[code]), **style)
    margins = labels.signs(codes, len(classes))[k] * _latent(model, rows, k)[0]
    if np.any(support := (codes >= 0) & (margins <= 1)):
        ax.scatter(
            across[support], up[support], s=70, fc="none", ec="black", lw=0.6, label="support"
        )
    titles = [f"column {i}" if names is None else literal(names[i]) for i in plane]
    return finish(ax, *titles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _position(column: Any, names: np.ndarray | None, width: int) -> int:
    if names is not None and column in names.tolist():
        return names.tolist().index(column)
    if column not in range(width):
        raise ValueError(f"X has no column {column!r}.")
    return int(column)


def _latent(model: Any, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(model, Predictor):
        mean, variance = model._latent(rows)
        return mean[:, k], variance[:, k]
    return rows @ model.mean + model.intercept, model.score_variance(rows)


def _score_draws(
    model: Any, rows: np.ndarray, k: int, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draws of the score, a row each."""

    def around(posterior: Any, features: np.ndarray, count: int) -> np.ndarray:
        p, root = features.shape[1], posterior.gaussian.root
        deviations = rng.normal(size=(count, len(root))) @ root.T
        b = posterior.intercept + deviations[:, p:].sum(axis=1, keepdims=True)  # MED's b is given
        return (posterior.mean + deviations[:, :p]) @ features.T + b

    if not isinstance(model, Predictor):
        return around(model, rows, count)
    ones = np.ones((1, len(model.state_.posteriors)))
    corrections = getattr(model, "corrections", [Correction(model.state_, ones, 0 * ones)])
    sizes = np.array([len(each.gain) for each in corrections])
    parts = []
    for each, n in zip(corrections, rng.multinomial(count, sizes / sizes.sum()), strict=True):
        state, picked = each.state, rng.integers(len(each.gain), size=n)
        scores = around(state.posteriors[k], state.features(state.scaler(rows))[0], int(n))
        parts.append(each.gain[picked, k, None] * scores + each.offset[picked, k, None])
    return np.vstack(parts)
