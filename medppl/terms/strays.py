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
    some = np.sort(X[:: 1 + len(X) // SCREENED_ROWS], axis=0)
    present = np.count_nonzero(~np.isnan(some), axis=0)
    low, high = (some[(present * q).astype(int), np.arange(X.shape[1])] for q in (0.25, 0.75))
    extent = np.fmax.reduce(X, axis=0) - np.fmin.reduce(X, axis=0)
    suspects = columns[~(extent <= 2 * GAP * (high - low))[columns]]
    found = {int(j): _strays(X[:, j][~np.isnan(X[:, j])]) for j in suspects}
    return {j: values for j, values in found.items() if values}


def _strays(cells: np.ndarray) -> tuple[float, ...]:
    values, counts = np.unique(cells, return_counts=True)
    if len(values) == 0:
        return ()
    middle = values[np.searchsorted(np.cumsum(counts), len(cells) / 2)]
    distance = np.abs(values - middle)
    rounding = 1e-12 * min(np.abs(values).max(), 1e3)
    order = np.argsort(-distance)[: np.count_nonzero(distance > rounding)]
    if len(order) < 2:
        return ()
    distance, beyond = distance[order], np.cumsum(counts[order])
    # A sentinel is one value in many cells and a typing slip is one cell, so strays have few
    # distinct values. Many would be a second regime, such as a sensor that has woken.
    few = np.arange(min(max(3, len(values) // 50), len(order) - 1))
    ordinary = beyond[-1] - beyond[few]
    typical = distance[np.searchsorted(beyond, beyond[few] + ordinary / 2)]
    gap = GAP * np.maximum(np.sqrt(200 / ordinary), 1)  # few cells often leave gaps in a long tail
    apart = (distance[few] > gap * distance[few + 1]) & (distance[few] > 2 * GAP * typical)
    cuts = few[apart & (ordinary >= np.maximum(ORDINARY_CELLS, beyond[few]))]
    return tuple(sorted(values[order[: cuts[-1] + 1]].tolist())) if len(cuts) else ()
