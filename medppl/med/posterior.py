"""Sequential Laplacian MED: the posterior, its prior and the update between them."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from scipy import sparse

from medppl import checks
from medppl.algebra.gaussian import Gaussian
from medppl.algebra.linalg import frozen, inverse_root, squared_norms
from medppl.algebra.spaces import space_of
from medppl.algebra.wide import WideRows
from medppl.features.graph import knn_laplacian
from medppl.med import optimality
from medppl.med.batch import Batch, checked_laplacian
from medppl.med.design import Design
from medppl.med.margins import MARGINS, MarginPrior, margin_prior
from medppl.med.solver import MAX_ITER, solve_margins

if TYPE_CHECKING:
    from scipy.stats.distributions import rv_frozen

LEAVE_ONE_OUT_REACH = 0.25  # in units of the margin, or of the scores' sd if that is less


@dataclass(frozen=True, eq=False, repr=False)
class MEDPosterior:
    """P(θ) P(b) P(γ) P(λ) after one batch. It is immutable, and is the next batch's prior.

    θ ~ N(mean, precision⁻¹), b ~ N(intercept, intercept_sd²), λ ~ Exp(ν − β), and γ_i has
    the prior named by `margin`, tilted by exp(−α_i γ_i). An infinite `intercept_sd` marks a flat b.
    `previous`, `batch` and `y` record the last update alone: its prior, its rows and their labels.
    """

    gaussian: Gaussian
    intercept: float
    intercept_sd: float
    previous: MEDPosterior | None = None
    batch: Batch | None = None
    y: np.ndarray = field(default_factory=lambda: np.zeros(0))
    alpha: np.ndarray = field(default_factory=lambda: np.zeros(0))
    C: float = 10.0
    beta: float = 0.0
    nu: float = 1000.0
    beta_solved: bool = False
    margin: str = "exponential"

    @property
    def mean(self) -> np.ndarray:
        """μ, the mean of θ."""
        return self.gaussian.mean

    @property
    def precision(self) -> np.ndarray:
        """G, the precision of θ."""
        return self.gaussian.precision

    @property
    def covariance(self) -> np.ndarray:
        """G⁻¹. Labels never shrink it, so it is not a calibrated uncertainty."""
        return self.gaussian.covariance

    @property
    def margin_prior(self) -> MarginPrior:
        """The prior of each γ_i."""
        return MARGINS[self.margin](self.C)

    @property
    def gamma(self) -> rv_frozen:
        """The margins' posteriors, one for each labelled row, as a SciPy distribution."""
        return self.margin_prior.posterior(self.alpha)

    @property
    def gamma_mean(self) -> np.ndarray:
        """E[γ_i]. It is `gamma`'s own and not the solver's formula, so `residuals` checks that."""
        return self.gamma.mean()

    @property
    def lambda_mean(self) -> float:
        """E[λ] = 1/(ν − β)."""
        return 1 / (self.nu - self.beta)

    @property
    def support(self) -> np.ndarray:
        """The support vectors: positions in the batch's X of the rows with α > 0."""
        labelled = self.batch.labelled if self.batch else np.zeros(0, dtype=bool)
        return np.flatnonzero(labelled)[self.alpha > 0]

    @property
    def kkt_residual(self) -> float:
        """The largest of `residuals`; zero at the exact solution."""
        return max(self.residuals().values(), default=0.0)

    @property
    def kl_divergence(self) -> float:
        """KL(posterior ‖ prior) of the last update, in nats, over θ, b, γ and λ."""
        if self.previous is None:
            return 0.0
        rate_ratio = 1 - self.beta / self.nu
        return float(
            self.gaussian.kl_divergence(self.previous.gaussian)
            + ((self.intercept - self.previous.intercept) / self.intercept_sd) ** 2 / 2
            + np.sum(self.margin_prior.dual(self.alpha) - self.alpha * self.gamma_mean)
            + (np.log(rate_ratio) + 1 / rate_ratio - 1)
        )

    def decision_function(self, X: Any) -> np.ndarray:
        """The mean score xᵀμ + b̂ of each row; its sign is the predicted label."""
        return checks.array("X", X, (None, len(self.mean))) @ self.mean + self.intercept

    def score_variance(self, X: np.ndarray) -> np.ndarray:
        """Var(xᵀθ) for each row: the variance of the score, given b̂."""
        return self.gaussian.score_variance(X)

    def leave_one_out(
        self, copies: np.ndarray | float = 1.0, wide: sparse.csr_array | None = None
    ) -> tuple[np.ndarray, float]:
        """Each labelled row's score without its own label, and the batch's effective constraints.

        It is one Newton step from the solution. Leaving out a row moves others across the margin,
        so each row's curvature is the slope of its α over margins near its own. A row that the
        batch holds `copies` times leaves with all of them. If the features were chosen with the
        labels in view, `wide` has the whitened rows that they were chosen from.
        """
        assert self.batch is not None
        scores = self.batch.X_labelled @ self.mean + self.intercept
        reach = LEAVE_ONE_OUT_REACH * np.clip(scores.std() if len(scores) else 1, 1e-9, 1)
        ends = self.y * scores + reach * np.array([[-1], [1]])
        margin = self.margin_prior
        most, least = margin.multiplier(np.maximum(margin.mean(0.0) - ends, 0))
        if not (active := most > 0).any():
            return scores, 0.0
        tau, intercept_sd = (most - least)[active] / (2 * reach), min(self.intercept_sd, 100.0)
        if wide is None:
            root = np.diag(np.full(len(self.mean) + 1, intercept_sd))
            root[:-1, :-1] = self.gaussian.root
            X = np.column_stack([self.batch.X_labelled[active], np.ones(len(tau))])
            tau = np.minimum(tau, 1e7 / (1 + squared_norms(X[:20] @ root).max()))  # as good as hard
            variance = space_of(X, root).given(tau).variance
        else:
            rows = WideRows.with_intercept(wide[active], intercept_sd**-2)
            variance = rows.given(tau[:, None], 0.0, steps=10)[0][:, 0]
        count = np.broadcast_to(copies, active.shape)[active]
        pull = count * (self.y * self.alpha)[active]
        scores[active] -= pull * variance / np.maximum(1 - count * tau * variance, 1e-12)
        return scores, float(tau @ variance)

    def residuals(self) -> dict[str, float]:
        """How far each optimality condition is from holding; see `medppl.med.optimality`."""
        if self.batch is None or self.previous is None:
            return {}
        M = self.batch.roughness if self.beta_solved else None
        return optimality.residuals(self, self.batch.X_labelled, M)

    def before_update(self) -> MEDPosterior:
        """The last update's prior, with its γ and λ: the same batch with every multiplier at 0."""
        assert self.previous is not None
        gaussian, intercept = self.previous.gaussian, self.previous.intercept
        return replace(self, gaussian=gaussian, intercept=intercept, alpha=0 * self.alpha, beta=0.0)

    def __repr__(self) -> str:
        width = "flat" if np.isinf(self.intercept_sd) else f"sd {self.intercept_sd:.4g}"
        mean = np.array2string(self.mean, precision=3, threshold=6, suppress_small=True)
        lines = [
            f"MED {'posterior' if self.batch else 'prior'} over {len(self.mean)} features",
            f"  mean of theta    {mean}",
            f"  intercept        {self.intercept:.4g} ({width})",
        ]
        if self.batch:
            lines += [
                f"  last batch       {len(self.batch.X)} rows, {len(self.y)} labelled, "
                f"{len(self.support)} support vectors",
                f"  margin prior     {self.margin}",
                f"  C, beta, nu      {self.C:.4g}, {self.beta:.4g}, {self.nu:.4g}",
                f"  KKT residual     {self.kkt_residual:.1e}",
                f"  KL from prior    {self.kl_divergence:.4g} nats",
            ]
        return "\n".join(lines)


