"""The MED posterior as a NumPyro model: four priors and two factors."""

import numpyro
import numpyro.distributions as dist
from jax import Array

from medppl.models.factors import margin_factor, smoothness_factor
from medppl.models.margins import margin_prior


def med_model(
    X: Array,
    y: Array,
    alpha: Array,
    C: float,
    M: Array | None,
    beta: float,
    nu: float,
    theta_prior: dist.Distribution,
    b_prior: dist.Distribution,
    margin: str = "exponential",
) -> tuple[Array, Array]:
    """P ∝ P₀(θ) P₀(b) P₀(γ) P₀(λ) exp(Σ α_i (y_i f(x_i) − γ_i) − β (θᵀMθ − λ)). Returns θ and b.

    X holds the labelled rows, and f(x) = xᵀθ + b. Each γ_i has the prior named by `margin`, and
    λ ~ Exp(ν). `medppl.get_model` gives the arguments for a posterior.
    """
    theta = numpyro.sample("theta", theta_prior)
    b = numpyro.sample("b", b_prior)
    lam = numpyro.sample("lambda", dist.Exponential(nu))
    smoothness_factor("smoothness", theta, M, beta, lam)
    if len(y):
        with numpyro.plate("labelled", len(y)):
            gamma = numpyro.sample("gamma", margin_prior(margin, C))
            margin_factor("margin", X @ theta + b, y, alpha, gamma)
    return theta, b
