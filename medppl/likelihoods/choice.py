"""The one place that asks whether there are two classes."""

from medppl.likelihoods.base import Likelihood
from medppl.likelihoods.hinge import Hinge
from medppl.likelihoods.logistic import Logistic
from medppl.likelihoods.softmax import Softmax


def likelihood_for(margin: str, C: float, n_classes: int) -> Likelihood:
    """The likelihood of a margin's prior. All but the logistic predict through a calibration."""
    n_scores = n_classes if n_classes > 2 else 1
    if margin != "logistic":
        return Hinge(C, n_scores)
    return Logistic(C) if n_scores == 1 else Softmax(C, n_scores)
