"""One mode of `drift_model`'s posterior: Laplace's approximation, and importance weights for it.

A point x holds the offsets, the log gain, and a v with π = v² / |v|². Jeffreys' prior is flat in
v's direction, so a mode is nearly Gaussian there, even at a share of 0.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import log_density
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax
from scipy.stats import multivariate_t

from medppl import progress
from medppl.models.drift import ScoreDensity, Target, drift_model

BATCH = 128  # points scored at once
SHELL = 4  # |v|² ~ Gamma(SHELL · K): neither a thin curved shell nor a cone


class Arguments(NamedTuple):
    """Those of `drift_model`."""

    offset_prior: dist.Normal
    gain_prior: dist.LogNormal
    balance_prior: dist.Dirichlet
    reference: ScoreDensity
    target: Target


@dataclass(frozen=True, eq=False)
class Approximation:
    """A peak, its rough log evidence, and the root of a covariance. JAX must be in float64."""

    arguments: Arguments
    peak: np.ndarray
    log_evidence: float
    root: np.ndarray

    @classmethod
    def nearest(cls, arguments: Arguments, balance: np.ndarray) -> Approximation:
        """The mode that is uphill from this balance, with a rough diagonal covariance."""
        progress.tick("modes")
        n_classes = len(balance)
        n_rows = arguments.target.counts.sum()
        drift_sds = (_prior_sds(arguments)[:-n_classes] ** -2 + n_rows) ** -0.5
        concentration = arguments.balance_prior.concentration.sum() + n_rows
        sds = np.append(drift_sds, [np.sqrt(SHELL * n_classes / concentration) / 2] * n_classes)
        on_device = _placed(arguments)

        def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = _value_and_gradient(sds * z, *on_device)
            return -float(value), -sds * np.asarray(gradient)

        start = np.append(np.zeros_like(drift_sds), np.sqrt((SHELL - 0.5) * n_classes * balance))
        options = {"maxiter": 100, "gtol": 0.02, "ftol": 1e-8}
        found = minimize(objective, start / sds, jac=True, method="L-BFGS-B", options=options)
        peak = sds * np.append(found.x[:-n_classes], np.abs(found.x[-n_classes:]))
        return cls(arguments, peak, np.log(sds).sum() - found.fun, np.diag(sds))

    def sites(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """The offset, gain and balance at each point."""
        return _sites(x, self.arguments, np)

    def with_curvature(self) -> Approximation:
        """With Laplace's covariance, by differences of the gradient, no wider than the prior."""
        on_device = _placed(self.arguments)
        steps = 1e-3 * self.root.diagonal()
        sds = _prior_sds(self.arguments)
        points = self.peak + np.vstack([np.zeros_like(steps), np.diag(steps)])
        gradients = np.array([_value_and_gradient(x, *on_device)[1] for x in points])
        hessian = (gradients[0] - gradients[1:]) / steps[:, None] * np.outer(sds, sds)
        values, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        return replace(self, root=sds[:, None] * axes / np.sqrt(np.maximum(np.abs(values), 1)))

    def holds(self, other: Approximation) -> bool:
        """Whether the other peak is within two sds of this one."""
        return bool(np.linalg.norm(np.linalg.solve(self.root, other.peak - self.peak)) < 2)

    def proposals(
        self, count: int, others: list[Approximation], rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Points and their log importance weights, whose mean is the mode's marginal likelihood.

        The `others`, which are modes of the same density, share its mass where they overlap.
        """
        progress.tick("draws")
        n_batches = -(-count // BATCH)
        x = self.peak + self._standard_t.rvs(n_batches * BATCH, rng) @ self.root.T
        on_device = _placed(self.arguments)
        log_densities = np.concatenate([_values(b, *on_device) for b in np.split(x, n_batches)])
        log_weights = log_densities - self._log_proposal(x)
        # ±v give the same π. These weights sum to 1 over the signs, and favour the peak's own.
        is_share = np.arange(len(self.peak)) > len(self.arguments.target.centre)
        sides = log_expit(2 * x * self.peak / np.sum(self.root**2, axis=1))
        log_weights += np.sum(sides, axis=1, where=is_share)
        folded = np.where(is_share, np.abs(x), x)
        log_weights += log_softmax([each._log_proposal(folded) for each in (self, *others)], 0)[0]
        return x[:count], np.where(np.isnan(log_weights), -np.inf, log_weights)[:count]

    @property
    def _standard_t(self) -> Any:
        """Heavy tails cover a mode's skew. In many dimensions they would only waste draws."""
        return multivariate_t(np.zeros(len(self.peak)), df=len(self.peak))

    def _log_proposal(self, x: np.ndarray) -> np.ndarray:
        z = np.linalg.solve(self.root, (x - self.peak).T).T
        return self._standard_t.logpdf(z) - np.linalg.slogdet(self.root).logabsdet


def _prior_sds(arguments: Arguments) -> np.ndarray:
    shares = np.full(arguments.balance_prior.event_shape, np.sqrt(SHELL / 2))
    return np.concatenate([arguments.offset_prior.scale, [arguments.gain_prior.scale], shares])


def _sites(x: Any, arguments: Arguments, xp: Any) -> dict[str, Any]:
    """The drift is measured from the curved ridge along which it trades off against π.

    On that ridge the corrected scores have the mean and variance of the reference at π, as far as
    the drift's prior lets the rows say so.
    """
    density = arguments.reference
    target = arguments.target
    d = len(target.centre)
    squares = x[..., d + 1 :] ** 2 + 1e-12
    balance = squares / squares.sum(axis=-1, keepdims=True)
    masses = density.masses * xp.repeat(balance, len(density.masses) // balance.shape[-1], -1)
    mean = masses @ density.centres
    variance = masses @ ((density.centres**2).sum(1) + d * density.widths**2) - (mean**2).sum(-1)
    n_rows = target.counts.sum()
    target_variance = target.counts @ (target.scores**2).sum(1).clip(max=25 * d) / n_rows + 1e-3
    offset_shrinkage = 1 / (1 + n_rows * arguments.offset_prior.scale**2)
    gain_shrinkage = 1 / (1 + n_rows * arguments.gain_prior.scale**2)
    offset = x[..., :d] + (1 - offset_shrinkage) * (mean - target.centre)
    gain = xp.exp(x[..., d] + (1 - gain_shrinkage) * xp.log(variance / target_variance) / 2)
    return {"offset": offset, "gain": gain, "balance": balance}


def _placed(arguments: Arguments) -> tuple[list[jax.Array], Any]:
    """Flattened once, since that takes longer than the density itself."""
    leaves, layout = jax.tree.flatten(arguments)
    return jax.device_put([np.asarray(leaf, dtype=float) for leaf in leaves]), layout


def _log_density(x: jax.Array, leaves: list[jax.Array], layout: Any) -> jax.Array:
    arguments = jax.tree.unflatten(layout, leaves)
    sites = _sites(x, arguments, jnp)
    n_classes = len(sites["balance"])
    length = jnp.sum(x[-n_classes:] ** 2)
    log_jacobian = jnp.log(sites["gain"]) + jnp.log(4 * sites["balance"] / length).sum() / 2
    with numpyro.validation_enabled(False):
        shell = dist.Gamma(SHELL * n_classes).log_prob(length) + jnp.log(length)
        return log_density(drift_model, arguments, {}, sites)[0] + log_jacobian + shell


_value_and_gradient = jax.jit(jax.value_and_grad(_log_density), static_argnums=2)


@partial(jax.jit, static_argnums=2)
def _values(x: jax.Array, leaves: list[jax.Array], layout: Any) -> jax.Array:
    """One point after another, which keeps each one's work in the cache."""
    return jax.lax.map(lambda point: _log_density(point, leaves, layout), x)
