"""The Karush–Kuhn–Tucker conditions: the update is the nearest posterior to meet the constraints.

They are worked out from the posterior as users see it, and share no formula with the solver.
"""

from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    from scipy.stats.distributions import rv_frozen

NEGLIGIBLE = 1e-3  # multipliers that move no score by this share of the margin count as zero


class CheckedPosterior(Protocol):
    """What the conditions read of a linear `MEDPosterior`."""

    @property
    def mean(self) -> np.ndarray: ...
    @property
    def precision(self) -> np.ndarray: ...
    @property
    def covariance(self) -> np.ndarray: ...
    @property
    def intercept(self) -> float: ...
    @property
    def intercept_sd(self) -> float: ...
    @property
    def y(self) -> np.ndarray: ...
    @property
    def alpha(self) -> np.ndarray: ...
    @property
    def gamma(self) -> rv_frozen: ...
    @property
    def beta(self) -> float: ...
    @property
    def lambda_mean(self) -> float: ...
    def decision_function(self, X: np.ndarray) -> np.ndarray: ...
    def score_variance(self, X: np.ndarray) -> np.ndarray: ...


def residuals(
    after: CheckedPosterior, before: CheckedPosterior, X: np.ndarray, M: np.ndarray | None
) -> dict[str, float]:
    """How far each condition is from holding, for the labelled rows X.

    With slack s_i = y_i E[f(x_i)] − E[γ_i], the conditions are s ≥ 0, α_i s_i = 0, α ≥ 0,
    Gμ = G₀μ₀ + XᵀYα, and for b either yᵀα = 0 or b̂ = b₀ + σ²yᵀα. Pass the roughness M if β was
    solved for: then E[θᵀMθ] ≤ E[λ], with equality if β > 0. Slack is in units of the margin, and
    the rest is relative to the size of its terms. Conditions that cannot fail are left out.
    """
    y = after.y
    alpha = after.alpha
    moved = after.intercept - before.intercept
    if len(y):
        slack_per_alpha = after.score_variance(X) + after.gamma.var()
        unit = max(alpha.max(), NEGLIGIBLE / slack_per_alpha.max())
        slack = y * after.decision_function(X) - after.gamma.mean()
        found = {
            "margin constraints": np.max(-slack, initial=0),
            "complementary slackness": np.max(np.abs(alpha * slack)) / unit,
            "alpha non-negative": np.max(-alpha, initial=0) / unit,
            "label balance": (y @ alpha - moved / before.intercept_sd**2) / unit,
        }
    else:
        unit = 0.0
        found = {"intercept kept": moved}

    excess = after.precision @ after.mean - before.precision @ before.mean - (y * alpha) @ X
    size = unit * np.abs(X).max(axis=0, initial=0)
    for each in (after, before):
        size += np.abs(each.precision) @ np.abs(each.mean)
    size += 1e-9 * size.max(initial=0) + 1e-300
    found["stationarity"] = np.max(np.abs(excess) / size, initial=0)

    if M is not None:
        second_moment = after.covariance + np.outer(after.mean, after.mean)
        excess = np.sum(M * second_moment) / after.lambda_mean - 1
        found["smoothness constraint"] = excess if after.beta > 0 else max(excess, 0)
    return {name: abs(float(value)) for name, value in found.items()}
