"""Rows that differ from a typical row of the user's table in a column or two."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from scipy import sparse

from medppl import checks
from medppl.estimators.pipelines import last_step
from medppl.estimators.values import has_transformers, model_column
from medppl.plots.style import literal
from medppl.tables.editing import as_table, cells_of, position
from medppl.tables.frames import opened
from medppl.terms.building import FACTOR_LEVELS
from medppl.terms.levels import Pooled
from medppl.terms.strays import find_strays

MAX_ROWS = 3_000
NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal")
TIMES = ("datetime64", "datetime", "date", "timedelta64", "timedelta")


@dataclass(frozen=True)
class Slices:
    """`frame` holds the `rows` of a table of `n_rows`: all, or of a sparse one a sample.

    `kind` is the type in which the model is given rows, since a Pipeline may need X's own.
    """

    frame: pd.DataFrame
    rows: np.ndarray
    n_rows: int
    kind: type

    @classmethod
    def of(cls, X: Any) -> Slices:
        X = as_table(X)
        n_rows = X.shape[0]
        if n_rows == 0:
            raise ValueError("X has no rows to plot.")
        rows = np.arange(n_rows)
        if sparse.issparse(X):
            checks.fits("The plot's rows", (4 * MAX_ROWS, X.shape[1]), "Plot fewer columns.")
            rows = sample(n_rows)
            X = X[rows].toarray()
        if isinstance(X, np.ndarray):
            return cls(pd.DataFrame(X), rows, n_rows, np.ndarray)
        if isinstance(X, pd.DataFrame):
            return cls(X, rows, n_rows, pd.DataFrame)
        frame = pd.DataFrame(dict(zip(X.columns, opened(X)[1], strict=True)))
        return cls(frame, rows, n_rows, type(X))

    def position(self, column: Any) -> int:
        return position(column, self.frame.columns.tolist())

    def title(self, j: int) -> str:
        return f"column {j}" if self.kind is np.ndarray else literal(self.frame.columns[j])

    def holds(self, j: int, kinds: tuple[str, ...]) -> bool:
        """Whether column j is of NUMBERS or of TIMES."""
        return infer_dtype(self.frame.iloc[:, j].dropna()) in kinds

    def numbers(self, j: int) -> np.ndarray:
        """Column j, with NaN for a stray cell, which would squeeze the rest into a corner."""
        values = pd.to_numeric(cells_of(self.frame, j)).to_numpy(float, na_value=np.nan)
        strays = find_strays(values[:, None], np.array([0])).get(0, ())
        return np.where(np.isin(values, strays), np.nan, values)

    def through(self, count: int, values: Mapping[int, Any]) -> Any:
        """`count` typical rows, but for these values of the columns at these positions."""
        typical = pd.concat(map(self._typical, range(self.frame.shape[1])), axis=1)
        return self.changed(typical.iloc[np.zeros(count, dtype=int)], values)

    def changed(self, rows: pd.DataFrame, values: Mapping[int, Any]) -> Any:
        """The rows with these values, in a table of X's kind."""
        rows = rows.reset_index(drop=True)
        for j, value in values.items():
            rows.isetitem(j, value)
        if self.kind is np.ndarray:
            return rows.to_numpy()
        if self.kind is pd.DataFrame:
            return rows
        cells = rows.astype(object).where(rows.notna(), None)
        return self.kind(cells.to_dict("list"), strict=False)  # Polars, without need of pyarrow

    def free_pooled_columns(self, model: Any, fixed: Mapping[int, Any]) -> list[int]:
        """The classifier's pooled columns that these values of X's columns leave open.

        No level of such a column is typical. A model that reports no effects also pools a column of
        a few levels, which counts as a factor here.
        """
        state = last_step(model)[0].state_
        fewest = 0 if state.inputs.options.reports_effects else FACTOR_LEVELS
        terms = [term for term in state.features.terms.derived if isinstance(term, Pooled)]
        pooled = sorted({term.column for term in terms if len(term.levels) > fewest})
        if pooled and has_transformers(model):
            clf, rows = last_step(model, self.changed(self.frame, fixed))
            cells = clf._read(rows)
            return [j for j in pooled if len(np.unique(cells[:, j])) > 1]
        given = [model_column(model, self.frame.columns.tolist(), j) for j in fixed]
        return [j for j in pooled if j not in given]

    def _typical(self, j: int) -> pd.Series:
        """One cell: the column's median, or the first in order of its commonest levels."""
        cells = cells_of(self.frame, j)
        present = cells.dropna()
        if present.empty:
            return cells[:1]
        if self.holds(j, NUMBERS + TIMES):
            middle = len(present) // 2
            row = np.argpartition(present.to_numpy(), middle)[middle]
        else:
            is_declared = isinstance(present.dtype, pd.CategoricalDtype)
            codes = pd.factorize(present if is_declared else present.astype(str), sort=True)[0]
            row = np.argmax(codes == np.bincount(codes).argmax())
        return present.iloc[[row]].reset_index(drop=True)


def sample(n_rows: int) -> np.ndarray:
    """The positions of as many rows as a figure can show."""
    return np.sort(np.random.default_rng(0).permutation(n_rows)[:MAX_ROWS])
