"""A supervised model times a Parzen factor on the scores of unlabelled rows."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid
from scipy.special import ndtri

from medppl.models.factors import factor
from medppl.models.parzen import parzen_distance, parzen_factor

# Margins are in units of a typical column's spread, so one heap of rows is about N(0, 1).
HEAP = ndtri((np.arange(32) + 0.5) / 32)
CENTRE, SPREAD, BANDWIDTH = 1.3, 0.6, 0.3  # of two clusters with a clear gap between them
CLUSTERS = np.concatenate([SPREAD * HEAP - CENTRE, SPREAD * HEAP + CENTRE])
SLOPE = 3.5  # of a cluster's log odds in the margin
LABEL_LOSS = 0.3  # the log loss up to which labels speak for the clusters
WEIGHT = 20.0  # more would part the two readings by a barrier that NUTS seldom crosses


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

    Given `reference` scores, the factor is `parzen_factor`'s exp(−wJ). Otherwise it is a sum of two
    readings, 1 + exp(w · fit). In the first the rows say nothing about θ. In the second the classes
    are two clusters, and the fit is the sum of how much nearer to them the rows' margins f/|θ| are
    than one heap would be, by J, and of how well the labels agree with them. `spread` is the
    typical sd of a column of `X_new`.
    """
    theta, b = supervised(**arguments)
    if reference is not None:
        parzen_factor("match", X_new @ theta + b, reference, bandwidth, weight)
        return theta, b
    unit = spread * jnp.linalg.norm(theta)
    h = BANDWIDTH if bandwidth is None else bandwidth
    rows, heap = (parzen_distance(each, CLUSTERS, h) for each in ((X_new @ theta + b) / unit, HEAP))
    own = jnp.exp(-((CLUSTERS[:, None] - CLUSTERS) ** 2) / (4 * h**2)).mean()
    nearness = (heap - rows) * np.sqrt(4 * np.pi) * h / own  # relative to J's first term
    margins = jnp.where(arguments["y"] > 0, 1, -1) * (arguments["X"] @ theta + b) / unit
    agreement = jnp.sum(LABEL_LOSS + log_sigmoid(SLOPE * margins)) / max(len(margins), 1)
    factor(
        "match", jnp.logaddexp(0, (WEIGHT if weight is None else weight) * (nearness + agreement))
    )
    return theta, b
