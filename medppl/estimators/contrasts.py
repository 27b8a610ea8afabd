"""`contrast`: the average change in risk if one column took another value."""

from typing import Any

import numpy as np
import pandas as pd

from medppl import checks
from medppl.estimators.effects import STATISTICS, ClassContrasts, Summary
from medppl.estimators.pipelines import last_step
from medppl.estimators.predictor import Predictor, read_weights
from medppl.estimators.risks import Subgroups, average_risks
from medppl.estimators.values import Variable
from medppl.stream.state import State
from medppl.tables.editing import as_table, cells_of, column_names, position, repeated
from medppl.tables.frames import check_aligned
from medppl.tables.labels import as_list

SCALES = {"difference": "Risk difference", "ratio": "Risk ratio", "odds ratio": "Odds ratio"}
RISKS = (1e-30, 1 - 1e-7)  # what single precision can tell from 0 and from 1


def contrast(
    clf: Any,
    X: Any,
    column: Any,
    values: Any = None,
    by: Any = None,
    scale: str = "difference",
    level: float = 0.95,
    *,
    event: Any = None,
    sample_weight: Any = None,
) -> pd.DataFrame:
    """The risk among X's rows had all of them one value of `column`, against had they the first.

    For each draw θ of the posterior, r(v) = mean_i P(event | x_i with the column set to v, θ). This
    is standardisation, or the g-formula (Robins, 1986). The rows are taken as given. The draws are
    seeded, so the same call gives the same table.

    Parameters
    ----------
    clf : a classifier with a likelihood, an adapted one, or a Pipeline that ends in one.
    column : a name or position among X's columns.
    values : those to compare, the reference first. By default every level, from `summary`'s
        reference; or for numbers and dates the quartiles, or all if there are five or fewer.
    by : subgroups: a column, a Series with a label for each row, or a list of those.
    scale : "difference", r(v) − r(v₀); "ratio", r(v) / r(v₀); or the "odds ratio" of those risks.
    level : the probability of the central credible interval.
    event : the class whose risk is meant. By default `summary`'s, or past two classes each.
    sample_weight : each row's weight in the average.

    Returns
    -------
    A row for each later value within each subgroup, and past two classes within each class. The
    columns are `mean`, `sd`, `lower`, `upper`, and `p_increase`, the probability that r(v) > r(v₀).
    """
    tails = checks.tails(level)
    checks.choice("scale", scale, SCALES)
    model = last_step(clf)[0]
    if not isinstance(model, Predictor):
        raise TypeError(f"contrast takes a medppl classifier; got {type(model).__name__}.")
    model._need_likelihood("Contrasts")
    events = event_codes(model.state_, event)

    X = as_table(X)
    n_rows = X.shape[0]
    if n_rows == 0:
        raise ValueError("X has no rows to average over.")
    names = column_names(X)
    j = position(column, names)
    as_seen = model._read(last_step(clf, X)[1])
    variable = Variable.of(clf, X, j)
    values = variable.default_values() if values is None else variable.checked(values)
    codes, subgroups = _subgroups(X, by)
    weights = read_weights(X, sample_weight, n_rows)
    if not np.bincount(codes, weights).all():
        raise ValueError("sample_weight is zero for all of a group's rows, so it has no average.")

    # One table holds every value's rows, so that a new level has one code in all of them.
    rows = model._read(last_step(clf, repeated(X, j, values))[1])
    cells = (len(subgroups) * np.arange(len(values))[:, None] + codes).ravel()
    groups = Subgroups.weighted(cells, np.tile(weights, len(values)))
    risks = average_risks(model, rows, groups, events, as_seen)
    if not np.isfinite(risks).all():
        raise ValueError("X has values so large that their scores overflow.")
    risks = risks.reshape(len(values), len(subgroups), len(events), -1).transpose(2, 1, 0, 3)
    statistics = np.concatenate([_described(each, scale, tails) for each in risks])

    name = str(names[j]) if hasattr(X, "columns") else f"x{j}"
    classes = as_list(model.classes_)
    labels = [classes[code] for code in events]
    keys = [pd.DataFrame({"class": labels})] if len(classes) > 2 else []
    index = _index([*keys, subgroups, pd.DataFrame({name: values[1:]})])
    table = Summary(statistics, index, [*STATISTICS, "p_increase"])
    what = repr(labels[0]) if len(labels) == 1 else "each class"
    table.attrs = {
        "caption": f"{SCALES[scale]} of {what} against {name} = {value_text(values[0])}, averaged "
        f"over {n_rows:,} row{'s' * (n_rows > 1)}, with {100 * level:g}% intervals.",
        "event": labels[0] if len(labels) == 1 else None,
        "column": name,
        "reference": values[0],
        "scale": scale,
        "level": level,
    }
    return table


def event_codes(state: State, event: Any) -> list[int]:
    """The classes whose risks are shown: the `event`; or `summary`'s of two, and all of more."""
    if event is None and len(state.classes) > 2:
        return state.inputs.ordered_codes
    return ClassContrasts.of(state, event).events


def value_text(value: Any) -> str:
    """A column's value in a caption or on an axis."""
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{round(value, 1):.12g}"
    if isinstance(value, pd.Timestamp) and value == value.normalize():
        return str(value.date())
    return str(value)


def _subgroups(X: Any, by: Any) -> tuple[np.ndarray, pd.DataFrame]:
    """Each row's subgroup, and a row of keys for each subgroup. Gaps form one of their own."""
    given = [] if by is None else by if isinstance(by, list | tuple) else [by]
    if not given:
        return np.zeros(X.shape[0], dtype=int), pd.DataFrame(index=[0])
    keys = pd.concat([_key(X, each) for each in given], axis=1)
    columns = [cells for _, cells in keys.items()]
    codes = keys.groupby(columns, observed=True, dropna=False).ngroup().to_numpy()
    return codes, keys.iloc[np.unique(codes, return_index=True)[1]]


def _key(X: Any, by: Any) -> pd.Series:
    if np.ndim(by) == 0:
        j = position(by, column_names(X))
        return cells_of(X, j) if hasattr(X, "columns") else cells_of(X, j).rename(f"x{j}")
    if np.shape(by) != (X.shape[0],):
        raise ValueError(f"by needs a label for each of {X.shape[0]:,} rows; got {np.shape(by)}.")
    check_aligned(X, by, "by")
    labels = cells_of(by.to_frame() if hasattr(by, "to_frame") else pd.DataFrame({0: by}), 0)
    return labels.rename(getattr(by, "name", None) or "group")


def _described(risks: np.ndarray, scale: str, tails: list[float]) -> np.ndarray:
    """The table's rows, from risks with the axes (subgroup, value, draw)."""
    p_increase = np.mean(risks[:, 1:] > risks[:, :1], axis=2)
    if scale == "difference":
        draws = risks[:, 1:] - risks[:, :1]
    else:
        risks = risks.clip(*RISKS)
        measure = risks if scale == "ratio" else risks / (1 - risks)
        draws = measure[:, 1:] / measure[:, :1]
    lower, upper = np.quantile(draws, tails, axis=2)
    statistics = [draws.mean(axis=2), draws.std(axis=2, ddof=1), lower, upper, p_increase]
    return np.column_stack([each.ravel() for each in statistics])


def _index(parts: list[pd.DataFrame]) -> pd.Index:
    """Every combination of the parts' rows, with the last changing fastest."""
    places = np.indices([len(part) for part in parts]).reshape(len(parts), -1)
    taken = [part.iloc[rows] for part, rows in zip(parts, places, strict=True)]
    levels = [pd.Index(cells) for part in taken for _, cells in part.items()]
    return levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
