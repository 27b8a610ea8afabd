"""The labelled training rows that a target is matched to."""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np
from scipy import sparse

from medppl.adaptation.source import Source
from medppl.features.kernels import Rows
from medppl.models import parzen_distance
from medppl.tables.labels import as_list

ROWS = 4_000  # shared among the classes; more would sharpen nothing that a target can show


@dataclass(frozen=True, eq=False)
class ReferenceSample:
    """Raw `rows`, their held-out `log_odds`, and the class `balance` that those assume.

    `members` has a row of weights for each class, which sum to 1.
    """

    source: Source
    rows: Rows
    log_odds: np.ndarray
    codes: np.ndarray
    members: np.ndarray
    balance: np.ndarray

    @classmethod
    def of(cls, source: Source) -> ReferenceSample:
        rows, codes, weights, log_odds, balance = source.held_out_rows()
        classes = np.arange(len(balance))
        counts = np.bincount(codes, minlength=len(balance)) * (balance > 0)
        if counts.min() < 2:
            raise ValueError(
                "Adapting needs at least two labelled training rows of each class, and "
                f"{as_list(source.state.classes)[counts.argmin()]!r} has fewer."
            )
        order = np.random.default_rng(0).permutation(len(codes))
        per_class = max(ROWS // len(classes), 50)
        taken = np.concatenate([order[codes[order] == k][:per_class] for k in classes])
        if not np.ptp(source.mean_log_odds(rows[taken]), axis=0).any():
            raise ValueError("The classifier gives every row one score, so it cannot be adapted.")
        members = (codes[taken] == classes[:, None]) * weights[taken]
        members /= members.sum(axis=1, keepdims=True)
        return cls(source, rows[taken], log_odds[taken], codes[taken], members, balance)

    def size(self, balance: np.ndarray) -> float:
        """The effective number of rows, with the classes mixed in these proportions."""
        return effective_size(balance @ self.members)

    def reweighted(self, factors: np.ndarray) -> ReferenceSample:
        """The sample of a population that takes each row with a chance in these proportions."""
        members = self.members * factors
        totals = members.sum(axis=1)
        balance = self.balance * totals / (self.balance @ totals)
        return replace(self, members=members / totals[:, None], balance=balance)

    def blanked_like(self, target: Rows, rng: np.random.Generator) -> ReferenceSample:
        """With the target's share of new levels, and of gaps in columns that had none.

        Such a cell has no learned effect. So the two samples' scores compare only if both lack it.
        """
        if sparse.issparse(target):
            return self
        categories = self.source.categories
        gaps = np.isnan(target).mean(axis=0) * ~np.isnan(self.rows).any(axis=0)
        new_levels = np.zeros(target.shape[1])
        new_levels[categories] = np.mean(target[:, categories] < 0, axis=0)
        if not gaps.any() and not new_levels.any():
            return self
        uniforms = rng.random(self.rows.shape)
        rows = np.select([uniforms < gaps, uniforms < gaps + new_levels], [np.nan, -1], self.rows)
        change = self.source.mean_log_odds(rows) - self.source.mean_log_odds(self.rows)
        return replace(self, rows=rows, log_odds=self.log_odds + change)

    @cached_property
    def bandwidth(self) -> np.ndarray:
        """Silverman's rule for each score."""
        weights = self.balance @ self.members
        sd = np.sqrt(weights @ (self.log_odds - weights @ self.log_odds) ** 2)
        return 1.06 * sd * self.size(self.balance) ** -0.2

    def distance(self, log_odds: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """J summed over the scores, with these weights on the reference, and its gradient."""
        target = _padded(log_odds, np.ones(len(log_odds)))
        reference = _padded(self.log_odds, weights)
        with jax.enable_x64(True):
            value, gradient = _distance_and_gradient(*target, *reference, self.bandwidth)
            return float(value), np.asarray(gradient)[: len(log_odds)]


def effective_size(weights: np.ndarray) -> float:
    """Kish's (Σw)² / Σw²."""
    return float(weights.sum() ** 2 / (weights @ weights))


def _padded(scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weightless rows added up to a power of two, so that few sizes are ever compiled."""
    extra = max(2048, 2 ** (len(scores) - 1).bit_length()) - len(scores)
    return np.pad(scores, ((0, extra), (0, 0)), mode="edge"), np.pad(weights, (0, extra))


@jax.jit
@jax.value_and_grad
def _distance_and_gradient(
    s: jax.Array, s_weights: jax.Array, r: jax.Array, r_weights: jax.Array, h: jax.Array
) -> jax.Array:
    def one_score(s: jax.Array, r: jax.Array, h: jax.Array) -> jax.Array:
        return parzen_distance(s, r, h, weights=s_weights, reference_weights=r_weights)

    return jax.vmap(one_score, (1, 1, 0))(s, r, h).sum()
