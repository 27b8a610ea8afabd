"""One column of a table: its kind, its levels, and its cells as floats."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import compress
from numbers import Real
from typing import Any, Literal, NoReturn

import numpy as np
import pandas as pd

from medppl.tables import text
from medppl.tables.frames import Cells

type Kind = Literal["number", "time", "category"]


@dataclass(frozen=True)
class Content:
    """A batch's cells. Those of a category are positions in `levels`; all gaps have no kind.

    `blanks` holds the blank texts that were read as gaps.
    """

    kind: Kind | None
    values: np.ndarray
    levels: tuple[Any, ...] = ()
    declared: tuple[Any, ...] | None = None
    blanks: tuple[str, ...] = ()

    @classmethod
    def of(cls, cells: Cells, name: Any) -> Content:
        """Numbers and booleans as they are, time in days, and anything else as levels."""
        if cells.dtype.kind == "c":
            raise ValueError(f"Complex data not supported: column {name!r} of X.")
        if cells.dtype.kind in "biufmM":
            is_time = cells.dtype.kind in "mM"
            values = _days(cells) if is_time else np.asarray(cells, dtype=float)
            if np.isnan(values).all():
                return cls(None, values)
            return cls("time" if is_time else "number", values)
        try:
            codes, uniques = pd.factorize(cells)
        except TypeError as error:
            raise TypeError(
                f"Column {name!r} of X has a cell that is not one value ({error}): each argument "
                "must be a string, a date or a number."
            ) from None
        distinct = uniques.tolist()
        is_filled = np.array([not text.is_blank(x) for x in distinct], dtype=bool)
        found = list(compress(distinct, is_filled))
        blanks = tuple(map(str, compress(distinct, ~is_filled)))

        def by_row(values: Any) -> np.ndarray:
            table = np.full(len(distinct) + 1, np.nan)  # the last is for the code −1
            table[:-1][is_filled] = values
            return table[codes]

        def all_are(*types: type) -> bool:
            return all(issubclass(each, types) for each in set(map(type, found)))

        declared = None
        if not found:
            return cls(None, by_row([]))
        if isinstance(cells, pd.Categorical):
            declared = tuple(map(_plain, cells.categories.tolist()))
        elif all_are(dt.date, np.datetime64):
            moments = pd.to_datetime(found, utc=True).tz_convert(None)
            return cls("time", by_row(_days(moments)))
        elif all_are(dt.timedelta, np.timedelta64):
            return cls("time", by_row(_days(pd.to_timedelta(found))))
        elif all_are(Real, Decimal, np.bool_):
            return cls("number", by_row(np.array(found, dtype=float)))
        levels = tuple(map(_plain, found))
        return cls("category", by_row(range(len(levels))), levels, declared, blanks)

    @property
    def first_kind(self) -> Kind | None:
        """The kind of a column that starts with these cells.

        One blank cell makes a file's reader take a whole column of numbers as text.
        """
        if self.blanks and self.declared is None and all(map(text.is_plain_number, self.levels)):
            return "number"
        return self.kind


@dataclass(frozen=True)
class Column:
    """`levels` are in order of arrival and only ever grow, so a level keeps its code.

    `declared` holds the categories of a categorical dtype, if the column came with one.
    """

    name: Any
    kind: Kind
    levels: tuple[Any, ...] = ()
    declared: tuple[Any, ...] | None = None

    @cached_property
    def order(self) -> np.ndarray:
        """The levels' codes in display order: as declared, or else sorted."""
        place = {level: i for i, level in enumerate(self.declared or ())}
        keys = [(place.get(level, len(place)), _rank(level)) for level in self.levels]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__), dtype=int)

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {text.spelling(level): code for code, level in enumerate(self.levels)}

    def code(self, level: Any) -> int:
        """A level's code, or −1 if it has not been seen."""
        return self._codes.get(text.spelling(_plain(level)), -1)

    def extended(self, content: Content) -> Column:
        """The column with a training batch's new levels."""
        if self.kind != "category" or content.kind is None:
            return self
        content = self._as_levels(content)
        new = self._unseen(content)
        declared = self.declared
        if content.declared is not None:
            declared = _merged(declared or (), content.declared)
        if new and declared is None:
            n_rows = int(np.count_nonzero(~np.isnan(content.values)))
            doubt = text.doubt(self.name, self.levels + new, content.blanks, len(new), n_rows)
            if doubt:
                self._refuse(doubt)
        self._refuse_twins(new, content)
        if not new and declared == self.declared:
            return self
        return replace(self, levels=self.levels + new, declared=declared)

    def read(self, content: Content) -> np.ndarray:
        """The cells as floats, with NaN for a gap and a negative code for each unseen level."""
        if content.kind is None:
            return content.values
        if self.kind == "category":
            content = self._as_levels(content)
            self._refuse_twins(self._unseen(content), content)
            codes = np.array([self.code(level) for level in content.levels])
            codes[codes < 0] = -1 - np.arange(np.count_nonzero(codes < 0))
            return _looked_up(codes.tolist(), content.values)
        if content.kind == self.kind:
            return content.values
        if self.kind == "number" and content.kind == "category":
            return _looked_up(self._as_numbers(content), content.values)
        self._refuse_kind(content)

    def _as_numbers(self, content: Content) -> list[float]:
        """The levels of cells that should be numbers. A blank in another row may make them text."""
        if not all(isinstance(x, Real) or text.is_plain_number(x) for x in content.levels):
            cause = text.numbers_as_text(self.name, content.levels, content.blanks)
            self._refuse(f"held numbers before, and now {cause}")
        return [float(level) for level in content.levels]

    def _as_levels(self, content: Content) -> Content:
        """A file in which the levels 0, 1, 2, 3+ happen to lack 3+ is read as numbers."""
        if content.kind == "category":
            return content
        codes, found = pd.factorize(content.values)
        levels: list[Any] = [int(x) if x.is_integer() else x for x in found.tolist()]
        if any(isinstance(level, bool) for level in self.levels) and set(levels) <= {0, 1}:
            levels = [bool(level) for level in levels]
        elif content.kind == "time" or not any(map(text.is_number, self.levels)):
            self._refuse_kind(content)
        else:  # and the level "007" as 7
            padded = {int(word): word for word in self._codes if word.isdecimal()}
            levels = [
                padded.get(level, level) if self.code(level) < 0 else level for level in levels
            ]
        return Content("category", np.where(codes < 0, np.nan, codes), tuple(levels))

    def _unseen(self, content: Content) -> tuple[Any, ...]:
        unseen = {text.spelling(x): x for x in content.levels if self.code(x) < 0}
        return tuple(unseen.values())

    def _refuse_twins(self, new: tuple[Any, ...], content: Content) -> None:
        """Refuse a new level that looks like another spelling of a level."""
        if not new:
            return
        for pair in text.twins(self.levels, new):
            if not set(pair) <= set(content.declared or ()):
                self._refuse(
                    f"has the levels {pair[0]!r} and {pair[1]!r}, which differ only in case, "
                    "spaces or how they were typed. Spell them alike, or give it a categorical "
                    "dtype that declares both."
                )

    def _refuse_kind(self, content: Content) -> NoReturn:
        words = {"number": "numbers", "time": "dates or durations", "category": "text or levels"}
        self._refuse(f"held {words[self.kind]} before, and now holds {words[str(content.kind)]}.")

    def _refuse(self, cause: str) -> NoReturn:
        raise ValueError(f"Column {self.name!r} of X {cause}")


