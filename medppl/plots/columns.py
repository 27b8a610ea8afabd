"""The probability along one column's range."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter

from medppl import checks
from medppl.estimators.contrasts import event_codes, value_text
from medppl.estimators.pipelines import last_step
from medppl.estimators.predictor import Predictor
from medppl.estimators.risks import POPULATION, Subgroups, average_risks
from medppl.estimators.values import Variable
from medppl.plots.slices import Slices, sample
from medppl.plots.style import (
    GREY,
    MOST_TICKS,
    axes,
    class_code,
    class_name,
    colour,
    finish,
    interval_name,
    literal,
)
from medppl.stream.review import NoUncertaintyError
from medppl.tables.text import spelling

POINTS = 100
AVERAGED_LEVELS = 200
NAMED_VALUES = 3  # of those in `at`, in the legend
DAY = pd.Timedelta(days=1)


class Curves(NamedTuple):
    """Probabilities with the axes (value, event), and any band's two ends before those."""

    mean: np.ndarray
    band: np.ndarray | None


def risk(
    model: Any,
    X: Any,
    column: Any,
    *,
    at: Mapping[Any, Any] | None = None,
    label: Any = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The predicted probability along one column of X, with its band where the model has one.

    Each call on the same axes adds a curve in a new colour.

    Parameters
    ----------
    model : a classifier, an adapted one, or a Pipeline that ends in one.
    column : its name or position. It may hold numbers, dates or levels.
    at : values for other columns, by name. The rest are at their median or commonest level. But a
        pooled column is averaged over, so that the curve and its band are the population's.
    label : the class to show. By default `summary`'s event, or past two classes each.
    """
    tails = checks.tails(level)
    slices = Slices.of(X)
    j = slices.position(column)
    fixed = {slices.position(name): value for name, value in dict({} if at is None else at).items()}
    fixed.pop(j, None)
    state = last_step(model)[0].state_
    events = event_codes(state, None) if label is None else [class_code(state.classes, label)]
    values, seen = _range(model, slices, j)
    pooled = slices.free_pooled_columns(model, fixed | {j: values[0]})
    table = slices.through(len(values), fixed | {j: values})
    mean, band = _curves(model, slices, table, pooled, events, tails)

    names = [f"{slices.title(k)} = {literal(value_text(value))}" for k, value in fixed.items()]
    names = names[:NAMED_VALUES] + ["…"] * (len(names) > NAMED_VALUES)
    if pooled:
        names.append("mean over " + " and ".join(literal(state.schema.label(k)) for k in pooled))
    title = slices.title(j)
    x = values
    if seen is None:
        x = np.arange(len(values))
    elif isinstance(values, pd.TimedeltaIndex):
        x = values / DAY
        seen = seen / DAY
        title += " (days)"
    is_crowded = seen is None and len(values) > MOST_TICKS
    if is_crowded:
        x = np.argsort(np.argsort(mean[:, -1]))
        title += f": {len(values):,} levels, in order of risk"

    ax = axes(ax)
    for k, code in enumerate(events):
        order = len(ax.lines)
        own = [literal(state.classes[code])] * (len(events) > 1) + names
        style: dict[str, Any] = {"color": colour(order), "label": ", ".join(own) or "a typical row"}
        if seen is None:
            ax.plot(x + 0.1 * order, mean[:, k], "." if is_crowded else "o", **style)
        else:
            ax.plot(x, mean[:, k], **style)
        if band is not None and seen is None:
            alpha = 0.3 if is_crowded else 1
            ax.vlines(x + 0.1 * order, *band[:, :, k], color=colour(order), alpha=alpha)
        elif band is not None:
            ax.fill_between(x, *band[:, :, k], color=colour(order), alpha=0.18, lw=0)

    if seen is not None:
        ax.vlines(seen, 0, 0.02, color=GREY, lw=0.5, transform=ax.get_xaxis_transform())
    elif is_crowded:
        ax.set_xticks([])
    else:
        ax.set_xticks(x, [literal(each) for each in values])
        ax.set_xlim(-0.5, len(values) - 0.5)
    if isinstance(values, pd.DatetimeIndex):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator(), values.tz))
    ax.set_ylim(0, min(1.05 * ax.dataLim.ymax, 1.0))
    what = "probability"
    if len(events) == 1:
        what += f" of {class_name(state.classes[events[0]])}"
    return finish(ax, title, what + f" ({interval_name(level)})" * (band is not None))


def _range(model: Any, slices: Slices, j: int) -> tuple[Any, Any]:
    """Values along column j, and some that X holds; or the levels that it holds, and None."""
    variable = Variable.of(model, slices.frame, j)
    cells = variable.cells.dropna().drop_duplicates()
    if cells.empty:
        raise ValueError(f"{slices.title(j)} holds no values.")
    if variable.levels is not None:
        places = {spelling(each): place for place, each in enumerate(variable.levels)}
        order = [places.get(spelling(each), len(places)) for each in cells.tolist()]
        return cells.array[np.argsort(order, kind="stable")], None
    if cells.dtype.kind == "b":
        return cells.sort_values().array, None
    if variable.is_time:
        times = pd.Index(cells.tolist())
        times = times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times
        times = times if times.dtype.kind in "mM" else pd.to_datetime(times)
        shares = pd.Index(np.linspace(0, 1, POINTS))
        return times.min() + (times.max() - times.min()) * shares, times[sample(len(times))]
    seen = np.unique(slices.numbers(j))
    return np.linspace(np.nanmin(seen), np.nanmax(seen), POINTS), seen[sample(len(seen))]


def _curves(
    model: Any, slices: Slices, table: Any, pooled: list[int], events: list[int], tails: list[float]
) -> Curves:
    """For each row of the table, with the classifier's `pooled` columns averaged over."""
    clf, table = last_step(model, table)
    rows = clf._read(table)
    n_values = rows.shape[0]
    weights = np.ones(1)
    if pooled:
        levels = np.full((1, len(pooled)), POPULATION)
        # Only a linear model with a likelihood says how levels are distributed.
        if not clf.state_.inputs.options.reports_effects:
            held = clf._read(last_step(model, slices.changed(slices.frame, {}))[1])[:, pooled]
            levels, weights = _representatives(clf, rows[n_values // 2], pooled, held)
        rows = np.repeat(rows, len(levels), axis=0)
        rows[:, pooled] = np.tile(levels, (n_values, 1))

    chances = clf._probabilities(rows)[:, events].reshape(n_values, len(weights), -1)
    band = None
    with suppress(NoUncertaintyError):
        if clf.state_.likelihood.is_likelihood and pooled:
            codes = np.repeat(np.arange(n_values), len(weights))
            groups = Subgroups.weighted(codes, np.tile(weights, n_values))
            band = np.quantile(average_risks(clf, rows, groups, events), tails, axis=2)
        elif clf.state_.likelihood.is_likelihood:
            band = clf._quantiles(rows, tails)[:, :, events]
    return Curves(np.average(chances, axis=1, weights=weights), band)


def _representatives(
    clf: Predictor, row: np.ndarray, pooled: list[int], held: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The levels that X holds, with their counts; or of many, some evenly spaced in risk."""
    levels, counts = np.unique(held, axis=0, return_counts=True)
    if len(levels) <= AVERAGED_LEVELS:
        return levels, counts
    rows = np.tile(row, (len(levels), 1))
    rows[:, pooled] = levels
    order = np.argsort(clf._probabilities(rows)[:, -1])
    shares = (np.arange(AVERAGED_LEVELS) + 0.5) / AVERAGED_LEVELS
    chosen = order[np.searchsorted(np.cumsum(counts[order]), shares * counts.sum())]
    chosen, counts = np.unique(chosen, return_counts=True)
    return levels[chosen], counts
