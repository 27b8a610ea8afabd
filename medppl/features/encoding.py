"""From a table's cells to coordinates that are free of its units: one for each effect."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from medppl.features.kernels import Rows, dense
from medppl.features.strays import GAP, find_strays
from medppl.tables.schema import Schema

VALUE, MISSING = -2, -3  # in `level`, beside the codes of levels
RESCALED = 2.0  # a column whose scale has changed by this factor needs new coordinates


@dataclass(frozen=True, eq=False)
class Encoding:
    """Coordinate j is (x − centre_j) · weight_j, where x comes from the column `source[j]`.

    By `level[j]`, x is the column's VALUE, whether it is MISSING, or whether it holds that level.
    A gap takes the value `fill[j]`, the mean, and so does one of a column's `strays`.

    A column of two levels has one coordinate, the second against its `baseline`. One of more has a
    coordinate for each, and these form a `block` with a prior scale of its own; the rest are block
    0. `reach[j]` is the farthest that x has been from `fill[j]`.
    """

    source: np.ndarray
    level: np.ndarray
    block: np.ndarray
    centre: np.ndarray
    weight: np.ndarray
    fill: np.ndarray
    reach: np.ndarray
    baseline: dict[int, int] = field(default_factory=dict)
    strays: dict[int, tuple[float, ...]] = field(default_factory=dict)
    is_sparse: bool = False

    @classmethod
    def as_given(cls, width: int) -> Encoding:
        """For wide sparse rows. Centring would fill them in, and scaling favour the rarest word."""
        same = (np.broadcast_to(each, width) for each in (VALUE, 0, 0.0, 1.0, 0.0, np.inf))
        return cls(np.arange(width), *same, is_sparse=True)  # type: ignore[arg-type, misc]

    @classmethod
    def fitted(
        cls, schema: Schema, X: Rows, weights: np.ndarray, standardize: bool, widest: int
    ) -> Encoding:
        """The encoding that suits these rows. Over `widest` coordinates of levels stay sparse."""
        if sparse.issparse(X):
            return cls.as_given(X.shape[1])
        numbers = np.delete(np.arange(schema.width), list(schema.categories))
        strays = find_strays(X, numbers)
        gaps = np.isnan(X.sum(axis=0))
        for j, values in strays.items():  # a sentinel may mean something, but one slip does not
            gaps[j] |= np.isin(X[:, j], values).sum() > len(values)
        layout, baseline = [(j, VALUE, 0) for j in numbers.tolist()], {}
        for j, column in schema.categories.items():
            present = set(np.unique(X[:, j]).tolist())
            levels = [code for code in column.order if code in present]
            if len(levels) > 2:
                block = 1 + max(each[2] for each in layout or [(0, 0, 0)])
                layout += [(j, code, block) for code in levels + [MISSING] * int(gaps[j])]
                gaps[j] = False
            elif levels:
                layout.append((j, levels[-1], 0))
                baseline[j] = levels[0]
        layout += [(j, MISSING, 0) for j in np.flatnonzero(gaps).tolist()]
        source, level, block = np.array(sorted(layout, key=lambda each: each[0])).T.copy()

        zeros = np.zeros(len(source))
        is_sparse = len(source) > widest >= schema.width
        draft = cls(source, level, block, zeros, zeros + 1, zeros, zeros, baseline, strays)
        centre, weight, fill, reach = zeros.copy(), zeros + 1, zeros.copy(), zeros + 1
        scaled = (block == 0) & (level != MISSING)
        fill[scaled], sd, reach[scaled] = _moments(draft._cells(X, scaled), weights)
        if not np.isfinite(sd).all():
            name = schema.label(source[scaled][np.argmax(sd)])
            raise ValueError(f"Column {name!r} of X is too large to square.")
        if standardize:
            # A flag counts as much as a column of two even levels, unless it is always set.
            flags = (block == 0) & (level == MISSING)
            weight[flags] = 2 * ~np.isnan(X[:, source[flags]]).all(axis=0)
            varies = sd > 1e-15 * np.abs(fill[scaled])
            centre, weight[scaled] = fill, np.divide(1, sd, out=0 * sd, where=varies)
        return replace(
            draft, centre=centre, weight=weight, fill=fill, reach=reach, is_sparse=is_sparse
        )

    def __len__(self) -> int:
        return len(self.source)

    def __call__(self, X: Rows) -> Rows:
        if self.is_sparse and self.is_plain:
            return sparse.csr_array(X)
        if not self.is_sparse:
            return self._encoded(dense(X))
        blocks = (X[start : start + 500] for start in range(0, max(len(X), 1), 500))
        return sparse.vstack([sparse.csr_array(self._encoded(b)) for b in blocks], format="csr")

    def names(self, schema: Schema) -> list[str]:
        """Such as "age", "age[missing]" and "sex[M]"."""

        def name(j: int, level: int) -> str:
            text = "missing" if level < 0 else str(schema.column(j).levels[level]).strip()
            return schema.label(j) if level == VALUE else f"{schema.label(j)}[{text}]"

        return list(map(name, self.source.tolist(), self.level.tolist(), strict=False))

    def unseen(self, X: Rows) -> np.ndarray | None:
        """Which cells hold a new level or a column's first gap; None if no cell can."""
        if sparse.issparse(X) or (self.is_plain and not math.isnan(X.sum())):
            return None
        found = np.isnan(X)
        found[:, self.source[self.level == MISSING]] = False
        for j in np.unique(self.source[self.level >= 0]).tolist():
            known = np.append(self.level[self.source == j], self.baseline.get(j, MISSING))
            found[:, j] |= ~np.isin(X[:, j], known) & ~np.isnan(X[:, j])
        return found

    def is_surprised(self, X: Rows) -> bool:
        """Whether the rows hold anything unseen, or a cell far beyond its column's reach."""
        if sparse.issparse(X):
            return False
        unseen = self.unseen(X)
        if unseen is not None and unseen.any():
            return True
        return bool((np.abs(self._cells(X) - self.fill) > GAP * self.reach).any())

    def far_columns(self, X: Rows) -> list[int]:
        """The columns with a cell so far beyond their reach that no extrapolation would mean it."""
        if sparse.issparse(X) or len(X) == 0:
            return []
        limit = np.where(self.reach > 0, GAP**3 * self.reach, np.inf)
        if np.all(max(X.max(), -X.min()) < limit - np.abs(self.fill)):  # faster than by column
            return []
        ends = np.array([np.fmin.reduce(X, axis=0), np.fmax.reduce(X, axis=0)])
        return self.source[np.any(np.abs(self._cells(ends) - self.fill) > limit, axis=0)].tolist()

    def awakened(self, new: Encoding) -> Encoding:
        """These coordinates for good, with a weight for each column that `new` first sees vary.

        Every earlier row had 0 in such a column, and still does, so nothing learned goes stale.
        """
        if self.is_sparse:
            return self
        own = np.flatnonzero(new.level == VALUE)
        weight = np.where(self.weight == 0, new.weight[own], self.weight)
        reach = new.reach[own] + np.abs(new.fill[own] - self.fill)
        return replace(self, weight=weight, reach=reach, strays=new.strays)

    def renewed(self, new: Encoding) -> Encoding | None:
        """These coordinates with what `new` knows of strays; None if they no longer suit."""
        if new.is_sparse and new.is_plain:
            return self
        same = np.array_equal([self.source, self.level], [new.source, new.level])
        if not same or self.baseline != new.baseline:
            return None
        ratio = (self.weight + 1e-300) / (new.weight + 1e-300)
        moved = np.abs(new.centre - self.centre) * new.weight
        if np.any((ratio > RESCALED) | (ratio < 1 / RESCALED) | (moved > RESCALED)):
            return None
        reach = new.reach + np.abs(new.fill - self.fill)
        return replace(self, strays=new.strays, reach=reach)

    def in_user_units(self, weights: np.ndarray) -> np.ndarray:
        """Weights along the last axis, intercept last, as they apply to the raw columns."""
        effects = weights[..., :-1] * self.weight
        return np.concatenate([effects, weights[..., -1:] - effects @ self.centre[:, None]], -1)

    @cached_property
    def is_plain(self) -> bool:
        """Whether each column is one coordinate, taken at face value."""
        return bool(np.all(self.level == VALUE)) and not self.strays

    @cached_property
    def unpooled(self) -> np.ndarray:
        """The coordinates that are a column's one effect."""
        return np.flatnonzero((self.block == 0) & (self.level != MISSING))

    def _encoded(self, X: np.ndarray) -> np.ndarray:
        coordinates = np.subtract(self._cells(X), self.centre, order="C")
        if math.isnan(coordinates.sum()):
            np.copyto(coordinates, self.fill - self.centre, where=np.isnan(coordinates))
        coordinates *= self.weight
        return coordinates

    def _cells(self, X: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        """x for each coordinate or for `which`, with NaN where it has to be filled."""
        if self.is_plain:
            return X
        source, level, block = (
            each if which is None else each[which] for each in (self.source, self.level, self.block)
        )
        cells = X[:, source]
        for j, values in self.strays.items():
            cells[np.ix_(np.isin(X[:, j], values), source == j)] = np.nan
        cells[:, level == MISSING] = np.isnan(cells[:, level == MISSING])
        pooled = (level >= 0) & (block > 0)
        cells[:, pooled] = cells[:, pooled] == level[pooled]
        for j in np.flatnonzero((level >= 0) & (block == 0)).tolist():
            is_level, is_baseline = (cells[:, j] == k for k in (level[j], self.baseline[source[j]]))
            cells[:, j] = np.where(is_level | is_baseline, is_level, np.nan)
        return cells


def _moments(cells: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each column's weighted mean, sd and farthest distance from the mean, past its gaps."""
    top = np.nan_to_num(np.fmax.reduce(cells, axis=0))
    deviation, total = cells - top, weights.sum()  # so that a constant column's mean is exact
    if gaps := np.isnan(deviation.sum()):
        missing = np.isnan(deviation)
        deviation[missing], total = 0, weights @ ~missing + 1e-300
    shift = weights @ deviation / total
    reach = np.maximum(-shift, shift - deviation.min(axis=0))
    deviation -= shift
    if gaps:
        deviation[missing] = 0
    with np.errstate(over="ignore"):
        return top + shift, np.sqrt(weights @ np.square(deviation, out=deviation) / total), reach
