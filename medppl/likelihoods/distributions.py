"""The one likelihood that NumPyro lacks."""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array


class HingeFactor(dist.Distribution):
    """exp(−C Σ_k max(0, 1 − y_k f_k)) as a function of the class code. It is not normalised."""

    support = dist.constraints.nonnegative_integer
    pytree_data_fields = ("scores", "C")

    def __init__(self, scores: Array, C: float) -> None:
        self.scores = scores
        self.C = C
        super().__init__(jnp.shape(scores)[:-1])

    def log_prob(self, value: Array) -> Array:  # type: ignore[override]
        n_scores = jnp.shape(self.scores)[-1]
        classes = jnp.arange(n_scores) if n_scores > 1 else 1
        y = jnp.where(jnp.expand_dims(value, -1) == classes, 1, -1)
        return -self.C * jnp.maximum(0, 1 - y * self.scores).sum(axis=-1)
