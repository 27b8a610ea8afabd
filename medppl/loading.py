"""`load`, which may return any of the classifiers."""

from os import PathLike
from typing import Any

from medppl.estimators.classifiers import BayesianSVC, MEDClassifier
from medppl.storage import files


def load(path: str | PathLike[str]) -> Any:
    """Open a file that `save` wrote, in any release. It runs no code from the file."""
    saved = files.read(path)
    clf = {"bayesian": BayesianSVC, "med": MEDClassifier}[saved.classifier](**saved.parameters)
    clf._state = saved.state
    if saved.adaptation is None:
        return clf
    from medppl.adaptation.adapted import AdaptedClassifier  # slow to import

    return AdaptedClassifier.from_arrays(clf, saved.adaptation)
