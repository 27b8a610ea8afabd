"""Forests: of a model's effects in log odds, or of a table of contrasts."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import Locator, LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from medppl import checks
from medppl.estimators.contrasts import value_text
from medppl.estimators.effects import ClassContrasts
from medppl.estimators.pipelines import last_step
from medppl.plots.style import (
    BLUE,
    COLOURS,
    GREY,
    MOST_TICKS,
    axes,
    class_code,
    class_name,
    colour,
    interval_name,
    literal,
)
from medppl.stream.review import NoUncertaintyError
from medppl.stream.state import State
from medppl.terms.base import level_name
from medppl.terms.levels import Factor, Flag
from medppl.terms.smooth import Smooth

ENDS = ["mean", "lower", "upper"]
NAMED_REFERENCES = 6
LINE_WIDTH = 60  # in letters


def effects(
    model: Any,
    columns: Sequence[Any] | None = None,
    *,
    per: Mapping[Any, float] | None = None,
    label: Any = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """A forest of `summary`'s effects, a kernel model's relevances, or a table from `contrast`.

    Parameters
    ----------
    model : a classifier, a Pipeline that ends in one, or the table, which is drawn as it is.
    columns : names of columns, products or effects. A pooled column's levels are shown only if it
        is named. By default all other effects are, or of many the clearest 40.
    per : a step for some columns in place of one unit, such as {"age": 10}.
    label : the class whose log odds are shown, as `summary`'s `event`.
    """
    if isinstance(model, pd.DataFrame):
        if columns is not None or per is not None:
            raise ValueError(
                "A table is drawn whole. Choose its rows with .loc, not columns or per."
            )
        return _contrasts(model, label, ax)
    checks.tails(level)
    clf = last_step(model)[0]
    state = clf.state_
    if label is not None:
        class_code(state.classes, label)
    elif len(state.classes) > len(COLOURS) + 1:
        label = state.classes[state.inputs.ordered_codes[-1]]
    columns = [columns] if isinstance(columns, str) else columns
    if state.inputs.options.kernel != "linear":
        return _relevances(clf.summary()["relevance"].dropna(), columns, ax)

    contrasts = ClassContrasts.of(state, label)
    names, values = _described(clf, contrasts, label, level)
    rows, title = _chosen(state, names, values, columns)
    ticks = _trends(state, names[rows])
    values = values[:, rows]
    for name, step in (per or {}).items():
        is_named = _named(names[rows], name) | _products_of(names[rows], name)
        values[:, is_named] *= checks.number(f"per[{name!r}]", step, above=0)
        ticks = ticks.where(~is_named, ticks + f", per {step:g}")

    events = [class_name(state.classes[code]) for code in contrasts.events]
    ax = _forest(values, ticks, title, events, 0.0, ax)
    what = events[0] if len(events) == 1 else "each class"
    text = (
        f"change in the log odds of {what} against {class_name(state.classes[contrasts.reference])}"
    )
    notes = [interval_name(level)] if np.isfinite(values[..., 1]).any() else []
    notes += _references(state, names[rows])
    ax.set_xlabel(f"{text}\n{fill('; '.join(notes), LINE_WIDTH)}".strip())
    _add_odds_ratios(ax)
    return ax


def _described(
    clf: Any, contrasts: ClassContrasts, label: Any, level: float
) -> tuple[pd.Index, np.ndarray]:
    """The effects' names, and their ENDS with the axes (event, effect, end)."""
    try:
        table = clf.summary(level, label)
    except NoUncertaintyError:
        state = clf.state_
        terms = state.features.terms
        weights = state.likelihood.C * contrasts.matrix @ state.posterior.mean
        if state.features.basis:
            raise
        means = terms.in_user_units(weights, state.schema)[:, :-1]
        return pd.Index(terms.effects(state.schema).names), means[..., None] * [1, np.nan, np.nan]
    values = table[ENDS].to_numpy(copy=True).reshape(len(contrasts.events), -1, len(ENDS))
    return table.index.get_level_values(-1)[: values.shape[1]], values


