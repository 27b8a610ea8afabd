"""A stream over time, from a classifier's history."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from medppl import checks
from medppl.ep.posteriors import FullCovariance, Grouped
from medppl.estimators.effects import ClassContrasts
from medppl.estimators.pipelines import last_step
from medppl.plots.style import (
    BLUE,
    VERMILION,
    axes,
    class_name,
    colour,
    event_code,
    finish,
    literal,
)
from medppl.stream.state import State
from medppl.tables.editing import cells_of, position
from medppl.terms.base import level_name
from medppl.terms.levels import Flag

SHOWN_WEIGHTS = 5


def accuracy(clf: Any, *, window: int = 5, ax: Axes | None = None) -> Axes:
    """Each batch's accuracy before it was learned from, and the pooled accuracy of the last few."""
    record = last_step(clf)[0].history_
    window = checks.count("window", window)
    n_right = record["accuracy"].fillna(0) * record["n_labelled"]
    recent_right = n_right.rolling(window, min_periods=1).sum()
    recent_labels = record["n_labelled"].rolling(window, min_periods=1).sum()

    ax = axes(ax)
    ax.plot(record["accuracy"], "o", color=BLUE, ms=4, label="each batch")
    ax.plot(recent_right / recent_labels, color=VERMILION, label=f"last {window} batches")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(ax, "batch", "held-out accuracy")


def weights(
    clf: Any,
    columns: Sequence[Any] | None = None,
    *,
    per: Mapping[Any, float] | None = None,
    label: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """A linear model's effects after each batch, with 95% intervals where those are true.

    Parameters
    ----------
    columns : names or positions among the first 50; by default the five largest effects.
    per : a step in a column's own units, such as {"age": 10}. By default it is about the column's
        sd, or from the first of two values to the second.
    label : the class whose log odds are shown, by default the last in the declared order.
    """
    state = last_step(clf)[0].state_
    if state.features.basis:
        raise ValueError("Only a linear model without a basis has weights for its columns.")
    shape = state.history[-1].weights.shape
    # Those since the last class joined.
    records = [each for each in state.history if each.weights.shape == shape]
    recorded = np.stack([each.weights for each in records], axis=2)
    mean, sd, what = _of_event(state, recorded, event_code(state, label))

    names = list(state.schema.names or range(shape[-1]))[: shape[-1]]
    steps = _steps(state, shape[-1])
    for name, step in (per or {}).items():
        steps[position(name, names)] = checks.number(f"per[{name!r}]", step, above=0)
    if columns is None:
        largest = np.argsort(-np.abs(steps * mean[-1]))[:SHOWN_WEIGHTS]
        places = largest[np.isfinite(mean[-1, largest])].tolist()
    else:
        places = [
            position(name, names) for name in ([columns] if np.isscalar(columns) else columns)
        ]
    for j in places:
        if np.isnan(mean[-1, j]):
            raise ValueError(
                f"Column {names[j]!r} has no single weight. Call summary after each batch."
            )

    ax = axes(ax)
    batches = [each.batch for each in records]
    for order, j in enumerate(places):
        name = _effect_name(state, j, steps[j])
        ax.plot(batches, steps[j] * mean[:, j], ".-", color=colour(order), label=name)
        if sd is not None:
            ends = steps[j] * (mean[:, j] + ndtri([[0.025], [0.975]]) * sd[:, j])
            ax.fill_between(batches, *ends, color=colour(order), alpha=0.15, lw=0)
    ax.axhline(0, color="black", lw=0.6)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(ax, "batch", what + "\n(95% interval)" * (sd is not None))


def _of_event(
    state: State, recorded: np.ndarray, code: int
) -> tuple[np.ndarray, np.ndarray | None, str]:
    """The event's effects (batch, column), their sds if those are true, and what they are of.

    `recorded` has the axes (mean or sd, score, batch, column).
    """
    means, sds = recorded
    n_scores = len(means)
    event = class_name(state.classes[code])
    if n_scores > 1 and not state.likelihood.is_likelihood:
        return means[code], None, f"weight for {event} against the rest"
    contrasts = ClassContrasts.of(state, state.classes[code])
    what = f"{event} against {class_name(state.classes[contrasts.reference])}"
    mean = np.tensordot(contrasts.matrix[0], means, axes=1)
    if not state.likelihood.is_likelihood:
        return mean, None, f"weight for {what}"

    C = state.likelihood.C
    forms = (FullCovariance,) if n_scores > 1 else (FullCovariance, Grouped)
    if not isinstance(state.posterior, forms) or state.inputs.has_sampling_weights:
        return C * mean, None, f"log odds of {what}"
    variances = sds**2
    if n_scores > 1:
        # The record has each score's variance about the scores' average. These quasi-variances
        # (Firth and de Menezes, 2004) add up to a difference's, exactly so for three classes.
        shared = variances.sum(axis=0) / (n_scores * (n_scores - 1))
        variances = (variances - shared) / (1 - 2 / n_scores)
    variance = np.tensordot(contrasts.matrix[0] ** 2, variances, axes=1)
    return C * mean, C * np.sqrt(variance.clip(0)), f"log odds of {what}"


def _steps(state: State, width: int) -> np.ndarray:
    """The default step of each of the first columns."""
    steps = np.ones(width)
    numbers = state.features.terms.numbers
    for j, unit in zip(numbers.columns[:width], numbers.unit, strict=False):
        if j < width and unit > 0:
            values = cells_of(state.inputs.memory.kept.rows, j).dropna().unique()
            steps[j] = np.ptp(values) if len(values) == 2 else 1 / unit
    return steps


def _effect_name(state: State, j: int, step: float) -> str:
    schema = state.schema
    for term in state.features.terms.factors:
        if isinstance(term, Flag) and term.column == j:
            reference = level_name(schema, j, term.reference)
            return literal(f"{level_name(schema, j, term.level)} against {reference}")
    name = literal(schema.label(j)) if schema.names else f"column {j}"
    return name if step == 1 else f"{name}, per {step:.3g}"
