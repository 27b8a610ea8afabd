"""Numeric columns: a slope for each, and a second slope past a gap that parts far cells."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from medppl.tables.schema import Schema
from medppl.terms.base import Derived, Effects, MainEffect, value_name
from medppl.terms.strays import GAP, rough_quantiles

FAR_SD = 5.0  # in log odds at the farthest cell, which allows it any risk


@dataclass(frozen=True, eq=False)
class Numbers(MainEffect):
    """(x − `centre`) · `unit` for each of the `columns`, with x held within `low` and `high`.

    Those two are infinite unless the column has far cells. A column that has never varied has a
    `unit` of 0. The cells so far lay from `mean` − `reach[0]` to `mean` + `reach[1]`.
    """

    columns: np.ndarray
    centre: np.ndarray
    unit: np.ndarray
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    reach: np.ndarray

    @classmethod
    def as_given(cls, width: int) -> Numbers:
        """For wide sparse rows. Centring would fill them in, and scaling favour the rarest word."""
        zeros = np.broadcast_to(0.0, width)
        return cls(
            columns=np.arange(width),
            centre=zeros,
            unit=np.broadcast_to(1.0, width),
            low=np.broadcast_to(-np.inf, width),
            high=np.broadcast_to(np.inf, width),
            mean=zeros,
            reach=np.broadcast_to(np.inf, (2, width)),
        )

    @classmethod
    def fitted(
        cls,
        X: np.ndarray,
        columns: np.ndarray,
        weights: np.ndarray,
        strays: dict[int, tuple[float, ...]],
    ) -> Numbers:
        """Standardised by the cells that are neither gaps nor `strays`."""
        cells = X if len(columns) == X.shape[1] and not strays else X[:, columns]
        least, most = _extremes(cells)
        for column, values in strays.items():
            own = cells[:, np.searchsorted(columns, column)]
            own[np.isin(own, values)] = np.nan
        low, high = _extremes(cells) if strays else (least, most)
        mean, scale = _mean_and_scale(cells, weights)
        varies = scale > 1e-15 * np.abs(mean)
        reach = np.maximum(high - mean, mean - low)
        return cls(
            columns=columns,
            centre=mean,
            unit=np.divide(1, scale, out=np.zeros(len(scale)), where=varies),
            low=np.where(least < low, low, -np.inf),
            high=np.where(most > high, high, np.inf),
            mean=mean,
            reach=np.maximum([mean - least, most - mean], reach),
        )

    @property
    def source(self) -> np.ndarray:
        return self.columns

    @property
    def origin(self) -> np.ndarray:
        return -self.centre * self.unit

    @cached_property
    def is_bounded(self) -> bool:
        """Whether any column has far cells."""
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    def observed(self, X: np.ndarray) -> np.ndarray:
        cells = self._cells(X)
        if self.is_bounded:
            cells = np.clip(cells, self.low, self.high)
        coordinates = np.subtract(cells, self.centre, order="C")
        coordinates *= self.unit
        return coordinates

    def effects(self, schema: Schema) -> Effects:
        return Effects.per_unit([schema.label(j) for j in self.columns.tolist()], self.unit)

    def beyond(self, X: np.ndarray, factor: float) -> np.ndarray:
        """Whether each column has a cell over `factor` times as far out as any before."""
        lower = self.mean - factor * self.reach[0]
        upper = self.mean + factor * self.reach[1]
        if X.min() > lower.max(initial=-np.inf) and X.max() < upper.min(initial=np.inf):
            return np.zeros(len(self), dtype=bool)  # much quicker than column by column
        cells = self._cells(X)
        return ((cells < lower) | (cells > upper)).any(axis=0)

    def _cells(self, X: np.ndarray) -> np.ndarray:
        return X if len(self.columns) == X.shape[1] else X[:, self.columns]


@dataclass(frozen=True, eq=False)
class FarSlopes(Derived):
    """Where a column's own slope ends, another begins, and the labels say what it is.

    Coordinate j rises in a line from 0 at `start[j]` to 1 at `end[j]`, and stops at `cap[j]`: at 1
    if yet another slope begins there, and else never. So the score is continuous, and a sentinel
    such as 999 cannot flatten the slope of the ordinary cells.
    """

    columns: np.ndarray
    start: np.ndarray
    end: np.ndarray
    cap: np.ndarray
    fixed_sd: float | None = FAR_SD

    @classmethod
    def fitted(
        cls, numbers: Numbers, strays: dict[int, tuple[float, ...]], fixed_sd: float | None
    ) -> FarSlopes:
        """A slope for each group of stray values that a wide gap parts from the nearer ones."""
        segments = []
        for column, values in strays.items():
            j = np.searchsorted(numbers.columns, column)
            for side, edge in ((-1, numbers.low[j]), (1, numbers.high[j])):
                distances = np.sort(side * (np.array(values) - edge))
                distances = distances[distances > 0]
                is_last_of_group = np.append(distances[1:], np.inf) > GAP * distances
                knots = edge + side * np.append(0, distances[is_last_of_group])
                for k in range(1, len(knots)):
                    cap = np.inf if k == len(knots) - 1 else 1.0
                    segments.append((column, knots[k - 1], knots[k], cap))
        columns, start, end, caps = np.transpose(segments)
        return cls(columns.astype(int), start, end, caps, fixed_sd)

    @property
    def source(self) -> np.ndarray:
        return self.columns

    def coordinates(self, X: np.ndarray, main: np.ndarray) -> np.ndarray:
        share = (X[:, self.columns] - self.start) / (self.end - self.start)
        return np.minimum(np.fmax(share, 0), self.cap)

    def effects(self, schema: Schema) -> Effects:
        names = []
        for column, start, end in zip(self.columns.tolist(), self.start, self.end, strict=True):
            side = ">" if end > start else "<"
            names.append(f"{schema.label(column)}[{side}{value_name(schema, column, start)}]")
        return Effects.per_unit(names, 1 / (self.end - self.start))


def _extremes(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's least and greatest cell; 0 if it holds only gaps."""
    least = np.fmin.reduce(cells, axis=0)
    most = np.fmax.reduce(cells, axis=0)
    return np.nan_to_num(least), np.nan_to_num(most)


def _mean_and_scale(cells: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's weighted mean, and its sd or half its typical step, whichever is greater.

    The step is the root mean square distance from the median, among the cells that differ from it.
    For a flag that is its range. The sd of a rare flag, count or dose is far smaller, and a prior
    on that scale would expect absurd effects of it.
    """
    (median,) = rough_quantiles(cells, [0.5])
    if np.isnan(median).any():
        median = np.where(np.isnan(median), _extremes(cells)[0], median)

    deviation = cells - median  # so that a constant column's mean is exact
    total = np.full(cells.shape[1], weights.sum())
    if np.isnan(deviation.sum()):
        is_gap = np.isnan(deviation)
        deviation[is_gap] = 0
        total = weights @ ~is_gap
    total += 1e-300
    shift = weights @ deviation / total
    differing = np.einsum("i,ij->j", weights, deviation != 0) + 1e-300
    with np.errstate(over="ignore", invalid="ignore"):
        squares = weights @ np.square(deviation, out=deviation)
        variance = squares / total - shift**2
    if not np.isfinite(squares).all():
        raise OverflowError(int(np.argmax(squares)))
    return median + shift, np.sqrt(np.maximum(variance, squares / differing / 4))
