"""The values of one column that a question compares."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from medppl.estimators.pipelines import last_step
from medppl.stream.state import State
from medppl.tables import text
from medppl.tables.column import Column, Content
from medppl.tables.editing import cells_of, column_names
from medppl.tables.frames import opened
from medppl.terms.building import FACTOR_LEVELS
from medppl.terms.levels import Factor, Flag, Pooled

MOST_LEVELS = 50  # that are compared without being named
QUARTILES = [0.25, 0.5, 0.75]


class Variable(NamedTuple):
    """A column of the user's table: its `cells`, and its `levels` in order unless it is a quantity.

    `trained` holds its numbers in the rows that the model keeps, where those are known.
    """

    cells: pd.Series
    levels: list[Any] | None
    is_time: bool
    trained: np.ndarray

    @classmethod
    def of(cls, model: Any, X: Any, j: int) -> Variable:
        """Column j of X. Its levels are the model's, in `summary`'s order, and then any others."""
        cells = cells_of(X, j)
        content = _content(cells)
        own = Column(cells.name, "category", content.levels, content.declared)
        levels = [own.levels[code] for code in own.order] if content.kind == "category" else None
        state = last_step(model)[0].state_
        column = model_column(model, column_names(X), j)
        trained = np.zeros(0)
        if column is None:
            return cls(cells, levels, content.kind == "time", trained)

        kind = state.schema.column(column).kind
        known = _model_levels(state, column)
        is_direct = not has_transformers(model)
        if known is not None:
            held = levels or np.unique(content.values[~np.isnan(content.values)]).tolist()
            spellings = set(map(text.spelling, known))
            others = [each for each in held if text.spelling(each) not in spellings]
            if is_direct or len(others) < len(held):
                levels = known + others
        elif is_direct and kind == "number":
            levels = None  # text may stand for numbers
            trained = cells_of(state.inputs.memory.kept.rows, column).dropna().to_numpy()
        return cls(cells, levels, content.kind == "time", trained)

    def default_values(self) -> list[Any]:
        """Every level; a quantity's few distinct values; or else its quartiles."""
        name = self.cells.name
        if self.levels is not None and len(self.levels) > MOST_LEVELS:
            raise ValueError(
                f"Column {name!r} has {len(self.levels):,} levels. Name those to compare in values."
            )
        values = self.levels
        if values is None:
            present = self.cells.dropna()
            present = present if self.is_time else pd.to_numeric(present)
            if present.nunique() < 2 and len(self.trained):
                present = pd.Series(self.trained)
            values = _quartiles(present.sort_values())
        if len(values) < 2:
            raise ValueError(f"Column {name!r} does not vary. Name what to compare in values.")
        return values

    def checked(self, values: Any) -> list[Any]:
        """The user's values, as the column would hold them."""
        is_list = isinstance(values, Iterable) and not isinstance(values, str | set | dict)
        found = [self.value(each) for each in values] if is_list else []
        if len(found) < 2 or len(set(found)) < len(found):
            raise ValueError(
                f"values must list two or more different values, reference first; got {values!r}."
            )
        return found

    def value(self, given: Any) -> Any:
        """One of the user's values, as the column would hold it."""
        name = self.cells.name
        if np.ndim(given) or pd.isna(given):
            raise ValueError(f"{given!r} is no value for column {name!r}.")
        if self.levels is not None:
            return self._level(given)
        if self.is_time:
            return self._time(given)
        if not isinstance(given, int | float | np.number | np.bool_) or not np.isfinite(given):
            raise ValueError(f"Column {name!r} holds finite numbers, and {given!r} is none.")
        return given

    def _level(self, given: Any) -> Any:
        assert self.levels is not None
        declared = self.cells.cat.categories.tolist() if hasattr(self.cells, "cat") else []
        levels = {text.spelling(each): each for each in [*declared, *self.levels]}
        spelling = text.spelling(given.item() if isinstance(given, np.generic) else given)
        if spelling not in levels:
            nearest = [levels[each] for each in get_close_matches(spelling, levels, 3, cutoff=0)]
            raise ValueError(
                f"Column {self.cells.name!r} has no level {given!r}. The nearest are {nearest}."
            )
        return levels[spelling]

    def _time(self, given: Any) -> Any:
        if isinstance(given, int | float | np.number):
            raise ValueError(f"Column {self.cells.name!r} holds times, and {given!r} is none.")
        example = self.cells.dropna().iloc[0]
        if isinstance(example, pd.Period):
            return pd.Period(given, example.freq)
        if hasattr(example, "total_seconds"):
            return pd.Timedelta(given)
        time = pd.Timestamp(given)
        zone = getattr(example, "tzinfo", None)
        return time.tz_convert(zone) if time.tzinfo else time.tz_localize(zone)


def has_transformers(model: Any) -> bool:
    """Whether X is changed on its way to the classifier."""
    match model:
        case FrozenEstimator():
            return has_transformers(model.estimator)
        case Pipeline():
            return len(model) > 1 or has_transformers(model[-1])
    return False


def model_column(model: Any, names: list[Any], j: int) -> int | None:
    """The classifier's column that is the user's j-th; past transformers, one of the same name."""
    schema = last_step(model)[0].state_.schema
    labels = [str(name) for name in schema.names or ()]
    if has_transformers(model):
        labels = [label.rpartition("__")[2] for label in labels]  # as in "remainder__arm"
    if str(names[j]) in labels:
        return labels.index(str(names[j]))
    return None if has_transformers(model) or j >= schema.width else j


def _content(cells: pd.Series) -> Content:
    table = opened(cells.to_frame())[1]
    return Content.of(table[0] if isinstance(table, list) else table @ np.ones(1), cells.name)


def _model_levels(state: State, column: int) -> list[Any] | None:
    """The levels that have weights, with the reference first; None for a quantity."""
    for term in state.features.terms.all:
        if not isinstance(term, Flag | Factor | Pooled) or term.column != column:
            continue
        cells = [term.level] if isinstance(term, Flag) else term.levels.tolist()
        cells = cells if isinstance(term, Pooled) else [term.reference, *cells]
        cells = [cell for cell in dict.fromkeys(cells) if np.isfinite(cell)]
        if column in state.schema.categories:
            return [state.schema.categories[column].levels[int(cell)] for cell in cells]
        return [int(cell) if cell.is_integer() else cell for cell in cells]
    return None


def _quartiles(ordered: pd.Series) -> list[Any]:
    """Cells of a sorted column. Where most rows hold one value, those of its distinct values."""
    distinct = ordered.drop_duplicates()
    if len(distinct) <= FACTOR_LEVELS:
        return distinct.tolist()

    def quartiles(cells: pd.Series) -> list[Any]:
        return cells.iloc[np.round(np.multiply(QUARTILES, len(cells) - 1)).astype(int)].tolist()

    found = quartiles(ordered)
    return list(dict.fromkeys(found if found[0] != found[-1] else found[:1] + quartiles(distinct)))
