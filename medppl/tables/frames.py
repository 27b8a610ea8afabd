"""What differs between pandas, Polars, pyarrow, NumPy and SciPy, taken away.

Polars and pyarrow are optional, so their objects are known by their methods.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.validation import check_array

type Cells = np.ndarray | pd.api.extensions.ExtensionArray
type Table = np.ndarray | sparse.csr_array | list[Cells]


def opened(X: Any) -> tuple[tuple[Any, ...] | None, Table]:
    """The columns' names, if any; and X as a float matrix if it is one, or else by column."""
    if type(X) is np.ndarray and X.dtype == float and X.ndim == 2 and X.size:
        return None, X
    X = in_memory(X)
    if not (isinstance(X, pd.DataFrame) or _is_polars_frame(X)):
        return None, _unnamed_table(X)
    if X.shape[1] == 0:
        raise ValueError("X has no columns. If its file has several, read it with another sep=.")
    if isinstance(X, pd.DataFrame):
        return tuple(X.columns.tolist()), _pandas_table(X)
    return tuple(X.columns), [_from_polars(column) for column in X.get_columns()]


def in_memory(X: Any) -> Any:
    """A lazy Polars frame collected, and a pyarrow table as pandas; anything else as it is."""
    if hasattr(type(X), "collect_async"):
        return X.collect()
    if hasattr(type(X), "column_names"):
        return X.to_pandas()
    return X


def only_column(y: Any) -> Any:
    """The column of a table that has just one; anything else as it is."""
    y = in_memory(y)
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        return y.iloc[:, 0]
    if _is_polars_frame(y) and y.width == 1:
        return y.to_series()
    return y


def declared_categories(column: Any) -> list[Any] | None:
    """The categories of a pandas Categorical, a Polars Enum or an ordered Arrow dictionary."""
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, pd.ArrowDtype):
        return declared_categories(_arrow_array(column))
    if isinstance(dtype, pd.CategoricalDtype):
        return dtype.categories.tolist()
    if type(dtype).__name__ == "Enum":
        return column.dtype.categories.to_list()
    # An unordered dictionary lists its values as they happened to come.
    if getattr(getattr(column, "type", None), "ordered", False):
        return declared_categories(column.to_pandas())
    return None


def row_labels(X: Any) -> np.ndarray | None:
    """A frame's index, if it has one."""
    return X.index.to_numpy(copy=True) if isinstance(X, pd.DataFrame | pd.Series) else None


def check_aligned(X: Any, other: Any, name: str) -> None:
    """Refuse values whose index shows that they belong to X's rows in another order."""
    if not (isinstance(X, pd.DataFrame) and isinstance(other, pd.Series | pd.DataFrame)):
        return
    ours = X.index
    theirs = other.index
    if len(ours) != len(theirs) or ours.nlevels != theirs.nlevels or ours.equals(theirs):
        return
    if not (ours.isin(theirs).all() and theirs.isin(ours).all()):
        return
    if theirs.is_unique:
        remedy = f"Pass {name}.loc[X.index] to pair them by label, or"
    else:
        remedy = f"The labels repeat, so take X and {name} from one frame, or pass"
    raise ValueError(
        f"The indexes of X and {name} hold the same labels in another order. {remedy} "
        f"{name}.to_numpy() to pair them by position."
    )


def _pandas_table(X: pd.DataFrame) -> Table:
    dtypes = set(X.dtypes.tolist())
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return X.to_numpy(float)
    if all(isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in dtypes):
        return sparse.csr_array(X.sparse.to_coo(), dtype=float)
    return [_from_pandas(column) for _, column in X.items()]


def _unnamed_table(X: Any) -> Table:
    if np.ma.isMaskedArray(X):
        X = np.where(np.ma.getmaskarray(X), np.nan, X.data.astype(object))
    elif isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.array(X, dtype=object)  # or the numbers beside a text would become text
    X = check_array(X, "csr", dtype=None, ensure_all_finite=False, ensure_min_samples=0)
    if sparse.issparse(X):
        return sparse.csr_array(X, dtype=float)
    return X.astype(float, copy=False) if X.dtype.kind in "biuf" else list(X.T)


def _from_pandas(column: pd.Series) -> Cells:
    if isinstance(column.dtype, pd.ArrowDtype):
        column = _arrow_array(column).to_pandas()  # pyarrow knows all of its types; pandas does not
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype | pd.StringDtype):
        return column.array
    if isinstance(dtype, pd.PeriodDtype):
        return column.dt.to_timestamp().to_numpy()
    if isinstance(dtype, pd.DatetimeTZDtype):
        return column.dt.tz_convert(None).to_numpy()
    if dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    return column.to_numpy()


def _arrow_array(column: Any) -> Any:
    return pd.array(column, copy=False).__arrow_array__()


def _is_polars_frame(X: Any) -> bool:
    return hasattr(type(X), "get_columns")


def _from_polars(column: Any) -> Cells:
    if type(column.dtype).__name__ in ("Enum", "Categorical"):
        return pd.Categorical(column.to_numpy(), declared_categories(column))
    if column.dtype.is_integer():
        return column.cast(float).to_numpy()  # NumPy has no integers of 128 bits
    if column.dtype.is_nested():
        return np.fromiter(column, object)
    return column.to_numpy()
