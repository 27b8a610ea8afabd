"""Figures for notebooks. Each draws on the axes `ax`, or on new ones, and returns them."""

from medppl.plots.adaptation import score_densities
from medppl.plots.boundaries import boundary
from medppl.plots.columns import risk
from medppl.plots.factors import factors
from medppl.plots.forest import effects
from medppl.plots.scores import calibration
from medppl.plots.streams import accuracy, weights
from medppl.plots.validation import densities, errors

__all__ = [
    "accuracy",
    "boundary",
    "calibration",
    "densities",
    "effects",
    "errors",
    "factors",
    "risk",
    "score_densities",
    "weights",
]
