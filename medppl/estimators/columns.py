"""Users' tables as arrays, and the standardisation that frees a model from their units."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_array

from medppl.features.kernels import Rows, dense


def column_names(X: Any) -> np.ndarray | None:
    """A data frame's column names, if they are all strings."""
    names = list(getattr(X, "columns", []))
    return (
        np.array(names, dtype=object) if names and all(isinstance(n, str) for n in names) else None
    )


def read_rows(X: Any, min_rows: int = 0) -> Rows:
    """X as a float64 array or CSR matrix, not copied if it is one, and not yet checked for NaN."""
    if type(X) is np.ndarray and X.dtype == float and X.ndim == 2 and X.size:
        return X
    if np.ma.isMaskedArray(X):
        X = np.ma.filled(X.astype(float), np.nan)
    if repeated := [name for name, n in Counter(getattr(X, "columns", [])).items() if n > 1]:
        raise ValueError(f"X has more than one column named {repeated[0]!r}. Rename them.")
    try:
        rows = check_array(
            X, "csr", dtype=float, ensure_all_finite=False, ensure_min_samples=min_rows
        )
    except (TypeError, ValueError):
        for name in getattr(X, "columns", []):
            try:
                np.array([X[name].to_list()], dtype=float)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"Column {name!r} of X is not numeric ({error}). Encode it or drop it."
                ) from None
        raise
    return sparse.csr_array(rows) if sparse.issparse(rows) else rows


@dataclass(frozen=True, eq=False)
class Scaler:
    """x ↦ (x − centre) · weight. A column that has not varied yet has weight 0.

    With `keeps_sparse`, rows stay as they are: centring would fill them in, and scaling columns
    one by one would let the rarest words count most.
    """

    centre: np.ndarray
    weight: np.ndarray
    keeps_sparse: bool = False

    @classmethod
    def fitted(cls, X: Rows, standardize: bool, keep_sparse: bool) -> "Scaler":
        """The scaler for a first batch."""
        if keep_sparse or not standardize:
            return cls(np.zeros(X.shape[1]), np.ones(X.shape[1]), keep_sparse)
        X = dense(X)
        return cls(X[0] + (X - X[0]).mean(axis=0), np.zeros(X.shape[1])).awakened(X)

    def awakened(self, X: Rows) -> "Scaler":
        """The scaler with a weight for each column that varies for the first time in X.

        Every earlier row had 0 in such a column, and still does, so nothing learned goes stale.
        """
        asleep = np.flatnonzero(self.weight == 0)
        if len(asleep) == 0:
            return self
        deviation = dense(X if len(asleep) == X.shape[1] else X[:, asleep]) - self.centre[asleep]
        spread = np.sqrt(np.einsum("ij,ij->j", deviation, deviation) / len(deviation))
        if not np.isfinite(spread).all():
            raise ValueError(f"Column {asleep[np.argmax(spread)]} of X is too large to square.")
        varies = spread > 1e-15 * np.abs(self.centre[asleep])
        weight = self.weight.copy()
        weight[asleep[varies]] = 1 / spread[varies]
        return Scaler(self.centre, weight)

    def __call__(self, X: Rows) -> Rows:
        if self.keeps_sparse:
            return sparse.csr_array(X, copy=True)
        scaled = np.subtract(dense(X), self.centre, order="C")
        scaled *= self.weight
        return scaled
