"""Averaging over the terms' own scales, as INLA does (Rue, Martino and Chopin, 2009).

A few groups leave their sd uncertain, and an interval that takes it as known is too narrow.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import CubicHermiteSpline
from scipy.stats import qmc

from medppl.checks import ConvergenceError
from medppl.ep.posteriors import Posterior
from medppl.hyperparameters import Hyperprior
from medppl.settings.scales import LinearEvidence, ScaledFit
from medppl.uncertainty.groups import Groups
from medppl.uncertainty.row_span import RowSpan

STEP = 1.5  # in posterior sds, at which a sum over the grid misses a normal's variance by 0.5%
LONGEST_STEP = 1.25  # in the log of a scale, whose density can be flat on one side and steep on one
FALL = 3.5  # in nats below the peak, where a grid ends
MAX_STEPS = 12
DESIGN_POINTS = 16


class ScaleDensity(NamedTuple):
    """One scale's posterior, as its distribution function `cdf` at some `log_scales`."""

    log_scales: np.ndarray
    cdf: np.ndarray

    def quantiles(self, levels: np.ndarray | list[float]) -> np.ndarray:
        return np.exp(np.interp(levels, self.cdf, self.log_scales))

    def mean_and_sd(self) -> tuple[float, float]:
        middles = np.exp((self.log_scales[1:] + self.log_scales[:-1]) / 2)
        masses = np.diff(self.cdf)
        mean = masses @ middles
        return float(mean), float(np.sqrt(masses @ (middles - mean) ** 2))


class Node(NamedTuple):
    """The weights' posterior at some `scales`, and its `share` of the average.

    It stands for each scale's quantiles from the level `strata[0]` to `strata[1]`.
    """

    posterior: Posterior | RowSpan
    scales: np.ndarray
    share: float
    strata: np.ndarray

    @classmethod
    def alone(cls, posterior: Posterior | RowSpan, scales: np.ndarray) -> Node:
        return cls(posterior, scales, 1.0, np.zeros((2, len(scales))))


class _GridPoint(NamedTuple):
    """Along one scale: the log posterior up to a constant, and its derivative.

    The `correction` to EP's evidence is part of the height, and at first not of the slope.
    """

    log_scales: np.ndarray
    height: float
    slope: float
    correction: float
    posterior: Posterior


def averaged(
    evidence: LinearEvidence, hyperpriors: Sequence[Hyperprior], mode: ScaledFit
) -> tuple[list[Node], dict[int, ScaleDensity]]:
    """The nodes of the average over every scale that is not fixed, and those scales' densities.

    One scale's nodes are its grid. Several are taken as independent, each with its density along
    its own axis through the `mode`, and their nodes are a Latin hypercube.
    """
    free = [j for j, each in enumerate(hyperpriors) if each.log_sd > 0]
    densities = {}
    for j in free:
        grid = _grid(evidence, hyperpriors[j], mode, j)
        densities[j] = _density(grid, j)
    if len(free) == 1:
        shares = np.exp([point.height for point in grid])
        edges = np.append(0, np.cumsum(shares)) / shares.sum()
        nodes = []
        for point, lower, upper in zip(grid, edges, edges[1:], strict=False):
            strata = np.outer([lower, upper], np.ones(len(hyperpriors)))
            nodes.append(Node(point.posterior, np.exp(point.log_scales), upper - lower, strata))
        return nodes, densities

    nodes = []
    design = qmc.LatinHypercube(len(hyperpriors), scramble=False, rng=0).random(DESIGN_POINTS)
    for levels in design:
        scales = np.exp(mode.log_scales)
        scales[free] = [densities[j].quantiles(levels[j]) for j in free]
        evidence.start = mode.fit.resumed
        posterior = evidence(np.log(scales)).posterior
        strata = levels + np.array([[-0.5], [0.5]]) / DESIGN_POINTS
        nodes.append(Node(posterior, scales, 1 / DESIGN_POINTS, strata))
    return nodes, densities


def _grid(
    evidence: LinearEvidence, hyperprior: Hyperprior, mode: ScaledFit, j: int
) -> list[_GridPoint]:
    """Equal steps in scale j, each way from the mode, until the density has fallen away."""
    curvature = mode.information[j] + hyperprior.log_sd**-2
    step = min(STEP / np.sqrt(curvature), LONGEST_STEP)
    groups = Groups.of(evidence.X[:, np.flatnonzero(evidence.scale == j)], evidence.labels.n_scores)

    def point(found: ScaledFit) -> _GridPoint:
        log_scale = found.log_scales[j]
        correction = groups.log_correction(found.fit, np.exp(log_scale)) if groups else 0.0
        height = found.log_evidence + correction - mode.log_evidence
        height += hyperprior.log_density(log_scale) - hyperprior.log_density(mode.log_scales[j])
        slope = found.gradient[j] - (log_scale - np.log(hyperprior.median)) / hyperprior.log_sd**2
        return _GridPoint(found.log_scales, height, slope, correction, found.posterior)

    grid = [point(mode)]
    for direction in (-1, 1):
        evidence.start = mode.fit.resumed
        last = grid[0]
        for _ in range(MAX_STEPS):
            move = direction * step * (np.arange(len(last.log_scales)) == j)
            try:
                new = point(evidence(last.log_scales + move))
            except ConvergenceError:  # at a huge scale; the density's tail goes on as a line
                if last is grid[0]:
                    raise
                break
            grid.append(new)
            last = new
            if new.height < max(each.height for each in grid) - FALL:
                break
    grid.sort(key=lambda each: each.log_scales[j])
    return _with_full_slopes(grid, step, evidence.labels.likelihood.ties_scores)


def _with_full_slopes(grid: list[_GridPoint], step: float, is_softmax: bool) -> list[_GridPoint]:
    """With the part of the heights that EP's gradient misses, which is smooth enough to difference.

    A softmax's sites match moments only roughly, so there the gradient misses some of the evidence.
    """
    heights = np.array([point.height for point in grid])
    slopes = np.array([point.slope for point in grid])
    missed = np.array([point.correction for point in grid])
    if is_softmax:
        missed = heights - cumulative_trapezoid(slopes, dx=step, initial=0)
    slopes += np.gradient(missed, step)
    return [
        point._replace(height=height, slope=slope)
        for point, height, slope in zip(grid, heights - heights.max(), slopes, strict=True)
    ]


def _density(grid: Sequence[_GridPoint], j: int) -> ScaleDensity:
    """A cubic through the grid's log densities, which goes on as a line for one more step."""
    knots = np.array([point.log_scales[j] for point in grid])
    heights = [point.height for point in grid]
    slopes = [point.slope for point in grid]
    step = knots[1] - knots[0]
    log_scales = np.linspace(knots[0] - step, knots[-1] + step, 401)
    middles = (log_scales[1:] + log_scales[:-1]) / 2
    inside = middles.clip(knots[0], knots[-1])
    spline = CubicHermiteSpline(knots, heights, slopes)
    log_density = spline(inside) - np.abs(spline(inside, 1) * (middles - inside))
    masses = np.exp(log_density - log_density.max())
    return ScaleDensity(log_scales, np.append(0, np.cumsum(masses)) / masses.sum())
