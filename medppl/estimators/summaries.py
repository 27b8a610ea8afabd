"""A fitted model in the user's terms: its relevances, settings and stray cells."""

from typing import Any

import numpy as np
import pandas as pd

from medppl.estimators.effects import ClassContrasts, Summary, captioned, described
from medppl.features.kernels import RBF, Polynomial, Rows, Sum, dense, stack
from medppl.settings.sample import spread_out
from medppl.stream.state import State

SHUFFLED_ROWS = 300


def column_relevances(state: State) -> np.ndarray:
    """How far the log odds move when each column is shuffled among the rows."""
    features = state.features
    memory = state.inputs.memory
    width = state.schema.width
    if width > state.inputs.options.widest:
        raise ValueError(f"{width:,} columns are too many to shuffle one by one. Raise max_rank.")
    rows = stack([memory.kept.rows, memory.unlabelled])
    count = int(np.clip(1e10 / (width**2 * (features.rank + 1)), 20, SHUFFLED_ROWS))
    rows = dense(rows[spread_out(rows.shape[0])[:count]])

    def log_odds(X: Rows) -> np.ndarray:
        found = state.mean_log_odds(state.mean_scores(X))
        return found - found.mean(axis=1, keepdims=True) if found.shape[1] > 1 else found

    plain = log_odds(rows)
    other = np.random.default_rng(0).permutation(rows)
    moves = (log_odds(np.where(np.arange(width) == j, other, rows)) - plain for j in range(width))
    return np.array([np.sqrt(np.mean(each**2) / 2) for each in moves])


def relevances(state: State, tails: list[float], event: Any) -> pd.DataFrame:
    """A kernel model's columns by their relevance.

    A column with a prior of its own is linear, and has its effect too.
    """
    features = state.features
    names = [state.schema.label(j) for j in range(state.schema.width)]
    table = pd.DataFrame({"relevance": column_relevances(state)}, names)
    contrasts = ClassContrasts.of(state, event)
    if len(features.explicit) == 0:
        return table
    effects, matrix, _ = features.terms.effects(state.schema)
    shown = np.flatnonzero(abs(matrix[:, features.explicit]).sum(axis=1))
    picks = matrix[shown][:, features.explicit].toarray()
    picks = np.pad(picks, ((0, 0), (0, features.rank + 1 - len(features.explicit))))
    values = described(state, picks, contrasts, tails)
    linear = captioned(state, values, [effects[i] for i in shown], contrasts)
    if isinstance(linear.index, pd.MultiIndex):
        linear.index = pd.Index([f"{name} for {label}" for label, name in linear.index])
    both = Summary(pd.concat([table, linear], axis=1))
    both.attrs = linear.attrs
    return both


def settings(state: State) -> dict[str, Any]:
    """What `settings_` holds."""
    features = state.features
    options = state.inputs.options
    schema = state.schema
    terms = features.terms
    gain = state.amplitude
    found: dict[str, Any] = {"C": options.C, "beta": state.beta, "graph": state.graph}
    if options.kernel == "linear" and (terms.is_sparse or not features.basis):
        found["prior_sd"] = float(features.scales[0])
    elif features.basis:
        kernel = features.basis.kernel
        curved = kernel.first if isinstance(kernel, Sum) else kernel
        typical = features.basis.landmarks[:SHUFFLED_ROWS]
        variance = kernel.diagonal(typical).mean() if typical.shape[0] else np.nan
        found["prior_sd"] = options.prior_sd or float(gain * np.sqrt(variance))
        if isinstance(curved, RBF | Polynomial):
            found["gamma"] = float(curved.gamma)
        if isinstance(curved, RBF):
            found["curved_sd"] = float(gain * curved.sd)
            found["linear_sd"] = float(features.scales[0])
            if np.ndim(curved.relevance):
                each = zip(
                    terms.source.tolist(), np.asarray(curved.relevance).tolist(), strict=True
                )
                found["relevance"] = {schema.label(j): value for j, value in each}
    if terms.scaled:
        own = zip(terms.scaled, features.scales[1:].tolist(), strict=True)
        found["level_sd"] = {term.name(schema): sd for term, sd in own}
    return found


def stray_cells(state: State) -> pd.DataFrame:
    """What `stray_cells_` holds."""
    kept = state.inputs.memory.kept
    found = []
    for j, values in state.features.terms.strays.items():
        rows = np.flatnonzero(np.isin(kept.rows[:, j], values))
        found += [(kept.names[i], state.schema.label(j), kept.rows[i, j]) for i in rows]
        others = sorted(set(values) - set(kept.rows[rows, j]))
        found += [(None, state.schema.label(j), value) for value in others]
    return pd.DataFrame(found, columns=["row", "column", "value"])


def new_strays(old: State | None, new: State) -> str | None:
    """A notice of the stray values that only the new state knows, if there are any."""
    before = old.features.terms.strays if old else {}
    found = [
        f"{value:g} in column {new.schema.label(j)!r}"
        for j, values in new.features.terms.strays.items()
        for value in values
        if value not in before.get(j, ())
    ]
    if not found:
        return None
    return (
        f"Cells far beyond the rest of their column get their own slope: {', '.join(found[:5])}"
        f"{' and more' * (len(found) > 5)}. See stray_cells_. If they mark gaps, make them NaN."
    )
