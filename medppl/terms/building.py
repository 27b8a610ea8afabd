"""Which terms a table gets."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.features.kernels import Rows
from medppl.tables.schema import Schema
from medppl.terms.base import Derived, MainEffect, level_name
from medppl.terms.gaps import GapFlags, Imputation
from medppl.terms.interactions import Interaction, Moderator, PooledSlopes
from medppl.terms.levels import GAP_LEVEL, Factor, Flag, Pooled
from medppl.terms.model import Terms, observed
from medppl.terms.numbers import FAR_SD, FarSlopes, Numbers
from medppl.terms.smooth import Smooth
from medppl.terms.strays import find_strays

FACTOR_LEVELS = 5  # fewer than six levels say too little of a scale to be pooled
DENSE_LEVELS = 30  # past this, eliminating a pooled block is the quicker way to the same answer


@dataclass(frozen=True)
class Request:
    """What the user asked for, by the columns' names. `pooled` is None for "auto".

    `named` holds the keys of `priors`. A model that reports no effects pools every column of over
    two levels. No more than `widest` coordinates are held densely.
    """

    pooled: tuple[str, ...] | None = None
    smooth: tuple[str, ...] = ()
    interactions: tuple[tuple[str, str], ...] = ()
    named: Collection[str] = field(default_factory=tuple)
    standardize: bool = True
    reports_effects: bool = True
    eliminates: bool = True
    widest: int = 3000


class _Main(NamedTuple):
    """The main effects, and the training rows' coordinates under them, without gaps."""

    numbers: Numbers
    factors: tuple[MainEffect, ...]
    coordinates: np.ndarray

    def places(self, column: int) -> np.ndarray:
        source = np.concatenate([term.source for term in (self.numbers, *self.factors)])
        return np.flatnonzero(source == column)


def build_terms(schema: Schema, X: Rows, weights: np.ndarray, request: Request) -> Terms:
    """The terms that suit these raw rows, which have these weights."""
    if sparse.issparse(X):
        if request.pooled or request.smooth or request.interactions:
            raise ValueError("pooled, smooth and interactions need a dense table, not sparse rows.")
        return Terms.as_given(X.shape[1])

    pooled_columns = [column_named(schema, "pooled", name) for name in request.pooled or ()]
    factors: list[MainEffect] = []
    pooled: dict[int, Pooled] = {}
    for column in sorted({*schema.categories, *pooled_columns}):
        term = _of_levels(schema, column, X[:, column], weights, request, column in pooled_columns)
        if isinstance(term, Pooled):
            pooled[column] = term
        elif term:
            factors.append(term)

    columns = np.delete(np.arange(schema.width), [*schema.categories, *pooled_columns])
    strays = find_strays(X, columns)
    numbers = _numbers(schema, X, columns, weights, strays, request)
    coordinates = observed(numbers, tuple(factors), X)
    imputation = Imputation.fitted(coordinates, weights)

    derived: list[Derived] = []
    if strays:
        derived.append(
            FarSlopes.fitted(numbers, strays, FAR_SD if request.reports_effects else None)
        )
    with_gaps = np.setdiff1d(np.flatnonzero(np.isnan(X.sum(axis=0))), list(pooled))
    if len(with_gaps):
        unit = np.where(np.isnan(X[:, with_gaps]).all(axis=0), 0.0, 2.0)
        derived.append(GapFlags(with_gaps, unit if request.standardize else np.ones(len(unit))))
    derived += pooled.values()
    if request.smooth or request.interactions:
        is_gap = np.isnan(coordinates)
        imputation.fill(coordinates)
        main = _Main(numbers, tuple(factors), coordinates)
        derived += _curves(schema, main, weights, request.smooth)
        derived += _products(schema, main, is_gap, pooled, request.interactions)

    source = np.concatenate([term.source for term in (numbers, *factors, *derived)])
    places = np.argsort(np.argsort(source, kind="stable"))
    terms = Terms(numbers, tuple(factors), tuple(derived), imputation, places, strays)
    n_others = len(terms) - terms.groups.size
    if request.eliminates and len(terms.groups) > DENSE_LEVELS and n_others <= request.widest:
        return replace(terms, is_sparse=True, is_grouped=True)
    return replace(terms, is_sparse=len(terms) > request.widest >= schema.width)


def column_named(schema: Schema, argument: str, name: str) -> int:
    """A column's position. That of an array may be named by its position, or as "x0"."""
    labels = [schema.label(j) for j in range(schema.width)]
    if name in labels:
        return labels.index(name)
    if schema.names is None and f"x{name}" in labels:
        return int(name)
    nearest = get_close_matches(name, labels, 3, cutoff=0)
    raise ValueError(f"{argument} names {name!r}, which is no column. The nearest are {nearest}.")


def with_declared_levels(schema: Schema, named: Collection[str]) -> Schema:
    """With a code for every declared level of a column that has a prior, rows or no rows."""
    typed = dict(schema.typed)
    for j, column in schema.categories.items():
        if any(name.startswith(f"{schema.label(j)}[") for name in named):
            absent = tuple(each for each in column.declared or () if column.code(each) < 0)
            typed[j] = replace(column, levels=column.levels + absent) if absent else column
    return schema if typed == schema.typed else replace(schema, typed=typed)


