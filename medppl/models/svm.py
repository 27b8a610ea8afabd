"""`BayesianSVC` as NumPyro models: MED's priors, conditioned on the margins.

Each is P₀(θ) P₀(b | θ) exp(−βθᵀMθ) Π P(y_i | f_i)^w_i, with f(x) = xᵀθ + b, and returns θ and b.
`medppl.get_model` gives the arguments for a fitted classifier. Those they share are:

theta_prior, b_prior, b_slope : given θ, the prior of b is `b_prior` moved by `b_slope`ᵀθ.
M, beta : the roughness XᵀLX of the graph's rows, or None, and β.
weights : w, one for each row.
tilt : t, for a further exp(Σ t_i f_i). It stands for rows let go under the memory budget.
"""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from medppl.models.factors import check_shapes, factor, log_hinge, signs


def logistic_model(
    X: Array,
    y: Array,
    C: float,
    M: Array | None,
    beta: float,
    theta_prior: dist.Distribution,
    b_prior: dist.Normal,
    b_slope: Array,
    weights: Any = 1.0,
    tilt: Array | None = None,
) -> tuple[Array, Array]:
    """Logistic margins: P(y = 1 | f) = σ(Cf), for labels 0 and 1, observed at the site "y"."""
    theta, b = _smoothed_prior(theta_prior, b_prior, b_slope, M, beta)
    scores = X @ theta + b
    _observe(dist.Bernoulli(logits=C * scores), y, weights)
    _tilt(scores, tilt)
    return theta, b


def softmax_model(
    X: Array,
    y: Array,
    C: float,
    M: Array | None,
    beta: float,
    theta_prior: dist.Distribution,
    b_prior: dist.Normal,
    b_slope: Array,
    weights: Any = 1.0,
    tilt: Array | None = None,
) -> tuple[Array, Array]:
    """Gumbel margins: P(y | f) = softmax(Cf)_y, for labels 0 to K − 1. θ has a row for each."""
    theta, b = _smoothed_prior(theta_prior, b_prior, b_slope, M, beta)
    scores = X @ theta.T + b
    _observe(dist.Categorical(logits=C * scores), y, weights)
    _tilt(scores, tilt)
    return theta, b


def svm_model(
    X: Array,
    y: Array,
    C: float,
    M: Array | None,
    beta: float,
    theta_prior: dist.Distribution,
    b_prior: dist.Normal,
    b_slope: Array,
    weights: Any = 1.0,
    tilt: Array | None = None,
) -> tuple[Array, Array]:
    """Exponential margins: exp(−C max(0, 1 − yf)), for labels ±1, observed at the site "y".

    That is not normalised over y, so the site is marked as auxiliary, and is no likelihood.
    """
    theta, b = _smoothed_prior(theta_prior, b_prior, b_slope, M, beta)
    scores = X @ theta + b
    _observe(_Hinge(scores, C), signs(y), weights, infer={"is_auxiliary": True})
    _tilt(scores, tilt)
    return theta, b


class _Hinge(dist.Distribution):
    support = dist.constraints.real
    pytree_data_fields = ("scores", "C")

    def __init__(self, scores: Array, C: float) -> None:
        self.scores, self.C = scores, C
        super().__init__(jnp.shape(scores))

    def log_prob(self, value: Any) -> Array:  # type: ignore[override]
        return log_hinge(self.scores, value, self.C)


def _smoothed_prior(
    theta_prior: dist.Distribution, b_prior: dist.Normal, b_slope: Array, M: Any, beta: float
) -> tuple[Any, Any]:
    theta: Any = numpyro.sample("theta", theta_prior)
    b_given_theta = dist.Normal(b_prior.loc + theta @ b_slope, b_prior.scale)
    b = numpyro.sample("b", b_given_theta.to_event())
    factor("smoothness", 0.0 if M is None else -beta * jnp.sum(theta * (theta @ M)))
    return theta, b


def _observe(likelihood: dist.Distribution, y: Array, weights: Any, **settings: Any) -> None:
    check_shapes(likelihood.batch_shape, y=y, weights=weights)
    if len(y):
        with numpyro.plate("labelled", len(y)), handlers.scale(scale=weights):
            numpyro.sample("y", likelihood, obs=y, **settings)


def _tilt(scores: Array, tilt: Array | None) -> None:
    if tilt is not None:
        check_shapes(scores.shape, tilt=tilt)
        factor("tilt", jnp.sum(tilt * scores))
