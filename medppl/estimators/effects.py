"""`summary` of a linear model: its effects in log odds, and the scales of its pooled terms."""

from html import escape
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from medppl.algebra.linalg import row_blocks
from medppl.features.kernels import Rows, dense
from medppl.likelihoods.hinge import Hinge
from medppl.stream.state import State
from medppl.tables.labels import as_list, positions
from medppl.terms.base import level_name
from medppl.terms.interactions import PooledSlopes
from medppl.terms.levels import Factor, Flag

STATISTICS = ["mean", "sd", "lower", "upper"]
NAMED_REFERENCES = 8


class Summary(pd.DataFrame):
    """A DataFrame that is shown under the `caption` in its `attrs`."""

    @property
    def _constructor(self) -> type[Summary]:
        return Summary

    def __repr__(self) -> str:
        return "\n".join([*self._caption, super().__repr__()])

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()
        return table and "".join(f"<p>{escape(line)}</p>" for line in self._caption) + table

    @property
    def _caption(self) -> list[str]:
        return [self.attrs["caption"]] if "caption" in self.attrs else []


class ClassContrasts(NamedTuple):
    """The log odds of each of the `events` against the `reference`, as classes' codes.

    Each row of `matrix` combines the scores into one of them.
    """

    events: list[int]
    reference: int
    matrix: np.ndarray

    @classmethod
    def of(cls, state: State, event: Any = None) -> ClassContrasts:
        """Every class against the first; or one `event` against the first of the others."""
        codes = state.inputs.ordered_codes
        if event is not None:
            (code,) = positions([event], state.classes)
            if code < 0:
                classes = as_list(state.classes)
                raise ValueError(f"event must be one of the classes {classes}; got {event!r}.")
            codes = [next(other for other in codes if other != code), code]
        reference, *events = codes
        scores = np.eye(len(state.classes))
        matrix = (scores[events] - scores[reference])[:, -state.inputs.n_scores :]
        return cls(events, reference, matrix)


def effects(state: State, tails: list[float], event: Any) -> pd.DataFrame:
    """The effects, the intercept, and then each pooled or smooth term's scale and its parts."""
    features = state.features
    terms = features.terms
    contrasts = ClassContrasts.of(state, event)
    names, matrix, term = terms.effects(state.schema)
    rows = sparse.vstack([matrix, sparse.csr_array(terms.origin[None])], format="csr")
    is_intercept = np.arange(len(names) + 1) == len(names)
    parts = []
    for block in row_blocks(rows.shape[0], 1 if features.is_sparse else features.rank):
        columns = rows[block] if terms.is_sparse else dense(rows[block])
        X = features.of_encoded(columns, 1.0 * is_intercept[block, None])
        outside = state.detail(features.outside_basis(columns, X))
        parts.append(described(state, X, contrasts, tails, outside))
    values = np.concatenate(parts, axis=1)
    values[:, np.flatnonzero(abs(matrix).sum(axis=1) == 0)] = np.nan  # a column that never varied

    is_scaled = np.array([each.hyperprior is not None for each in terms.all])[term]
    shown = np.append(np.flatnonzero(~is_scaled), len(names))
    blocks = [values[:, shown]]
    index = [names[i] for i in shown[:-1]] + ["intercept"]
    for number, own in enumerate(terms.scaled, start=1):
        members = np.flatnonzero(term == terms.all.index(own))
        blocks += [_scale(state, number, contrasts, tails), values[:, members]]
        index += [f"sd({own.name(state.schema)})", *(names[i] for i in members.tolist())]
    return captioned(state, np.concatenate(blocks, axis=1), index, contrasts)


def described(
    state: State,
    X: Rows,
    contrasts: ClassContrasts,
    tails: list[float],
    outside: np.ndarray | None = None,
) -> np.ndarray:
    """The log odds of rows with the features X, with the axes (event, row, statistic).

    `outside` is their variance that no weight stands for.
    """
    matrix = _in_log_odds(state, contrasts.matrix)
    missed = None if outside is None else lambda scales: outside
    found = state.uncertainty.marginals(X, matrix, tails, missed)
    return np.array([np.vstack([each.mean, each.sd, each.quantiles]).T for each in found])


def captioned(
    state: State, values: np.ndarray, names: list[str], contrasts: ClassContrasts
) -> Summary:
    """The table, which says what its log odds are of."""
    classes = as_list(state.classes)
    events = [classes[code] for code in contrasts.events]
    reference = classes[contrasts.reference]
    index = pd.Index(names)
    if len(classes) > 2:
        index = pd.MultiIndex.from_product([events, names], names=["class", None])
    table = Summary(values.reshape(-1, len(STATISTICS)), index, STATISTICS)

    terms = state.features.terms
    baselines = [
        level_name(state.schema, term.column, term.reference)
        for term in terms.factors
        if isinstance(term, Flag | Factor)
    ]
    n_labels = state.inputs.memory.n_labels
    what = repr(events[0]) if len(events) == 1 else "each class"
    caption = f"Log odds of {what} against {reference!r}, from {n_labels:,} labels."
    if baselines:
        more = " and others" * (len(baselines) > NAMED_REFERENCES)
        caption += f" Levels are against {', '.join(baselines[:NAMED_REFERENCES])}{more}."
    table.attrs = {
        "caption": caption,
        "event": events[0] if len(events) == 1 else None,
        "reference_class": reference,
        "reference_levels": baselines,
        "n_labels": n_labels,
    }
    return table


def scale_unit(state: State, number: int) -> float:
    """What turns a term's own scale into the sd of a log odds, per unit of its column."""
    term = state.features.terms.scaled[number - 1]
    unit = term.moderator.unit if isinstance(term, PooledSlopes) else 1.0
    contrast = ClassContrasts.of(state).matrix[0]
    return float(unit * state.likelihood.C * np.linalg.norm(contrast))


def _scale(state: State, number: int, contrasts: ClassContrasts, tails: list[float]) -> np.ndarray:
    """A term's own scale, with the axes (event, 1, statistic). If taken as given it has no sd."""
    density = state.uncertainty.densities.get(number)
    values = np.array([state.features.scales[number], np.nan, np.nan, np.nan])
    if density:
        values = np.append(density.mean_and_sd(), density.quantiles(tails))
    return np.tile(scale_unit(state, number) * values, (len(contrasts.events), 1, 1))


def _in_log_odds(state: State, contrasts: np.ndarray) -> np.ndarray:
    """Platt's slope belongs to prediction, and leaves a likelihood's effects alone."""
    likelihood = state.likelihood
    if isinstance(likelihood, Hinge) and likelihood.calibration:
        return likelihood.calibration.slope * contrasts @ likelihood.calibration.mixing.T
    return likelihood.C * contrasts
