"""Expectation propagation: stand a Gaussian site in for each label, until the moments match."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from medppl import progress
from medppl.checks import ConvergenceError
from medppl.ep.margins import Cavity, Margin
from medppl.ep.solvers import Solution, Solver

TOLERANCE = 0.02  # how far a sweep may still move the scores, in their own sds
MAX_SWEEPS = 300
GENTLE_C = 10.0


@dataclass(frozen=True, eq=False)
class Labels:
    """The factor Π P(y_i | f_i)^w_i · exp(t_iᵀf_i), for y = `codes`, w = `weights` and t = `tilt`.

    A weight acts as that many copies of its row. The tilt stands for rows that were not kept.
    """

    margin: Margin
    codes: np.ndarray
    weights: np.ndarray
    n_scores: int
    tilt: np.ndarray | float = 0.0


class Sites(NamedTuple):
    """One copy of each row's site: its curvature, and its slope at the scores `anchor`."""

    curvature: np.ndarray
    slope: np.ndarray
    anchor: np.ndarray


class Info(NamedTuple):
    """What EP found besides the posterior. `log_held_out` is log P(y_i | the other labels)."""

    sites: Sites
    cavity: Cavity
    log_held_out: np.ndarray
    log_evidence: float
    pull: np.ndarray
    solution: Solution


def propagate(
    solver: Solver,
    prior_mean: np.ndarray,
    labels: Labels,
    start: Sites | Cavity,
    tolerance: float = TOLERANCE,
) -> Info:
    """Damped parallel EP, for scores whose prior has this mean and the solver's covariance.

    It resumes from sites, or starts from a guess at the cavities.
    """
    margin, weights = labels.margin, labels.weights[:, None]
    copy = np.minimum(weights, 1)
    sites = start if isinstance(start, Sites) else _first_sites(solver, labels, start)
    solution, damping, last_step = None, 1.0, None
    for sweep in range(1, MAX_SWEEPS + 1):
        progress.tick("EP sweep")
        at_prior = sites.slope + margin.bend(sites.curvature, sites.anchor - prior_mean)
        pull, before = weights * at_prior + labels.tilt, solution
        try:
            solution = solver(weights * sites.curvature, pull, copy / weights, before)
        except np.linalg.LinAlgError:
            break
        mean = prior_mean + solution.mean
        slope = at_prior - margin.bend(sites.curvature, solution.mean)
        reach = _times(solution.cavity_spread, slope)
        cavity = Cavity(mean - copy * reach, solution.cavity_spread)
        matched = margin.match(cavity, labels.codes)
        change = matched.slope + margin.bend(matched.curvature, matched.anchor - mean) - slope

        # The first sweep has no move to go by, only a bound on the next one.
        sd = np.sqrt(solution.variance + 1e-300)
        move = np.sum(weights * np.abs(change) * sd)
        if before is not None:
            step = (solution.mean - before.mean) / (sd * damping)
            move = min(move, np.sqrt(np.mean(step**2)))
            damping, last_step = _relaxed(damping, step, last_step), step
        # Quasi-random averages are a little rough, and can keep a long run from settling further.
        if move <= tolerance * max(sweep / 40, 1):
            each = (copy - 0.5) * slope * reach - slope * solution.mean / 2
            log_evidence = (
                labels.weights @ (matched.log_z + each.sum(axis=1))
                + np.sum(labels.tilt * (prior_mean + solution.mean / 2))
                - solution.log_det / 2
            )
            newest = Sites(matched.curvature, slope + change, mean)
            return Info(newest, cavity, matched.log_z, float(log_evidence), pull, solution)
        curvature = (1 - damping) * sites.curvature + damping * matched.curvature
        sites = Sites(curvature, slope + damping * change, mean)
    raise ConvergenceError(
        f"Expectation propagation did not converge in {sweep} sweeps. Lower C, which is too "
        "high for labels this noisy, or standardise the columns."
    )


def first_cavities(prior: Cavity, labels: Labels, rank: int) -> Cavity:
    """The prior, narrowed as the other rows will narrow it. One row's cavity is the prior."""
    crowding = (max(labels.weights.sum() - 1, 0) / rank) ** 2
    crowding *= labels.margin.C**2 if labels.margin.is_likelihood else 1
    return Cavity(prior.mean, prior.variance / (1 + crowding * prior.variance))


def _first_sites(solver: Solver, labels: Labels, cavity: Cavity) -> Sites:
    margin = labels.margin
    if margin.C > GENTLE_C and not margin.is_likelihood:
        # A sharp hinge sends parallel updates astray, so sharpen it by steps.
        gentler = replace(labels, margin=replace(margin, C=margin.C / 3))
        sites = propagate(solver, cavity.mean, gentler, cavity, tolerance=0.2).sites
        return Sites(3 * sites.curvature, sites.slope, sites.anchor)
    return floored_sites(labels, cavity)


def floored_sites(labels: Labels, cavity: Cavity) -> Sites:
    """Sites for guessed cavities. One that denies its label has no curvature, and gets some."""
    matched = labels.margin.match(cavity, labels.codes)
    least = np.abs(matched.slope) / (4 / labels.margin.C + 4 * np.sqrt(cavity.spread))
    return Sites(np.maximum(matched.curvature, least), matched.slope, matched.anchor)


def _relaxed(damping: float, step: np.ndarray, last: np.ndarray | None) -> float:
    """The damping that would have cancelled a swing between two steps, as in Aitken's method."""
    swing = 0.0 if last is None else min(np.vdot(step, last) / (np.vdot(last, last) + 1e-300), 0)
    return float(np.clip(damping / (1 - swing) if swing else 1.3 * damping, 0.02, 0.95))


def _times(spread: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return spread * vectors if spread.ndim == 2 else np.einsum("ikl,il->ik", spread, vectors)
