"""The NumPyro models and factors. Nothing here imports the closed forms that they check."""

from medppl.models.med import margin_factor, med_model, semi_supervised_model, smoothness_factor
from medppl.models.parzen import parzen_distance, parzen_factor
from medppl.models.svm import hinge_factor, svm_model

__all__ = [
    "hinge_factor",
    "margin_factor",
    "med_model",
    "parzen_distance",
    "parzen_factor",
    "semi_supervised_model",
    "smoothness_factor",
    "svm_model",
]
