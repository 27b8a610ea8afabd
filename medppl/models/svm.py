"""The Bayesian SVM as a NumPyro model: MED's priors, conditioned on the margins."""

import numpyro
import numpyro.distributions as dist
from jax import Array

from medppl.models.factors import hinge_factor, smoothness_factor


def svm_model(
    X: Array,
    y: Array,
    C: float,
    M: Array | None,
    beta: float,
    theta_prior: dist.Distribution,
    b_prior: dist.Normal,
    b_slope: Array,
) -> tuple[Array, Array]:
    """P ∝ P₀(θ) P₀(b | θ) exp(−βθᵀMθ − C Σ max(0, 1 − y_i f(x_i))). Returns θ and b.

    Earlier batches tie b to θ: given θ, it is `b_prior` moved by `b_slope`ᵀθ.
    """
    theta = numpyro.sample("theta", theta_prior)
    b = numpyro.sample("b", dist.Normal(b_prior.loc + b_slope @ theta, b_prior.scale))
    smoothness_factor("smoothness", theta, M, beta)
    if len(y):
        with numpyro.plate("labelled", len(y)):
            hinge_factor("margin", X @ theta + b, y, C)
    return theta, b
