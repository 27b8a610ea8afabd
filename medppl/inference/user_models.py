"""`sample_model`: NUTS on anyone's NumPyro model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import NUTS, init_to_uniform
from numpyro.infer.util import constrain_fn, initialize_model, log_density

from medppl import checks
from medppl.inference.containers import InferenceData, Sites, to_arviz
from medppl.inference.nuts import Run, Sampler, key, seeds
from medppl.inference.staging import Staged, stage

ANY_SEED = np.zeros(2, dtype=np.uint32)
START_ATTEMPTS = 25
Trace = dict[str, dict[str, Any]]


def sample_model(
    model: Callable[..., Any],
    arguments: Mapping[str, Any],
    *,
    draws: int = 1000,
    warmup: int = 500,
    chains: int = 4,
    log_likelihood: bool = True,
    seed: int | None = 0,
    progress: bool = True,
    **nuts_options: Any,
) -> InferenceData:
    """Stock NUTS in float64 on `model(**arguments)`, in ArviZ's container.

    Observed sites go to "observed_data" and, unless `log_likelihood` is off, to the group that
    `arviz.loo` reads. Factors do not, since they are no likelihood. Later calls on data of the same
    shapes compile nothing. `nuts_options` go to `numpyro.infer.NUTS`.
    """
    run, rng = Run(draws, warmup, chains, progress), np.random.default_rng(seed)
    groups, _ = UserModel(model, arguments).sample(run, rng, log_likelihood, **nuts_options)
    return to_arviz(groups, {}, {})


@dataclass(frozen=True)
class UserModel:
    """A NumPyro model and its keyword arguments."""

    model: Callable[..., Any]
    arguments: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not callable(self.model) or not isinstance(self.arguments, Mapping):
            raise ValueError("Pass a NumPyro model, and then a dict of its keyword arguments.")
        # New views keep the user's own arrays out of float64 traces; see `stage`.
        views = {n: x.view() if isinstance(x, np.ndarray) else x for n, x in self.arguments.items()}
        object.__setattr__(self, "arguments", views)

    def trace(self, values: Mapping[str, Any], seed: Any = ANY_SEED) -> Trace:
        """The model's sample sites, with `values` in place of draws."""
        given = handlers.substitute(handlers.seed(self.model, key(seed)), dict(values))
        sites = handlers.trace(given).get_trace(**self.arguments)
        return {name: site for name, site in sites.items() if site["type"] == "sample"}

    def shapes(self) -> tuple[dict[str, tuple[int, ...]], list[str]]:
        """The shape of each latent or deterministic site, and the names of the latent ones."""
        names: list[str] = []

        def values(seed: jax.Array) -> dict[str, Any]:
            guess = handlers.substitute(self._seeded(), substitute_fn=init_to_uniform)
            trace = handlers.trace(guess).get_trace(**self.arguments)
            names[:] = [n for n, s in latent(trace).items() if not s["infer"].get("is_auxiliary")]
            made = [name for name, site in trace.items() if site["type"] == "deterministic"]
            return {name: trace[name]["value"] for name in names + made}

        return {name: x.shape for name, x in stage(values, ANY_SEED[None]).shapes.items()}, names

    def log_density(self, values: Mapping[str, Any]) -> jax.Array:
        """log p(values, data), which is −∞ outside the support."""
        with numpyro.validation_enabled(False):
            total, trace = log_density(self._seeded(), (), dict(self.arguments), dict(values))
        inside = [trace[name]["fn"].support(x).all() for name, x in values.items()]
        return jnp.where(jnp.array(inside).all(), total, -jnp.inf)

    def sample(
        self, run: Run, rng: np.random.Generator, log_likelihood: bool, **options: Any
    ) -> tuple[dict[str, Sites], np.ndarray]:
        """ArviZ's groups from a run of NUTS, and the unconstrained coordinates that it moved in."""
        strategy = options.pop("init_strategy", init_to_uniform)
        starts, observed = self._starts(strategy, run.chains, rng)
        width = sum(x[0].size for x in starts.values())
        width += sum(x.size for x in observed.values() if log_likelihood)
        checks.fits(
            "The draws", (run.chains, run.draws, width), "Lower draws, or set log_likelihood=False."
        )
        potential = self._potential(starts, options.get("forward_mode_differentiation", False))
        sampler = _StockSampler(potential.program, settings=repr(options), options=options)
        flat, stats = sampler.run(potential.constants, starts, run, rng)

        def outputs(z: Any) -> dict[str, Any]:
            values = constrain_fn(self._seeded(), (), self.arguments, z, return_deterministic=True)
            sites = _observed(self.trace(values)) if log_likelihood else {}
            pointwise = {name: site["fn"].log_prob(site["value"]) for name, site in sites.items()}
            return {"posterior": values, "log_likelihood": pointwise}

        z = _unflattened(flat.reshape(-1, flat.shape[-1]), starts)
        groups = stage(outputs, z).map(z)
        groups = jax.tree.map(lambda x: x.reshape(*flat.shape[:2], *x.shape[1:]), groups)
        return groups | {"sample_stats": stats, "observed_data": observed}, flat

    def _seeded(self) -> Callable[..., Any]:
        return handlers.seed(self.model, key(ANY_SEED))

    def _starts(self, strategy: Any, chains: int, rng: np.random.Generator) -> tuple[Sites, Sites]:
        """An unconstrained point of positive density for each chain, and the observed values."""

        def start(seed: jax.Array) -> tuple[Any, ...]:
            guess = handlers.substitute(
                handlers.seed(self.model, key(seed)), substitute_fn=strategy
            )
            density, trace = log_density(guess, (), dict(self.arguments), {})
            z = {
                name: biject_to(site["fn"].support).inv(site["value"])
                for name, site in latent(trace).items()
                if not site["fn"].support.is_discrete
            }
            return z, jnp.isfinite(density), {n: s["value"] for n, s in _observed(trace).items()}

        attempt = stage(start, seeds(rng, chains))
        for _ in range(START_ATTEMPTS):
            z, valid, observed = attempt.map(seeds(rng, chains))
            if not z:
                raise ValueError("The model has no continuous latent site to sample.")
            if valid.any():
                chosen = np.where(valid, np.arange(chains), valid.argmax())
                return jax.tree.map(itemgetter(chosen), z), jax.tree.map(itemgetter(0), observed)
        raise ValueError(
            "The model's density is zero or NaN wherever NUTS tried to start. Look for NaN in the "
            "data, and for observations outside their distribution's support."
        )

    def _potential(self, starts: Sites, forward: bool) -> Staged:
        """NumPyro's own potential, without the search for a start that it is made along with."""
        made = []

        def make(seed: jax.Array) -> None:
            settings = {"model_kwargs": self.arguments, "forward_mode_differentiation": forward}
            made.append(initialize_model(key(seed), self.model, **settings).potential_fn)

        with jax.enable_x64(True):
            jax.eval_shape(make, ANY_SEED)
        return stage(made[0], starts)


@dataclass(frozen=True)
class _StockSampler(Sampler):
    """NumPyro's own defaults. `settings` spells out the options, which may not be hashable."""

    settings: str = ""
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def kernel(self, data: Any) -> NUTS:
        return NUTS(potential_fn=lambda z: self.potential(z, data), **self.options)


def latent(trace: Trace) -> Trace:
    """The sites that are sampled."""
    return {n: s for n, s in trace.items() if s["type"] == "sample" and not s["is_observed"]}


def _observed(trace: Trace) -> Trace:
    return {
        name: site
        for name, site in trace.items()
        if site.get("is_observed") and not site["infer"].get("is_auxiliary")
    }


def _unflattened(flat: np.ndarray, like: Sites) -> Sites:
    """Rows of `flat` cut into sites shaped as the rows of `like`, in JAX's order of keys."""
    ends = np.cumsum([like[name][0].size for name in sorted(like)])
    parts = zip(sorted(like), np.split(flat, ends[:-1], axis=1), strict=True)
    return {name: part.reshape(len(flat), *like[name].shape[1:]) for name, part in parts}
