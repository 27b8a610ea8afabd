"""Which rows are the same in tables that may differ in their order and in their columns.

A column's *profile* is its count of each class at each of its distinct values, in rising order.
It is the same in any order of the rows and in any units, so it shows which columns two tables
share. The index or the position pairs the rows if those columns agree, and else they do.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from medppl.tables import text
from medppl.tables.labels import as_list, positions
from medppl.tables.schema import Rows, Schema

SPARSE_COLUMNS = 100  # of sparse rows, only the fullest columns are looked at
# Two different columns can have one profile by chance, if the class changes so few times along it.
FEW_CHANGES = 20


class Ranked(NamedTuple):
    """A column's name, if any; each cell's rank among the distinct ones; and its profile."""

    name: str | None
    ranks: np.ndarray
    profile: bytes
    is_distinctive: bool


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """Labelled rows as a model read them, each with its index, class code, weight and score."""

    schema: Schema
    rows: Rows
    index: np.ndarray
    classes: np.ndarray
    codes: np.ndarray
    weights: np.ndarray
    scores: np.ndarray

    @cached_property
    def columns(self) -> list[Ranked]:
        """The columns that vary."""
        ranked = [self._ranked(j, cells) for j, cells in self.cells()]
        return [each for each in ranked if each.ranks.any()]

    def cells(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each column's position and cells."""
        if isinstance(self.rows, np.ndarray):
            return enumerate(self.rows.T)
        counts = np.bincount(self.rows.indices, minlength=self.schema.width)
        fullest = np.argsort(-counts, kind="stable")[:SPARSE_COLUMNS]
        return zip(
            fullest.tolist(), sparse.csr_array(self.rows[:, fullest]).toarray().T, strict=True
        )

    def _ranked(self, j: int, cells: np.ndarray) -> Ranked:
        column = self.schema.column(j)
        if column.kind == "category":  # its codes depend on which level came first
            spellings = [text.spelling(level) for level in column.levels]
            _, alphabetical = np.unique(spellings, return_inverse=True)
            cells = np.append(alphabetical, np.nan)[np.nan_to_num(cells, nan=-1).astype(int)]
        _, ranks = np.unique(cells, return_inverse=True)
        _, classes = np.unique(self.codes, return_inverse=True)
        order = np.lexsort([classes, ranks])
        profile = ranks[order].tobytes() + classes[order].tobytes()
        n_changes = np.count_nonzero(np.diff(classes[order]))
        name = column.name if isinstance(column.name, str) else None
        return Ranked(name, ranks, profile, bool(n_changes > FEW_CHANGES))


def paired_scores(tables: Mapping[Any, ScoredRows]) -> tuple[np.ndarray, np.ndarray]:
    """Each table's scores, with axes (table, row) and the rows in one order; and their weights."""
    widest = max(tables, key=lambda name: tables[name].schema.width)
    reference = tables[widest]
    scores = []
    for name, other in tables.items():
        if other is reference:
            scores.append(other.scores)
            continue
        pair = _Pair(reference, other, f"{widest!r} and {name!r}")
        scores.append(other.scores[pair.order()])
    return np.array(scores), reference.weights


