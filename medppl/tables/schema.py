"""The columns that a model was fitted on, and any later table read in their terms."""

import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from medppl.tables.column import Column, Content
from medppl.tables.frames import Table, opened

type Rows = np.ndarray | sparse.csr_array


@dataclass(frozen=True)
class Schema:
    """Reads a table as float rows: NaN for a gap, days for a time and codes for levels.

    `typed` holds only the columns that are not numbers, so that wide sparse rows cost nothing.
    Those in `empty` have held only gaps, and take their kind from their first value.
    """

    width: int
    names: tuple[Any, ...] | None = None
    typed: dict[int, Column] = field(default_factory=dict)
    empty: frozenset[int] = frozenset()

    @classmethod
    def of(cls, X: Any) -> Schema:
        """The schema of a first batch."""
        return cls.with_rows(X)[0]

    @classmethod
    def with_rows(cls, X: Any) -> tuple[Schema, Rows]:
        """The schema of a first batch, and its rows."""
        names, table = opened(X)
        n, width = _shape(table)
        if n == 0:
            raise ValueError(f"Found array with 0 sample(s) (shape={n, width}): X has no rows.")
        _refuse_repeats(names or ())
        if names and width == 1 and any(mark in str(names[0]) for mark in ";\t"):
            raise ValueError(f"X has one column, {names[0]!r}. Read its file with another sep=.")
        empty = frozenset(() if sparse.issparse(table) else range(width))
        return cls(width, names, {}, empty)._taken(table, learn=True)

    @cached_property
    def categories(self) -> dict[int, Column]:
        """The category columns, by position."""
        return {j: column for j, column in sorted(self.typed.items()) if column.kind == "category"}

    def label(self, j: int) -> str:
        """The text that stands for column j."""
        return f"x{j}" if self.names is None else str(self.names[j])

    def column(self, j: int) -> Column:
        """Column j, of whatever kind."""
        return self.typed.get(j) or Column(j if self.names is None else self.names[j], "number")

    def extended(self, X: Any) -> tuple[Schema, Rows]:
        """The schema with a training batch's new levels, and the batch's rows."""
        return self._taken(self._matched(X), learn=True)

    def read(self, X: Any) -> Rows:
        """Rows to predict, with negative codes for unseen levels. They may be X itself."""
        return self._taken(self._matched(X), learn=False)[1]

    def _matched(self, X: Any) -> Table:
        """X with its columns in the fitted order."""
        names, table = opened(X)
        if names != self.names:
            if names is not None and self.names is not None:
                order = _order(self.names, names)
                return [table[j] for j in order] if isinstance(table, list) else table[:, order]
            known = names or self.names or ()
            if known != tuple(range(len(known))):  # pandas' default names are positions
                warnings.warn(
                    f"X {'has' if names else 'does not have valid'} feature names, but the model "
                    f"was fitted with{'out' if names else ''} feature names, so columns are "
                    "matched by position.",
                    stacklevel=5,
                )
        _, width = _shape(table)
        if width != self.width:
            raise ValueError(
                f"X has {width} features, but medppl is expecting {self.width} features as input."
            )
        return table

    def _taken(self, table: Table, learn: bool) -> tuple[Schema, Rows]:
        if sparse.issparse(table) and self.typed:
            name = next(iter(self.typed.values())).name
            raise ValueError(f"X is sparse, but column {name!r} held levels or times before.")
        if isinstance(table, list) or self.typed:
            schema, rows = self._by_column(table if isinstance(table, list) else table.T, learn)
        else:
            schema = self
            rows = table
        if learn and schema.empty:
            gaps = () if sparse.issparse(rows) else np.flatnonzero(np.isnan(rows).all(axis=0))
            schema = replace(schema, empty=schema.empty.intersection(map(int, gaps)))
        self._refuse_infinity(rows)
        return schema, rows

    def _by_column(self, columns: Any, learn: bool) -> tuple[Schema, np.ndarray]:
        rows = np.empty((len(columns[0]), self.width))
        typed = dict(self.typed)
        for j, cells in enumerate(columns):
            column = self.column(j)
            content = Content.of(cells, column.name)
            if j in self.empty:
                column = replace(column, kind=content.first_kind or column.kind)
            if learn and column.kind != "number":
                column = column.extended(content)
                typed[j] = column
            rows[:, j] = column.read(content)
        schema = self if typed == self.typed else replace(self, typed=typed)
        return schema, rows

    def _refuse_infinity(self, rows: Rows) -> None:
        if isinstance(rows, np.ndarray):
            if not np.isinf(rows).any():
                return
            i, j = np.argwhere(np.isinf(rows))[0]
            fault = "infinity"
        else:
            if np.isfinite(rows.data).all():
                return
            entry = np.argmin(np.isfinite(rows.data))
            i = np.searchsorted(rows.indptr, entry, side="right") - 1
            j = rows.indices[entry]
            fault = "NaN or infinity, which sparse rows cannot hold,"
        raise ValueError(
            f"X has {fault} at row {i}, column {self.column(int(j)).name!r}. Correct the value, or "
            "mark it as missing with NaN in a dense table."
        )


def _shape(table: Table) -> tuple[int, int]:
    return (len(table[0]), len(table)) if isinstance(table, list) else table.shape


def _refuse_repeats(names: tuple[Any, ...]) -> None:
    repeated = [name for name, n in Counter(map(str, names)).items() if n > 1]
    if repeated:
        raise ValueError(f"X has more than one column named {repeated[0]!r}. Rename them.")


def _order(fitted: tuple[Any, ...], given: tuple[Any, ...]) -> list[int]:
    """Where each fitted column stands among the given ones. The refusal is scikit-learn's."""
    _refuse_repeats(given)
    wanted = list(map(str, fitted))
    place = {str(name): j for j, name in enumerate(given)}
    faults = {
        "unseen at fit time": place.keys() - wanted,
        "seen at fit time, yet now missing": wanted - place.keys(),
    }
    if any(faults.values()):
        lines = ["The feature names should match those that were passed during fit."]
        for fault, names in faults.items():
            if names:
                lines.append(f"Feature names {fault}:")
                lines.extend(f"- {name}" for name in sorted(names)[:10])
        raise ValueError("\n".join(lines) + "\n")
    return [place[name] for name in wanted]
