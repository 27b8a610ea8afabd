"""Stray cells: a few values that a wide gap parts from the rest of their column.

Skew alone makes none, as a long tail has no such gap.
"""

import numpy as np

GAP = 5.0  # how many times farther from the median a stray lies than any ordinary cell
ORDINARY_CELLS = 20  # fewer than this cannot show what is ordinary
SCREENED_ROWS = 500


def find_strays(X: np.ndarray, columns: np.ndarray) -> dict[int, tuple[float, ...]]:
    """The stray values of those of these columns that have any."""
    if len(X) <= ORDINARY_CELLS:
        return {}
    # A column whose range is within a few times that of a sample's bulk needs no closer look.
    lower, upper = rough_quantiles(X, [0.25, 0.75])
    extent = np.fmax.reduce(X, axis=0) - np.fmin.reduce(X, axis=0)
    is_compact = extent <= 2 * GAP * (upper - lower)
    found = {}
    for column in columns[~is_compact[columns]].tolist():
        cells = X[:, column]
        found[column] = _strays(cells[~np.isnan(cells)])
    return {column: values for column, values in found.items() if values}


def rough_quantiles(X: np.ndarray, levels: list[float]) -> np.ndarray:
    """Each column's, as cells of some of the rows; NaN if those hold only gaps."""
    some = np.sort(X[:: 1 + len(X) // SCREENED_ROWS], axis=0)
    n_present = np.count_nonzero(~np.isnan(some), axis=0)
    return np.take_along_axis(some, np.outer(levels, n_present).astype(int), axis=0)


def _strays(cells: np.ndarray) -> tuple[float, ...]:
    values, counts = np.unique(cells, return_counts=True)
    if len(values) == 0:
        return ()
    median = values[np.searchsorted(np.cumsum(counts), len(cells) / 2)]
    distance = np.abs(values - median)
    rounding = 1e-12 * min(np.abs(values).max(), 1e3)
    farthest_first = np.argsort(-distance)[: np.count_nonzero(distance > rounding)]
    if len(farthest_first) < 2:
        return ()
    distance = distance[farthest_first]
    n_beyond = np.cumsum(counts[farthest_first])

    # A sentinel is one value in many cells and a typing slip is one cell, so strays have few
    # distinct values. Many would be a second regime, such as a sensor that has woken.
    cuts = np.arange(min(max(3, len(values) // 50), len(farthest_first) - 1))
    n_ordinary = n_beyond[-1] - n_beyond[cuts]
    typical = distance[np.searchsorted(n_beyond, n_beyond[cuts] + n_ordinary / 2)]
    gap = GAP * np.maximum(np.sqrt(200 / n_ordinary), 1)  # few cells leave gaps in a long tail
    is_apart = (distance[cuts] > gap * distance[cuts + 1]) & (distance[cuts] > 2 * GAP * typical)
    is_minority = n_ordinary >= np.maximum(ORDINARY_CELLS, n_beyond[cuts])
    cuts = cuts[is_apart & is_minority]
    if len(cuts) == 0:
        return ()
    return tuple(sorted(values[farthest_first[: cuts[-1] + 1]].tolist()))
