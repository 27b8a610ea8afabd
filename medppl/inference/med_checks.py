"""Every check of one MED update, and the likely mistake when one fails."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from medppl.algebra.linalg import squared_norms
from medppl.inference import comparisons, exact
from medppl.inference.containers import Sites
from medppl.inference.nuts import Draws
from medppl.inference.report import Check
from medppl.med.optimality import residuals
from medppl.med.posterior import MEDPosterior
from medppl.models import med_model

NOMINAL_INTERCEPT_SD = 1.0


def intercept_sd(posterior: MEDPosterior) -> float:
    """σ, or a nominal width in place of a flat prior's."""
    return NOMINAL_INTERCEPT_SD if np.isinf(posterior.intercept_sd) else posterior.intercept_sd


def exact_checks(
    claim: MEDPosterior,
    arguments: dict[str, Any],
    points: Sites,
    names: Sequence[str],
    tolerance: float,
) -> tuple[list[Check], list[str]]:
    """The density test at `points` drawn from the claim, the optimality conditions, and hints.

    The density holds for any α, right or wrong. Only the conditions show that α is right.
    `arguments` are the model's, and `names` those of θ's entries.
    """
    assert claim.previous is not None
    if np.isinf([claim.intercept_sd, claim.previous.intercept_sd]).all():
        points = points | {"b": np.full(exact.POINTS, claim.intercept)}  # a flat b has no density

    def log_q(at: Sites) -> np.ndarray:
        theta = np.linalg.solve(claim.gaussian.root, (at["theta"] - claim.mean).T).T
        b = (at["b"] - claim.intercept) / intercept_sd(claim)
        gamma = claim.gamma.logpdf(at["gamma"]).sum(axis=1) if len(claim.y) else 0
        return gamma - (squared_norms(theta) + b**2) / 2 - at["lambda"] / claim.lambda_mean

    log_p = exact.own_log_density(med_model, arguments)
    density, _, hints = exact.density_test(log_p, log_q, points, list(points), tolerance)
    M = arguments["M"] if claim.beta_solved else None
    conditions = residuals(claim.in_features(), claim.previous, arguments["X"], M)
    rows = [density, *(Check.exact(name, x, tolerance) for name, x in conditions.items())]

    if "theta" in hints or conditions["stationarity"] > tolerance:
        hints["theta"] = " ".join(_theta_hints(claim, arguments, names, tolerance))
    elif density.passed and not all(row.passed for row in rows):
        hints["alpha"] = (
            "The posterior follows from its multipliers, but they or b̂ are not the optimum. "
            "Look at the dual, or at the solver's accuracy."
        )
    if claim.basis:
        rows.append(Check.exact("kernel", _kernel_gap(claim), tolerance))
        if not rows[-1].passed:
            hints["kernel"] = "The features' inner products are not the kernel's values."
    return rows, [hint for hint in hints.values() if hint]


def _kernel_gap(claim: MEDPosterior) -> float:
    """The largest error of φ(x)ᵀφ(z) as k(x, z), in units of correlation.

    x is a row that the update used, and z is one of those or a landmark. Every other check is of
    the linear model in φ, which is the kernel's model only if this one holds.
    """
    basis = claim.basis
    batch = claim.batch
    assert basis
    assert batch
    assert batch.rows is not None
    used = batch.labelled | (batch.laplacian is not None)
    rows = np.vstack([batch.rows[used], basis.landmarks])
    features = np.vstack([batch.X[used], basis.features(basis.landmarks)])
    sd = np.sqrt(basis.kernel.diagonal(rows)) + 1e-100
    gaps = batch.X[used] @ features.T - basis.kernel(batch.rows[used], rows)
    return float(np.max(np.abs(gaps) / np.outer(sd[: len(gaps)], sd), initial=0))


def _theta_hints(
    claim: MEDPosterior, arguments: dict[str, Any], names: Sequence[str], tolerance: float
) -> Iterator[str]:
    """Write the claimed G and μ in terms of the model's own parts, where they are such sums."""
    assert claim.previous is not None
    before = claim.previous
    S = claim.gaussian.root
    whitened_prior = np.linalg.solve(before.gaussian.root, S)
    # In the claim's whitened space, where its precision is I.
    parts = {"G₀": whitened_prior.T @ whitened_prior}
    if arguments["M"] is not None:
        parts["βM"] = claim.beta * S.T @ arguments["M"] @ S
    G = parts["G₀"] + 2 * parts.get("βM", 0)
    ratios, axes = np.linalg.eigh(G)
    worst = np.argmax(np.abs(np.log(np.abs(ratios))))
    if abs(ratios[worst] - 1) > tolerance:
        found = _as_sum(np.eye(len(S)), parts)
        if np.ptp(ratios) < tolerance * ratios[0]:
            yield f"The precision is {1 / ratios[0]:.4g} times the model's: a constant factor."
        elif found:
            yield f"The precision is {found}, where the model's is G₀ + 2βM."
        else:
            shares = np.abs(S @ axes[:, worst]) / np.linalg.norm(S, axis=1)
            mostly = ", ".join(names[j] for j in np.argsort(-shares)[:2])
            yield (
                f"Along a direction led by {mostly}, the variance is {ratios[worst]:.4g} times "
                "the model's."
            )

    natural_means = {
        "G⁻¹G₀μ₀": whitened_prior.T @ np.linalg.solve(before.gaussian.root, before.mean),
        "G⁻¹XᵀYα": (claim.y * claim.alpha) @ arguments["X"] @ S,
    }
    parts = {name: np.linalg.solve(G, each) for name, each in natural_means.items()}
    mean, prior_mean = np.linalg.solve(S, np.column_stack([claim.mean, before.mean])).T
    right = parts["G⁻¹G₀μ₀"] + parts["G⁻¹XᵀYα"]
    gap = np.linalg.norm(mean - right)
    if gap > tolerance * np.minimum(1, np.linalg.norm(right)):
        unsmoothed = {"μ₀": prior_mean, "G⁻¹XᵀYα": parts["G⁻¹XᵀYα"]}
        found = _as_sum(mean, parts) or _as_sum(mean, unsmoothed)
        if found:
            yield f"The mean is {found}, where the model's is G⁻¹G₀μ₀ + G⁻¹XᵀYα."
        else:
            yield f"The mean does not follow from α: it is {gap:.3g} sds from G⁻¹(G₀μ₀ + XᵀYα)."


