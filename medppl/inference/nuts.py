"""NumPyro's NUTS, compiled once for each potential and shape, in float64, on every core."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.infer import NUTS
from numpyro.infer.util import log_density
from tqdm import tqdm

from medppl import checks
from medppl.inference.staging import UNOPTIMISED

CHUNK = 250  # iterations between chances to show progress or be interrupted
STATISTICS = ("energy", "diverging", "n_steps", "acceptance_rate", "step_size", "lp")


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
class Draws:
    """Each site's draws, with axes (chain, draw, ...), and the `coordinates` that NUTS moved in.

    MED's "gamma" covers the labelled rows at `margin_rows`.
    """

    sites: dict[str, np.ndarray]
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    coordinates: np.ndarray = field(default_factory=lambda: np.zeros(0))
    margin_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=int))


@dataclass(frozen=True)
class Sampler:
    """NUTS on `potential(z, data)`, where z is a vector in roughly whitened coordinates."""

    potential: Callable[[jax.Array, Any], jax.Array]
    target_accept: float = 0.8
    max_depth: int = 10

    def run(
        self, data: Any, starts: Any, run: Run, rng: np.random.Generator
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """A chain from each row of `starts`: draws (chain, draw, z) and sampler statistics.

        If `starts` is a dict of arrays, so is the potential's z, and the draws are flattened.
        """
        # Threads keep a CPU's cores busy. An accelerator does better with chains side by side.
        together = jax.default_backend() != "cpu"
        chains = starts, seeds(rng, len(jax.tree.leaves(starts)[0]))
        apart = [jax.tree.map(itemgetter(i), chains) for i in range(len(chains[1]))]
        jobs = [chains] if together else apart
        programs = self.programs(run.warmup, together)
        with jax.enable_x64(True):
            data = jax.device_put(jax.tree.map(np.asarray, data))  # floats of every kind alike
            states = [programs.start(*job, data) for job in jobs]
            # Compile here: NumPyro's handlers are global, so tracing in threads would fail.
            advance = programs.advance.lower(states[0], data, 0).compile()

        def step(state: Any, length: int) -> tuple[Any, np.ndarray]:
            with jax.enable_x64(True):
                state, trace = advance(state, data, length)
                return state, np.asarray(trace).reshape(-1, *trace.shape[-2:])[:, :length]

        total = run.warmup + run.draws
        traces = []
        bar = tqdm(total=total, desc="NUTS", delay=3, leave=False, disable=not run.progress)
        with bar, ThreadPoolExecutor(min(len(jobs), 2 * (os.cpu_count() or 1))) as pool:
            for done in range(0, total, CHUNK):
                length = min(CHUNK, total - done)
                states, parts = zip(*pool.map(partial(step, length=length), states), strict=True)
                traces.append(np.concatenate(parts)[:, max(run.warmup - done, 0) :])
                bar.update(length)
        draws, values = np.split(np.concatenate(traces, axis=1), [-len(STATISTICS)], axis=2)
        stats = dict(zip(STATISTICS, np.moveaxis(values, 2, 0).copy(), strict=True))
        return draws, stats | {
            "diverging": stats["diverging"] > 0,
            "n_steps": stats["n_steps"].astype(int),
            "tree_depth": np.log2(stats["n_steps"]).astype(int) + 1,
        }

    def programs(self, warmup: int, together: bool) -> Programs:
        """The compiled code, which equal samplers share."""
        return _shared_programs(self, warmup, together)

    def kernel(self, data: Any) -> NUTS:
        """NumPyro's kernel. Whitened coordinates need no mass matrix, and so little warm-up."""
        return NUTS(
            potential_fn=lambda z: self.potential(z, data),
            step_size=0.3,
            adapt_mass_matrix=False,
            target_accept_prob=self.target_accept,
            max_tree_depth=self.max_depth,
        )


def log_joint(model: Callable[..., Any], arguments: Any, sites: dict[str, Any]) -> jax.Array:
    """The model's log density at `sites`, without NumPyro's checks, which cost every step."""
    with numpyro.validation_enabled(False):
        return log_density(model, (), arguments, sites)[0]


def seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    """`count` seeds for `key`."""
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def key(seed: Any) -> jax.Array:
    """A key of a fixed kind, so that draws do not depend on the user's choice of generator."""
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


class Programs(NamedTuple):
    """`start(z, seed, data)` gives a chain's state, and `advance(state, data, n)` takes n steps."""

    start: jax.stages.Wrapped
    advance: jax.stages.Wrapped

    @classmethod
    def of(cls, sampler: Sampler, warmup: int, together: bool) -> Programs:
        """For one chain, or for all of them side by side if `together`."""

        def start(z: Any, seed: jax.Array, data: Any) -> Any:
            return sampler.kernel(data).init(key(seed), warmup, z)

        def advance(state: Any, data: Any, n: Any) -> tuple[Any, jax.Array]:
            kernel = sampler.kernel(data)
            kernel.init(state.rng_key, warmup, state.z)  # NumPyro sets up its transition only here

            def iterate(i: jax.Array, carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
                old, trace = carry
                new = kernel.sample(old, (), {})
                stats = [new.energy, new.diverging, new.num_steps, new.accept_prob]
                stats += [new.adapt_state.step_size, -new.potential_energy]
                row = jnp.append(ravel_pytree(new.z)[0], jnp.array(stats))
                return new, trace.at[i].set(row)

            trace = jnp.zeros((CHUNK, len(ravel_pytree(state.z)[0]) + len(STATISTICS)))
            return jax.lax.fori_loop(0, n, iterate, (state, trace))

        starts = jax.vmap(start, (0, 0, None)) if together else start
        advances = jax.vmap(advance, (0, None, None)) if together else advance
        return cls(jax.jit(starts, compiler_options=UNOPTIMISED), jax.jit(advances))


_shared_programs = cache(Programs.of)
