"""The estimator inside scikit-learn's wrappers."""

from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline


def last_step(model: Any, X: Any = None) -> tuple[Any, Any]:
    """The estimator inside any Pipelines and FrozenEstimators, and X as it reaches it."""
    match model:
        case FrozenEstimator():
            return last_step(model.estimator, X)
        case Pipeline():
            if X is not None and len(model) > 1:
                X = model[:-1].transform(X)
            return last_step(model[-1], X)
    return model, X
