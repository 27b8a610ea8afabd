"""Where EP starts when there is no earlier run to resume."""

from dataclasses import replace

import numpy as np

from medppl.ep.fit import Labels, Start
from medppl.ep.solvers import Solver
from medppl.ep.sweeps import propagate
from medppl.likelihoods.binary import ScoreMoments

GENTLE_C = 10.0
GENTLE_PULL = 4.0  # how far, in log odds, all the other rows together could move a score


def from_prior(solver: Solver, prior: ScoreMoments, labels: Labels, rank: int) -> Start:
    """The prior itself, if the rows move one another little; or else narrowed as they will it."""
    likelihood = labels.likelihood
    if likelihood.C > GENTLE_C and not likelihood.is_likelihood:
        # A sharp hinge sends parallel updates astray, so sharpen it by steps.
        gentler = replace(labels, likelihood=replace(likelihood, C=likelihood.C / 3))
        info = propagate(solver, prior.mean, gentler, from_prior(solver, prior, gentler, rank), 0.2)
        return Start(info.cavity, info.sites._replace(curvature=3 * info.sites.curvature), False)
    start = Start.at(prior, labels)
    pulls = likelihood.C * (np.abs(start.sites.slope) * prior.variance).sum(axis=1)
    if labels.weights @ pulls - pulls.max(initial=0) <= GENTLE_PULL:
        return start
    crowding = (max(labels.weights.sum() - 1, 0) / rank) ** 2
    crowding *= likelihood.C**2 if likelihood.is_likelihood else 1
    return from_guess(
        ScoreMoments(prior.mean, prior.variance / (1 + crowding * prior.variance)), labels
    )


def from_guess(cavity: ScoreMoments, labels: Labels) -> Start:
    """Sites for rough cavities. One that denies its label has no curvature, and gets some."""
    sites = Start.at(cavity, labels).sites
    least = np.abs(sites.slope) / (4 / labels.likelihood.C + 4 * np.sqrt(cavity.spread))
    return Start(cavity, sites._replace(curvature=np.maximum(sites.curvature, least)), False)
