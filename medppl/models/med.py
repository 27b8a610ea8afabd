"""The MED posterior as a NumPyro model: four priors and two factors."""

from typing import Any

import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints, transforms

from medppl.models.parzen import parzen_factor


def margin_factor(name: str, scores: Array, y: Array, alpha: Array, gamma: Any = 0.0) -> None:
    """exp(Σ α_i (y_i f_i − γ_i)), for f = `scores`. Leaving out γ integrates it away."""
    numpyro.factor(name, alpha * (y * scores - gamma))


def smoothness_factor(name: str, theta: Array, M: Array | None, beta: Any, lam: Any = 0.0) -> None:
    """exp(−β (θᵀMθ − λ)), for M = XᵀLX, or None without a graph. Leaving out λ integrates it away.

    For any other scoring function, pass its scores as `theta` and L itself as M.
    """
    roughness = 0.0 if M is None else theta @ (M @ theta)
    numpyro.factor(name, -beta * (roughness - lam))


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
) -> tuple[Array, Array]:
    """P ∝ P₀(θ) P₀(b) P₀(γ) P₀(λ) exp(Σ α_i (y_i f(x_i) − γ_i) − β (θᵀMθ − λ)). Returns θ and b.

    X holds the labelled rows, and f(x) = xᵀθ + b. The other priors are 1 − γ_i ~ Exp(C) and
    λ ~ Exp(ν). `medppl.get_model` gives the arguments for a posterior.
    """
    theta = numpyro.sample("theta", theta_prior)
    b = numpyro.sample("b", b_prior)
    lam = numpyro.sample("lambda", dist.Exponential(nu))
    smoothness_factor("smoothness", theta, M, beta, lam)
    if len(y):
        one_minus = transforms.AffineTransform(1.0, -1.0, domain=constraints.positive)
        gamma_prior = dist.TransformedDistribution(dist.Exponential(C), one_minus)
        with numpyro.plate("labelled", len(y)):
            gamma = numpyro.sample("gamma", gamma_prior)
            margin_factor("margin", X @ theta + b, y, alpha, gamma)
    return theta, b


def semi_supervised_model(
    X_new: Array,
    reference: Array,
    weight: float | None = None,
    bandwidth: float | None = None,
    **med_arguments: Any,
) -> None:
    """The MED posterior times exp(−wJ), which draws the scores of `X_new` towards `reference`."""
    theta, b = med_model(**med_arguments)
    parzen_factor("match", X_new @ theta + b, reference, bandwidth=bandwidth, weight=weight)
