"""What every term can say of itself."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from medppl.features.kernels import Rows
from medppl.hyperparameters import Hyperprior
from medppl.tables.schema import Schema
from medppl.tables.text import spelling


class Effects(NamedTuple):
    """What a term reports, in the columns' own units: `matrix` times its weights."""

    names: list[str]
    matrix: sparse.csr_array

    @classmethod
    def per_unit(cls, names: list[str], units: np.ndarray) -> Effects:
        """One effect for each coordinate, which grows by `units` with each unit of its column."""
        return cls(names, sparse.diags_array(units, format="csr", dtype=float))


class Unseen(NamedTuple):
    """Rows whose score holds a weight that the model has no coordinate for, such as a new level's.

    Row `rows[i]` gains `loadings[i]` times a weight that is at its prior. Rows with equal `keys`
    share that weight.
    """

    rows: np.ndarray
    keys: np.ndarray
    loadings: np.ndarray


class Term(ABC):
    """A part of the score: coordinates times weights that are independent N(0, s²) a priori.

    s is `fixed_sd` if the term has one, a scale of its own if it has a `hyperprior`, and else the
    scale that all other terms share.
    """

    hyperprior: ClassVar[Hyperprior | None] = None
    fixed_sd: float | None = None

    @property
    @abstractmethod
    def source(self) -> np.ndarray:
        """The column of the table that each coordinate comes from."""

    @abstractmethod
    def effects(self, schema: Schema) -> Effects: ...

    def name(self, schema: Schema) -> str:
        """The term as a whole, as in "sd(site)"."""
        return schema.label(self.source[0])

    def unseen(self, X: np.ndarray, main: np.ndarray) -> list[Unseen]:
        """The weights that these rows need and the term lacks."""
        return []

    def __len__(self) -> int:
        return len(self.source)


class MainEffect(Term):
    """A term whose gaps are imputed, and on which other terms may build."""

    @abstractmethod
    def observed(self, X: np.ndarray) -> np.ndarray:
        """The coordinates of raw rows, with NaN where they have to be imputed."""

    @property
    @abstractmethod
    def origin(self) -> np.ndarray:
        """The coordinates where a number is zero, or a level is the reference."""


class Derived(Term):
    """A term that needs no imputation of its own."""

    @abstractmethod
    def coordinates(self, X: np.ndarray, main: np.ndarray) -> Rows:
        """From raw rows, and their main effects' coordinates with the gaps imputed."""


def level_name(schema: Schema, column: int, cell: float) -> str:
    """Such as "sex[M]". The cell is a level's code, a number that stands for a level, or a gap."""
    if not np.isfinite(cell):
        level = "missing"
    elif column in schema.categories:
        level = str(schema.categories[column].levels[int(cell)]).strip()
    else:
        level = spelling(cell)
    return f"{schema.label(column)}[{level}]"


def value_name(schema: Schema, column: int, value: float) -> str:
    """A cell of a numeric column in few digits. A time is a count of days."""
    return np.format_float_positional(
        value, 4 if schema.column(column).kind == "number" else 7, fractional=False, trim="-"
    )
