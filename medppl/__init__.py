"""Bayesian max-margin classification of data that arrives in batches, partly labelled."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from medppl import datasets, models, plots
    from medppl.adaptation.adapt import adapt
    from medppl.derivations.conditionals import validate_conditionals
    from medppl.derivations.updates import validate_update
    from medppl.derivations.validation import validate_model
    from medppl.estimators.classifiers import BayesianSVC, MEDClassifier
    from medppl.estimators.comparison import compare
    from medppl.estimators.contrasts import contrast
    from medppl.features.graph import knn_laplacian
    from medppl.inference.sampling import get_model, sample
    from medppl.inference.user_models import sample_model
    from medppl.inference.validation import validate
    from medppl.loading import load
    from medppl.med.update import prior, update
    from medppl.models.parzen import parzen_distance, parzen_factor
    from medppl.tables.folds import LabelledKFold

__version__ = "0.4.0"
__all__ = [
    "BayesianSVC",
    "LabelledKFold",
    "MEDClassifier",
    "adapt",
    "compare",
    "contrast",
    "datasets",
    "get_model",
    "knn_laplacian",
    "load",
    "models",
    "parzen_distance",
    "parzen_factor",
    "plots",
    "prior",
    "sample",
    "sample_model",
    "update",
    "validate",
    "validate_conditionals",
    "validate_model",
    "validate_update",
]

# Names load on first use, so that the closed forms never pay for JAX, ArviZ or scikit-learn.
_HOMES = {
    "BayesianSVC": "estimators.classifiers",
    "LabelledKFold": "tables.folds",
    "MEDClassifier": "estimators.classifiers",
    "adapt": "adaptation.adapt",
    "compare": "estimators.comparison",
    "contrast": "estimators.contrasts",
    "get_model": "inference.sampling",
    "knn_laplacian": "features.graph",
    "load": "loading",
    "parzen_distance": "models.parzen",
    "parzen_factor": "models.parzen",
    "prior": "med.update",
    "sample": "inference.sampling",
    "sample_model": "inference.user_models",
    "update": "med.update",
    "validate": "inference.validation",
    "validate_conditionals": "derivations.conditionals",
    "validate_model": "derivations.validation",
    "validate_update": "derivations.updates",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"medppl.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"medppl.{name}")
    raise AttributeError(f"module 'medppl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
