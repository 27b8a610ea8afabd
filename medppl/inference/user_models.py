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
from medppl.inference.nuts import Programs, Run, Sampler, key, seeds
from medppl.inference.staging import compiled_by_row, result_shapes

ANY_SEED = np.zeros(2, dtype=np.uint32)
START_ATTEMPTS = 25

type Trace = dict[str, dict[str, Any]]
type Dims = dict[str, list[str]]


class NoStartError(ValueError):
    """NUTS found no point of positive density to start from."""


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
    `arviz.loo` reads, which leaves out masked rows. Factors do not, since they are no likelihood.
    Plates name their dimensions. Each call compiles the model. `nuts_options` go to
    `numpyro.infer.NUTS`.
    """
    run = Run(draws, warmup, chains, progress)
    rng = np.random.default_rng(seed)
    idata, _ = UserModel(model, arguments).sample(run, rng, log_likelihood, **nuts_options)
    return idata


@dataclass(frozen=True)
class UserModel:
    """A NumPyro model and its keyword arguments."""

    model: Callable[..., Any]
    arguments: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not callable(self.model) or not isinstance(self.arguments, Mapping):
            raise ValueError("Pass a NumPyro model, and then a dict of its keyword arguments.")
        # New views keep the user's own arrays out of float64 traces; see `staging`.
        views = {n: x.view() if isinstance(x, np.ndarray) else x for n, x in self.arguments.items()}
        object.__setattr__(self, "arguments", views)

    def trace(self, substitute: Callable[..., Any], seed: Any = ANY_SEED) -> Trace:
        """One run of the model, in which `substitute(site)` gives a site's value, or None."""
        seeded = handlers.seed(self.model, key(seed))
        given = handlers.substitute(seeded, substitute_fn=substitute)
        with numpyro.validation_enabled(False):
            return handlers.trace(given).get_trace(**self.arguments)

    def sample(
        self, run: Run, rng: np.random.Generator, log_likelihood: bool, **options: Any
    ) -> tuple[InferenceData, np.ndarray]:
        """A run of NUTS, and the unconstrained coordinates that it moved in."""
        strategy = options.pop("init_strategy", init_to_uniform)
        starts, observed = self._starts(strategy, run.chains, rng)
        width = sum(x[0].size for x in starts.values())
        width += sum(x.size for x in observed.values() if log_likelihood)
        checks.fits(
            "The draws", (run.chains, run.draws, width), "Lower draws, or set log_likelihood=False."
        )
        potential = self._potential(options.get("forward_mode_differentiation", False))
        sampler = _StockSampler(lambda z, _: potential(z), options=options)
        flat, stats = sampler.run(None, starts, run, rng)

        dims: Dims = {}

        def outputs(z: Any) -> tuple[dict[str, Any], dict[str, Any]]:
            values = constrain_fn(self._seeded(), (), self.arguments, z, return_deterministic=True)
            trace = self.trace(lambda site: values.get(site["name"]))
            dims.update({name: _dims(trace[name]) for name in [*values, *observed]})
            sites = observed_sites(trace) if log_likelihood else {}
            pointwise = {name: site["fn"].log_prob(site["value"]) for name, site in sites.items()}
            return values, pointwise

        z = _unflattened(flat.reshape(-1, flat.shape[-1]), starts)
        results = compiled_by_row(outputs, z)(z)
        values, pointwise = jax.tree.map(
            lambda x: x.reshape(*flat.shape[:2], *x.shape[1:]), results
        )
        groups = {"posterior": values, "sample_stats": stats, "observed_data": observed}
        idata = to_arviz(groups, dims, {})
        unmasked = _log_likelihood(pointwise, dims)
        if unmasked.children:
            idata["log_likelihood"] = unmasked["log_likelihood"]
        return idata, flat

    def _seeded(self) -> Callable[..., Any]:
        return handlers.seed(self.model, key(ANY_SEED))

    def _starts(self, strategy: Any, chains: int, rng: np.random.Generator) -> tuple[Sites, Sites]:
        """An unconstrained point of positive density for each chain, and the observed values."""

        def start(seed: jax.Array) -> tuple[Any, ...]:
            seeded = handlers.seed(self.model, key(seed))
            guess = handlers.substitute(seeded, substitute_fn=strategy)
            density, trace = log_density(guess, (), dict(self.arguments), {})
            z = {
                name: biject_to(site["fn"].support).inv(site["value"])
                for name, site in latent_sites(trace).items()
                if not site["fn"].support.is_discrete
            }
            observed = {name: site["value"] for name, site in observed_sites(trace).items()}
            return z, jnp.isfinite(density), observed

        attempt = compiled_by_row(start, seeds(rng, chains))
        for _ in range(START_ATTEMPTS):
            z, valid, observed = attempt(seeds(rng, chains))
            if not z:
                raise ValueError("The model has no continuous latent site to sample.")
            if valid.any():
                chosen = np.where(valid, np.arange(chains), valid.argmax())
                return jax.tree.map(itemgetter(chosen), z), jax.tree.map(itemgetter(0), observed)
        raise NoStartError(
            "The model's density is zero or NaN wherever NUTS tried to start. Look for NaN in the "
            "data, and for observations outside their distribution's support."
        )

    def _potential(self, forward: bool) -> Callable[[Any], jax.Array]:
        """NumPyro's own potential, without the search for a start that it is made along with."""
        made = []

        def make(seed: jax.Array) -> None:
            settings = {"model_kwargs": self.arguments, "forward_mode_differentiation": forward}
            made.append(initialize_model(key(seed), self.model, **settings).potential_fn)

        result_shapes(make, ANY_SEED)
        return made[-1]


