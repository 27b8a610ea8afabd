"""The squared L2 distance between two Parzen density estimates, and its NumPyro factor."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from medppl import checks
from medppl.models.factors import factor
from medppl.models.gauss_sums import grid_energy, pairwise_energy

PAIRWISE_POINTS = 128


def parzen_distance(
    scores: Any,
    reference: Any,
    bandwidth: Any = None,
    *,
    weights: Any = None,
    reference_weights: Any = None,
) -> Array:
    """J = mean κ(r_i − r_j) − 2 mean κ(r_i − s_j) + mean κ(s_i − s_j), κ the N(0, 2h²) density.

    It is differentiable in every argument. One-dimensional scores cost O(N + M), plus as much
    again for each far-off group of them. Several dimensions take pairwise sums in blocks.

    Parameters
    ----------
    scores : s, of shape (M,) or (M, d).
    reference : r, of shape (N,) or (N, d).
    bandwidth : h, a number or one per dimension. By default Silverman's rule on the reference.
    weights, reference_weights : the samples' weights in the means; equal by default.
    """
    s, s_weights = _sample("scores", scores, weights)
    r, r_weights = _sample("reference", reference, reference_weights)
    if s.shape[1] != r.shape[1]:
        raise ValueError(f"scores have {s.shape[1]} dimensions but reference has {r.shape[1]}.")
    return _distance(s, s_weights, r, r_weights, _bandwidth(bandwidth, r, r_weights))


def parzen_factor(
    name: str,
    scores: Any,
    reference: Any,
    bandwidth: Any = None,
    weight: Any = None,
    *,
    weights: Any = None,
    reference_weights: Any = None,
) -> Array:
    """Multiply a NumPyro model's density by exp(−wJ), and return J.

    By default w = `weight` is NM / (2(N + M) J₀), with J₀ the first term of J and N and M the
    effective sample sizes. That is free of units, and acts like a χ² log likelihood. J is bounded,
    so every parameter that moves the scores needs a proper prior. The other arguments are
    `parzen_distance`'s.
    """
    r, r_weights = _sample("reference", reference, reference_weights)
    h = _bandwidth(bandwidth, r, r_weights)
    distance = parzen_distance(scores, r, h, weights=weights, reference_weights=r_weights)
    if weight is None:
        s_weights = _sample("scores", scores, weights)[1]
        weight = 1 / (
            2 * (r_weights @ r_weights + s_weights @ s_weights) * _energy(r, r_weights, h)
        )
    elif not isinstance(weight, jax.core.Tracer):
        checks.number("weight", float(weight), least=0)
    factor(name, -weight * distance)
    return distance


@jax.jit
def _distance(s: Array, s_weights: Array, r: Array, r_weights: Array, h: Array) -> Array:
    return _energy(jnp.concatenate([r, s]), jnp.concatenate([r_weights, -s_weights]), h)


@jax.jit
def _energy(points: Array, weights: Array, h: Array) -> Array:
    """Σ c_i c_j κ(x_i − x_j)."""
    n, d = points.shape
    weights = weights.astype(points.dtype)
    h = jnp.broadcast_to(h, d).astype(points.dtype)
    if d == 1 and n > PAIRWISE_POINTS:
        total = grid_energy(points[:, 0], weights, h[0])
    else:
        total = pairwise_energy(points, weights, h)
    return total / jnp.prod(math.sqrt(4 * math.pi) * h)


def _sample(name: str, values: Any, weights: Any) -> tuple[Array, Array]:
    """The values as a float matrix with a row each, and weights that sum to 1."""
    values = _numbers(name, values)
    if values.ndim not in (1, 2) or values.size == 0:
        raise ValueError(f"{name} must have shape (n,) or (n, d), with n > 0; got {values.shape}.")
    n = len(values)
    if weights is None:
        return values.reshape(n, -1), jnp.full(n, 1 / n)
    weights = _numbers(f"The weights of {name}", weights)
    if weights.shape != (n,):
        raise ValueError(f"The weights of {name} must have shape ({n},); got {weights.shape}.")
    if not isinstance(weights, jax.core.Tracer) and (np.min(weights) < 0 or not np.any(weights)):
        raise ValueError(f"The weights of {name} must be at least 0, and not all 0.")
    return values.reshape(n, -1), weights / weights.sum()


def _bandwidth(bandwidth: Any, r: Array, weights: Array) -> Array:
    n_effective = 1 / (weights @ weights)
    d = r.shape[1]
    if bandwidth is None:
        sd = jnp.sqrt(weights @ (r - weights @ r) ** 2)
        bandwidth = sd * (n_effective * (d + 2) / 4) ** (-1 / (d + 4))
    h = _numbers("bandwidth", bandwidth)
    if h.shape not in ((), (d,)) or (not isinstance(h, jax.core.Tracer) and np.min(h) <= 0):
        raise ValueError(
            "bandwidth must be positive, one number or one per dimension. The default needs "
            "reference scores that vary."
        )
    return h


def _numbers(name: str, values: Any) -> Any:
    """A float array. Values that JAX is tracing cannot be checked, and pass NaN on."""
    if isinstance(values, jax.core.Tracer):
        return values * 1.0  # type: ignore[operator]
    numbers = checks.floats(name, values)
    checks.finite(name, np.atleast_1d(numbers))
    return numbers