@dataclass(frozen=True)
class _Pair:
    """An *order* lists, for each row of `reference`, its place in `other`."""

    reference: ScoredRows
    other: ScoredRows
    names: str

    def order(self) -> np.ndarray:
        in_place = np.arange(len(self.other.codes))
        if self._has_labels_in(in_place) and self._is_subtable():
            return in_place
        if not self._has_same_labels():
            raise ValueError(
                f"{self.names} were fitted to different labels, or with other weights, so their "
                "scores cannot be compared."
            )
        for order in self._candidates():
            if self._agrees(order):
                return order
        raise ValueError(
            f"{self.names} were fitted to different labels, or to rows in two orders that neither "
            "their index nor their shared columns can pair. Fit both to the same rows in one "
            "order, as frames with named columns."
        )

    @cached_property
    def _other_codes(self) -> np.ndarray:
        """The other table's classes, as the reference numbers them."""
        places = positions(as_list(self.other.classes), self.reference.classes)
        return np.array(places)[self.other.codes]

    @cached_property
    def _alike(self) -> list[tuple[Ranked, list[Ranked]]]:
        """Each of the other table's columns, with the reference's that it may be."""
        by_profile: dict[bytes, list[Ranked]] = {}
        for column in self.reference.columns:
            by_profile.setdefault(column.profile, []).append(column)
        return [
            (column, [each for each in by_profile.get(column.profile, []) if _may_be(column, each)])
            for column in self.other.columns
        ]

    @cached_property
    def _shared(self) -> list[tuple[Ranked, Ranked]]:
        """The columns that are surely in both tables: the other's, then the reference's."""
        return [
            (column, twins[0])
            for column, twins in self._alike
            if len(twins) == 1 and (column.is_distinctive or _have_one_name(column, twins[0]))
        ]

    def _is_subtable(self) -> bool:
        """Whether each column of the other table is one of the reference's, cell by cell."""
        ours = {cells.tobytes() for _, cells in self.reference.cells()}
        return all(cells.tobytes() in ours for _, cells in self.other.cells())

    def _has_labels_in(self, order: np.ndarray) -> bool:
        """Whether the order pairs rows of one label and weight."""
        if not np.array_equal(self.reference.codes, self._other_codes[order]):
            return False
        return np.allclose(self.reference.weights, self.other.weights[order], atol=0)

    def _has_same_labels(self) -> bool:
        ours = np.lexsort([self.reference.weights, self.reference.codes])
        theirs = np.lexsort([self.other.weights, self._other_codes])
        if not np.array_equal(self.reference.codes[ours], self._other_codes[theirs]):
            return False
        return np.allclose(self.reference.weights[ours], self.other.weights[theirs], atol=0)

    def _candidates(self) -> Iterator[np.ndarray]:
        """By index, by position, and by the shared columns."""
        index = pd.Index(self.other.index)
        if self.reference.schema.names and self.other.schema.names and index.is_unique:
            order = index.get_indexer(pd.Index(self.reference.index))
            if np.array_equal(np.sort(order), np.arange(len(index))):
                yield order
        yield np.arange(len(index))
        if self._shared:
            yield from self._by_content()

    def _by_content(self) -> Iterator[np.ndarray]:
        """The order that sorts both alike, unless it leaves rows tied that differ in score."""
        their_keys = np.array([self._other_codes, *(each.ranks for each, _ in self._shared)])
        our_keys = np.array([self.reference.codes, *(each.ranks for _, each in self._shared)])
        theirs = np.lexsort([self.other.weights, *their_keys])
        ours = np.lexsort([self.reference.weights, *our_keys])
        is_tie = ~np.diff(their_keys[:, theirs]).any(axis=0)
        if np.allclose(np.diff(self.other.scores[theirs])[is_tie], 0, atol=1e-6):
            yield theirs[np.argsort(ours)]

    def _agrees(self, order: np.ndarray) -> bool:
        """Whether the order pairs like with like, in labels, weights and shared columns."""
        if not self._has_labels_in(order):
            return False
        # Where every column has a twin, one table is most likely a part of the other.
        is_nested = all(twins for _, twins in self._alike)
        for column, twins in self._alike:
            is_named_twin = any(_have_one_name(column, each) for each in twins)
            if twins and (is_nested or column.is_distinctive or is_named_twin):
                ranks = column.ranks[order]
                if not any(np.array_equal(ranks, each.ranks) for each in twins):
                    return False
        return True


def _have_one_name(one: Ranked, other: Ranked) -> bool:
    return one.name is not None and one.name == other.name


def _may_be(one: Ranked, other: Ranked) -> bool:
    """Whether columns of one profile may be the same. Only a distinctive one can be renamed."""
    return one.is_distinctive or one.name is None or other.name is None or one.name == other.name
