"""`BayesianSVC` as NumPyro models: MED's priors, conditioned on the margins.

Each is P₀(s) P₀(θ | s) P₀(b | θ) exp(−βθᵀMθ) Π P(y_i | f_i)^w_i, with f(x) = xᵀθ + b, and returns
θ and b. `medppl.get_model` gives the arguments for a fitted classifier. Those they share are:

M, beta : the roughness XᵀLX of the graph's rows, or None, and β.
theta_prior, b_prior : the priors of θ and b.
b_slope : if given, the prior of b is `b_prior` moved by `b_slope`ᵀθ.
weights : w, one for each row.
tilt : t, for a further exp(Σ t_i f_i). It stands for rows let go under the memory budget.
scales : if given, the scales s of pooled or smooth terms, which are then sampled too.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from medppl.likelihoods.hinge import Hinge
from medppl.likelihoods.logistic import Logistic
from medppl.likelihoods.softmax import Softmax
from medppl.models.factors import check_shapes, factor, signs


class Scales(NamedTuple):
    """A vector s ~ `prior`. Entry j of θ is a draw from `theta_prior` times s[`scale_of`_j].

    Where that is −1 it is left unscaled. The sites are "scale" and "unscaled_theta": this is the
    non-centred form, which spares NUTS a funnel (Papaspiliopoulos, Roberts and Sköld, 2007).
    """

    prior: dist.Distribution
    scale_of: Any


def logistic_model(
    X: Array,
    y: Array,
    C: float,
    M: Array | None,
    beta: float,
    theta_prior: dist.Distribution,
    b_prior: dist.Normal,
    b_slope: Array | None = None,
    weights: Any = 1.0,
    tilt: Array | None = None,
    scales: Scales | None = None,
) -> tuple[Array, Array]:
    """Logistic margins: P(y = 1 | f) = σ(Cf), for labels 0 and 1, observed at the site "y"."""
    theta = _theta(theta_prior, scales, M, beta)
    b = _intercept(b_prior, b_slope, theta)
    scores = X @ theta + b
    _observe(Logistic(C).distribution(scores[:, None]), y, weights)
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
    b_slope: Array | None = None,
    weights: Any = 1.0,
    tilt: Array | None = None,
    scales: Scales | None = None,
) -> tuple[Array, Array]:
    """Gumbel margins: P(y | f) = softmax(Cf)_y, for labels 0 to K − 1. θ has a row for each."""
    theta = _theta(theta_prior, scales, M, beta)
    b = _intercept(b_prior, b_slope, theta)
    scores = X @ theta.T + b
    _observe(Softmax(C, len(theta)).distribution(scores), y, weights)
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
    b_slope: Array | None = None,
    weights: Any = 1.0,
    tilt: Array | None = None,
    scales: Scales | None = None,
) -> tuple[Array, Array]:
    """Exponential margins: exp(−C max(0, 1 − yf)), for labels ±1, observed at the site "y".

    That is not normalised over y, so the site is marked as auxiliary, and is no likelihood.
    """
    theta = _theta(theta_prior, scales, M, beta)
    b = _intercept(b_prior, b_slope, theta)
    scores = X @ theta + b
    y = signs(y)
    sharpness: Any = C * jnp.max(jnp.abs(y), initial=1)  # NaN if a traced label was not ±1
    hinge = Hinge(sharpness).distribution(scores[:, None])
    _observe(hinge, y, weights, infer={"is_auxiliary": True})
    _tilt(scores, tilt)
    return theta, b


def _theta(prior: dist.Distribution, scales: Scales | None, M: Array | None, beta: float) -> Any:
    theta: Any
    if scales is None:
        theta = numpyro.sample("theta", prior)
    else:
        scale: Any = numpyro.sample("scale", scales.prior)
        unscaled = numpyro.sample("unscaled_theta", prior)
        theta = numpyro.deterministic("theta", jnp.append(scale, 1.0)[scales.scale_of] * unscaled)
    factor("smoothness", 0.0 if M is None else -beta * jnp.sum(theta * (theta @ M)))
    return theta


def _intercept(prior: dist.Normal, slope: Array | None, theta: Array) -> Any:
    shift = jnp.zeros(theta.shape[:-1]) if slope is None else theta @ slope
    return numpyro.sample("b", dist.Normal(prior.loc + shift, prior.scale).to_event())


def _observe(likelihood: dist.Distribution, y: Array, weights: Any, **settings: Any) -> None:
    check_shapes(likelihood.batch_shape, y=y, weights=weights)
    if len(y):
        with numpyro.plate("labelled", len(y)), handlers.scale(scale=weights):
            numpyro.sample("y", likelihood, obs=y, **settings)


def _tilt(scores: Array, tilt: Array | None) -> None:
    if tilt is not None:
        check_shapes(scores.shape, tilt=tilt)
        factor("tilt", jnp.sum(tilt * scores))