def _numbers(
    schema: Schema,
    X: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    strays: dict[int, tuple[float, ...]],
    request: Request,
) -> Numbers:
    try:
        numbers = Numbers.fitted(X, columns, weights, strays)
    except OverflowError as error:
        name = schema.label(columns[error.args[0]])
        raise ValueError(f"Column {name!r} of X is too large to square.") from None
    if not request.standardize:
        numbers = replace(numbers, unit=np.ones(len(columns)))
    if not _is_centred(request):
        numbers = replace(numbers, centre=np.zeros(len(columns)))
    return numbers


def _is_centred(request: Request) -> bool:
    """A prior on the intercept concerns the score where every column is zero."""
    return request.standardize and "intercept" not in request.named


def _of_levels(
    schema: Schema,
    column: int,
    cells: np.ndarray,
    weights: np.ndarray,
    request: Request,
    is_pooled: bool,
) -> Flag | Factor | Pooled | None:
    """The term for a column of levels; None if it has held only gaps."""
    is_gap = np.isnan(cells)
    present = np.unique(cells[~is_gap])
    order = schema.categories[column].order * 1.0 if column in schema.categories else present
    has_prior = np.zeros(len(order), dtype=bool)
    if request.named:
        has_prior[:] = [level_name(schema, column, each) in request.named for each in order]
    is_present = np.isin(order, present)
    levels = order[is_present | has_prior]

    is_named = bool(has_prior.any()) or schema.label(column) in request.named
    most = FACTOR_LEVELS if request.reports_effects or is_named else 2
    if is_pooled or (len(levels) > most and request.pooled != ()):
        return Pooled(column, np.append(levels, [GAP_LEVEL] * int(is_gap.any())))
    if len(present) == 0:
        return None

    # A stream's first rows may lack the level that the user's priors are measured against.
    reference = order[0] if has_prior[np.argmax(is_present | has_prior)] else levels[0]
    others = levels[levels != reference]
    if len(others) > 1:
        is_symmetric = not is_named and "intercept" not in request.named
        return Factor(column, levels if is_symmetric else others, reference)
    level = others[0] if len(others) else reference
    if not request.standardize:
        return Flag(column, level, reference, centre=0.0, unit=1.0)
    share = weights @ (cells == level) / (weights @ ~is_gap + 1e-300)
    # Half its range is a flag's scale, as the sd of a rare one would be far too small.
    unit = 2.0 if len(others) else 0.0
    return Flag(column, level, reference, share if _is_centred(request) else 0.0, unit)


def _curves(schema: Schema, main: _Main, weights: np.ndarray, names: Sequence[str]) -> list[Smooth]:
    curves = []
    for column in dict.fromkeys(column_named(schema, "smooth", name) for name in names):
        if column not in main.numbers.columns:
            raise ValueError(
                f"smooth names {schema.label(column)!r}, which holds levels or is pooled. A curve "
                "needs numbers."
            )
        (place,) = main.places(column).tolist()
        x = main.coordinates[:, place]
        origin = main.numbers.origin[place]
        unit = main.numbers.unit[place]
        curve = Smooth.fitted(column, place, x, weights, origin, unit)
        curves += [curve] if curve else []
    return curves


def _products(
    schema: Schema,
    main: _Main,
    is_gap: np.ndarray,
    pooled: dict[int, Pooled],
    pairs: Sequence[tuple[str, str]],
) -> list[Derived]:
    products: dict[frozenset[int], Derived] = {}
    for pair in pairs:
        columns = [column_named(schema, "interactions", name) for name in pair]
        groups = [pooled[column] for column in columns if column in pooled]
        if columns[0] == columns[1]:
            raise ValueError(f"interactions pairs {pair[0]!r} with itself. Name it in smooth.")
        if len(groups) == 2:
            raise ValueError(
                f"interactions pairs {pair[0]!r} and {pair[1]!r}, which are both pooled. For a "
                "level within a level, add a column that joins the two."
            )
        sides = [_moderator(main, is_gap, column) for column in columns if column not in pooled]
        if not all(len(side.places) for side in sides):
            continue  # a column that has held only gaps
        if groups:
            centre = main.coordinates[:, sides[0].places].mean(axis=0)
            term: Derived = PooledSlopes(
                groups[0].column, groups[0].levels, replace(sides[0], zero=centre)
            )
        else:
            fixed = [each.fixed_sd for each in main.factors if each.source[0] in columns]
            term = Interaction(sides[0], sides[1], max(filter(None, fixed), default=None))
        products.setdefault(frozenset(columns), term)
    return list(products.values())


def _moderator(main: _Main, is_gap: np.ndarray, column: int) -> Moderator:
    places = main.places(column)
    no_levels = np.zeros(0)
    match next((term for term in main.factors if term.source[0] == column), None):
        case Flag() as flag:
            return Moderator(column, places, flag.origin, flag.unit, np.array([flag.level]))
        case Factor() as factor:
            is_compared = factor.levels != factor.reference
            zero = np.zeros(np.count_nonzero(is_compared))
            return Moderator(column, places[is_compared], zero, 1.0, factor.levels[is_compared])
    if len(places) == 0:
        return Moderator(column, places, np.zeros(0), 0.0, no_levels)
    numbers = main.numbers
    distinct = np.unique(main.coordinates[~is_gap[:, places[0]], places[0]])
    mean = numbers.origin[places] + numbers.unit[places] * numbers.mean[places]
    zero = distinct[:1] if len(distinct) == 2 else mean  # 0 and 1 are two levels, as "no" and "yes"
    return Moderator(column, places, zero, float(numbers.unit[places[0]]), no_levels)
