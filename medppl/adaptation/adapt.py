"""`adapt`: from a classifier and unlabelled rows to an adapted classifier."""

from typing import Any

import numpy as np
import pandas as pd

from medppl import checks
from medppl.adaptation.adapted import AdaptedClassifier, Correction, Match, with_weights
from medppl.adaptation.descent import boost, descend
from medppl.adaptation.posterior import infer_drift
from medppl.adaptation.reference import Reference
from medppl.algebra.design import with_ones
from medppl.estimators.base import StreamingClassifier
from medppl.estimators.calibration import logits
from medppl.inference.nuts import Run

MAX_FEATURE_ENTRIES = 2**25
PLOTTED_ROWS = 2_000


def adapt(
    clf: StreamingClassifier,
    X_new: Any,
    method: str = "posterior",
    *,
    draws: int = 1000,
    warmup: int = 200,
    chains: int = 4,
    seed: int | None = 0,
    progress: bool = True,
) -> AdaptedClassifier:
    """Adapt a fitted classifier to unlabelled rows whose distribution may have shifted.

    `clf` is left as it was. See docs/adaptation.md.

    Parameters
    ----------
    method : "posterior" infers the drift and the class balance, and averages predictions over
        them. "descent" is gradient descent on J, which assumes an unchanged balance, and "boost"
        the paper's resampling loop around it.
    draws, warmup, chains : NUTS's size in the heaviest mode; other modes get a quarter the draws.
    """
    if not isinstance(clf, StreamingClassifier):
        raise ValueError(
            f"adapt takes an MEDClassifier or a BayesianSVC; got {type(clf).__name__}. For a "
            "Pipeline, pass its last step and the transformed rows."
        )
    checks.choice("method", method, ("posterior", "descent", "boost"))
    run = Run(checks.count("draws", draws, least=4), warmup, chains, progress)
    rows, state = clf._read(X_new), clf.state_
    if rows.shape[0] == 0:
        raise ValueError("X_new has no rows to adapt to.")
    reference, rng = Reference.of(state), np.random.default_rng(seed)
    before = state.scores(rows)
    shown = rng.permutation(len(before))[:PLOTTED_ROWS]

    def result(
        corrections: list[Correction], after: np.ndarray, mix: np.ndarray, shares: Any, **more: Any
    ) -> AdaptedClassifier:
        return AdaptedClassifier(
            method,
            corrections,
            clf.unlabeled,
            pd.DataFrame(shares, index=pd.Index(state.classes, name="class")),
            reference.distance(before, reference.balance)[0],
            reference.distance(after, mix)[0],
            Match(reference.scores, reference.codes, before[shown], after[shown], mix),
            **more,
        )

    def reweighted(weights: np.ndarray, **more: Any) -> AdaptedClassifier:
        moved = with_weights(state, weights)
        after = moved.scores(rows)
        shares = np.bincount(logits(after).argmax(axis=1), minlength=len(state.classes)) / len(
            after
        )
        unchanged = Correction(moved, np.ones_like(after[:1]), np.zeros_like(after[:1]))
        mix = reference.balance if method == "descent" else shares
        return result([unchanged], after, mix, {"mean": shares}, **more)

    if method == "posterior":
        return result(**infer_drift(state, reference, rows, before, run, rng))
    taken = rng.permutation(len(before))[: MAX_FEATURE_ENTRIES // (len(state.means) + 1)]
    features = with_ones(state.features(state.scaler(rows[np.sort(taken)]))[0])
    trained = np.vstack([state.means, state.intercepts])
    if method == "descent":
        return reweighted(descend(features, trained, reference))
    combined, last = boost(features, trained, reference, rng)
    return reweighted(combined, last=reweighted(last))
