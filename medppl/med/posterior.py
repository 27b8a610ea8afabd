"""The posterior of sequential Laplacian MED (Hou and Hero, 2018): four independent factors."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from medppl import checks
from medppl.algebra.gaussian import Gaussian
from medppl.features.basis import Basis
from medppl.med import optimality
from medppl.med.batch import Batch
from medppl.med.margins import MARGINS, MarginPrior

if TYPE_CHECKING:
    from scipy.stats.distributions import rv_frozen


@dataclass(frozen=True, eq=False, repr=False)
class MEDPosterior:
    """P(θ) P(b) P(γ) P(λ) after one batch. It is immutable, and is the next batch's prior.

    θ ~ N(mean, precision⁻¹), b ~ N(intercept, intercept_sd²), λ ~ Exp(ν − β), and γ_i has
    the prior named by `margin`, tilted by exp(−α_i γ_i). An infinite `intercept_sd` marks a flat b.
    `previous`, `batch` and `y` record the last update alone: its prior, its rows and their labels.

    With a kernel, θ weighs the features φ(x) of a `basis` that spans every row so far. `previous`
    is then stated in the same basis, and `batch.X` holds features.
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
    basis: Basis | None = None

    @property
    def n_features(self) -> int:
        """The number of columns that a row has."""
        return self.basis.landmarks.shape[1] if self.basis else len(self.mean)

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
    def expected_roughness(self) -> float:
        """E[θᵀMθ] = μᵀMμ + tr(MG⁻¹) on the last batch's graph, or 0 without one."""
        return float(self.batch.expected_roughness([self.gaussian])[0]) if self.batch else 0.0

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
        theta = self.gaussian.kl_divergence(self.previous.gaussian)
        b = ((self.intercept - self.previous.intercept) / self.intercept_sd) ** 2 / 2
        gamma = np.sum(self.margin_prior.dual(self.alpha) - self.alpha * self.gamma_mean)
        rate_ratio = 1 - self.beta / self.nu
        lam = np.log(rate_ratio) + 1 / rate_ratio - 1
        return float(theta + b + gamma + lam)

    def features(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """What θ weighs in each row, and the prior variance of the score that θ leaves out.

        That is x and 0, or with a kernel φ(x) and k(x, x) − |φ(x)|².
        """
        rows = checks.array("X", X, (None, self.n_features))
        if not self.basis:
            return rows, np.zeros(len(rows))
        features = self.basis.features(rows)
        return features, self.basis.missed(rows, features)

    def decision_function(self, X: Any) -> np.ndarray:
        """The mean score E[f(x)] of each row; its sign is the predicted label."""
        rows = checks.array("X", X, (None, self.n_features))
        features = self.basis.features(rows) if self.basis else rows
        return features @ self.mean + self.intercept

    def score_variance(self, X: Any) -> np.ndarray:
        """The variance of each row's score, given b̂."""
        features, missed = self.features(X)
        return self.gaussian.score_variance(features) + missed

    def in_features(self) -> MEDPosterior:
        """The same posterior as a linear model, whose rows are features."""
        return replace(self, basis=None) if self.basis else self

    def residuals(self) -> dict[str, float]:
        """How far each optimality condition is from holding; see `medppl.med.optimality`."""
        if self.batch is None or self.previous is None:
            return {}
        M = self.batch.roughness if self.beta_solved else None
        return optimality.residuals(self.in_features(), self.previous, self.batch.X_labelled, M)

    def before_update(self) -> MEDPosterior:
        """The last update's prior, with its γ and λ: the same batch with every multiplier at 0."""
        assert self.previous is not None
        return replace(
            self,
            gaussian=self.previous.gaussian,
            intercept=self.previous.intercept,
            alpha=np.zeros_like(self.alpha),
            beta=0.0,
        )

    def __repr__(self) -> str:
        width = "flat" if np.isinf(self.intercept_sd) else f"sd {self.intercept_sd:.4g}"
        mean = np.array2string(self.mean, precision=3, threshold=6, suppress_small=True)
        kernel = f", through a kernel with {self.basis.rank} landmarks" if self.basis else ""
        lines = [
            f"MED {'posterior' if self.batch else 'prior'} over {self.n_features} features{kernel}",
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
