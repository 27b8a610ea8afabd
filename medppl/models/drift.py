"""Drift in a classifier's scores and a new class balance, inferred by Parzen pdf matching."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from medppl.models.parzen import parzen_distance

SQUASH_SCALE = 1.7


def drift_model(
    target: Array,
    reference: Array,
    anchors: Array,
    offset_df: Array,
    offset_scale: Array,
    gain_sd: Array,
    concentration: Array,
    bandwidth: Array,
    weight: Array,
) -> None:
    """P ∝ P₀(offset) P₀(gain) P₀(π) exp(−Σ_k w_k J_k), with one term for each column k of scores.

    J_k compares the corrected target scores with the reference classes mixed in proportions π.

    Parameters
    ----------
    target : centred scores of the new rows, (points, columns).
    reference : held-out scores of each class, (classes, points, columns).
    anchors : where the target's centre belongs if all of it is of one class, (classes, columns).
    """
    balance = numpyro.sample("balance", dist.Dirichlet(concentration))
    with numpyro.plate("column", target.shape[1]):
        offset = numpyro.sample("offset", dist.StudentT(offset_df, 0.0, offset_scale))
        gain = numpyro.sample("gain", dist.LogNormal(0.0, gain_sd))
        corrected = gain * target + balance @ anchors + offset
        mixed = jnp.repeat(balance, reference.shape[1])

        def distance(scores: Array, reference: Array, h: Array) -> Array:
            return parzen_distance(scores, reference.ravel(), h, reference_weights=mixed)

        distances = jax.vmap(distance, (1, 2, 0))(squash(corrected), squash(reference), bandwidth)
        numpyro.factor("match", -weight * distances)


def squash(scores: Array) -> Array:
    """Scores with their tails drawn in. An L2 distance barely notices mass that is spread thin."""
    return jnp.tanh(scores / SQUASH_SCALE)
