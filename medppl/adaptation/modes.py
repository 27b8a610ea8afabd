"""One mode of `drift_model`'s posterior: its peak, its evidence, and draws from it.

A point x holds the offsets, the log gain, and a v with π = v² / |v|². Jeffreys' prior is flat in
v's direction, so a mode is nearly Gaussian there, even at a share of 0. Then one fitted proposal
serves for importance sampling and for Metropolis chains, and its draws are scored in batches.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import log_density
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax, softmax
from scipy.stats import multivariate_t

from medppl import progress
from medppl.inference.nuts import Run
from medppl.models.drift import ScoreDensity, Target, drift_model

BATCH = 128  # points scored at once
ROUNDS = 5  # of fitting a proposal, at most
BURN_IN, MOST_STEPS = 24, 8  # draws dropped from a chain's start, and steps between its draws
SHELL = 4  # |v|² ~ Gamma(SHELL · K): neither a thin curved shell nor a cone


class Arguments(NamedTuple):
    """Those of `drift_model`."""

    offset_prior: dist.Normal
    gain_prior: dist.LogNormal
    balance_prior: dist.Dirichlet
    reference: ScoreDensity
    target: Target


@dataclass(frozen=True, eq=False)
class Mode:
    """A peak, and the root of a proposal's covariance about it. JAX must be in double precision."""

    arguments: Arguments
    centre: np.ndarray
    height: float
    root: np.ndarray

    @classmethod
    def climbed(cls, arguments: Arguments, balance: np.ndarray) -> Mode:
        """The peak nearest to this balance, with a rough diagonal root."""
        progress.tick("modes")
        size, rows = len(balance), arguments.target.counts.sum()
        share_sd = np.sqrt(SHELL * size / (arguments.balance_prior.concentration.sum() + rows)) / 2
        unit = np.append((_prior_sds(arguments)[:-size] ** -2 + rows) ** -0.5, [share_sd] * size)
        on_device = _placed(arguments)

        def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = _value_and_gradient(unit * z, *on_device)
            return -float(value), -unit * np.asarray(gradient)

        start = np.append(0 * unit[:-size], np.sqrt((SHELL - 0.5) * size * balance)) / unit
        options = {"maxiter": 100, "gtol": 0.02, "ftol": 1e-8}
        found = minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
        peak = np.append(found.x[:-size], np.abs(found.x[-size:]))
        return cls(arguments, unit * peak, np.log(unit).sum() - found.fun, np.diag(unit))

    def sites(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """The offset, gain and balance at each point."""
        return _sites(x, self.arguments, np)

    def curved(self) -> Mode:
        """With Laplace's covariance, from differences of the gradient; no wider than the prior."""
        steps, sds = 1e-3 * self.root.diagonal(), _prior_sds(self.arguments)
        on_device = _placed(self.arguments)
        points = self.centre + np.vstack([0 * steps, np.diag(steps)])
        slopes = np.array([_value_and_gradient(x, *on_device)[1] for x in points])
        hessian = (slopes[0] - slopes[1:]) / steps[:, None] * np.outer(sds, sds)
        values, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        return replace(self, root=sds[:, None] * axes / np.sqrt(np.maximum(np.abs(values), 1)))

    def holds(self, other: Mode) -> bool:
        """Whether the other peak is within two sds of this one."""
        return bool(np.linalg.norm(np.linalg.solve(self.root, other.centre - self.centre)) < 2)

    def refined(self, count: int, others: list[Mode], rng: np.random.Generator) -> Mode:
        """With the proposal moved towards the moments of weighted draws, until those are even."""
        mode = self
        for _ in range(ROUNDS):
            x, log_weights = mode.proposals(count, others, rng)
            for power in 0.7 ** np.arange(20):  # tempered, where a few draws hold all the weight
                weights = softmax(power * log_weights)
                if (effective := 1 / (weights @ weights)) > count / 4:
                    break
            mean = weights @ x
            trust = effective / (effective + len(mean) ** 2 / 2)  # against the numbers to learn
            found = np.cov(x.T, aweights=weights, ddof=0)
            root = np.linalg.cholesky(trust * found + (1 - trust) * mode.root @ mode.root.T)
            centre = mode.centre + trust * (mean - mode.centre)
            signs = np.where(self._is_share & (centre < 0), -1, 1)
            mode = replace(mode, centre=signs * centre, root=signs[:, None] * root)
            if power == 1 or trust < 0.1:
                break
        return mode

    def proposals(
        self, count: int, others: list[Mode], rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Points and their log importance weights. `others` share the mass where they overlap."""
        progress.tick("draws")
        z = _standard_t(len(self.centre)).rvs(-(-count // BATCH) * BATCH, rng)
        x = self.centre + z @ self.root.T
        found = _log_densities(x, self.arguments)
        # ±v give the same π. These weights sum to 1 over the signs, and favour the proposal's own.
        sides = log_expit(2 * x * self.centre / np.sum(self.root**2, axis=1))
        found += np.sum(sides, axis=1, where=self._is_share) - self._log_proposal(x)
        if others:
            folded = np.where(self._is_share, np.abs(x), x)
            found += log_softmax([each._log_proposal(folded) for each in (self, *others)], 0)[0]
        return x[:count], np.where(np.isnan(found), -np.inf, found)[:count]

    def chains(self, run: Run, others: list[Mode], rng: np.random.Generator) -> np.ndarray:
        """Independence Metropolis, with axes (chain, draw, x); thinned if proposals are poor."""
        count = run.chains * (run.draws + BURN_IN)
        parts = [self.proposals(count, others, rng)]
        efficiency = 1 / (count * np.sum(softmax(parts[0][1]) ** 2))
        steps = int(np.clip(0.8 / efficiency, 1, MOST_STEPS))
        parts += [self.proposals(count, others, rng) for _ in range(steps - 1)]
        x, log_weights = (np.concatenate(each) for each in zip(*parts, strict=True))
        bars = log_weights + rng.exponential(size=len(x))
        visited = np.arange(len(x)).reshape(-1, run.chains)
        for now, then in zip(visited[1:], visited[:-1], strict=True):
            np.copyto(now, then, where=bars[now] < log_weights[then])
        return x[visited[::steps][BURN_IN:].T]

    @property
    def _is_share(self) -> np.ndarray:
        return np.arange(len(self.centre)) > len(self.arguments.target.centre)

    def _log_proposal(self, x: np.ndarray) -> np.ndarray:
        z = np.linalg.solve(self.root, (x - self.centre).T).T
        return _standard_t(len(self.centre)).logpdf(z) - np.linalg.slogdet(self.root).logabsdet


@cache
def _standard_t(size: int) -> Any:
    """Heavy tails cover a mode's skew. In many dimensions they would only waste draws."""
    return multivariate_t(np.zeros(size), df=size)


def _prior_sds(arguments: Arguments) -> np.ndarray:
    shares = np.full(arguments.balance_prior.event_shape, np.sqrt(SHELL / 2))
    return np.concatenate([arguments.offset_prior.scale, [arguments.gain_prior.scale], shares])


def _sites(x: Any, arguments: Arguments, xp: Any) -> dict[str, Any]:
    d = len(arguments.target.centre)
    squares = x[..., d + 1 :] ** 2 + 1e-12
    balance = squares / squares.sum(axis=-1, keepdims=True)
    # The drift is measured from the ridge along which it trades off against π, which is curved.
    density, target = arguments.reference, arguments.target
    masses = density.masses * xp.repeat(balance, len(density.masses) // balance.shape[-1], -1)
    mean = masses @ density.centres
    variance = masses @ ((density.centres**2).sum(1) + d * density.widths**2) - (mean**2).sum(-1)
    rows = target.counts.sum()
    own = target.counts @ (target.scores**2).sum(1).clip(max=25 * d) / rows + 1e-3
    freedom = [1 - 1 / (1 + rows * each.scale**2) for each in arguments[:2]]
    offset = x[..., :d] + freedom[0] * (mean - target.centre)
    gain = xp.exp(x[..., d] + freedom[1] * xp.log(variance / own) / 2)
    return {"offset": offset, "gain": gain, "balance": balance}


def _placed(arguments: Arguments) -> tuple[list[jax.Array], Any]:
    """Flattened once, since that takes longer than the density itself."""
    leaves, layout = jax.tree.flatten(arguments)
    return jax.device_put([np.asarray(leaf, dtype=float) for leaf in leaves]), layout


def _log_densities(x: np.ndarray, arguments: Arguments) -> np.ndarray:
    """At each point, in batches on every core."""
    on_device, (first, *rest) = _placed(arguments), np.split(x, len(x) // BATCH)

    def values(batch: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True):
            return np.asarray(_values(batch, *on_device))

    found = values(first)  # compiles here, since tracing in threads would fail
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return np.concatenate([found, *pool.map(values, rest)])


def _log_density(x: jax.Array, leaves: list[jax.Array], layout: Any) -> jax.Array:
    arguments = jax.tree.unflatten(layout, leaves)
    sites = _sites(x, arguments, jnp)
    size = len(sites["balance"])
    length = jnp.sum(x[-size:] ** 2)
    log_jacobian = jnp.log(sites["gain"]) + jnp.log(4 * sites["balance"] / length).sum() / 2
    with numpyro.validation_enabled(False):
        shell = dist.Gamma(SHELL * size).log_prob(length) + jnp.log(length)
        return log_density(drift_model, arguments, {}, sites)[0] + log_jacobian + shell


_value_and_gradient = jax.jit(jax.value_and_grad(_log_density), static_argnums=2)


@partial(jax.jit, static_argnums=2)
def _values(x: jax.Array, leaves: list[jax.Array], layout: Any) -> jax.Array:
    """One point after another, which keeps each one's work in the cache."""
    return jax.lax.map(lambda point: _log_density(point, leaves, layout), x)
