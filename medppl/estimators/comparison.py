"""`compare`: models by their leave-one-out predictions, which EP's cavities give for free."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from medppl.estimators.base import StreamingClassifier
from medppl.estimators.pipelines import last_step
from medppl.stream.conditioned import Conditioned
from medppl.tables.labels import as_list


def compare(models: Mapping[Any, Any]) -> pd.DataFrame:
    """Fitted `BayesianSVC`s, or Pipelines that end in one, by name; the best comes first.

    `elpd_loo` is Σ log P(y_i | the other labels), at each model's settings, and `se` its standard
    error. `elpd_diff` is how far a model falls short of the best, and `dse` the error of that.
    """
    if not isinstance(models, Mapping) or not models:
        raise ValueError('compare takes fitted models by name, such as {"a": a, "b": b}.')
    scores, first = [], None
    for name, model in models.items():
        labels, weights, pointwise = _held_out(name, last_step(model)[0])
        first = first or (name, labels, weights)
        if labels != first[1] or not np.array_equal(weights, first[2]):
            raise ValueError(
                f"{first[0]!r} and {name!r} were fitted to different labels, or to the same in "
                "another order or with other weights, so their scores cannot be compared."
            )
        scores.append(pointwise)
    pointwise = np.array(scores)
    shortfall = pointwise[np.argmax(pointwise @ weights)] - pointwise

    def error(terms: np.ndarray) -> np.ndarray:
        return np.sqrt((terms - (terms @ weights)[:, None] / weights.sum()) ** 2 @ weights)

    columns = {"elpd_loo": pointwise @ weights, "se": error(pointwise)}
    columns |= {"elpd_diff": shortfall @ weights, "dse": error(shortfall)}
    return pd.DataFrame(columns, list(models)).sort_values("elpd_diff", kind="stable")


def _held_out(name: Any, clf: Any) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """The model's labels, their weights and their leave-one-out log probabilities."""
    if not isinstance(clf, StreamingClassifier):
        raise ValueError(f"{name!r} must be a fitted BayesianSVC; got {type(clf).__name__}.")
    clf._need_likelihood("Comparisons")
    state = clf.state_
    assert isinstance(state, Conditioned)
    (evidence, info), memory = state.review, state.inputs.memory
    if not info or len(memory.kept.codes) < memory.n_labels or state.inputs.options.forgetting != 0:
        raise ValueError(
            f"{name!r} does not hold all of its labels at full weight. Fit it without forgetting "
            "and with a larger memory_mb, or compare the log scores in history_."
        )
    codes = memory.kept.codes[evidence.rows]
    weights = memory.kept.weights[evidence.rows] * state.inputs.class_weights()[codes]
    return as_list(state.classes[codes]), weights, info.log_held_out[evidence.place]
