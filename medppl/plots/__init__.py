"""Figures for notebooks. Each draws on the axes `ax`, or on new ones, and returns them."""

from medppl.plots.boundaries import boundary
from medppl.plots.scores import calibration, score_densities
from medppl.plots.streams import accuracy, weights
from medppl.plots.validation import densities, errors

__all__ = [
    "accuracy",
    "boundary",
    "calibration",
    "densities",
    "errors",
    "score_densities",
    "weights",
]