@dataclass(frozen=True)
class _StockSampler(Sampler):
    """NUTS with NumPyro's own defaults, compiled for one run alone."""

    options: Mapping[str, Any] = field(default_factory=dict)

    def kernel(self, data: Any) -> NUTS:
        return NUTS(potential_fn=lambda z: self.potential(z, data), **self.options)

    def programs(self, warmup: int, together: bool) -> Programs:
        return Programs.of(self, warmup, together)


def latent_sites(trace: Trace) -> Trace:
    """The sites that are sampled."""
    return {n: s for n, s in trace.items() if s["type"] == "sample" and not s["is_observed"]}


def observed_sites(trace: Trace) -> Trace:
    """The sites that hold data. A factor holds none."""
    return {
        name: site
        for name, site in trace.items()
        if site.get("is_observed") and not site["infer"].get("is_auxiliary")
    }


def _dims(site: dict[str, Any]) -> list[str]:
    """A name for each axis of a site's value: its plate's, or ArviZ's usual one."""
    shape = jnp.shape(site["value"])
    names = [f"{site['name']}_dim_{axis}" for axis in range(len(shape))]
    plates = [each for each in site["cond_indep_stack"] if each.name not in ("chain", "draw")]
    # A deterministic site does not say how many of its axes lie to the right of its plates.
    event_dims = [site["fn"].event_dim] if site["type"] == "sample" else range(len(shape))
    for event_dim in event_dims:
        axes = {len(shape) - event_dim + plate.dim: plate for plate in plates}
        if all(axis >= 0 and shape[axis] == plate.size for axis, plate in axes.items()):
            return [axes[axis].name if axis in axes else name for axis, name in enumerate(names)]
    return names


def _log_likelihood(pointwise: Sites, dims: Dims) -> InferenceData:
    """The group that `arviz.loo` reads, without masked entries, which are 0 in every draw.

    A site that loses entries has one dimension, labelled by the positions of the rest.
    """
    kept: Sites = {}
    kept_dims: Dims = {}
    coords = {}
    for name, values in pointwise.items():
        is_observed = values.any(axis=(0, 1))
        own = dims[name][: is_observed.ndim]
        if is_observed.all():
            kept[name] = values
            kept_dims[name] = own
        elif is_observed.any():
            is_shared = any(set(own) & set(dims[other]) for other in pointwise if other != name)
            dim = own[0] if len(own) == 1 and not is_shared else f"{name}_observed"
            kept[name] = values[:, :, is_observed]
            kept_dims[name] = [dim]
            coords[dim] = np.flatnonzero(is_observed)
    return to_arviz({"log_likelihood": kept}, kept_dims, coords)


def _unflattened(flat: np.ndarray, like: Sites) -> Sites:
    """Rows of `flat` cut into sites shaped as the rows of `like`, in JAX's order of keys."""
    ends = np.cumsum([like[name][0].size for name in sorted(like)])
    parts = zip(sorted(like), np.split(flat, ends[:-1], axis=1), strict=True)
    return {name: part.reshape(len(flat), *like[name].shape[1:]) for name, part in parts}
