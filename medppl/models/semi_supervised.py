"""What unlabelled rows say about a boundary: `cluster_factor`, and a supervised model times it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from medppl import checks
from medppl.models.factors import factor, signs
from medppl.models.parzen import parzen_distance, parzen_factor

# Margins are in units of a typical column's sd, so one heap of rows is about N(0, 1).
HEAP = ndtri((np.arange(32) + 0.5) / 32)
CLUSTERS = np.concatenate([0.6 * HEAP - 1.3, 0.6 * HEAP + 1.3])  # two, with a clear gap between
BANDWIDTH = 0.3
SLOPE = 3.5  # of a cluster's log odds in the margin
LABEL_LOSS = 0.3  # the log loss up to which labels speak for the clusters
WEIGHT = 20.0  # more would part the two readings by a barrier that NUTS seldom crosses


def cluster_factor(
    name: str,
    margins: Any,
    labelled_margins: Any = None,
    y: Any = None,
    *,
    weight: Any = None,
    bandwidth: Any = None,
) -> Array:
    """Multiply a NumPyro model's density by 1 + exp(w · fit), and return σ(w · fit).

    The two terms are two readings: the rows say nothing about the boundary, or the classes are two
    clusters, one on each side. So the result is the probability of clusters, given the margins.

        fit = (J(one heap, clusters) − J(margins, clusters)) / J₀ + mean(0.3 + log σ(3.5 yᵢmᵢ))

    J is `parzen_distance`, and J₀ its first term for the clusters.

    Parameters
    ----------
    margins : each unlabelled row's signed distance from the boundary, in a typical column's sds.
        On standard columns that is f(x) / |∇f(x)| to first order, or f(x) / |θ| for a linear f.
        A score will not do, since any boundary can stretch its scores to leave a gap.
    labelled_margins, y : m, the same for the labelled rows, and their labels of ±1. They keep the
        boundary out of a gap between clusters that are not the classes.
    weight : w, 20 by default. At 0 the factor is a constant.
    bandwidth : J's, 0.3 by default.
    """
    weight = WEIGHT if weight is None else weight
    h = BANDWIDTH if bandwidth is None else bandwidth
    if not isinstance(weight, jax.core.Tracer):
        checks.number("weight", float(weight), least=0)
    if np.ndim(margins) != 1:
        raise ValueError(f"margins must have shape (n,); got {np.shape(margins)}.")
    if np.shape(labelled_margins) != np.shape(y) or (y is None) != (labelled_margins is None):
        raise ValueError("Pass labelled_margins and y together, with one margin for each label.")
    nearer = parzen_distance(HEAP, CLUSTERS, h) - parzen_distance(margins, CLUSTERS, h)
    first_term = jax.scipy.stats.norm.pdf(CLUSTERS[:, None], CLUSTERS, np.sqrt(2) * h).mean()
    fit = nearer / first_term
    if y is not None and np.size(y):
        fit += LABEL_LOSS + jax.nn.log_sigmoid(SLOPE * signs(y) * labelled_margins).mean()
    factor(name, jnp.logaddexp(0, weight * fit))
    return jax.nn.sigmoid(weight * fit)


def semi_supervised_model(
    supervised: Callable[..., tuple[Array, Array]],
    X_new: Array,
    reference: Array | None = None,
    weight: float | None = None,
    bandwidth: float | None = None,
    spread: float = 1.0,
    **arguments: Any,
) -> tuple[Array, Array]:
    """`supervised(**arguments)`, a model of two classes, times a factor for the rows `X_new`.

    That is `cluster_factor`, where `spread` is the typical sd of a column of `X_new`. Given
    `reference` scores, it is `parzen_factor` instead.
    """
    theta, b = supervised(**arguments)
    if reference is not None:
        parzen_factor("match", X_new @ theta + b, reference, bandwidth, weight)
        return theta, b
    unit = spread * jnp.linalg.norm(theta)
    margins = (X_new @ theta + b) / unit
    labelled_margins = (arguments["X"] @ theta + b) / unit
    y = jnp.where(arguments["y"] > 0, 1, -1)
    cluster_factor("match", margins, labelled_margins, y, weight=weight, bandwidth=bandwidth)
    return theta, b
