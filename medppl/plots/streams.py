"""A stream over time, from a classifier's history."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from medppl.estimators import history
from medppl.estimators.base import StreamingClassifier
from medppl.plots.style import BLUE, VERMILION, axes, colour, finish, literal, score_column


def accuracy(clf: StreamingClassifier, *, window: int = 5, ax: Axes | None = None) -> Axes:
    """Each batch's accuracy before it was learned from, and the pooled accuracy of the last few."""
    record, ax = clf.history_, axes(ax)
    counts = record["n_labelled"].rolling(window, min_periods=1).sum()
    right = (
        (record["accuracy"].fillna(0) * record["n_labelled"]).rolling(window, min_periods=1).sum()
    )
    ax.plot(record["accuracy"], "o", color=BLUE, ms=4, label="each batch")
    ax.plot(right / counts, color=VERMILION, label=f"last {window} batches")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(ax, "batch", "held-out accuracy")


def weights(
    clf: StreamingClassifier,
    columns: Sequence[Any] | None = None,
    *,
    label: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """A linear model's weights after each batch, with 95% intervals, per sd of each column.

    `columns` are names or positions among the first 50; by default the five largest weights.
    With more than two classes, `label` picks one.
    """
    state = clf.state_
    if state.basis is not None:
        raise ValueError("Only a linear model on dense or narrow rows has weights for its columns.")
    recorded = history.weights(state)[:, :, score_column(state.classes, label)]
    unit = state.scaler.weight[: recorded.shape[-1]]
    mean, sd = recorded / np.where(unit > 0, unit, 1)
    names = [f"column {i}" for i in range(len(unit))]
    if state.feature_names is not None:
        names = state.feature_names[: len(unit)].tolist()
    if columns is None:
        columns = np.argsort(-np.abs(mean[-1]))[:5].tolist()
    if unknown := [each for each in columns if each not in names and each not in range(len(unit))]:
        raise ValueError(f"{unknown[0]!r} is not among the first {len(unit)} columns.")

    ax, batch = axes(ax), clf.history_.index
    for order, each in enumerate(columns):
        j = names.index(each) if each in names else each
        ax.plot(batch, mean[:, j], ".-", color=colour(order), label=literal(names[j]))
        low, high = mean[:, j] - 1.96 * sd[:, j], mean[:, j] + 1.96 * sd[:, j]
        ax.fill_between(batch, low, high, color=colour(order), alpha=0.15, lw=0)
    ax.axhline(0, color="black", lw=0.6)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(ax, "batch", "weight per sd of the column (95% interval)")
