"""The NumPyro models and factors. Nothing here imports the closed forms that they check."""

from medppl.models.factors import hinge_factor, margin_factor, roughness_matrix, smoothness_factor
from medppl.models.margins import margin_prior
from medppl.models.med import med_model
from medppl.models.parzen import parzen_distance, parzen_factor
from medppl.models.semi_supervised import cluster_factor, semi_supervised_model
from medppl.models.svm import logistic_model, softmax_model, svm_model

__all__ = [
    "cluster_factor",
    "hinge_factor",
    "logistic_model",
    "margin_factor",
    "margin_prior",
    "med_model",
    "parzen_distance",
    "parzen_factor",
    "roughness_matrix",
    "semi_supervised_model",
    "smoothness_factor",
    "softmax_model",
    "svm_model",
]
