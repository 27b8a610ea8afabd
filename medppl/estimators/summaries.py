"""A fitted model in the user's terms: its effects, relevances, settings and stray cells."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri

from medppl.algebra.linalg import row_blocks
from medppl.features.kernels import RBF, Polynomial, Rows, Sum, dense, stack
from medppl.likelihoods.base import ScoreMoments
from medppl.settings.sample import spread_out
from medppl.stream.state import State
from medppl.tables.labels import as_list

SHUFFLED_ROWS = 300


def effects(state: State, tails: list[float]) -> pd.DataFrame:
    """A linear model's effects, and its intercept: the log odds where every column is zero."""
    features, terms = state.features, state.features.terms
    names, units, _ = terms.effects(state.schema)
    rows = sparse.vstack([units, sparse.csr_array(terms.origin[None])], format="csr")
    parts = []
    for block in row_blocks(rows.shape[0], 1 if features.is_sparse else features.rank):
        columns = rows[block] if terms.is_sparse else dense(rows[block])
        has_one = np.arange(rows.shape[0])[block] == len(names)
        picks = features.of_encoded(columns, has_one[:, None] * 1.0)
        missed = state.detail(features.outside_basis(columns, picks))
        parts.append(_described(state, state.moments.scores(picks).widened(missed), tails))
    values = np.concatenate(parts, axis=1)
    values[:, np.flatnonzero(abs(units).sum(axis=1) == 0)] = (
        np.nan
    )  # a column that has never varied
    return _by_class(state, values, [*names, "intercept"])


def column_relevances(state: State) -> np.ndarray:
    """How far the log odds move when each column is shuffled among the rows."""
    features, memory, width = state.features, state.inputs.memory, state.schema.width
    if width > state.inputs.options.widest:
        raise ValueError(f"{width:,} columns are too many to shuffle one by one. Raise max_rank.")
    rows = stack([memory.kept.rows, memory.unlabelled])
    count = int(np.clip(1e10 / (width**2 * (features.rank + 1)), 20, SHUFFLED_ROWS))
    rows = dense(rows[spread_out(rows.shape[0])[:count]])

    def log_odds(X: Rows) -> np.ndarray:
        scores = state.mean_scores(X)
        found = state.log_odds(ScoreMoments(scores, 0 * scores)).mean
        return found - found.mean(axis=1, keepdims=True) if found.shape[1] > 1 else found

    plain, other = log_odds(rows), np.random.default_rng(0).permutation(rows)
    moves = (log_odds(np.where(np.arange(width) == j, other, rows)) - plain for j in range(width))
    return np.array([np.sqrt(np.mean(each**2) / 2) for each in moves])


def relevances(state: State, tails: list[float]) -> pd.DataFrame:
    """A kernel model's columns by their relevance.

    A column with a prior of its own is linear, and has its effect too.
    """
    features = state.features
    names = [state.schema.label(j) for j in range(state.schema.width)]
    table = pd.DataFrame({"relevance": column_relevances(state)}, names)
    if len(own := features.explicit):
        effects, units, _ = features.terms.effects(state.schema)
        shown = np.flatnonzero(abs(units[:, own]).sum(axis=1))
        picks = np.pad(units[shown][:, own].toarray(), ((0, 0), (0, features.rank + 1 - len(own))))
        labels = [effects[i] for i in shown]
        linear = _by_class(state, _described(state, state.moments.scores(picks), tails), labels)
        if isinstance(linear.index, pd.MultiIndex):
            linear.index = pd.Index([f"{name} for {label}" for label, name in linear.index])
        table = pd.concat([table, linear], axis=1)
    return table


def settings(state: State) -> dict[str, Any]:
    """What `settings_` holds."""
    features, options, schema = state.features, state.inputs.options, state.schema
    terms, gain = features.terms, state.amplitude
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
            found["curved_sd"], found["linear_sd"] = (
                float(gain * curved.sd),
                float(features.scales[0]),
            )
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
    kept, found = state.inputs.memory.kept, []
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


def _described(state: State, scores: ScoreMoments, tails: list[float]) -> np.ndarray:
    """Mean, sd and interval in log odds, with axes (score, row, statistic)."""
    mean, variance = state.log_odds(scores).contrasts()
    sd = np.sqrt(variance)
    return np.stack([mean.T, sd.T, *(mean.T + z * sd.T for z in ndtri(tails))], axis=-1)


def _by_class(state: State, values: np.ndarray, names: list[str]) -> pd.DataFrame:
    index = pd.Index(names)
    if len(values) > 1:
        index = pd.MultiIndex.from_product([as_list(state.classes), names], names=["class", None])
    return pd.DataFrame(values.reshape(-1, 4), index, ["mean", "sd", "lower", "upper"])
