"""Columns of levels: two, a few that are each compared with the first, or many that are pooled."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy import sparse

from medppl.hyperparameters import Hyperprior
from medppl.tables.schema import Schema
from medppl.terms.base import Derived, Effects, MainEffect, Unseen, level_name

# The prior sd of a log odds ratio between two levels. It is weakly informative, at the scale of
# Gelman, Jakulin, Pittau and Su (2008).
CONTRAST_SD = 2.5
GAP_LEVEL = np.inf  # among pooled levels a gap is one more level


@dataclass(frozen=True, eq=False)
class Flag(MainEffect):
    """Two levels: (1 for `level`, 0 for `reference`, less `centre`) · `unit`."""

    column: int
    level: float
    reference: float
    centre: float
    unit: float

    @property
    def source(self) -> np.ndarray:
        return np.array([self.column])

    @property
    def origin(self) -> np.ndarray:
        return np.array([-self.centre * self.unit])

    def observed(self, X: np.ndarray) -> np.ndarray:
        indicator = _indicators(X[:, self.column], np.array([self.level]), self.reference)
        return (indicator - self.centre) * self.unit

    def effects(self, schema: Schema) -> Effects:
        name = level_name(schema, self.column, self.level)
        return Effects.per_unit([name], np.array([self.unit]))

    def unseen(self, X: np.ndarray, main: np.ndarray) -> list[Unseen]:
        return _new_levels(X[:, self.column], np.array([self.level, self.reference]))


@dataclass(frozen=True, eq=False)
class Factor(MainEffect):
    """An indicator for each of the `levels`, reported against the `reference`.

    The reference is among the levels, so that no prediction depends on which it is. It is left out
    only to give a contrast with it a prior of the user's.
    """

    column: int
    levels: np.ndarray
    reference: float

    @property
    def fixed_sd(self) -> float:  # type: ignore[override]
        return CONTRAST_SD / np.sqrt(2) if self.reference in self.levels else CONTRAST_SD

    @property
    def source(self) -> np.ndarray:
        return np.full(len(self.levels), self.column)

    @property
    def origin(self) -> np.ndarray:
        return 1.0 * (self.levels == self.reference)

    def observed(self, X: np.ndarray) -> np.ndarray:
        return _indicators(X[:, self.column], self.levels, self.reference)

    def effects(self, schema: Schema) -> Effects:
        is_compared = self.levels != self.reference
        names = [level_name(schema, self.column, each) for each in self.levels[is_compared]]
        contrasts = np.eye(len(self.levels))[is_compared] - self.origin
        return Effects(names, sparse.csr_array(contrasts))

    def unseen(self, X: np.ndarray, main: np.ndarray) -> list[Unseen]:
        return _new_levels(X[:, self.column], np.append(self.levels, self.reference))


@dataclass(frozen=True, eq=False)
class Pooled(Derived):
    """A random intercept: an indicator for each of the `levels`, whose weights share a scale."""

    column: int
    levels: np.ndarray
    hyperprior: ClassVar = Hyperprior(median=0.5, log_sd=1.0)

    @property
    def source(self) -> np.ndarray:
        return np.full(len(self.levels) * self.width, self.column)

    @property
    def width(self) -> int:
        """The number of coordinates that each level has."""
        return 1

    def loadings(self, main: np.ndarray) -> np.ndarray:
        """What multiplies its own level's weights in each row, with shape (rows, `width`)."""
        return np.ones((len(main), 1))

    def coordinates(self, X: np.ndarray, main: np.ndarray) -> sparse.csr_array:
        places = self._index.get_indexer(self._cells(X))
        is_known = places >= 0
        indices = self.width * places[is_known, None] + np.arange(self.width)
        row_starts = self.width * np.append(0, np.cumsum(is_known))
        values = self.loadings(main)[is_known]
        return sparse.csr_array((values.ravel(), indices.ravel(), row_starts), (len(X), len(self)))

    def effects(self, schema: Schema) -> Effects:
        names = [level_name(schema, self.column, each) for each in self.levels.tolist()]
        return Effects.per_unit(names, np.ones(len(names)))

    def unseen(self, X: np.ndarray, main: np.ndarray) -> list[Unseen]:
        cells = self._cells(X)
        rows = np.flatnonzero(self._index.get_indexer(cells) < 0)
        if len(rows) == 0:
            return []
        return [Unseen(rows, cells[rows], each) for each in self.loadings(main[rows]).T]

    def with_levels(self, X: np.ndarray) -> Pooled:
        """With the new levels of these rows after the old ones."""
        cells = self._cells(X)
        new = np.unique(cells[self._index.get_indexer(cells) < 0])
        return replace(self, levels=np.append(self.levels, new)) if len(new) else self

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.levels)

    def _cells(self, X: np.ndarray) -> np.ndarray:
        cells = X[:, self.column]
        return np.where(np.isnan(cells), GAP_LEVEL, cells)


def _indicators(cells: np.ndarray, levels: np.ndarray, reference: float) -> np.ndarray:
    """A column for each level, with NaN in the rows of a gap or a new level."""
    indicators = cells[:, None] == levels
    is_known = indicators.any(axis=1) | (cells == reference)
    return np.where(is_known[:, None], indicators, np.nan)


def _new_levels(cells: np.ndarray, known: np.ndarray) -> list[Unseen]:
    rows = np.flatnonzero((cells[:, None] != known).all(axis=1) & ~np.isnan(cells))
    return [Unseen(rows, cells[rows], np.ones(len(rows)))] if len(rows) else []