def _as_sum(target: np.ndarray, parts: dict[str, np.ndarray]) -> str:
    """`target` written as a weighted sum of the named parts, or "" if it is none."""
    parts = {name: part for name, part in parts.items() if part.any()}
    weights = exact.combination(target, list(parts.values())) if parts else None
    if weights is None:
        return ""
    terms = (f"{round(w, 4) + 0:g} · {name}" for w, name in zip(weights, parts, strict=True))
    return " + ".join(terms)


def link_check(given: MEDPosterior, before: MEDPosterior, tolerance: float) -> Check:
    """How far the prior that an update was `given` lies from the posterior `before` it."""
    compare = _gaps_in_scores if before.basis else _gaps_in_theta
    sds = sorted([given.intercept_sd, before.intercept_sd])
    gaps = compare(given, before) | {
        "intercept": abs(given.intercept - before.intercept),
        "intercept_sd": 0 if sds[0] == sds[1] else 1 - sds[0] / sds[1],
    }
    where = ", ".join(name for name, gap in gaps.items() if gap > tolerance)
    return Check.exact("link", float(max(gaps.values())), tolerance)._replace(where=where)


def _gaps_in_theta(given: MEDPosterior, before: MEDPosterior) -> dict[str, float]:
    S = before.gaussian.root
    mean, shift = np.linalg.solve(S, np.column_stack([before.mean, given.mean - before.mean])).T
    variance_ratios = np.linalg.svdvals(np.linalg.solve(S, given.gaussian.root)) ** 2
    return {
        "mean": float(np.linalg.norm(shift) / (np.minimum(1, np.linalg.norm(mean)) or 1)),
        "precision": np.abs(variance_ratios - 1).max(),
    }


def _gaps_in_scores(given: MEDPosterior, before: MEDPosterior) -> dict[str, float]:
    """Two kernel posteriors have different bases, so they are compared as Gaussian processes.

    Each differs from its prior only in the span of its landmarks, so those rows are enough.
    """
    assert given.basis
    assert before.basis
    rows = np.unique(np.vstack([given.basis.landmarks, before.basis.landmarks]), axis=0)
    mean, covariance = _score_moments(before, rows)
    given_mean, given_covariance = _score_moments(given, rows)
    sd = np.sqrt(covariance.diagonal().clip(1e-200))
    size = min(1, np.max(np.abs(mean) / sd, initial=0)) or 1
    return {
        "mean": np.max(np.abs(given_mean - mean) / sd, initial=0) / size,
        "precision": np.max(np.abs(given_covariance - covariance) / np.outer(sd, sd), initial=0),
    }


def _score_moments(posterior: MEDPosterior, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean Φμ and the covariance K − ΦΦᵀ + ΦG⁻¹Φᵀ of the rows' scores, less b."""
    assert posterior.basis
    features = posterior.basis.features(rows)
    whitened = features @ posterior.gaussian.root
    outside = posterior.basis.kernel(rows, rows) - features @ features.T
    return features @ posterior.mean, outside + whitened @ whitened.T


def moment_gaps(
    claim: MEDPosterior, draws: Draws, names: Sequence[str], rng: np.random.Generator
) -> dict[str, comparisons.Gaps]:
    """NUTS against the claim: the means of θ, b, γ and λ, and θ's covariance."""
    assert claim.batch is not None
    sites = draws.sites
    root = claim.gaussian.root
    means = comparisons.means
    centred = sites["theta"] - claim.mean
    entries = centred / np.linalg.norm(root, axis=1)
    labels, along = comparisons.directions(centred, root, claim.batch.X, rng)
    squares = means(names, entries**2 - 1) + means(labels, along**2 - 1)
    found = {
        "theta mean": means(names, entries) + means(labels, along),
        "theta covariance": squares + comparisons.correlations(labels, along),
    }
    if not len(root):  # a kernel that has seen no row yet
        found = {}
    # The rest are left out where the update leaves them at their priors.
    if len(claim.y) and np.isfinite(claim.intercept_sd):
        found["b mean"] = means(["b"], sites["b"][..., None] - claim.intercept)
    rows = draws.margin_rows
    if len(rows):
        gaps = sites["gamma"] - claim.gamma_mean[rows]
        found["gamma mean"] = means([f"gamma[{row}]" for row in rows], gaps)
    if claim.beta:
        found["lambda mean"] = means(["lambda"], sites["lambda"][..., None] - claim.lambda_mean)
    return found
