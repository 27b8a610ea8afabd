"""The conditions that make an update the nearest posterior to meet MED's constraints.

They are worked out from the posterior as users see it, and share no formula with the solver.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from medppl.med.posterior import MEDPosterior

NEGLIGIBLE = 1e-3  # multipliers that move no score by this share of the margin count as zero


def residuals(posterior: MEDPosterior, X: np.ndarray, M: np.ndarray | None) -> dict[str, float]:
    """How far each condition is from holding, for the labelled rows X and the roughness M.

    With slack s_i = y_i E[f(x_i)] − E[γ_i], the conditions are s ≥ 0, α_i s_i = 0, α ≥ 0,
    Gμ = G₀μ₀ + XᵀYα, and for b either yᵀα = 0 or b̂ = b₀ + σ²yᵀα. Where β was solved for,
    E[θᵀMθ] ≤ E[λ], with equality if β > 0. Slack is in units of the margin, and the rest is
    relative to the size of its terms. Conditions that hold whatever the posterior are left out.
    """
    before, y, alpha = posterior.previous, posterior.y, posterior.alpha
    assert before is not None
    moved = posterior.intercept - before.intercept
    if len(y):
        reach = posterior.score_variance(X) + posterior.gamma.var()
        unit = max(alpha.max(), NEGLIGIBLE / reach.max())
        slack = y * posterior.decision_function(X) - posterior.gamma_mean
        found = {
            "margin constraints": np.max(-slack, initial=0),
            "complementary slackness": np.max(np.abs(alpha * slack)) / unit,
            "alpha non-negative": np.max(-alpha, initial=0) / unit,
            "label balance": (y @ alpha - moved / before.intercept_sd**2) / unit,
        }
    else:
        unit, found = 0.0, {"intercept kept": moved}

    excess = posterior.precision @ posterior.mean - before.precision @ before.mean - (y * alpha) @ X
    size = sum(np.abs(each.precision) @ np.abs(each.mean) for each in (posterior, before))
    size = size + unit * np.abs(X).max(axis=0, initial=0)
    found["stationarity"] = np.max(np.abs(excess) / (size + 1e-9 * np.max(size) + 1e-300))

    if posterior.beta_solved and M is not None:
        second_moment = posterior.covariance + np.outer(posterior.mean, posterior.mean)
        excess = np.sum(M * second_moment) / posterior.lambda_mean - 1
        found["smoothness constraint"] = excess if posterior.beta > 0 else max(excess, 0)
    return {name: abs(float(value)) for name, value in found.items()}
