"""The scores that a target is matched to."""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from medppl.estimators.state import State
from medppl.models import parzen_distance


@dataclass(frozen=True, eq=False)
class Reference:
    """The reservoir's held-out scores under the current model, and the training class balance."""

    scores: np.ndarray
    codes: np.ndarray
    balance: np.ndarray

    @classmethod
    def of(cls, state: State) -> "Reference":
        if state.class_counts.min() < 2:
            raise ValueError(
                "Adapting needs at least two labelled training rows of each class, and "
                f"{state.classes.tolist()[state.class_counts.argmin()]!r} has fewer."
            )
        kept = state.reservoir
        scores = state.scaled_scores(kept.rows) - kept.optimism
        if not np.ptp(scores, axis=0).all():
            raise ValueError("The classifier gives every row one score, so it cannot be adapted.")
        return cls(scores, kept.codes, state.class_counts / state.class_counts.sum())

    def weights(self, balance: np.ndarray) -> np.ndarray:
        """Row weights that mix the classes in these proportions."""
        return (balance / np.bincount(self.codes))[self.codes]

    @cached_property
    def size(self) -> float:
        """N, the effective number of rows at the training balance."""
        return float(1 / np.sum(self.weights(self.balance) ** 2))

    @cached_property
    def bandwidth(self) -> np.ndarray:
        """Silverman's rule for each column."""
        weights = self.weights(self.balance)
        sd = np.sqrt(weights @ (self.scores - weights @ self.scores) ** 2)
        return 1.06 * sd * self.size**-0.2

    def distance(self, scores: np.ndarray, balance: np.ndarray) -> tuple[float, np.ndarray]:
        """J summed over the columns, and its gradient in `scores`."""
        target = _in_bucket(scores, np.ones(len(scores)))
        with jax.enable_x64(True):
            value, gradient = _distance_and_gradient(
                *target, *_in_bucket(self.scores, self.weights(balance)), self.bandwidth
            )
            return float(value), np.asarray(gradient)[: len(scores)]


def _in_bucket(scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weightless rows added up to a power of two, so that few sizes are ever compiled."""
    extra = max(2048, 2 ** (len(scores) - 1).bit_length()) - len(scores)
    return np.pad(scores, ((0, extra), (0, 0)), mode="edge"), np.pad(weights, (0, extra))


@jax.jit
@jax.value_and_grad
def _distance_and_gradient(
    s: jax.Array, s_weights: jax.Array, r: jax.Array, r_weights: jax.Array, h: jax.Array
) -> jax.Array:
    def one(s: jax.Array, r: jax.Array, h: jax.Array) -> jax.Array:
        return parzen_distance(s, r, h, weights=s_weights, reference_weights=r_weights)

    return jax.vmap(one, (1, 1, 0))(s, r, h).sum()
