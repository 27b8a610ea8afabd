"""The modes of each hypothesis's posterior, their evidence, and NUTS within them.

A point x holds the offsets, the log gains, and the log odds of each later class against the first.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer.util import log_density
from scipy.optimize import minimize
from scipy.special import logsumexp

from medppl.adaptation.hypotheses import Hypothesis, Problem
from medppl.inference.nuts import Run, Sampler
from medppl.models.drift import drift_model

IMPORTANCE_DRAWS = 128
MAX_MODES = 5
LEAST_WEIGHT = 0.02
NEGLIGIBLE = 25.0  # nats below the best mode


@dataclass(frozen=True, eq=False)
class Mode:
    """The Laplace approximation N(`centre`, SSᵀ), S = `scale`, and the mode's posterior weight."""

    hypothesis: Hypothesis
    centre: np.ndarray
    scale: np.ndarray
    weight: float = 0.0

    def sample(self, run: Run, rng: np.random.Generator) -> tuple[dict, dict]:
        """NUTS from points around the mode: each site's draws, and the sampler's statistics."""
        data = self.centre, self.scale, self.hypothesis.arguments
        starts = rng.normal(size=(run.chains, len(self.centre))) / 2
        z, stats = Sampler(_whitened_potential, target_accept=0.85, max_depth=5).run(
            data, starts, run, rng
        )
        columns = self.hypothesis.centre.size
        return _sites(self.centre + z @ self.scale.T, columns, np), stats

    def log_density(self, x: np.ndarray) -> np.ndarray:
        """The approximation's log density at each row of x, up to a constant."""
        z = np.linalg.solve(self.scale, (x - self.centre).T)
        return -np.sum(z**2, axis=0) / 2 - np.linalg.slogdet(self.scale).logabsdet


def find_modes(
    problem: Problem, hypotheses: list[Hypothesis], rng: np.random.Generator
) -> list[Mode]:
    """The modes that matter, heaviest first, weighted by evidence and not by how often found."""
    with jax.enable_x64(True):
        found = [(h, _climb(h, _point(*start))) for h in hypotheses for start in h.starts]
        # Real drift is never exactly affine. As in quasi-likelihood, the best fit's excess misfit
        # lowers the weight, or tiny differences in shape would overrule the prior.
        dispersion = min(_misfit(h, x) for h, x in found) / problem.expected_misfit
        if dispersion > 1:
            tempered = {h: _reweighted(h, 1 / dispersion) for h in hypotheses}
            found = [(tempered[h], _climb(tempered[h], x)) for h, x in found]

        heights = np.array([np.log(h.probability) - _evaluate(h, x)[0] for h, x in found])
        modes: list[Mode] = []
        for index in np.argsort(-heights)[: np.sum(heights > heights.max() - NEGLIGIBLE)]:
            h, x = found[index]
            rivals = (m for m in modes if m.hypothesis is h)
            if all(np.linalg.norm(np.linalg.solve(m.scale, x - m.centre)) > 1 for m in rivals):
                modes.append(Mode(h, x, _laplace_scale(h, x)))
        evidence = np.array([_log_evidence(mode, modes, rng) for mode in modes])
    weights = np.exp(evidence - logsumexp(evidence))
    kept = np.argsort(-weights)[: min(MAX_MODES, max(np.sum(weights >= LEAST_WEIGHT), 1))]
    return [replace(modes[i], weight=weights[i] / weights[kept].sum()) for i in kept]


def _point(offset: np.ndarray, gain: np.ndarray, balance: np.ndarray) -> np.ndarray:
    return np.concatenate([offset, np.log(gain), np.log(balance[1:] / balance[0])])


def _sites(x: Any, columns: int, xp: Any) -> dict[str, Any]:
    """The inverse of `_point`, along the last axis, in NumPy or in JAX."""
    offset, log_gain, log_odds = xp.split(x, [columns, 2 * columns], axis=-1)
    odds = xp.exp(xp.concatenate([0 * offset[..., :1], log_odds], axis=-1))
    return {
        "offset": offset,
        "gain": xp.exp(log_gain),
        "balance": odds / odds.sum(-1, keepdims=True),
    }


def _potential(x: jax.Array, arguments: dict[str, Any]) -> jax.Array:
    sites = _sites(x, arguments["target"].shape[1], jnp)
    log_jacobian = jnp.log(sites["gain"]).sum() + jnp.log(sites["balance"]).sum()
    with numpyro.validation_enabled(False):
        return -log_density(drift_model, (), arguments, sites)[0] - log_jacobian


def _whitened_potential(z: jax.Array, data: tuple[Any, ...]) -> jax.Array:
    centre, scale, arguments = data
    return _potential(centre + scale @ z, arguments)


_value_and_gradient = jax.jit(jax.value_and_grad(_potential))


def _evaluate(hypothesis: Hypothesis, x: np.ndarray) -> tuple[float, np.ndarray]:
    value, gradient = _value_and_gradient(x, hypothesis.arguments)
    return float(value) if np.isfinite(value) else 1e30, np.nan_to_num(np.asarray(gradient))


def _reweighted(hypothesis: Hypothesis, factor: float) -> Hypothesis:
    arguments = hypothesis.arguments
    return replace(hypothesis, arguments=arguments | {"weight": arguments["weight"] * factor})


def _misfit(hypothesis: Hypothesis, x: np.ndarray) -> float:
    """Σ wJ."""
    return _evaluate(hypothesis, x)[0] - _evaluate(_reweighted(hypothesis, 0.0), x)[0]


def _climb(hypothesis: Hypothesis, start: np.ndarray) -> np.ndarray:
    """The nearest mode. L-BFGS begins with a step of length 1, which must not leave the basin."""
    stride = 0.05

    def objective(u: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = _evaluate(hypothesis, start + stride * u)
        return value, stride * gradient

    options = {"maxiter": 100, "gtol": 1e-3, "ftol": 1e-7}
    return (
        start
        + stride * minimize(objective, 0 * start, jac=True, method="L-BFGS-B", options=options).x
    )


def _laplace_scale(hypothesis: Hypothesis, x: np.ndarray) -> np.ndarray:
    """A root of the inverse Hessian, by differences of the gradient, with no sd above 2."""
    step, gradient = 1e-4, _evaluate(hypothesis, x)[1]
    hessian = np.array([_evaluate(hypothesis, x + e)[1] - gradient for e in step * np.eye(len(x))])
    values, vectors = np.linalg.eigh((hessian + hessian.T) / (2 * step))
    return vectors / np.sqrt(np.maximum(np.abs(values), 0.25))


def _log_evidence(mode: Mode, modes: list[Mode], rng: np.random.Generator) -> float:
    """By importance sampling. Overlapping modes of one hypothesis share their mass, once."""
    z = rng.normal(size=(IMPORTANCE_DRAWS // 2, len(mode.centre)))
    points = mode.centre + np.vstack([z, -z]) @ mode.scale.T
    proposals = [m.log_density(points) for m in modes if m.hypothesis is mode.hypothesis]
    target = -np.array([_evaluate(mode.hypothesis, x)[0] for x in points])
    return np.log(mode.hypothesis.probability) + logsumexp(target - logsumexp(proposals, axis=0))
