"""NumPyro's NUTS, compiled once for each potential and shape, in float64, on every core."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import hmc
from tqdm import tqdm

from medppl import checks

CHUNK = 250  # iterations between chances to show progress or be interrupted
STATISTICS = ("energy", "diverging", "n_steps", "acceptance_rate", "step_size")


@dataclass(frozen=True)
class Run:
    """The size of a run. `progress` shows a bar once it has taken a few seconds."""

    draws: int
    warmup: int
    chains: int
    progress: bool = True

    def __post_init__(self) -> None:
        checks.count("draws", self.draws)
        checks.count("warmup", self.warmup, least=0)
        checks.count("chains", self.chains)


@dataclass(frozen=True)
class Sampler:
    """NUTS on `potential(z, data)`, where z is a vector in roughly whitened coordinates."""

    potential: Callable[[jax.Array, Any], jax.Array]
    target_accept: float = 0.8
    max_depth: int = 10

    def run(
        self, data: Any, starts: np.ndarray, run: Run, rng: np.random.Generator
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """A chain from each row of `starts`: draws (chain, draw, z) and sampler statistics."""
        # Threads keep a CPU's cores busy. An accelerator does better with chains side by side.
        together = jax.default_backend() != "cpu"
        seeds = rng.integers(2**32, size=(len(starts), 2), dtype=np.uint32)
        jobs = [(starts, seeds)] if together else list(zip(starts, seeds, strict=True))
        with jax.enable_x64(True):
            data = jax.device_put(data)
            states = [_start(self, run.warmup, together, *job, data) for job in jobs]
            # Compile here: NumPyro's handlers are global, so tracing in threads would fail.
            advance = _advance.lower(self, run.warmup, together, states[0], data, 0).compile()

        def step(state: Any, length: int) -> tuple[Any, np.ndarray]:
            with jax.enable_x64(True):
                state, trace = advance(state, data, length)
                return state, np.asarray(trace).reshape(-1, *trace.shape[-2:])[:, :length]

        total, traces = run.warmup + run.draws, []
        bar = tqdm(total=total, desc="NUTS", delay=3, leave=False, disable=not run.progress)
        with bar, ThreadPoolExecutor(min(len(jobs), 2 * (os.cpu_count() or 1))) as pool:
            for done in range(0, total, CHUNK):
                length = min(CHUNK, total - done)
                states, parts = zip(*pool.map(partial(step, length=length), states), strict=True)
                traces.append(np.concatenate(parts)[:, max(run.warmup - done, 0) :])
                bar.update(length)
        draws, values = np.split(np.concatenate(traces, axis=1), [starts.shape[1]], axis=2)
        stats = dict(zip(STATISTICS, np.moveaxis(values, 2, 0).copy(), strict=True))
        return draws, stats | {
            "diverging": stats["diverging"] > 0,
            "n_steps": stats["n_steps"].astype(int),
        }

    def kernels(self, warmup: int, z: jax.Array, key: jax.Array, data: Any) -> tuple[Any, Callable]:
        """The first state, and the transition, which NumPyro sets up only by making that state."""
        start, transition = hmc(lambda z: self.potential(z, data))
        state = start(
            z,
            warmup,
            step_size=0.3,
            adapt_mass_matrix=False,
            target_accept_prob=self.target_accept,
            trajectory_length=None,
            max_tree_depth=self.max_depth,
            rng_key=key,
        )
        return state, transition


# It runs once per chain, so optimising it would cost more than it saves.
@partial(jax.jit, static_argnums=(0, 1, 2), compiler_options={"xla_backend_optimization_level": 0})
def _start(sampler: Sampler, warmup: int, together: bool, z: Any, key: Any, data: Any) -> Any:
    def one(z: jax.Array, key: jax.Array) -> Any:
        return sampler.kernels(warmup, z, key, data)[0]

    return (jax.vmap(one) if together else one)(z, key)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _advance(sampler: Sampler, warmup: int, together: bool, state: Any, data: Any, n: Any) -> Any:
    def one(state: Any) -> tuple[Any, jax.Array]:
        transition = sampler.kernels(warmup, state.z, state.rng_key, data)[1]

        def iterate(i: jax.Array, carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
            new = transition(carry[0])
            stats = new.energy, new.diverging, new.num_steps, new.accept_prob
            row = jnp.append(new.z, jnp.array([*stats, new.adapt_state.step_size]))
            return new, carry[1].at[i].set(row)

        trace = jnp.zeros((CHUNK, len(state.z) + len(STATISTICS)))
        return jax.lax.fori_loop(0, n, iterate, (state, trace))

    return (jax.vmap(one) if together else one)(state)


def padded_size(n: int, least: int) -> int:
    """One of a few sizes no less than n, so that nearby sizes share a compiled sampler."""
    power = max(least, 2 ** (n - 1).bit_length())
    return power if power <= 256 else -(-n // (power // 8)) * (power // 8)


def padded(values: np.ndarray, *shape: int) -> np.ndarray:
    """The array with zeros appended up to `shape`."""
    return np.pad(values, [(0, size - n) for size, n in zip(shape, values.shape, strict=True)])
