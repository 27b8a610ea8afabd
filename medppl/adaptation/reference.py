"""The labelled training rows that a target is matched to."""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from medppl.features.kernels import Rows
from medppl.likelihoods.base import ScoreMoments
from medppl.models import parzen_distance
from medppl.stream.state import State
from medppl.tables.labels import as_list

ROWS = 4_000  # shared among the classes; more would sharpen nothing that a target can show


@dataclass(frozen=True, eq=False)
class Reference:
    """Encoded `columns`, their held-out log odds, and the class `balance` that those assume.

    `members` has a row of weights for each class, which sum to 1.
    """

    state: State
    columns: Rows
    scores: np.ndarray
    codes: np.ndarray
    members: np.ndarray
    balance: np.ndarray

    @classmethod
    def of(cls, state: State) -> Reference:
        rows, codes, weights, scores, balance = state.reference()
        counts = np.bincount(codes, minlength=len(balance)) * (balance > 0)
        if counts.min() < 2:
            raise ValueError(
                "Adapting needs at least two labelled training rows of each class, and "
                f"{as_list(state.classes)[counts.argmin()]!r} has fewer."
            )
        if not np.ptp(state.mean_scores(rows[:ROWS]), axis=0).any():
            raise ValueError("The classifier gives every row one score, so it cannot be adapted.")
        order, each = np.random.default_rng(0).permutation(len(codes)), max(ROWS // len(counts), 50)
        taken = np.concatenate([order[codes[order] == k][:each] for k in range(len(counts))])
        members = (codes[taken] == np.arange(len(counts))[:, None]) * weights[taken]
        members /= members.sum(axis=1, keepdims=True)
        columns = state.features.terms(rows[taken])
        return cls(state, columns, scores[taken], codes[taken], members, balance)

    def size(self, balance: np.ndarray) -> float:
        """The effective number of rows, with the classes mixed in these proportions."""
        return float(1 / np.sum((balance @ self.members) ** 2))

    @cached_property
    def weights(self) -> np.ndarray:
        """The mean W for which φ(x) Wᵀ is the log odds."""
        scores = np.vstack([self.state.posterior.mean.T, np.zeros(self.scores.shape[1])])
        *weights, at_zero = self.state.log_odds(ScoreMoments(scores, 0 * scores)).mean
        moved = np.array(weights) - at_zero
        moved[-1] += at_zero
        return moved.T

    def log_odds(self, columns: Rows) -> np.ndarray:
        """The mean log odds of rows that have been encoded already."""
        features = self.state.features
        return features.encoded_times((columns[b] for b in features.blocks(columns)), self.weights)

    @cached_property
    def bandwidth(self) -> np.ndarray:
        """Silverman's rule for each score."""
        weights = self.balance @ self.members
        sd = np.sqrt(weights @ (self.scores - weights @ self.scores) ** 2)
        return 1.06 * sd * self.size(self.balance) ** -0.2

    def distance(self, scores: np.ndarray, balance: np.ndarray) -> tuple[float, np.ndarray]:
        """J summed over the scores, and its gradient in `scores`."""
        target = _in_bucket(scores, np.ones(len(scores)))
        with jax.enable_x64(True):
            value, gradient = _distance_and_gradient(
                *target, *_in_bucket(self.scores, balance @ self.members), self.bandwidth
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