def _chosen(
    state: State, names: pd.Index, values: np.ndarray, columns: Sequence[Any] | None
) -> tuple[np.ndarray, str]:
    """The positions of the effects to show, and what to call them."""
    if columns is not None:
        return np.concatenate([np.flatnonzero(_named(names, each)) for each in columns]), "effect"
    terms = state.features.terms
    all_names, _, term = terms.effects(state.schema)
    is_scaled = np.array([each.hyperprior is not None for each in terms.all])[term]
    shown = pd.Index(all_names) if is_scaled.all() else pd.Index(all_names)[~is_scaled]
    rows = np.flatnonzero(names.isin(shown) & ~names.duplicated())
    if len(rows) <= MOST_TICKS:
        return rows, "effect"
    mean, lower, upper = np.moveaxis(values[:, rows], -1, 0)
    clarity = np.abs(mean / np.nan_to_num(upper - lower, nan=1.0)).max(axis=0)
    clearest = np.sort(np.argsort(-clarity)[:MOST_TICKS])
    word = "largest" if np.isnan(lower).all() else "clearest"
    return rows[clearest], f"the {word} {MOST_TICKS} of {len(rows):,} effects"


def _named(names: pd.Index, name: Any) -> np.ndarray:
    """The effect of this name, or the levels of this column or product."""
    wanted = str(name)
    bare = names.str.replace(r"\[.*?\]", "", regex=True)
    for found in names == wanted, bare == wanted, names.str.startswith(f"{wanted}["):
        if found.any():
            return np.asarray(found)
    nearest = get_close_matches(wanted, [*bare.unique()], 3, cutoff=0)
    raise ValueError(f"{name!r} is no effect shown here. The nearest are {nearest}.")


def _products_of(names: pd.Index, name: Any) -> np.ndarray:
    escaped = re.escape(str(name))
    return np.asarray(names.str.contains(f"^{escaped}:|:{escaped}$"))


def _trends(state: State, names: pd.Index) -> pd.Index:
    """With the lines of smooth columns marked, since a curve has no one slope."""
    curves = [term for term in state.features.terms.derived if isinstance(term, Smooth)]
    is_curved = names.isin([state.schema.label(term.column) for term in curves])
    return names.where(~is_curved, names + " (trend of a curve)")


def _references(state: State, names: pd.Index) -> list[str]:
    """A note that names the levels which these effects are measured against, if there are any."""
    schema = state.schema
    found = [
        level_name(schema, term.column, term.reference)
        for term in state.features.terms.factors
        if isinstance(term, Flag | Factor)
        and names.str.contains(f"(?:^|:){re.escape(schema.label(term.column))}\\[").any()
    ]
    text = ", ".join(found[:NAMED_REFERENCES] + ["…"] * (len(found) > NAMED_REFERENCES))
    return [literal(f"levels against {text}")] if found else []


def _relevances(relevance: pd.Series, columns: Sequence[Any] | None, ax: Axes | None) -> Axes:
    title = "column"
    if columns is not None:
        relevance = pd.concat([relevance[_named(relevance.index, name)] for name in columns])
    elif len(relevance) > MOST_TICKS:
        title = f"the clearest {MOST_TICKS} of {len(relevance):,} columns"
        relevance = relevance[relevance.rank(ascending=False, method="first") <= MOST_TICKS]
    ax = _rows(relevance.index, title, 1, ax)
    ax.barh(range(len(relevance)), relevance, height=0.6, color=BLUE)
    ax.set_xlabel("relevance: sd of the log odds that depend on the column")
    return ax


