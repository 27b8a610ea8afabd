"""Sequential Laplacian MED in closed form: the prior, and the update theorem."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from medppl import checks
from medppl.algebra.gaussian import Gaussian
from medppl.algebra.linalg import frozen, inverse_root
from medppl.features.basis import Basis
from medppl.features.graph import knn_laplacian
from medppl.features.kernels import Custom
from medppl.med.batch import Batch, checked_laplacian
from medppl.med.design import Design
from medppl.med.margins import MARGINS, margin_prior
from medppl.med.posterior import MEDPosterior
from medppl.med.solver import MAX_ITER, solve_margins

ROUNDING = 1e-9  # a row adds a coordinate unless the basis misses less than this share of k(x, x)


def prior(
    n_features: int,
    *,
    kernel: Callable[[np.ndarray, np.ndarray], Any] | None = None,
    mean: Any = None,
    precision: Any = None,
    intercept: float = 0.0,
    intercept_sd: float = np.inf,
) -> MEDPosterior:
    """The start of a stream: θ ~ N(μ₀, G₀⁻¹) and b ~ N(b₀, σ²).

    Parameters
    ----------
    n_features : p, the number of columns.
    kernel : k(A, B), which gives the matrix of k(a, b) over two sets of rows. The score less b is
        then a Gaussian process of mean 0 and covariance k. Every row that an update uses stays as
        a landmark, so the result is exact, and its cost grows with the stream.
    mean : μ₀; zero by default.
    precision : G₀, as a matrix or a number that multiplies I; I by default.
    intercept : b₀.
    intercept_sd : σ. The default, infinity, is the flat prior.
    """
    p = checks.count("n_features", n_features)
    b = checks.number("intercept", intercept)
    sigma = (
        np.inf if intercept_sd == np.inf else checks.number("intercept_sd", intercept_sd, above=0)
    )
    if kernel is not None:
        if not callable(kernel):
            raise ValueError(
                "kernel must be a function k(A, B) of two sets of rows, such as "
                f"sklearn.metrics.pairwise.rbf_kernel; got {kernel!r}."
            )
        if mean is not None or precision is not None:
            raise ValueError(
                "A kernel is the whole prior of θ, so it takes no mean or precision. For a wider "
                "or narrower prior, multiply the kernel by a number."
            )
        basis = Basis.empty(Custom(1.0, kernel), np.zeros((0, p)))
        return MEDPosterior(Gaussian(np.zeros(0), np.zeros((0, 0))), b, sigma, basis=basis)
    checks.fits(
        "A dense precision with its workspace",
        (5, p, p),
        "MEDClassifier and BayesianSVC take wide and sparse rows through a basis of max_rank rows.",
    )
    centre = np.zeros(p) if mean is None else checks.array("mean", mean, (p,))
    root = precision_root(1.0 if precision is None else precision, p)
    return MEDPosterior(Gaussian(centre, root), b, sigma)


def precision_root(precision: Any, p: int) -> np.ndarray:
    """The covariance root for a user's precision, which is a number or a p × p matrix."""
    if np.ndim(precision) == 0:
        return np.eye(p) / np.sqrt(checks.number("precision", precision, above=0))
    matrix = checks.array("precision", precision, (p, p))
    checks.symmetric("precision", matrix)
    try:
        return inverse_root(matrix)
    except np.linalg.LinAlgError:
        raise ValueError("precision must be positive definite.") from None


def update(
    posterior: MEDPosterior,
    X: Any,
    y: Any,
    *,
    C: float = 10.0,
    margin: str = "exponential",
    beta: float | Literal["solve"] = 0.0,
    laplacian: Any = None,
    nu: float | None = None,
    max_iter: int = MAX_ITER,
) -> MEDPosterior:
    """The posterior after one more batch, as a new object.

    It is the distribution nearest to the prior in KL with E[y_i f(x_i) − γ_i] ≥ 0 for each
    labelled row, under the penalty β θᵀMθ, M = XᵀLX:

        G = G₀ + 2βM,    μ = G⁻¹(G₀μ₀ + X_lᵀYα).

    With a kernel, the rows' features φ(X) take the place of X in these formulas.

    Parameters
    ----------
    posterior : the result of `prior` or of an earlier `update`.
    X : rows, of shape (n, p). Centre them if β > 0: an offset in a column changes M.
    y : n labels, each +1, −1, or NaN for an unlabelled row.
    C : the inverse scale of the margins' prior. The exponential's must exceed 1.
    margin : that prior: "exponential" is 1 − γ_i ~ Exp(C), "laplace" is γ_i ~ Laplace(1, 1/C), and
        "gaussian" is γ_i ~ N(1, 1/C²).
    beta : β, or "solve" for the β at which E[θᵀMθ − λ] ≤ 0 holds, given `nu`.
    laplacian : L, dense or sparse, over all n rows. By default `knn_laplacian(X)`.
    nu : ν, the rate of λ's prior; by default 1000·max(1, β). With β fixed it affects only λ.
    max_iter : the most Newton steps to take.
    """
    if not isinstance(posterior, MEDPosterior):
        raise ValueError(
            f"posterior must come from medppl.prior or medppl.update; got {type(posterior)}."
        )
    rows = checks.array("X", X, (None, posterior.n_features))
    labels = _checked_labels(y, len(rows))
    C = margin_prior(margin, C).C
    max_iter = checks.count("max_iter", max_iter)
    if isinstance(beta, str):
        checks.choice("beta, if not a number,", beta, ["solve"])
        if nu is None:
            raise ValueError('beta="solve" needs nu: 1/nu is the prior mean of the roughness λ.')
    else:
        beta = checks.number("beta", beta, least=0)
    if nu is not None:
        nu = checks.number("nu", nu, above=0)
        if not isinstance(beta, str) and beta >= nu:
            raise ValueError(
                f"beta ({beta:g}) must be below nu ({nu:g}), or λ ~ Exp(nu − beta) is improper. "
                "Raise nu or leave it at its default."
            )

    labelled = frozen(~np.isnan(labels))
    features = rows
    if posterior.basis:
        has_graph = laplacian is not None or beta != 0
        posterior = _spanning(posterior, posterior.basis, rows if has_graph else rows[labelled])
        features = posterior.features(rows)[0]
    if laplacian is not None:
        laplacian = checked_laplacian(laplacian, features)
    elif beta != 0:
        laplacian = knn_laplacian(rows)
    batch = Batch(features, labelled, laplacian, rows=frozen(rows) if posterior.basis else None)
    signs = labels[labelled][None]

    def at(beta: float) -> MEDPosterior:
        return update_each([posterior], batch, signs, C, beta, nu, max_iter, margin)[0]

    if not isinstance(beta, str):
        return at(beta)
    assert nu is not None
    return replace(at(_binding_beta(at, nu)), beta_solved=True)


