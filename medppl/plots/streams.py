"""A stream over time, from a classifier's history."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from medppl import checks
from medppl.estimators.pipelines import last_step
from medppl.plots.style import (
    BLUE,
    VERMILION,
    axes,
    colour,
    finish,
    literal,
    position,
    score_column,
)


def accuracy(clf: Any, *, window: int = 5, ax: Axes | None = None) -> Axes:
    """Each batch's accuracy before it was learned from, and the pooled accuracy of the last few."""
    record, window = last_step(clf)[0].history_, checks.count("window", window)
    ax = axes(ax)
    counts = record["n_labelled"].rolling(window, min_periods=1).sum()
    right = (
        (record["accuracy"].fillna(0) * record["n_labelled"]).rolling(window, min_periods=1).sum()
    )
    ax.plot(record["accuracy"], "o", color=BLUE, ms=4, label="each batch")
    ax.plot(right / counts, color=VERMILION, label=f"last {window} batches")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(ax, "batch", "held-out accuracy")


def weights(
    clf: Any,
    columns: Sequence[Any] | None = None,
    *,
    label: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """A linear model's weights after each batch, per sd of each column.

    A model with a likelihood has 95% intervals. `columns` are names or positions among the first
    50; by default the five largest weights. With more than two classes, `label` picks one.
    """
    state = last_step(clf)[0].state_
    if state.features.basis:
        raise ValueError("Only a linear model without a basis has weights for its columns.")
    shape, terms = state.history[-1].weights.shape, state.features.terms
    # Those since the last class joined.
    records = [each for each in state.history if each.weights.shape == shape]
    k, names = score_column(state.classes, label), [*(state.schema.names or range(shape[-1]))]
    own, units = terms.single_effects
    unit = np.ones(state.schema.width)
    unit[terms.source[own]] = np.where(units > 0, units, 1)
    unit = unit[: shape[-1]]
    mean, sd = np.stack([each.weights[:, k] for each in records], axis=1) / unit
    if columns is None:
        places = np.argsort(-np.abs(mean[-1]))[: min(5, np.isfinite(mean[-1]).sum())].tolist()
    else:
        places = [position(each, names[: shape[-1]]) for each in columns]
    if pooled := [names[j] for j in places if np.isnan(mean[-1, j])]:
        raise ValueError(f"Column {pooled[0]!r} has no single weight. See plots.effects.")

    ax, batch = axes(ax), [each.batch for each in records]
    for order, j in enumerate(places):
        name = literal(names[j]) if state.schema.names else f"column {j}"
        ax.plot(batch, mean[:, j], ".-", color=colour(order), label=name)
        if state.likelihood.is_likelihood:
            ends = mean[:, j] + ndtri([[0.025], [0.975]]) * sd[:, j]
            ax.fill_between(batch, *ends, color=colour(order), alpha=0.15, lw=0)
    ax.axhline(0, color="black", lw=0.6)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    interval = " (95% interval)" * (state.likelihood.is_likelihood)
    return finish(ax, "batch", f"weight per sd of the column{interval}")
