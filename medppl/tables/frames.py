"""What differs between pandas, Polars, pyarrow, NumPy and SciPy, taken away."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.validation import check_array

type Cells = np.ndarray | pd.Categorical
type Table = np.ndarray | sparse.csr_array | list[Cells]


def opened(X: Any) -> tuple[tuple[Any, ...] | None, Table]:
    """The columns' names, if any; and X as a float matrix if it is one, or else by column."""
    if type(X) is np.ndarray and X.dtype == float and X.ndim == 2 and X.size:
        return None, X
    if hasattr(X, "column_names"):  # pyarrow
        X = X.to_pandas()
    if isinstance(X, pd.DataFrame) and X.shape[1]:
        names, dtypes = tuple(X.columns.tolist()), set(X.dtypes.tolist())
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
            return names, X.to_numpy(float)
        if all(isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in dtypes):
            return names, sparse.csr_array(X.sparse.to_coo(), dtype=float)
        return names, [_from_pandas(column) for _, column in X.items()]
    if hasattr(X, "get_columns") and X.width:  # Polars
        return tuple(X.columns), [_from_polars(column) for column in X.get_columns()]
    if np.ma.isMaskedArray(X):
        X = np.where(np.ma.getmaskarray(X), np.nan, X.data.astype(object))
    elif isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.array(X, dtype=object)  # or the numbers beside a text would become text
    X = check_array(X, "csr", dtype=None, ensure_all_finite=False, ensure_min_samples=0)
    if sparse.issparse(X):
        return None, sparse.csr_array(X, dtype=float)
    return None, X.astype(float, copy=False) if X.dtype.kind in "biuf" else list(X.T)


def row_labels(X: Any) -> np.ndarray | None:
    """A frame's index, if it has one."""
    return X.index.to_numpy(copy=True) if isinstance(X, pd.DataFrame | pd.Series) else None


def check_aligned(X: Any, other: Any, name: str) -> None:
    """Refuse values whose index shows that they belong to X's rows in another order."""
    if not (isinstance(X, pd.DataFrame) and isinstance(other, pd.Series | pd.DataFrame)):
        return
    ours, theirs = X.index, other.index
    if len(ours) != len(theirs) or ours.nlevels != theirs.nlevels or ours.equals(theirs):
        return
    if ours.isin(theirs).all() and theirs.isin(ours).all():
        raise ValueError(
            f"The indexes of X and {name} hold the same labels in another order. Pass "
            f"{name}.loc[X.index] to pair them by label, or {name}.to_numpy() by position."
        )


def _from_pandas(column: pd.Series) -> Cells:
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return column.array
    if isinstance(dtype, pd.PeriodDtype):
        return column.dt.to_timestamp().to_numpy()
    if isinstance(dtype, pd.DatetimeTZDtype):
        return column.dt.tz_convert(None).to_numpy()
    if dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    return column.array if isinstance(dtype, pd.StringDtype) else column.to_numpy()


def _from_polars(column: Any) -> Cells:
    kind = type(column.dtype).__name__
    if kind in ("Enum", "Categorical"):
        declared = column.dtype.categories.to_list() if kind == "Enum" else None
        return pd.Categorical(column.to_numpy(), declared)
    return np.fromiter(column, object) if column.dtype.is_nested() else column.to_numpy()
