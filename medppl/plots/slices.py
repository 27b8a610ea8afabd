"""Rows that differ from a typical row of the user's table in a column or two."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from medppl import checks
from medppl.features.kernels import dense
from medppl.plots.style import literal, position
from medppl.tables.frames import opened
from medppl.terms.strays import find_strays

MAX_ROWS = 3_000
NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal")
TIMES = ("datetime64", "datetime", "date", "timedelta64", "timedelta")


@dataclass(frozen=True)
class Slices:
    """`frame` holds the rows at `shown` of a table of `n_rows`: all, or a sample of MAX_ROWS."""

    frame: pd.DataFrame
    shown: np.ndarray
    n_rows: int
    is_named: bool

    @classmethod
    def of(cls, X: Any, rng: np.random.Generator) -> Slices:
        names, table = opened(X)
        n_rows = len(table[0]) if isinstance(table, list) else table.shape[0]
        if n_rows == 0:
            raise ValueError("X has no rows to plot.")
        shown = np.sort(rng.permutation(n_rows)[:MAX_ROWS])
        if isinstance(X, pd.DataFrame):
            frame = X.iloc[shown]
        elif isinstance(table, list):
            frame = pd.DataFrame(dict(enumerate(cells[shown] for cells in table)))
        else:
            checks.fits("The plot's rows", (4 * MAX_ROWS, table.shape[1]), "Plot fewer columns.")
            frame = pd.DataFrame(dense(table[shown]))
        return cls(frame.set_axis(names, axis=1) if names else frame, shown, n_rows, bool(names))

    def position(self, column: Any) -> int:
        return position(column, self.frame.columns.tolist())

    def title(self, j: int) -> str:
        return literal(self.frame.columns[j]) if self.is_named else f"column {j}"

    def holds(self, j: int, kinds: tuple[str, ...]) -> bool:
        """Whether column j is of NUMBERS or of TIMES."""
        return infer_dtype(self.frame.iloc[:, j].dropna()) in kinds

    def numbers(self, j: int) -> np.ndarray:
        """Column j, with NaN for a stray cell, which would squeeze the rest into a corner."""
        values = pd.to_numeric(self.frame.iloc[:, j]).to_numpy(float, na_value=np.nan)
        strays = find_strays(values[:, None], np.array([0])).get(0, ())
        return np.where(np.isin(values, strays), np.nan, values)

    def typical(self) -> pd.DataFrame:
        """One row, of each column's median or commonest level."""

        def cell(j: int) -> pd.Series:
            column = self.frame.iloc[:, j].reset_index(drop=True)
            present = column.dropna()
            if present.empty:
                return column[:1]
            if self.holds(j, NUMBERS + TIMES):
                return present.sort_values().iloc[[len(present) // 2]].reset_index(drop=True)
            codes = pd.factorize(present)[0]
            return present[codes == np.bincount(codes).argmax()][:1].reset_index(drop=True)

        return pd.concat(map(cell, range(self.frame.shape[1])), axis=1)

    def through(self, count: int, values: Mapping[int, Any]) -> Any:
        """`count` typical rows, but for these values of the columns at these positions."""
        rows = self.typical().iloc[np.zeros(count, dtype=int)].reset_index(drop=True)
        for j, value in values.items():
            rows.isetitem(j, value)
        return self.as_given(rows)

    def as_given(self, rows: pd.DataFrame) -> Any:
        """The rows without names, if X had none."""
        return rows if self.is_named else rows.to_numpy()