def _contrasts(table: pd.DataFrame, label: Any, ax: Axes | None) -> Axes:
    about = table.attrs
    if "scale" not in about or not set(ENDS) <= set(table.columns) or table.empty:
        raise ValueError("The table must be rows of one that medppl.contrast gave.")
    event = about["event"]
    if label is not None and label != event:
        if event is not None:
            raise ValueError(f"The table concerns {event!r}. Give contrast event={label!r}.")
        table = table.xs(label, level=0)
        event = label

    *groups, column = table.index.names
    ticks = []
    for key in table.index:
        *keys, value = key if groups else (key,)
        where = [f"{name} = {value_text(each)}" for name, each in zip(groups, keys, strict=True)]
        ticks.append(", ".join([*where, value_text(value)]))
    is_ratio = about["scale"] != "difference"
    values = table[ENDS].to_numpy()[None]
    ax = _forest(values, pd.Index(ticks), literal(column), [], 1.0 * is_ratio, ax)
    if is_ratio:
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(_ratio_ticks(*np.log(ax.get_xlim())))
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        ax.xaxis.set_minor_locator(NullLocator())
    measure = about["scale"] if about["scale"] == "odds ratio" else f"risk {about['scale']}"
    what = "each class" if "class" in table.index.names else "the chosen class"
    what = what if event is None else class_name(event)
    reference = literal(f"{about['column']} = {value_text(about['reference'])}")
    ax.set_xlabel(f"{measure} of {what} ({interval_name(about['level'])})\nagainst {reference}")
    return ax


def _forest(
    values: np.ndarray, ticks: pd.Index, title: str, events: list[str], null: float, ax: Axes | None
) -> Axes:
    """ENDS with the axes (event, row, end). Rows that are too many to name are sorted instead."""
    n_events, n_rows, _ = values.shape
    is_crowded = n_rows > 2 * MOST_TICKS
    if is_crowded:
        values = values[:, np.argsort(values[-1, :, 0])]
        ax = axes(ax)
        ax.set(yticks=[], ylabel=f"{title}: {n_rows:,} rows, in order of size")
    else:
        ax = _rows(ticks, title, n_events, ax)
    ax.axvline(null, color=GREY, lw=1)
    for k, (mean, lower, upper) in enumerate(values.transpose(0, 2, 1)):
        places = np.arange(n_rows) + 0.7 * (k - (n_events - 1) / 2) / n_events
        if np.isfinite(lower).any():
            ax.hlines(places, lower, upper, color=colour(k), alpha=0.3 if is_crowded else 1)
        name = events[k] if n_events > 1 else None
        ax.plot(mean, places, "o", color=colour(k), ms=2 if is_crowded else 5, label=name)
    if n_events > 1:
        ax.legend(fontsize="small")
    return ax


def _rows(ticks: pd.Index, title: str, n_events: int, ax: Axes | None) -> Axes:
    """Axes with a named row for each tick, from the top down."""
    ax = axes(ax, height=max(1.5 + (0.14 + 0.1 * n_events) * len(ticks), 2.5))
    ax.set_yticks(range(len(ticks)), [literal(name) for name in ticks])
    ax.set(ylim=(len(ticks) - 0.4, -0.6), ylabel=title)
    return ax


def _ratio_ticks(low: float, high: float) -> Locator:
    """Round ratios, for an axis between these logs."""
    if high - low < 1.2:
        return MaxNLocator(6, steps=[1, 2, 5, 10])
    if high - low < 2.5:
        return LogLocator(subs=(1, 1.5, 2, 3, 5, 7))
    return LogLocator(subs=(1, 2, 5) if high - low < 7 else (1,))


def _add_odds_ratios(ax: Axes) -> None:
    """A second scale on top, where the effects are large enough for round ratios."""
    low, high = ax.get_xlim()
    if 1.2 <= high - low < 20:
        ratios = _ratio_ticks(low, high).tick_values(np.exp(low), np.exp(high))
        top = ax.secondary_xaxis("top", xlabel="odds ratio")
        top.set_ticks(np.log(ratios), [f"{ratio:g}" for ratio in ratios])
