"""`compare`: models by their leave-one-out predictions, which EP's cavities give for free."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import LinearConstraint, minimize
from scipy.special import ndtr, softmax

from medppl.estimators.base import StreamingClassifier
from medppl.estimators.pipelines import last_step
from medppl.stream.conditioned import Conditioned
from medppl.tables.pairing import ScoredRows, paired_scores


def compare(models: Mapping[Any, Any]) -> pd.DataFrame:
    """Fitted `BayesianSVC`s, or Pipelines that end in one, by name; the best comes first.

    The columns are those of `arviz.compare`, so `arviz.plot_compare` takes the table. `elpd`, also
    named `elpd_loo`, is Σ log P(y_i | the other labels) at each model's settings, and `se` is its
    standard error. `elpd_diff` is a model's elpd less the best one's, `dse` the error of that, and
    `p_worse` is Φ(−elpd_diff / dse). `weight` is the model's share in the best mixture.

    The models must have the same labelled rows, in any order, and may have different columns.
    """
    if not isinstance(models, Mapping) or not models:
        raise ValueError('compare takes fitted models by name, such as {"a": a, "b": b}.')
    held_out = {name: _held_out(name, last_step(model)[0]) for name, model in models.items()}
    pointwise, weights = paired_scores(held_out)
    elpd = pointwise @ weights
    differences = pointwise - pointwise[np.argmax(elpd)]
    elpd_diff = differences @ weights
    dse = _standard_error(differences, weights)
    with np.errstate(divide="ignore", invalid="ignore"):  # the best model has no p_worse
        p_worse = ndtr(-elpd_diff / dse)
    columns = {
        "elpd_diff": elpd_diff,
        "dse": dse,
        "p_worse": p_worse,
        "elpd": elpd,
        "se": _standard_error(pointwise, weights),
        "weight": _stacking_weights(pointwise, weights),
        "elpd_loo": elpd,
    }
    table = pd.DataFrame(columns, list(models)).sort_values("elpd", ascending=False, kind="stable")
    table.insert(0, "rank", np.arange(len(table)))
    return table


def _standard_error(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The standard error of each model's sum of terms, where a weight counts copies of a row."""
    means = np.average(terms, axis=1, weights=weights, keepdims=True)
    return np.sqrt((terms - means) ** 2 @ weights)


def _stacking_weights(pointwise: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The point a of the simplex that maximises Σ_i w_i log Σ_k a_k P_k(y_i | the others)."""
    n_models = len(pointwise)
    densities = softmax(pointwise, axis=0)  # a factor for each row does not move the maximum
    row_shares = weights / weights.sum()

    def loss_and_gradient(shares: np.ndarray) -> tuple[float, np.ndarray]:
        mixture = shares @ densities + np.finfo(float).eps
        return -row_shares @ np.log(mixture), -densities @ (row_shares / mixture)

    return minimize(
        loss_and_gradient,
        np.full(n_models, 1 / n_models),
        method="SLSQP",
        jac=True,
        bounds=[(0, 1)] * n_models,
        constraints=LinearConstraint(np.ones(n_models), 1, 1),
        tol=1e-12,
    ).x


def _held_out(name: Any, clf: Any) -> ScoredRows:
    """The model's labelled rows, with their leave-one-out log probabilities."""
    if not isinstance(clf, StreamingClassifier):
        raise ValueError(f"{name!r} must be a fitted BayesianSVC; got {type(clf).__name__}.")
    clf._need_likelihood("Comparisons")
    state = clf.state_
    assert isinstance(state, Conditioned)
    evidence = state.review.kept
    info = state.review.fit
    memory = state.inputs.memory
    kept = memory.kept
    if not info or len(kept.codes) < memory.n_labels or state.inputs.options.forgetting != 0:
        raise ValueError(
            f"{name!r} does not hold all of its labels at full weight. Fit it without forgetting "
            "and with a larger memory_mb, or compare the log scores in history_."
        )
    used = evidence.rows
    codes = kept.codes[used]
    return ScoredRows(
        schema=state.schema,
        rows=kept.rows[used],
        index=kept.names[used],
        classes=state.classes,
        codes=codes,
        weights=kept.weights[used] * state.inputs.class_weights()[codes],
        scores=info.log_held_out[evidence.place],
    )