def _spanning(posterior: MEDPosterior, basis: Basis, rows: np.ndarray) -> MEDPosterior:
    """The same posterior in a basis that spans these rows too: the kernel trick.

    No earlier row has a component along a new coordinate, so that keeps its prior, N(0, 1).
    """
    most = basis.rank + len(rows)
    remedy = "MEDClassifier takes a kernel at a constant cost, through a basis of max_rank rows."
    checks.fits("An exact kernel's covariance with its workspace", (5, most, most), remedy)
    if len(rows):
        checks.symmetric("kernel(X, X)", basis.kernel(rows[:100], rows[:100]))
    basis = basis.grown(rows, len(rows), ROUNDING)
    theta = widened(posterior.gaussian, basis.rank, sd=1.0)
    return MEDPosterior(theta, posterior.intercept, posterior.intercept_sd, basis=basis)


def widened(theta: Gaussian, size: int, sd: float) -> Gaussian:
    """θ followed by independent N(0, sd²) coordinates, to `size` in all."""
    known = len(theta.mean)
    root = np.diag(np.full(size, sd))
    root[:known, :known] = theta.root
    return Gaussian(np.pad(theta.mean, (0, size - known)), root)


def update_each(
    priors: list[MEDPosterior],
    batch: Batch,
    signs: np.ndarray,
    C: float,
    beta: float,
    nu: float | None = None,
    max_iter: int = MAX_ITER,
    margin: str = "exponential",
) -> list[MEDPosterior]:
    """`update` on checked input, for several priors with a row of `signs` each.

    Labels never change G, so the priors share one covariance, and so do the results.
    """
    root = priors[0].gaussian.root
    assert all(p.gaussian.root is root or np.array_equal(p.gaussian.root, root) for p in priors)
    if np.isinf(priors[0].intercept_sd) and signs.size and not np.ptp(signs, axis=1).all():
        raise ValueError(
            "The labelled rows are all of one class, or lack a class, and a flat intercept cannot "
            "learn from them: yᵀα = 0 forces α = 0. Give b a proper prior with intercept_sd=1.0, "
            "or join this batch to another."
        )
    smoothed = batch.smooth([each.gaussian for each in priors], beta)
    design = Design(batch.X_labelled, smoothed[0].root)
    margins = MARGINS[margin](C)
    posteriors = []
    for before, theta, y in zip(priors, smoothed, signs, strict=True):
        b0 = before.intercept
        sigma = before.intercept_sd
        w, intercept, alpha = solve_margins(design, theta.mean, b0, sigma, y, margins, max_iter)
        posteriors.append(
            MEDPosterior(
                Gaussian(theta.mean + design.root @ w, design.root),
                intercept,
                sigma,
                previous=MEDPosterior(before.gaussian, b0, sigma, basis=before.basis),
                batch=batch,
                y=frozen(y),
                alpha=frozen(alpha),
                C=C,
                beta=beta,
                nu=1000 * max(1.0, beta) if nu is None else nu,
                margin=margin,
                basis=before.basis,
            )
        )
    return posteriors


def _checked_labels(y: Any, n_rows: int) -> np.ndarray:
    labels = checks.floats("y", y)
    if labels.shape != (n_rows,):
        raise ValueError(f"y must have shape ({n_rows},), one label per row; got {labels.shape}.")
    wrong = np.flatnonzero((np.abs(labels) != 1) & ~np.isnan(labels))
    if len(wrong):
        raise ValueError(
            f"Labels in y must be +1, -1, or NaN for unlabelled; row {wrong[0]} has "
            f"{labels[wrong[0]]:g}. Recode them, or use MEDClassifier, which takes any labels."
        )
    return labels


def _binding_beta(at: Callable[[float], MEDPosterior], nu: float) -> float:
    """The root of (ν − β) E[θᵀMθ] − 1, which falls with β; or 0 if the constraint is slack."""
    from scipy.optimize import brentq  # slow to import, and needed here alone

    def excess(beta: float) -> float:
        return (nu - beta) * at(beta).expected_roughness - 1

    return brentq(excess, 0, nu, xtol=1e-300, rtol=1e-13, maxiter=500) if excess(0) > 0 else 0.0
