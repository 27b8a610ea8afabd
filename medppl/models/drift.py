"""Drift in a classifier's scores and a new class balance: the readings of a target, as priors.

A reading pairs one of `drifts` with one of `balances`. Scores are in standard units here: the
reference's have unit variance within a class.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

TAILS = 8.0  # the windows' degrees of freedom: a stray row counts little, and a stray class much
UNSEEN = 3.0  # drift may be this many times the movement seen, as a new balance hides part of it
LEAST = 1e-3  # the sd of a correction that is all but absent
CHANGE = 0.2  # the prior probability of a new balance, and that of a drift
TINY = 1e-30  # the density of a row that nothing explains


class Movement(NamedTuple):
    """What has changed in the columns, beyond noise and beyond what any class balance explains."""

    shift: np.ndarray  # how far that would move each score
    stretch: float  # how far it would move the log of the scores' spread
    rescaling: float  # the typical change in the log of a column's spread
    coincidence: float  # the chance that a drift would leave the informative columns as they look

    @property
    def is_seen(self) -> bool:
        """Whether any of it bears on the scores."""
        return bool(self.shift.any() or self.stretch)


class Drift(NamedTuple):
    """A prior on the correction of the scores, and its prior probability.

    With `rescaling`, the columns are standardised afresh before they are scored, and their log
    spreads typically change by no more than that.
    """

    probability: float
    offset: dist.Normal
    gain: dist.LogNormal
    rescaling: float | None = None


class Balance(NamedTuple):
    """A prior on the class shares, and its prior probability."""

    probability: float
    shares: dist.Dirichlet


def drifts(moved: Movement, sd: np.ndarray) -> dict[str, Drift]:
    """The ways in which the scores may have drifted. `sd` is theirs across the classes.

    The probabilities compare drifts of one kind. Whether there is any is for the columns to say.
    """
    none = Drift(1.0, dist.Normal(0.0, np.full(len(sd), LEAST)), dist.LogNormal(0.0, LEAST))
    offset = dist.Normal(0.0, UNSEEN * moved.shift + LEAST)
    gain = dist.LogNormal(0.0, moved.stretch + LEAST)
    hidden = Drift(
        0.05 * moved.coincidence,
        dist.Normal(0.0, offset.scale + sd),
        dist.LogNormal(0.0, gain.scale + 0.25),
        rescaling=np.inf,
    )
    if not moved.is_seen:
        return {"none": none, "hidden": hidden}
    return {
        "none": none,
        "scores moved": Drift(0.5, offset, gain),
        "columns rescaled": Drift(0.5, offset, gain, rescaling=UNSEEN * moved.rescaling),
        "hidden": hidden,
    }


def balances(counts: np.ndarray, likeliest: int) -> dict[str, Balance]:
    """The class shares that the target may have, given the source's `counts`.

    A change is never so likely that it would more than double a rare class's expected share.
    """
    size = len(counts)
    change = min(CHANGE, size * counts.min() / counts.sum())
    jeffreys = np.full(size, 0.5)
    alone = 1e4 * size * np.eye(size)[likeliest]
    return {
        "same": Balance(1 - change, dist.Dirichlet(jeffreys + counts)),
        "new": Balance(0.75 * change, dist.Dirichlet(jeffreys)),
        "one class": Balance(0.25 * change / size, dist.Dirichlet(jeffreys + alone)),
    }


class ScoreDensity(NamedTuple):
    """p(u | π) ∝ g(u) Σ_k π_k p(k | u), where g and p(k | u) are those of equally common classes.

    g is a Parzen estimate with a few fitted Student t windows, and p(k | u) is the softmax of
    u · `slopes` + `biases`.
    """

    centres: np.ndarray
    widths: np.ndarray
    masses: np.ndarray
    slopes: np.ndarray
    biases: np.ndarray

    def log_prob(self, target: Target, shift: Array, gain: Array, balance: Array) -> Array:
        """The log density of each score s, where u = `shift` + `gain` · s, up to a constant.

        Products with s are kept apart from the parameters, so that a batch of draws shares them.
        """
        s = target.scores
        d = len(shift)
        widths = self.widths[:, None]
        squares = gain**2 * jnp.sum(s**2, axis=1) + 2 * gain * (s @ shift - self.centres @ s.T)
        squares += jnp.sum((self.centres - shift) ** 2, axis=1, keepdims=True)
        windows = jax.lax.rsqrt((TAILS + squares / widths**2) / (TAILS + d)) ** int(TAILS + d)
        g = jnp.sum(self.masses[:, None] / widths**d * windows, axis=0)
        logits = self.slopes.T @ s.T
        row_odds = jnp.exp(gain * (logits - logits.max(axis=0))) * target.recalibration.T
        shift_odds = jax.nn.softmax(shift @ self.slopes + self.biases) + TINY
        mixture = (balance * shift_odds) @ row_odds / (shift_odds @ row_odds)
        return jnp.log(g * mixture + TINY) + d * jnp.log(gain)


class Target(NamedTuple):
    """The new rows' `scores` about their `centre`, with the number of rows that each counts as.

    `recalibration` multiplies p(k | u) at each score.
    The rows with a label have the scores `labelled`, and a one-hot row each in `labels`. Their log
    odds among equally common classes are u · `slopes` + `biases`.
    """

    centre: np.ndarray
    scores: np.ndarray
    counts: np.ndarray
    recalibration: np.ndarray
    labelled: np.ndarray
    labels: np.ndarray
    slopes: np.ndarray
    biases: np.ndarray


def drift_model(
    offset_prior: dist.Normal,
    gain_prior: dist.LogNormal,
    balance_prior: dist.Dirichlet,
    reference: ScoreDensity,
    target: Target,
) -> None:
    """The corrected scores u come from the reference's classes mixed at π, and so do the labels."""
    offset = numpyro.sample("offset", offset_prior.to_event(1))
    gain = numpyro.sample("gain", gain_prior)
    balance = numpyro.sample("balance", balance_prior)
    shift = target.centre + offset
    numpyro.factor("match", target.counts @ reference.log_prob(target, shift, gain, balance))
    log_odds = (shift + gain * target.labelled) @ target.slopes + target.biases + jnp.log(balance)
    numpyro.factor("labels", jnp.sum(target.labels * jax.nn.log_softmax(log_odds)))
