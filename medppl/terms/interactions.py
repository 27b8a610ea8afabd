"""Products of two columns, and a slope for each level of a pooled column."""

from dataclasses import dataclass

import numpy as np

from medppl.tables.schema import Schema
from medppl.terms.base import Derived, Effects, level_name
from medppl.terms.levels import Pooled


@dataclass(frozen=True, eq=False)
class Moderator:
    """One side of an interaction: the main coordinates at `places`, less `zero`.

    They grow by `unit` with each unit of the column. A column of levels has one for each of
    `levels`, and a number has none of those.
    """

    column: int
    places: np.ndarray
    zero: np.ndarray
    unit: float
    levels: np.ndarray

    def __call__(self, main: np.ndarray) -> np.ndarray:
        return main[:, self.places] - self.zero

    def names(self, schema: Schema) -> list[str]:
        names = [level_name(schema, self.column, each) for each in self.levels]
        return names or [schema.label(self.column)]


@dataclass(frozen=True, eq=False)
class Interaction(Derived):
    """Each coordinate of `first` times each of `second`.

    A moderator is zero at its reference level, or at a number's mean. So that is where the other
    column's own effect holds.
    """

    first: Moderator
    second: Moderator
    fixed_sd: float | None = None

    @property
    def source(self) -> np.ndarray:
        return np.full(len(self.first.places) * len(self.second.places), self.first.column)

    def name(self, schema: Schema) -> str:
        return f"{schema.label(self.first.column)}:{schema.label(self.second.column)}"

    def coordinates(self, X: np.ndarray, main: np.ndarray) -> np.ndarray:
        products = self.first(main)[:, :, None] * self.second(main)[:, None]
        return products.reshape(len(main), len(self))

    def effects(self, schema: Schema) -> Effects:
        names = [f"{a}:{b}" for a in self.first.names(schema) for b in self.second.names(schema)]
        return Effects.per_unit(names, np.full(len(names), self.first.unit * self.second.unit))


@dataclass(frozen=True, eq=False)
class PooledSlopes(Pooled):
    """A random slope: each level's departure from the `moderator`'s own effect.

    The moderator is centred, and there the slopes are independent of the levels' intercepts.
    """

    moderator: Moderator

    @property
    def width(self) -> int:
        return len(self.moderator.places)

    def name(self, schema: Schema) -> str:
        return f"{schema.label(self.column)}:{schema.label(self.moderator.column)}"

    def loadings(self, main: np.ndarray) -> np.ndarray:
        return self.moderator(main)

    def effects(self, schema: Schema) -> Effects:
        levels = super().effects(schema).names
        slopes = self.moderator.names(schema)
        names = [f"{level}:{slope}" for level in levels for slope in slopes]
        return Effects.per_unit(names, np.full(len(names), self.moderator.unit))
