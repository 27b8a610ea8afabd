"""All of a model's terms, as one map from raw rows to coordinates."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.features.kernels import Rows, dense
from medppl.tables.schema import Schema
from medppl.terms.base import Derived, MainEffect, Term, Unseen
from medppl.terms.gaps import GapFlags, Imputation
from medppl.terms.interactions import Interaction, PooledSlopes
from medppl.terms.levels import Flag, Pooled
from medppl.terms.numbers import Numbers
from medppl.terms.smooth import Smooth
from medppl.terms.strays import GAP

# In `Terms.scale`, beside the numbers of the terms' own scales.
FIXED = -1
SHARED = 0
RESCALED = 2.0  # a column whose scale has changed by this factor needs new coordinates


class AllEffects(NamedTuple):
    """Every term's effects, in the order of the table's columns: `matrix` times the weights.

    `term` is each one's position in `Terms.all`.
    """

    names: list[str]
    matrix: sparse.csr_array
    term: np.ndarray


@dataclass(frozen=True, eq=False)
class Terms:
    """score = intercept + Σ terms. The coordinates of `all` the terms, end to end, go to `places`.

    `strays` holds each column's far values. `missing_values` holds values that are read as gaps.
    With `is_sparse`, the coordinates come as a sparse matrix, and with `is_grouped` the largest
    pooled block is eliminated from the covariance.
    """

    numbers: Numbers
    factors: tuple[MainEffect, ...]
    derived: tuple[Derived, ...]
    imputation: Imputation
    places: np.ndarray
    strays: dict[int, tuple[float, ...]] = field(default_factory=dict)
    missing_values: dict[int, tuple[float, ...]] = field(default_factory=dict)
    is_sparse: bool = False
    is_grouped: bool = False

    @classmethod
    def as_given(cls, width: int) -> Terms:
        """For wide sparse rows, which are their own coordinates."""
        numbers = Numbers.as_given(width)
        return cls(numbers, (), (), Imputation(numbers.mean), numbers.columns, is_sparse=True)

    def __len__(self) -> int:
        return len(self.places)

    def __call__(self, X: Rows) -> Rows:
        """The coordinates of raw rows."""
        if self.is_sparse and self.is_plain:
            return sparse.csr_array(X)
        X = self._read(X)
        main = self.main(X)
        if self.is_plain:
            return main
        parts = [main, *(term.coordinates(X, main) for term in self.derived)]
        if not self.is_sparse:
            return np.hstack([dense(part) for part in parts]).take(self._order, axis=1)
        found = sparse.hstack([sparse.csr_array(part) for part in parts], format="csr")
        found = sparse.csr_array(
            (found.data, self.places[found.indices], found.indptr), found.shape
        )
        found.sort_indices()
        return found

    def main(self, X: np.ndarray) -> np.ndarray:
        """The main effects' coordinates, with their gaps imputed."""
        main = observed(self.numbers, self.factors, X)
        if math.isnan(main.sum()):
            self.imputation.fill(main)
        return main

    @cached_property
    def all(self) -> tuple[Term, ...]:
        return (self.numbers, *self.factors, *self.derived)

    @cached_property
    def is_plain(self) -> bool:
        """Whether each column is one coordinate, by a straight line."""
        return len(self.all) == 1 and not self.missing_values

    @cached_property
    def own_places(self) -> list[np.ndarray]:
        """The coordinates of each of `all`."""
        return np.split(self.places, np.cumsum([len(term) for term in self.all])[:-1])

    @cached_property
    def source(self) -> np.ndarray:
        """The column that each coordinate comes from."""
        return self._arranged([term.source for term in self.all])

    @cached_property
    def scaled(self) -> list[Term]:
        """The terms that have a scale of their own. Those scales are numbered from 1."""
        return [term for term in self.all if term.hyperprior]

    @cached_property
    def scale(self) -> np.ndarray:
        """The number of each coordinate's prior scale, or FIXED."""
        return self._arranged([np.full(len(term), self._scale_of(term)) for term in self.all])

    @cached_property
    def sd(self) -> np.ndarray:
        """Each coordinate's prior sd, as a multiple of its scale unless it is FIXED."""
        return self._arranged([np.full(len(term), term.fixed_sd or 1.0) for term in self.all])

    @cached_property
    def origin(self) -> np.ndarray:
        """The coordinates at which the score is the intercept that is reported."""
        main = [term.origin for term in (self.numbers, *self.factors)]
        return self._arranged(main + [np.zeros(len(term)) for term in self.derived])

    @cached_property
    def groups(self) -> np.ndarray:
        """The coordinates (level, intercept or slope) of the pooled column that has the most."""
        blocks: dict[int, list[np.ndarray]] = {}
        for term, places in zip(self.all, self.own_places, strict=True):
            if isinstance(term, Pooled):
                blocks.setdefault(term.column, []).append(places.reshape(-1, term.width))
        joined = [np.hstack(parts) for parts in blocks.values()]
        return max(joined, key=np.size, default=np.zeros((0, 1), dtype=int))

    def effects(self, schema: Schema) -> AllEffects:
        """What the weights say, in the columns' own units."""
        each = [term.effects(schema) for term in self.all]
        names = [name for effects in each for name in effects.names]
        term = np.repeat(np.arange(len(each)), [len(effects.names) for effects in each])
        matrix = sparse.block_diag([effects.matrix for effects in each], format="csr")
        matrix = sparse.csr_array(matrix)[:, self._order]

        # Each effect stands with its column, and products of columns come last.
        positions = []
        for own, effects in zip(self.all, each, strict=True):
            columns = np.resize(own.source, len(effects.names))
            positions.append(columns + schema.width * isinstance(own, Interaction))
        order = np.argsort(np.concatenate(positions), kind="stable")
        return AllEffects([names[i] for i in order], matrix[order], term[order])

    def in_user_units(self, weights: np.ndarray, schema: Schema) -> np.ndarray:
        """The `effects` and then the intercept, for weights and intercept along the last axis."""
        flat = weights.reshape(-1, weights.shape[-1])
        effects = flat[:, :-1] @ self.effects(schema).matrix.T
        intercept = flat[:, -1] + flat[:, :-1] @ self.origin
        return np.column_stack([effects, intercept]).reshape(*weights.shape[:-1], -1)

    @cached_property
    def single_effects(self) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates that are a column's one effect, and their units."""
        flags = [k for k, term in enumerate(self.all) if isinstance(term, Flag)]
        places = np.concatenate([self.own_places[k] for k in (0, *flags)])
        units = [term.unit for term in self.all if isinstance(term, Flag)]
        return places, np.append(self.numbers.unit, units)

    def unseen(self, X: Rows, scales: np.ndarray) -> list[tuple[Unseen, float]]:
        """The new levels and first gaps of raw rows, each with its prior sd at these scales."""
        if sparse.issparse(X) or (len(self.all) == 1 and not math.isnan(X.sum())):
            return []
        found = []
        is_first_gap = np.isnan(X)
        is_first_gap[:, self._columns_with_gaps] = False
        for column in np.flatnonzero(is_first_gap.any(axis=0)).tolist():
            rows = np.flatnonzero(is_first_gap[:, column])
            found.append((Unseen(rows, np.zeros(len(rows)), np.ones(len(rows))), scales[SHARED]))
        has_slopes = any(isinstance(term, PooledSlopes) for term in self.derived)
        main = self.main(self._read(X)) if has_slopes else X[:, :0]
        for term in self.all:
            sd = term.fixed_sd or scales[self._scale_of(term)]
            found += [(each, sd) for each in term.unseen(X, main)]
        return found

    def is_surprised(self, X: Rows) -> bool:
        """Whether the rows hold anything unseen, or a cell well beyond its column's others."""
        if sparse.issparse(X) or len(X) == 0:
            return False
        if self.unseen(X, np.ones(1 + len(self.scaled))):
            return True
        X = self._read(X)
        if self.numbers.beyond(X, GAP).any():
            return True
        curves = [term for term in self.derived if isinstance(term, Smooth)]
        main = self.main(X) if curves else X
        return any(curve.is_outgrown(main) for curve in curves)

    def far_columns(self, X: Rows) -> list[int]:
        """The columns with a cell so far beyond the others that no extrapolation would mean it."""
        if sparse.issparse(X) or len(X) == 0:
            return []
        is_far = self.numbers.beyond(self._read(X), GAP**3) & self.numbers.reach.any(axis=0)
        return self.numbers.columns[is_far].tolist()

    def with_levels(self, X: Rows) -> Terms:
        """With coordinates for the new pooled levels of these rows, after all the others."""
        derived = []
        places = self.own_places[: 1 + len(self.factors)]
        size = len(self)
        for term, own in zip(self.derived, self.own_places[len(places) :], strict=True):
            grown = term.with_levels(X) if isinstance(term, Pooled) else term
            added = len(grown) - len(term)
            derived.append(grown)
            places += [own, size + np.arange(added)]
            size += added
        if size == len(self):
            return self
        return replace(self, derived=tuple(derived), places=np.concatenate(places))

    def renewed(self, new: Terms) -> Terms | None:
        """These terms with what `new` knows of the cells' range; None if they no longer suit."""
        if new.is_sparse and new.is_plain:
            return self
        if self._layout != new._layout:
            return None
        old_numbers = self.numbers
        new_numbers = new.numbers
        ratio = (old_numbers.unit + 1e-300) / (new_numbers.unit + 1e-300)
        moved = np.abs(new_numbers.centre - old_numbers.centre) * new_numbers.unit
        if np.any((ratio > RESCALED) | (ratio < 1 / RESCALED) | (moved > RESCALED)):
            return None
        numbers = replace(old_numbers, mean=new_numbers.mean, reach=new_numbers.reach)
        return replace(self, numbers=numbers, strays=new.strays)

    @cached_property
    def _layout(self) -> list[tuple[object, ...]]:
        """Each term's kind, columns and levels."""
        layout: list[tuple[object, ...]] = []
        for term in self.all:
            levels = [np.ravel(getattr(term, name, [])).tolist() for name in ("level", "levels")]
            layout.append((type(term), term.source.tolist(), levels))
        return layout

    @cached_property
    def _columns_with_gaps(self) -> list[int]:
        """The columns whose gaps have a flag, or are a pooled level."""
        terms = [term for term in self.derived if isinstance(term, GapFlags | Pooled)]
        return [j for term in terms for j in np.unique(term.source).tolist()]

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.places)

    def _arranged(self, values: list[np.ndarray]) -> np.ndarray:
        """The terms' values for their own coordinates, in the model's order."""
        return np.concatenate(values)[self._order]

    def _scale_of(self, term: Term) -> int:
        if term.hyperprior:
            return 1 + self.scaled.index(term)
        return FIXED if term.fixed_sd else SHARED

    def _read(self, X: Rows) -> np.ndarray:
        X = dense(X)
        if self.missing_values:
            X = X.copy()
            for column, values in self.missing_values.items():
                X[np.isin(X[:, column], values), column] = np.nan
        return X


def observed(numbers: Numbers, factors: tuple[MainEffect, ...], X: np.ndarray) -> np.ndarray:
    """The main effects' coordinates, end to end, with NaN for a gap."""
    if not factors:
        return numbers.observed(X)
    return np.hstack([term.observed(X) for term in (numbers, *factors)])
