"""NUTS on a `BayesianSVC`'s NumPyro model, in coordinates that EP's Gaussian makes nearly white.

In these coordinates the intercept is one more weight, so the model's own b idles at 0.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import sparse

from medppl.algebra.gaussian import Gaussian
from medppl.ep.posteriors import Grouped, Posterior
from medppl.features.kernels import Rows
from medppl.inference.containers import Sites
from medppl.inference.nuts import Draws, Run, Sampler, log_joint
from medppl.inference.problem import Problem
from medppl.inference.span import GroupedRows, Scaled, Span, padded_rows
from medppl.inference.transport import Transport, transported
from medppl.likelihoods.base import ScoreMoments
from medppl.models import logistic_model, softmax_model, svm_model

LEAST_PATH = 1.5  # in posterior sds; a quarter turn, π/2, gives an independent draw
LEAST_WARMUP = 50  # with less, the step size says nothing of the sampler
IDLE_B = dist.Normal(0.0, 1.0)

# The acceptance rate and the depth of tree to try first, where no scale is sampled.
QUICK: dict[Callable[..., Any], tuple[float, int]] = {
    # The target is nearly N(0, I), where a longer path can circle and miss its U-turn.
    logistic_model: (0.6, 3),
    softmax_model: (0.7, 10),
    # At the hinge's kinks the energy error falls slowly, so short steps cost much and gain little.
    svm_model: (0.6, 10),
}


def nuts_draws(problem: Problem, guess: Posterior, run: Run, rng: np.random.Generator) -> Draws:
    """The "weights" (chain, draw, score, weight) and the averaged "scales" (chain, draw, scale)."""
    if problem.hierarchy.hyperpriors or isinstance(guess, Grouped):
        return _by_transport(problem, guess, run, rng)
    return _in_span(problem, guess, run, rng)


def span_of(problem: Problem, guess: Posterior) -> Span | Scaled:
    """Coordinates in which the prior is white, and EP's Gaussian nearly diagonal."""
    if sparse.issparse(problem.features):
        return Scaled(problem.prior_mean, problem.prior_sd)
    seen = [rows for rows in (problem.features, problem.graph_features) if rows is not None]
    roots = [guess.marginal(k).root for k in problem.scores]
    prior = Gaussian(problem.prior_mean, problem.prior_root)
    return Span.of(prior, np.vstack(seen), roots)


class _Frame(NamedTuple):
    """Coordinates `centre` + `sd` · z, but that a softmax's common level has its prior's sd."""

    centre: np.ndarray
    sd: np.ndarray
    common_sd: np.ndarray

    def __call__(self, z: Any) -> Any:
        deviation = self.sd * z
        if len(self.sd) == 1:
            return self.centre + deviation
        contrasts = deviation - deviation.mean(axis=-2, keepdims=True)
        return self.centre + contrasts + self.common_sd * z.mean(axis=-2, keepdims=True)


def _in_span(problem: Problem, guess: Posterior, run: Run, rng: np.random.Generator) -> Draws:
    span = span_of(problem, guess)
    arguments = padded_rows(problem.arguments(span.rows))
    arguments["theta_prior"] = span.distribution()
    moments = _own_scores(problem, guess, span.readers)
    is_used = np.arange(span.size) < span.rank
    sd = np.sqrt(np.where(is_used, moments.contrasts()[1].T, 1))
    prior_precision = np.ones(span.size)
    if arguments["M"] is not None:
        prior_precision += 2 * problem.beta * arguments["M"].diagonal()
    frame = _Frame(moments.mean.T, sd, prior_precision**-0.5)

    first = Sampler(_SpanPotential(problem.model), *QUICK[problem.model])
    z, stats = _run(first, (arguments, frame), sd.size, run, rng)
    z = z.reshape(run.chains, run.draws, *sd.shape)
    sites = {"weights": span.theta(frame(z), rng), "scales": np.zeros((run.chains, run.draws, 0))}
    return Draws(sites, stats, z[..., is_used].reshape(run.chains, run.draws, -1))


def _by_transport(problem: Problem, guess: Posterior, run: Run, rng: np.random.Generator) -> Draws:
    transport = Transport.of(problem, guess)
    arguments = padded_rows(problem.arguments(lambda X: X))
    if isinstance(guess, Grouped):
        arguments["X"] = GroupedRows.of(problem.features, guess.groups)
    arguments |= problem.independent_prior(slice(None))

    first = Sampler(_TransportPotential(problem.model), target_accept=0.8)
    z, stats = _run(first, (arguments, transport), transport.size, run, rng)
    with jax.enable_x64(True):
        weights, scales = jax.device_get(transported(transport, z.reshape(-1, transport.size)))
    sites = {
        "weights": weights.reshape(run.chains, run.draws, *weights.shape[1:]),
        "scales": scales.reshape(run.chains, run.draws, scales.shape[1]),
    }
    return Draws(sites, stats, z)


def _run(
    first: Sampler, data: Any, size: int, run: Run, rng: np.random.Generator
) -> tuple[np.ndarray, Sites]:
    """Ever shorter steps, until there is no divergence and the paths cross the posterior."""
    starts = rng.normal(size=(run.chains, size))
    for sampler in (first, Sampler(first.potential, 0.9), Sampler(first.potential, 0.99)):
        z, stats = sampler.run(data, starts, run, rng)
        path = np.mean(stats["step_size"] * stats["n_steps"])
        is_sound = path > LEAST_PATH and not stats["diverging"].any()
        if is_sound or run.warmup < LEAST_WARMUP:
            break
    return z, stats


def _own_scores(problem: Problem, guess: Posterior, rows: Rows) -> ScoreMoments:
    """EP's distribution of these rows' scores, for the problem's own classes."""
    moments = guess.scores(rows)
    if len(problem.scores) > 1:
        return moments
    return ScoreMoments(moments.mean[:, problem.scores], moments.variance[:, problem.scores])


@dataclass(frozen=True)
class _SpanPotential:
    model: Callable[..., Any]

    def __call__(self, z: jax.Array, data: tuple[dict[str, Any], _Frame]) -> jax.Array:
        arguments, frame = data
        return -_log_joint(self.model, arguments, frame(z.reshape(frame.sd.shape)))


@dataclass(frozen=True)
class _TransportPotential:
    model: Callable[..., Any]

    def __call__(self, z: jax.Array, data: tuple[dict[str, Any], Transport]) -> jax.Array:
        arguments, transport = data
        weights, scales, log_jacobian = transport(z)
        if "scales" in arguments:
            scale_of = arguments["scales"].scale_of
            weights /= jnp.append(scales, 1.0)[scale_of]
            log_jacobian -= len(weights) * jnp.append(jnp.log(scales), 0.0)[scale_of].sum()
        return -(_log_joint(self.model, arguments, weights, scales) + log_jacobian)


def _log_joint(
    model: Callable[..., Any],
    arguments: dict[str, Any],
    weights: jax.Array,
    scales: jax.Array | None = None,
) -> jax.Array:
    """The model's log density. If it has scales, the `weights` are not yet multiplied by them."""
    theta = weights[0] if len(weights) == 1 else weights
    name = "unscaled_theta" if "scales" in arguments else "theta"
    sites = {name: theta, "scale": scales, "b": np.zeros(theta.shape[:-1])}
    return log_joint(model, arguments | {"b_prior": IDLE_B}, sites)