def prior(
    n_features: int,
    *,
    mean: Any = None,
    precision: Any = None,
    intercept: float = 0.0,
    intercept_sd: float = np.inf,
) -> MEDPosterior:
    """The start of a stream: θ ~ N(μ₀, G₀⁻¹) and b ~ N(b₀, σ²).

    Parameters
    ----------
    n_features : p, the number of columns.
    mean : μ₀; zero by default.
    precision : G₀, as a matrix or a number that multiplies I; I by default.
    intercept : b₀.
    intercept_sd : σ. The default, infinity, is the flat prior.
    """
    p = checks.count("n_features", n_features)
    checks.fits(
        "A dense precision with its workspace",
        (5, p, p),
        "MEDClassifier and BayesianSVC take wide and sparse rows through a basis of max_rank rows.",
    )
    centre = np.zeros(p) if mean is None else checks.array("mean", mean, (p,))
    root = precision_root(1.0 if precision is None else precision, p)
    return MEDPosterior(
        Gaussian(centre, root),
        checks.number("intercept", intercept),
        checked_intercept_sd(intercept_sd),
    )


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
    rows = checks.array("X", X, (None, len(posterior.mean)))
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

    if laplacian is not None:
        laplacian = checked_laplacian(laplacian, rows)
    elif beta != 0:
        laplacian = knn_laplacian(rows)
    batch = Batch(rows, frozen(~np.isnan(labels)), laplacian)
    signs = labels[batch.labelled][None]

    def at(beta: float) -> MEDPosterior:
        return update_each([posterior], batch, signs, C, beta, nu, max_iter, margin)[0]

    if not isinstance(beta, str):
        return at(beta)
    assert nu is not None
    return replace(at(_binding_beta(at, nu)), beta_solved=True)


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
    design, margins = Design(batch.X_labelled, smoothed[0].root), MARGINS[margin](C)
    posteriors = []
    for before, theta, y in zip(priors, smoothed, signs, strict=True):
        b0, sigma = before.intercept, before.intercept_sd
        w, intercept, alpha = solve_margins(design, theta.mean, b0, sigma, y, margins, max_iter)
        posteriors.append(
            MEDPosterior(
                Gaussian(theta.mean + design.root @ w, design.root),
                intercept,
                before.intercept_sd,
                previous=MEDPosterior(before.gaussian, b0, sigma),
                batch=batch,
                y=frozen(y),
                alpha=frozen(alpha),
                C=C,
                beta=beta,
                nu=1000 * max(1.0, beta) if nu is None else nu,
                margin=margin,
            )
        )
    return posteriors


def checked_intercept_sd(sd: Any) -> float:
    """σ, which is positive, and infinite for the flat prior."""
    return np.inf if sd == np.inf else checks.number("intercept_sd", sd, above=0)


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


def _expected_roughness(posterior: MEDPosterior) -> float:
    """E[θᵀMθ] = μᵀMμ + tr(MG⁻¹)."""
    assert posterior.batch is not None
    M = posterior.batch.roughness
    return float(posterior.mean @ M @ posterior.mean + np.sum(M * posterior.covariance))


def _binding_beta(at: Any, nu: float) -> float:
    """The root of (ν − β) E[θᵀMθ] − 1, which falls with β; or 0 if the constraint is slack."""
    from scipy.optimize import brentq  # slow to import, and needed here alone

    def excess(beta: float) -> float:
        return (nu - beta) * _expected_roughness(at(beta)) - 1

    return brentq(excess, 0, nu, xtol=1e-300, rtol=1e-13, maxiter=500) if excess(0) > 0 else 0.0
