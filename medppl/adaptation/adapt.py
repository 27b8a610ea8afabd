"""`adapt`: from a classifier and new rows to an adapted classifier."""

import copy
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from medppl.adaptation.adapted import AdaptedClassifier
from medppl.estimators.base import StreamingClassifier


def adapt(
    clf: Any,
    X_new: Any,
    method: str = "posterior",
    *,
    y: Any = None,
    draws: int = 1000,
    warmup: int = 200,
    chains: int = 4,
    seed: int | None = 0,
    progress: bool = True,
) -> Any:
    """Adapt a fitted classifier to rows whose distribution may have shifted.

    `clf` is left as it was. A Pipeline gives a Pipeline whose last step is adapted. See
    docs/adaptation.md.

    Parameters
    ----------
    method : "posterior" infers the drift and the class balance, and averages predictions over
        them. "descent" is gradient descent on J, which assumes an unchanged balance, and "boost"
        the paper's resampling loop around it.
    y : labels for a few of the rows, with the rest missing as in `fit`.
    draws, chains : the size of each mode's sample. Modes under a tenth get a quarter of the draws.
    warmup : the draws for each chain that weigh a mode against the others.
    """
    run: dict[str, Any] = {"draws": draws, "warmup": warmup, "chains": chains, "seed": seed}
    if isinstance(clf, FrozenEstimator):
        return adapt(clf.estimator, X_new, method, y=y, progress=progress, **run)
    if isinstance(clf, Pipeline):
        *front, (name, last) = clf.steps
        rows = clf[:-1].transform(X_new) if front else X_new
        last = adapt(last, rows, method, y=y, progress=progress, **run)
        return Pipeline([*copy.deepcopy(front), (name, last)])
    if not isinstance(clf, StreamingClassifier):
        raise ValueError(
            "adapt takes an MEDClassifier, a BayesianSVC, or a Pipeline that ends in one; got "
            f"{type(clf).__name__}. To adapt again, pass the adapted classifier's source."
        )
    if not isinstance(method, str):
        raise ValueError("The third argument is the method. Pass labels by name, as y=.")
    return AdaptedClassifier(copy.copy(clf), method, progress=progress, **run).fit(X_new, y)
