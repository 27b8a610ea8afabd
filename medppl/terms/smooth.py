"""A penalised spline: what a curve adds to its column's line."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy import sparse
from scipy.interpolate import CubicSpline, PPoly

from medppl.hyperparameters import Hyperprior
from medppl.tables.schema import Schema
from medppl.terms.base import Derived, Effects, value_name

KNOTS = 40
RANK = 12  # the components past these hold under a thousandth of the prior's variance
QUANTILES = 401  # which stand for the column's distribution
REPORTED = (0.05, 0.25, 0.5, 0.75, 0.95)


@dataclass(frozen=True, eq=False)
class Smooth(Derived):
    """Natural cubic splines with these `heights` (knot, coordinate) at the `knots`.

    They act on the main coordinate at `place`, and go on as lines beyond the knots. The curve is
    reported at the coordinates `marks`, where the column has the `values`.
    """

    column: int
    place: int
    knots: np.ndarray
    heights: np.ndarray
    marks: np.ndarray
    values: np.ndarray
    # A curve that turns several times needs a scale some ten times its height, and a line needs 0.
    hyperprior: ClassVar = Hyperprior(median=0.5, log_sd=2.0)

    @classmethod
    def fitted(
        cls, column: int, place: int, x: np.ndarray, weights: np.ndarray, origin: float, unit: float
    ) -> Smooth | None:
        """For the coordinate x = origin + unit · cell; None if it has under three distinct values.

        The prior is exp(−∫f″² / 2s²), as for a smoothing spline (Wahba, 1978), less the line that
        fits f best. Its principal components over the rows are the Demmler–Reinsch basis, and as in
        Wood (2003) the first few stand for all. They are scaled so that s is f's prior sd in a row.
        """
        distinct = np.unique(x)
        if len(distinct) < 3:
            return None
        knots = np.unique(np.quantile(distinct, np.linspace(0, 1, KNOTS), method="nearest"))
        levels = np.linspace(0, 1, QUANTILES)
        typical = np.quantile(x, levels, weights=weights, method="inverted_cdf")

        points = np.append(knots, typical)
        curves = _white_curves(knots)(points)
        line = np.column_stack([np.ones(len(points)), points])
        is_typical = np.arange(len(points)) >= len(knots)
        curves -= line @ np.linalg.lstsq(line[is_typical], curves[is_typical])[0]

        covariance = curves[is_typical].T @ curves[is_typical] / QUANTILES
        if covariance.trace() <= 1e-20 * np.square(curves).max():
            return None  # all but a few rows hold one of two values
        components = np.linalg.eigh(covariance).eigenvectors[:, ::-1][:, :RANK]
        heights = curves[~is_typical] @ components / np.sqrt(covariance.trace())
        marks = np.unique(np.quantile(typical, REPORTED, method="nearest"))
        return cls(column, place, knots, heights, marks, (marks - origin) / unit)

    @property
    def source(self) -> np.ndarray:
        return np.full(self.heights.shape[1], self.column)

    def name(self, schema: Schema) -> str:
        return f"s({schema.label(self.column)})"

    def coordinates(self, X: np.ndarray, main: np.ndarray) -> np.ndarray:
        return self._spline(main[:, self.place])

    def effects(self, schema: Schema) -> Effects:
        values = [value_name(schema, self.column, each) for each in self.values]
        if len(set(values)) < len(values):
            values = [f"{each:.12g}" for each in self.values]
        names = [f"{self.name(schema)}[{each}]" for each in values]
        return Effects(names, sparse.csr_array(self._spline(self.marks)))

    def is_outgrown(self, main: np.ndarray) -> bool:
        """Whether a row lies beyond the knots by a tenth of their range, about one turn's width."""
        x = main[:, self.place]
        margin = (self.knots[-1] - self.knots[0]) / 10
        return bool(x.min() < self.knots[0] - margin or x.max() > self.knots[-1] + margin)

    @cached_property
    def _spline(self) -> PPoly:
        """The cubic pieces, with a straight piece at each end."""
        cubic = CubicSpline(self.knots, self.heights, bc_type="natural")
        slopes = cubic(self.knots[[0, -1]], 1)
        width = self.knots[-1] - self.knots[0]
        zeros = np.zeros(len(self))
        before = np.array([zeros, zeros, slopes[0], self.heights[0] - width * slopes[0]])
        after = np.array([zeros, zeros, slopes[1], self.heights[-1]])
        pieces = np.concatenate([before[:, None], cubic.c, after[:, None]], axis=1)
        return PPoly(pieces, np.r_[self.knots[0] - width, self.knots, self.knots[-1] + width])


def _white_curves(knots: np.ndarray) -> PPoly:
    """Natural splines f_j with ∫ f_j″ f_k″ = δ_jk.

    f″ is linear between the knots and 0 at the ends. With γ its values at the inner knots,
    ∫f″² = γᵀRγ for the tridiagonal R of Green and Silverman (1994, section 2.1).
    """
    steps = np.diff(knots)
    beside = np.diag(steps[1:-1] / 6, k=1)
    R = np.diag((steps[:-1] + steps[1:]) / 3) + beside + beside.T
    gamma = np.linalg.inv(np.linalg.cholesky(R)).T
    gamma = np.pad(gamma, ((1, 1), (0, 0)))
    slopes = np.diff(gamma, axis=0) / steps[:, None]
    return PPoly(np.array([slopes, gamma[:-1]]), knots).antiderivative(2)