def _looked_up(values: Sequence[float], codes: np.ndarray) -> np.ndarray:
    """Each code's value. The code of a gap is NaN, and so is its value."""
    places = np.nan_to_num(codes, nan=-1).astype(int)
    return np.array([*values, np.nan])[places]


def _days(times: Any) -> np.ndarray:
    """Durations in days, and dates in days since 1970 began in UTC."""
    times = np.asarray(times)
    elapsed = times - np.datetime64(0, "D") if times.dtype.kind == "M" else times
    return elapsed / np.timedelta64(1, "D")


def _plain(level: Any) -> Any:
    """A level as a number, a boolean or a text, which any file can hold."""
    level = level.item() if isinstance(level, np.number | np.bool_) else level
    return level if type(level) in (str, int, float, bool) else str(level)


def _merged(earlier: tuple[Any, ...], later: tuple[Any, ...]) -> tuple[Any, ...]:
    """One order for the categories that two batches declare."""
    if set(earlier) < set(later):
        return later
    both = tuple(dict.fromkeys(earlier + later))
    by_default = all(list(each) == sorted(each, key=_rank) for each in (earlier, later))
    return tuple(sorted(both, key=_rank)) if by_default else both


def _rank(level: Any) -> tuple[bool, Any]:
    return isinstance(level, str), level
