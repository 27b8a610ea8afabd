"""Expectation propagation: stand a Gaussian site in for each label, until the moments match."""

import numpy as np

from medppl import progress
from medppl.checks import ConvergenceError
from medppl.ep.fit import EPFit, Labels, Start
from medppl.ep.pace import DEAR_ORDER, Pace
from medppl.ep.solvers import Solver
from medppl.likelihoods.binary import Likelihood, Sites

TOLERANCE = 0.02  # how far a sweep may still move the scores, in their own sds
MAX_SWEEPS = 300


def propagate(
    solver: Solver,
    prior_mean: np.ndarray,
    labels: Labels,
    start: Start,
    tolerance: float = TOLERANCE,
) -> EPFit:
    """Damped parallel EP, for scores whose prior has this mean and the solver's covariance."""
    likelihood, weights = labels.likelihood, labels.weights[:, None]
    cavity, sites, is_matched, damping = start
    pace = Pace(tolerance, solver.order > DEAR_ORDER, damping, cavity if is_matched else None)
    spread = solver.guess(weights * sites.curvature, cavity.variance) if pace.is_dear else None
    mean = None
    for _ in range(MAX_SWEEPS):
        progress.tick("EP sweep")
        curvature, held = weights * sites.curvature, spread
        if spread is None or pace.wants_spread:
            try:
                spread = solver.spread(curvature, 1 / np.maximum(weights, 1), held)
            except np.linalg.LinAlgError:
                break
        pull = weights * sites.at(prior_mean, likelihood).slope + labels.tilt
        mean = solver.mean(spread, curvature, pull, mean)
        info = EPFit(
            labels, sites.at(prior_mean + mean.scores, likelihood), mean, spread, pace.damping
        )
        if pace.is_done(info, is_fresh=spread is not held):
            return info
        sites = _blended(info.sites, info.matched.sites, pace.damping, likelihood)
    raise ConvergenceError(
        f"Expectation propagation did not converge in {pace.sweep} sweeps. Lower C, which is too "
        "high for labels this noisy, or standardise the columns."
    )


def _blended(old: Sites, new: Sites, share: float, likelihood: Likelihood) -> Sites:
    """That share of the way from the old sites to the new, at the old anchor."""
    if share == 1:
        return new
    new = new.at(old.anchor, likelihood)
    return Sites(*(a + share * (b - a) for a, b in zip(old, new, strict=True)))
