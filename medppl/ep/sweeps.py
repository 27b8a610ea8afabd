"""Expectation propagation (Minka, 2001): a Gaussian site for each label, until the moments match.

All sites are updated at once, so that a sweep is one Bayesian linear regression (van Gerven,
Cseke, Oostenveld and Heskes, 2009).
"""

from dataclasses import replace

import numpy as np

from medppl import progress
from medppl.checks import ConvergenceError
from medppl.ep.fit import EPFit, Labels, Preconditioner, Solution, Solve, Start
from medppl.likelihoods.base import ScoreMoments, Sites

TOLERANCE = 0.02  # how far another sweep may still move the scores, in their own sds
MAX_SWEEPS = 300
PATIENCE = 20  # sweeps, after which the damping tightens, to break any cycle
HELD_SWEEPS = 3
GENTLE_C = 10.0
GENTLE_SHIFT = 4.0  # how far, in log odds, all the other rows together could move a score


def propagate[P](
    solve: Solve[P],
    prior_mean: np.ndarray,
    labels: Labels,
    start: Start,
    tolerance: float = TOLERANCE,
) -> tuple[Solution[P], EPFit]:
    """Damped parallel EP, for scores with this prior mean and the covariance that `solve` holds."""
    sites, damping = start
    last_mean = last_step = None
    for sweep in range(1, MAX_SWEEPS + 1):
        progress.tick("EP sweep")
        try:
            solution = solve(_all_copies(sites, labels, prior_mean))
        except np.linalg.LinAlgError:
            break
        scores = ScoreMoments(prior_mean + solution.scores.mean, solution.scores.covariance)
        fit = EPFit(labels, sites, prior_mean, scores, solution.log_det, damping)
        # Quasi-random averages are a little rough, and can keep a long run from settling.
        enough = tolerance * max(sweep / 40, 1)
        if enough == np.inf or _next_move(fit, solution.error) <= enough:
            return solution, fit

        if last_mean is not None:
            step = (scores.mean - last_mean) / (damping * np.sqrt(scores.variance + 1e-300))
            damping = min(_relaxed(damping, step, last_step), PATIENCE / sweep)
            last_step = step
        last_mean = scores.mean
        if solution.preconditioner and damping == 1 and labels.likelihood.is_likelihood:
            sites = _settled(fit, solution.preconditioner)
        else:
            sites = _blended(sites, fit.matched.sites, damping)
    raise ConvergenceError(
        f"Expectation propagation did not converge in {sweep} sweeps. Lower C, which is too "
        "high for labels this noisy, or standardise the columns."
    )


def cold_start(solve: Solve, prior: ScoreMoments, labels: Labels, rank: int) -> Start:
    """Sites for the prior, if the rows move one another little; or else for one that is narrower.

    n labels on `rank` weights leave a score with a variance of the order of (rank / n)² or more.
    """
    likelihood = labels.likelihood
    if likelihood.C > GENTLE_C and not likelihood.is_likelihood:
        # A sharp hinge sends parallel updates astray, so sharpen it by steps.
        gentler = replace(labels, likelihood=replace(likelihood, C=likelihood.C / 3))
        start = cold_start(solve, prior, gentler, rank)
        _, fit = propagate(solve, prior.mean, gentler, start, tolerance=0.2)
        precision = 3 * fit.sites.precision
        return Start(Sites(precision, fit.gradient + precision * fit.scores.mean))

    match = likelihood.match(prior, labels.codes)
    shifts = likelihood.C * (np.abs(match.gradient) * prior.variance).sum(axis=1)
    if labels.weights @ shifts - shifts.max(initial=0) <= GENTLE_SHIFT:
        return Start(match.sites)

    crowding = (max(labels.weights.sum() - 1, 0) / rank) ** 2
    crowding *= likelihood.C**2 if likelihood.is_likelihood else 1
    variance = prior.variance / (1 + crowding * prior.variance)
    sites = likelihood.match(ScoreMoments(prior.mean, variance), labels.codes).sites
    # A guess that denies its label gives a site with no precision, whose first step has no limit.
    gradient = sites.natural_mean - likelihood.precision_times(sites.precision, prior.mean)
    least = np.abs(gradient) / (4 / likelihood.C + 4 * np.sqrt(variance))
    precision = np.maximum(sites.precision, least)
    return Start(Sites(precision, gradient + likelihood.precision_times(precision, prior.mean)))


