"""What each column does: its effect on the log odds, and on the probability along its range."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.ticker import LogLocator

from medppl import checks
from medppl.estimators.pipelines import last_step
from medppl.plots.slices import NUMBERS, TIMES, Slices
from medppl.plots.style import (
    BLUE,
    GREY,
    axes,
    class_code,
    class_name,
    colour,
    finish,
    literal,
    score_column,
)

MAX_EFFECTS = 40
POINTS = 100
DAY = pd.Timedelta(days=1)


def effects(
    model: Any,
    columns: Sequence[Any] | None = None,
    *,
    per: Mapping[Any, float] | None = None,
    label: Any = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """A forest of `summary`'s effects with their intervals; for a kernel model, its relevances.

    Parameters
    ----------
    model : a classifier, or a Pipeline that ends in one.
    columns : names of columns or of effects. By default all, or of many the clearest 40.
    per : a step for some effects in place of one unit, such as {"age": 10}.
    label : with more than two classes, the one whose effects are shown.
    """
    clf = last_step(model)[0]
    table, k = clf.summary(level), score_column(clf.classes_, label)
    if table.index.nlevels > 1:
        table = table.iloc[np.array_split(np.arange(len(table)), len(clf.classes_))[k]].droplevel(0)
    is_linear = "relevance" not in table
    table = table[:-1] if is_linear else table.dropna(subset="relevance")
    if columns is not None:
        names = [columns] if isinstance(columns, str) else columns
        table = pd.concat([table[_named(table, name)] for name in names])
    for name, step in (per or {}).items():
        chosen = _named(table, name)
        table.loc[chosen] *= checks.number(f"per[{name!r}]", step, above=0)
        table.index = table.index.where(~chosen, table.index + f", per {step:g}")
    title = "effect" if is_linear else "column"
    if columns is None and len(table) > MAX_EFFECTS:
        size = (table["mean"] / table["sd"]).abs() if is_linear else table["relevance"]
        title = f"the clearest {MAX_EFFECTS} of {len(table):,} {title}s"
        table = table.iloc[np.sort(np.argsort(-size.to_numpy())[:MAX_EFFECTS])]

    ax, places = axes(ax, height=max(1.3 + 0.24 * len(table), 2.5)), np.arange(len(table))
    ax.set_yticks(places, [literal(name) for name in table.index])
    ax.set(ylim=(len(table) - 0.4, -0.6), ylabel=title)
    if not is_linear:
        ax.barh(places, table["relevance"], height=0.6, color=BLUE)
        ax.set_xlabel("relevance: sd of the log odds that depend on the column")
        return ax
    ax.axvline(0, color=GREY, lw=1)
    ax.hlines(places, table["lower"], table["upper"], color=BLUE)
    ax.plot(table["mean"], places, "o", color=BLUE, ms=5)
    shown = clf.classes_[1 if len(clf.classes_) == 2 else k]
    ax.set_xlabel(f"change in the log odds of {class_name(shown)} ({level:.0%} interval)")
    _add_odds_ratios(ax)
    return ax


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
    """The predicted probability along one column of X, with its band if there is a likelihood.

    Each call on the same axes adds a curve in a new colour.

    Parameters
    ----------
    model : a classifier, an adapted one, or a Pipeline that ends in one.
    column : its name or position. It may hold numbers, dates or levels.
    at : values for other columns, by name. The rest are at their median or commonest level.
    label : the class to show. By default the second of two, or all of more.
    """
    checks.tails(level)
    slices = Slices.of(X, np.random.default_rng(0))
    j, at = slices.position(column), dict({} if at is None else at)
    values, seen = _range(slices, j)
    fixed = {slices.position(name): value for name, value in at.items()}
    clf, rows = last_step(model, slices.through(len(values), fixed | {j: values}))
    chances, classes = clf.predict_proba(rows), clf.classes_
    band = (
        np.array(clf.predict_interval(rows, level)) if clf.state_.likelihood.is_likelihood else None
    )
    codes = [1] if len(classes) == 2 else list(range(len(classes)))
    codes = codes if label is None else [class_code(classes, label)]

    ax, given = axes(ax), [f"{name} = {value}" for name, value in at.items() if name != column]
    where, title = np.arange(len(values)) if seen is None else values, slices.title(j)
    if isinstance(values, pd.TimedeltaIndex):
        where, seen, title = values / DAY, seen / DAY, f"{title} (days)"
    for code in codes:
        order, name = len(ax.lines), [str(classes[code])] * (len(codes) > 1) + given[:3]
        style: dict[str, Any] = {"color": colour(order)}
        x = where + 0.1 * order if seen is None else where
        text = literal(", ".join(name + ["…"] * (len(given) > 3)) or "a typical row")
        ax.plot(x, chances[:, code], "o" if seen is None else "-", label=text, **style)
        if band is not None and seen is None:
            ax.vlines(x, *band[:, :, code], **style)
        elif band is not None:
            ax.fill_between(x, *band[:, :, code], alpha=0.18, lw=0, **style)
    if seen is None:
        ax.set_xticks(where, [literal(each) for each in values])
        ax.set_xlim(-0.5, len(values) - 0.5)
    else:
        ax.vlines(seen, 0, 0.02, color=GREY, lw=0.5, transform=ax.get_xaxis_transform())
    if isinstance(values, pd.DatetimeIndex):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator(), values.tz))
    ax.set_ylim(0, min(1.05 * ax.dataLim.ymax, 1.0))
    what = f"probability of {class_name(classes[codes[0]])}" if len(codes) == 1 else "probability"
    return finish(ax, title, what + f" ({level:.0%} interval)" * (band is not None))


def _named(table: pd.DataFrame, name: Any) -> np.ndarray:
    """The effect of this name, or the levels of this column."""
    found = np.asarray(table.index == str(name))
    if not (found := found if found.any() else table.index.str.startswith(f"{name}[")).any():
        raise ValueError(f"{name!r} is no effect shown here; they are {table.index[:20].tolist()}.")
    return found


def _add_odds_ratios(ax: Axes) -> None:
    """A second scale on top, where the effects are large enough for round ratios."""
    low, high = ax.get_xlim()
    if 1 < high - low < 20:
        steps = LogLocator(subs=(1, 2, 5) if high - low < 7 else (1,))
        ratios = steps.tick_values(np.exp(low), np.exp(high))
        top = ax.secondary_xaxis("top", xlabel="odds ratio")
        top.set_ticks(np.log(ratios), [f"{ratio:g}" for ratio in ratios])


def _range(slices: Slices, j: int) -> tuple[Any, Any]:
    """Values along column j, and those that X holds; or a column's levels, and None."""
    cells = slices.frame.iloc[:, j].dropna()
    if cells.empty:
        raise ValueError(f"{slices.title(j)} holds no values.")
    if slices.holds(j, NUMBERS):
        seen = np.unique(slices.numbers(j))
        return np.linspace(np.nanmin(seen), np.nanmax(seen), POINTS), seen
    if slices.holds(j, TIMES):
        times = pd.Index(cells.tolist())
        times = times if times.dtype.kind in "mM" else pd.to_datetime(times)
        shares = pd.Index(np.linspace(0, 1, POINTS))
        return times.min() + (times.max() - times.min()) * shares, times
    levels = cells.drop_duplicates()
    levels = levels[levels.astype(str).str.strip() != ""]
    key = None if isinstance(cells.dtype, pd.CategoricalDtype) else lambda each: each.astype(str)
    return levels.sort_values(key=key).array, None
