"""A user's table with some cells changed, still of its own type, as a Pipeline may need it."""

from collections.abc import Sequence
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from medppl import checks
from medppl.tables.frames import in_memory, opened


def as_table(X: Any) -> Any:
    """A pandas or Polars frame as it is, and anything else as a dense or sparse array."""
    X = in_memory(X)
    names, table = opened(X)
    if names is not None:
        return X
    return np.column_stack(table) if isinstance(table, list) else table


def position(column: Any, names: Sequence[Any]) -> int:
    """A column's place, from its name or else its position. An array's may be "x0", "x1", ..."""
    names = list(names)
    if column in names:
        return names.index(column)
    if isinstance(column, Integral) and 0 <= int(column) < len(names):
        return int(column)
    is_unnamed = names == list(range(len(names)))
    labels = [f"x{name}" if is_unnamed else str(name) for name in names]
    if column in labels:
        return labels.index(column)
    nearest = get_close_matches(str(column), labels, 3, cutoff=0)
    raise ValueError(f"There is no column {column!r}. The nearest are {nearest}.")


def column_names(X: Any) -> list[Any]:
    """An array's are the positions."""
    return list(getattr(X, "columns", range(X.shape[1])))


def cells_of(X: Any, j: int) -> pd.Series:
    """Column j under its name, indexed from 0. Blank text is a gap."""
    name = column_names(X)[j]
    if isinstance(X, pd.DataFrame):
        cells = X.iloc[:, j].reset_index(drop=True)
    else:
        table = opened(X[:, [j]])[1]
        table = table.toarray() if isinstance(table, sparse.csr_array) else table
        cells = pd.Series(table[0] if isinstance(table, list) else table[:, 0], name=name)
    cells = cells.infer_objects()
    if cells.dtype.kind in "biufmM":
        return cells
    blanks = [each for each in cells.unique() if isinstance(each, str) and not each.strip()]
    return cells.mask(cells.isin(blanks))


def repeated(X: Any, j: int, values: Sequence[Any]) -> Any:
    """All of X's rows once for each of the `values`, which column j then holds."""
    n_rows = X.shape[0]
    rows = np.tile(np.arange(n_rows), len(values))
    which = np.repeat(np.arange(len(values)), n_rows)
    if sparse.issparse(X):
        cells = checks.floats("values", values)[which, None]
        copies = X[rows]
        return sparse.hstack([copies[:, :j], sparse.csr_array(cells), copies[:, j + 1 :]], "csr")

    checks.fits("A copy of X for each value", (len(rows), X.shape[1]), "Give fewer rows or values.")
    if isinstance(X, np.ndarray):
        copies = X[rows]
        copies[:, j] = np.array(values, dtype=X.dtype)[which]
        return copies
    if isinstance(X, pd.DataFrame):
        column = pd.Series(values)
        dtype = X.dtypes.iloc[j]
        if isinstance(dtype, pd.CategoricalDtype):
            categories = pd.Index([*dtype.categories, *values]).unique()
            column = column.astype(pd.CategoricalDtype(categories, dtype.ordered))
        frame = X.iloc[rows].reset_index(drop=True)
        frame.isetitem(j, column.array[which])
        return frame

    old = X.to_series(j)
    new = type(old)(old.name, list(values), strict=False)
    if old.dtype.is_temporal():
        new = new.cast(old.dtype)
    elif type(old.dtype).__name__ in ("Enum", "Categorical"):
        cast = new.cast(old.dtype, strict=False)
        new = new if cast.has_nulls() else cast
    return X[rows].with_columns(new.gather(which))
