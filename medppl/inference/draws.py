"""Draws from one posterior: exact ones from the closed form, or NUTS on its NumPyro model."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import log_density
from scipy.special import ndtr

from medppl.ep.hinge import EPPosterior
from medppl.inference.density import Density, density_of, lower_root, sampled_intercept_sd
from medppl.inference.nuts import Run, Sampler, padded, padded_size
from medppl.med.posterior import MEDPosterior
from medppl.models import med_model, svm_model

FEW_MARGINS, MOST_MARGINS = 96, 512


@dataclass(frozen=True)
class Draws:
    """Each site's draws, with axes (chain, draw, ...).

    "gamma" covers the labelled rows at `margin_rows`. `coordinates` are those that NUTS moved in.
    """

    sites: dict[str, np.ndarray]
    margin_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=int))
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    coordinates: np.ndarray = field(default_factory=lambda: np.zeros(0))


def exact_draws(posterior: MEDPosterior | EPPosterior, run: Run, rng: np.random.Generator) -> Draws:
    """Independent draws of θ, b and λ from the closed form."""
    shape, gaussian = (run.chains, run.draws), posterior.gaussian
    values = gaussian.mean + rng.normal(size=(*shape, len(gaussian.mean))) @ gaussian.root.T
    if isinstance(posterior, EPPosterior):
        return Draws({"theta": values[..., :-1], "b": values[..., -1]})
    b = rng.normal(posterior.intercept, sampled_intercept_sd(posterior), shape)
    return Draws({"theta": values, "b": b, "lambda": rng.exponential(posterior.lambda_mean, shape)})


def all_margins(posterior: MEDPosterior, draws: Draws, rng: np.random.Generator) -> np.ndarray:
    """γ for every labelled row. Those not yet drawn are independent exponentials."""
    shape = draws.sites["b"].shape
    gamma = np.empty((*shape, len(posterior.y)))
    rest = np.setdiff1d(np.arange(len(posterior.y)), draws.margin_rows)
    gamma[..., rest] = 1 - rng.exponential(1 - posterior.gamma_mean[rest], (*shape, len(rest)))
    gamma[..., draws.margin_rows] = draws.sites.get("gamma", 0.0)
    return gamma


def nuts_draws(posterior: MEDPosterior | EPPosterior, run: Run, rng: np.random.Generator) -> Draws:
    """NUTS on the model, with the closed form as a preconditioner and no more.

    In coordinates where the prior is N(u₀, I), the factors touch only the span of the batch's
    rows. So NUTS runs on the model within that span, and the rest of θ is drawn from the prior.
    """
    density = density_of(posterior)
    span = _span(density)
    to_theta, from_theta = density.root @ span, np.linalg.solve(density.root.T, span).T
    p, k = to_theta.shape
    size = padded_size(k, least=16)

    arguments = dict(density.arguments, M=None)
    if arguments.pop("margin", "exponential") != "exponential":
        raise ValueError("NUTS needs the exponential margin prior. Use get_model.")
    prior_mean = padded(from_theta @ density.mean, size)
    arguments["theta_prior"] = dist.Normal(prior_mean, np.ones(size)).to_event(1)
    if density.smoothed:
        arguments["M"] = padded(to_theta.T @ density.batch.roughness @ to_theta, size, size)
    centre, scale = _preconditioner(posterior, from_theta, size)
    data = {"centre": centre, "scale": scale, "arguments": arguments}

    X, y, rows = density.batch.X_labelled, posterior.y, np.zeros(0, dtype=int)
    if isinstance(posterior, MEDPosterior):
        rows = np.sort(np.lexsort((rng.random(len(y)), posterior.alpha == 0))[:MOST_MARGINS])
        n = FEW_MARGINS if len(y) <= FEW_MARGINS else MOST_MARGINS
        # The margin factor is linear, so the rows whose γ is left out add up to one term.
        signed = y * posterior.alpha
        signed[rows] = 0
        data["pull"] = np.append(padded(signed @ X @ to_theta, size), signed.sum())
        arguments["alpha"] = alpha = padded(posterior.alpha[rows], n)
        data["means"] = means = np.append(posterior.lambda_mean, 1 / (posterior.C - alpha))
        # The target is nearly N(0, I), where a longer path can circle and miss its U-turn.
        sampler, width, X, y = (
            Sampler(_med_potential, 0.7, max_depth=3),
            size + 2 + n,
            X[rows],
            y[rows],
        )
    else:
        n = padded_size(len(y), least=128)
        arguments["b_slope"] = padded(arguments["b_slope"] @ to_theta, size)
        # At the hinge's kinks the energy error falls slowly with the step, so short steps are dear.
        sampler, width = Sampler(_svm_potential, 0.6), size + 1
    arguments |= {
        "X": padded(X @ to_theta, n, size),
        "y": np.pad(y, (0, n - len(y)), constant_values=1),
    }

    z, stats = sampler.run(data, rng.normal(size=(run.chains, width)), run, rng)
    used = np.r_[:k, size]
    values = centre[used] + z[..., : size + 1] @ scale[used].T
    theta = density.mean + (values[..., :-1] - prior_mean[:k]) @ to_theta.T
    if k < p:
        theta += rng.normal(size=theta.shape) @ (density.root - to_theta @ span.T).T
    sites = {"theta": theta, "b": values[..., -1]}
    if isinstance(posterior, MEDPosterior):
        used = np.r_[:k, size : size + 2 + len(rows)]
        positive = means[: 1 + len(rows)] * -np.log(ndtr(-z[..., used[k + 1 :]]))
        sites |= {"lambda": positive[..., 0], "gamma": 1 - positive[..., 1:]}
    return Draws(sites, rows, stats, z[..., used])


def _span(density: Density) -> np.ndarray:
    """Orthonormal columns that span every whitened row that the density depends on."""
    rows = [density.batch.X if density.smoothed else density.batch.X_labelled]
    if "b_slope" in density.arguments:
        rows.append(density.arguments["b_slope"][None])
    if sum(map(len, rows)) >= len(density.root) or len(density.root) <= 64:
        return np.eye(len(density.root))
    return np.linalg.qr((np.vstack(rows) @ density.root).T).Q


def _preconditioner(
    posterior: MEDPosterior | EPPosterior, from_theta: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The closed form's mean and covariance root for (u, b), with u padded to `size`."""
    k, p = from_theta.shape
    root = posterior.gaussian.root
    if isinstance(posterior, MEDPosterior):
        root = np.pad(root, (0, 1))
        root[p, p] = sampled_intercept_sd(posterior)
    used, scale = np.r_[:k, size], np.eye(size + 1)
    scale[np.ix_(used, used)] = lower_root(np.vstack([from_theta @ root[:p], root[p]]))
    return np.append(padded(from_theta @ posterior.mean, size), posterior.intercept), scale


def _med_potential(z: jax.Array, data: dict[str, Any]) -> jax.Array:
    free, rest = jnp.split(z, [len(data["centre"])])
    values = data["centre"] + data["scale"] @ free
    # −log Φ(−z) carries N(0, 1) to Exp(1). The usual exp(z) has a tail of unbounded curvature.
    unit = -jnp.log(jax.lax.erfc(rest / np.sqrt(2)) / 2)
    log_jacobian = jnp.sum(unit - rest**2 / 2)
    positive = data["means"] * unit
    sites = {
        "theta": values[:-1],
        "b": values[-1],
        "lambda": positive[0],
        "gamma": 1 - positive[1:],
    }
    return -_log_density(med_model, data, sites) - data["pull"] @ values - log_jacobian


def _svm_potential(z: jax.Array, data: dict[str, Any]) -> jax.Array:
    values = data["centre"] + data["scale"] @ z
    return -_log_density(svm_model, data, {"theta": values[:-1], "b": values[-1]})


def _log_density(model: Any, data: dict[str, Any], sites: dict[str, jax.Array]) -> jax.Array:
    with numpyro.validation_enabled(False):
        return log_density(model, (), data["arguments"], sites)[0]
