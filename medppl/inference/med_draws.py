"""An MED update's NumPyro model, and draws from it or from the closed form."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from medppl.inference.nuts import Draws, Run, Sampler, log_joint
from medppl.inference.span import Span, lower_root, padded
from medppl.med.posterior import MEDPosterior
from medppl.models import med_model, roughness_matrix

NOMINAL_INTERCEPT_SD = 1.0
FEW_MARGINS, MOST_MARGINS = 96, 512


def model_arguments(posterior: MEDPosterior) -> dict[str, Any]:
    """All that `med_model` takes. The posterior's own μ, G and M are not among them."""
    assert posterior.previous is not None
    before = posterior.previous.gaussian
    with jax.enable_x64(True):  # or NumPyro would round the mean to single precision
        prior = dist.MultivariateNormal(before.mean.copy(), scale_tril=lower_root(before.root))
    return _arguments(posterior, lambda X: X) | {"theta_prior": jax.device_get(prior)}


def _arguments(posterior: MEDPosterior, rows: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
    """The data, the multipliers and the prior of b, with the batch mapped by `rows`."""
    before, batch = posterior.previous, posterior.batch
    assert before is not None
    assert batch is not None
    # A flat b cannot be sampled. Its limit is centred on b̂, which the constraints then check.
    centre = posterior.intercept if np.isinf(before.intercept_sd) else before.intercept
    X, L = rows(batch.X), batch.laplacian if posterior.beta or posterior.beta_solved else None
    return {
        "X": X[batch.labelled],
        "y": posterior.y.copy(),
        "alpha": posterior.alpha.copy(),
        "C": posterior.C,
        "margin": posterior.margin,
        "M": None if L is None else roughness_matrix(X, L, batch.centred),
        "beta": posterior.beta,
        "nu": posterior.nu,
        "b_prior": dist.Normal(centre, intercept_sd(before)),
    }


def intercept_sd(posterior: MEDPosterior) -> float:
    """σ, or a nominal width in place of a flat prior's."""
    return NOMINAL_INTERCEPT_SD if np.isinf(posterior.intercept_sd) else posterior.intercept_sd


def exact_draws(posterior: MEDPosterior, shape: tuple[int, ...], rng: np.random.Generator) -> Draws:
    """Independent draws of θ, b and λ from the closed form."""
    gaussian = posterior.gaussian
    theta = gaussian.mean + rng.normal(size=(*shape, len(gaussian.mean))) @ gaussian.root.T
    b = rng.normal(posterior.intercept, intercept_sd(posterior), shape)
    return Draws({"theta": theta, "b": b, "lambda": rng.exponential(posterior.lambda_mean, shape)})


def all_margins(posterior: MEDPosterior, draws: Draws, rng: np.random.Generator) -> np.ndarray:
    """γ for every labelled row. Those not yet drawn are independent of all else."""
    shape = draws.sites["b"].shape
    gamma = np.empty((*shape, len(posterior.y)))
    rest = np.setdiff1d(np.arange(len(posterior.y)), draws.margin_rows)
    if len(rest):
        margins = posterior.margin_prior.posterior(posterior.alpha[rest])
        gamma[..., rest] = margins.rvs((*shape, len(rest)), rng)
    gamma[..., draws.margin_rows] = draws.sites.get("gamma", 0.0)
    return gamma


def nuts_draws(posterior: MEDPosterior, run: Run, rng: np.random.Generator) -> Draws:
    """NUTS on `med_model`, with the closed form as a preconditioner and no more.

    It moves θ within the span of the batch's rows, and up to MOST_MARGINS margins.
    """
    assert posterior.previous is not None
    assert posterior.batch is not None
    batch = posterior.batch
    span = Span.of(posterior.previous.gaussian, batch.X[batch.labelled | (posterior.beta > 0)])
    arguments = _arguments(posterior, span.rows) | {"theta_prior": span.distribution()}
    X, y, alpha, margin = (arguments.pop(name) for name in ("X", "y", "alpha", "margin"))

    rows = np.sort(np.lexsort((rng.random(len(y)), alpha == 0))[:MOST_MARGINS])
    n = FEW_MARGINS if len(y) <= FEW_MARGINS else MOST_MARGINS
    arguments["X"], arguments["alpha"] = padded(X[rows], n, span.size), padded(alpha[rows], n)
    arguments["y"] = padded(y[rows], n, fill=1)
    # The margin factor is linear, so the rows whose γ is left out add up to one term.
    alpha[rows] = 0
    guess = span.gaussian(posterior.gaussian)
    data = {
        "arguments": arguments,
        "pull": {"theta": (y * alpha) @ X, "b": y @ alpha},
        "theta": (guess.mean, guess.root),
        "b": (posterior.intercept, intercept_sd(posterior)),
    }

    # The target is nearly N(0, I), where a longer path can circle and miss its U-turn.
    sampler = Sampler(_potential(margin), 0.7, max_depth=3)
    z, stats = sampler.run(data, rng.normal(size=(run.chains, span.size + 2 + n)), run, rng)
    with jax.enable_x64(True):
        sites = dict(jax.device_get(_sites(z, data, margin)[0]))
    sites |= {"theta": span.theta(sites["theta"], rng), "gamma": sites["gamma"][..., : len(rows)]}
    used = np.r_[: span.rank, span.size : span.size + 2 + len(rows)]
    return Draws(sites, stats, z[..., used], rows)


@cache
def _potential(margin: str) -> Callable[[jax.Array, Any], jax.Array]:
    def potential(z: jax.Array, data: Any) -> jax.Array:
        sites, log_jacobian = _sites(z, data, margin)
        left_out = data["pull"]["theta"] @ sites["theta"] + data["pull"]["b"] * sites["b"]
        model = log_joint(med_model, data["arguments"] | {"margin": margin}, sites)
        return -(model + left_out + log_jacobian)

    return potential


@partial(jax.jit, static_argnums=2)
def _sites(z: jax.Array, data: Any, margin: str) -> tuple[dict[str, jax.Array], jax.Array]:
    """The sites at z, which is N(0, I) if the closed form is right, and the log Jacobian."""
    (mean, root), (centre, sd), arguments = data["theta"], data["b"], data["arguments"]
    theta, b, lam, gamma = jnp.split(z, np.cumsum([len(mean), 1, 1]), axis=-1)
    lam, lam_slope = _unit_exponential(lam[..., 0])
    gamma, gamma_slope = FROM_NORMAL[margin](gamma, arguments["C"], arguments["alpha"])
    sites = {
        "theta": mean + theta @ root.T,
        "b": centre + sd * b[..., 0],
        "lambda": lam / (arguments["nu"] - arguments["beta"]),
        "gamma": gamma,
    }
    return sites, lam_slope + gamma_slope.sum(axis=-1)


# Each of these carries z ~ N(0, 1) to a target, and gives the log of its slope up to a constant.


def _unit_exponential(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """−log Φ(−z) is Exp(1). The usual exp(z) has a tail of unbounded curvature."""
    unit = -jnp.log(jax.lax.erfc(z / np.sqrt(2)) / 2)
    return unit, unit - z**2 / 2


def _exponential(z: jax.Array, C: jax.Array, alpha: jax.Array) -> tuple[jax.Array, jax.Array]:
    unit, slope = _unit_exponential(z)
    return 1 - unit / (C - alpha), slope


def _laplace(z: jax.Array, C: jax.Array, alpha: jax.Array) -> tuple[jax.Array, jax.Array]:
    side = jnp.where(jax.lax.erfc(-z / np.sqrt(2)) < 1 + alpha / C, -1, 1)
    unit, slope = _unit_exponential(side * z)
    rate, mass = C + side * alpha, (1 - side * alpha / C) / 2
    return 1 + side * (unit + jnp.log(mass)) / rate, slope - jnp.log(rate)


def _gaussian(z: jax.Array, C: jax.Array, alpha: jax.Array) -> tuple[jax.Array, jax.Array]:
    return 1 + (z - alpha / C) / C, jnp.zeros(z.shape)


FROM_NORMAL = {"exponential": _exponential, "laplace": _laplace, "gaussian": _gaussian}