def _all_copies(sites: Sites, labels: Labels, prior_mean: np.ndarray) -> Sites:
    """Each row's sites and tilt together, as a factor on its scores less their prior mean."""
    weights = labels.weights[:, None]
    at_prior = labels.likelihood.precision_times(sites.precision, prior_mean)
    natural_mean = weights * (sites.natural_mean - at_prior) + labels.tilt
    return Sites(weights * sites.precision, natural_mean)


def _settled(fit: EPFit, preconditioner: Preconditioner) -> Sites:
    """The sites after a few sweeps that hold the cavities' variances, and move only the mean.

    Without them a kernel needs twice the factorisations, and is not twice as fast as a tuned SVC.
    """
    labels = fit.labels
    likelihood = labels.likelihood
    weights = labels.weights[:, None]
    shift = fit.scores.mean - fit.prior_mean
    alpha = weights * fit.gradient + labels.tilt
    sites = fit.matched.sites
    for _ in range(HELD_SWEEPS):
        copies = _all_copies(sites, labels, fit.prior_mean)
        shift, alpha, _ = preconditioner.newton_step(likelihood, copies, shift, alpha, share=0.3)
        mean = fit.prior_mean + shift
        gradient = sites.natural_mean - likelihood.precision_times(sites.precision, mean)
        mean -= fit.cavity.times(np.minimum(weights, 1) * gradient)
        sites = likelihood.match(ScoreMoments(mean, fit.cavity.covariance), labels.codes).sites
    return sites


def _next_move(fit: EPFit, solve_error: float) -> float:
    """What another sweep could change, on average over the directions that the labels inform.

    If the sites' gradients at the mean change by r, the mean moves by Σr, whose squared
    Mahalanobis length is rᵀΣr. That is at most Σ r²/τ, and at most n Σ r² v for the variances v.
    An sd changes by half of its precision's relative change.
    """
    likelihood = fit.labels.likelihood
    weights = fit.labels.weights
    old = fit.sites
    new = fit.matched.sites
    variance = fit.scores.contrasts()[1]
    residual = fit.gradient_of(new) - fit.gradient
    reach = weights.sum() * variance
    reach /= 1 + reach * np.maximum(old.precision, new.precision)
    squared_move = np.sum(weights @ (residual**2 * reach)) + solve_error
    change = np.abs(likelihood.diagonal(new.precision) - likelihood.diagonal(old.precision))
    narrowing = np.sum(weights @ (change * variance)) / 2
    directions = max(fit.effective_parameters, 1)
    return max(np.sqrt(squared_move / directions), narrowing / directions)


def _relaxed(damping: float, step: np.ndarray, last_step: np.ndarray | None) -> float:
    """The damping that would have cancelled a swing, by Aitken's method (Irons and Tuck, 1969)."""
    swing = 0.0
    if last_step is not None:
        swing = float(np.vdot(step, last_step) / (np.vdot(last_step, last_step) + 1e-300))
    if swing < 0:
        return max(damping / (1 - swing), 0.02)
    return min(1.3 * damping, 1.0)


def _blended(old: Sites, new: Sites, share: float) -> Sites:
    """That share of the way from the old sites to the new."""
    if share == 1:
        return new
    precision = old.precision + share * (new.precision - old.precision)
    natural_mean = old.natural_mean + share * (new.natural_mean - old.natural_mean)
    return Sites(precision, natural_mean)
