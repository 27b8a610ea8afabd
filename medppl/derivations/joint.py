"""A user's model as a function log p(z, data), and as a simulator."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from numpyro.infer import init_to_uniform
from numpyro.primitives import Messenger

from medppl.derivations import from_numpyro
from medppl.inference.containers import Sites
from medppl.inference.nuts import key, seeds
from medppl.inference.staging import compiled_by_row, in_float64, result_shapes
from medppl.inference.user_models import ANY_SEED, Trace, UserModel, latent_sites, observed_sites

FEW_ROWS = 64
MANY_ROWS = 1024
MOST_NUMBERS = 2**22  # in the sites of the rows that are evaluated side by side
REPAIRS = 40


def in_full_precision[**P, T](check: Callable[P, T]) -> Callable[P, T]:
    """Run a check, and so the user's functions, in float64 and without NumPyro's own validation.

    An invalid parameter or a point outside the support is a finding, not an error or a warning.
    """

    @wraps(check)
    def wrapped(*arguments: P.args, **options: P.kwargs) -> T:
        with numpyro.validation_enabled(False), np.errstate(all="ignore"):
            return in_float64(lambda: check(*arguments, **options))

    return wrapped


class ControlFlowError(Exception):
    """A model has NumPyro's `scan` or `cond`, so it cannot be run a site at a time."""


def run_with(user: UserModel, value_of: Callable[[dict[str, Any]], np.ndarray | None]) -> None:
    """Run a model without compiling it. `value_of(site)` gives a site's value, or leaves it."""

    class Choosing(Messenger):
        def process_message(self, msg: dict[str, Any]) -> None:
            if msg["type"] == "control_flow":
                raise ControlFlowError
            if msg["type"] == "prng_key":
                msg["value"] = key(ANY_SEED)
            if msg["type"] == "sample":
                sample_shape = msg["kwargs"].get("sample_shape", ())
                value = value_of(msg | {"fn": msg["fn"].expand_by(sample_shape)})
                if value is not None:
                    msg["value"] = jax.device_put(value)

    with Choosing():
        user.model(**user.arguments)


@dataclass(frozen=True)
class Joint:
    """`latents` and `observables` have each site's shape and type, in the model's order.

    `data` takes the place of the model's own observations. All data share the `compiled` code.
    """

    user: UserModel
    latents: dict[str, jax.ShapeDtypeStruct]
    observables: dict[str, jax.ShapeDtypeStruct]
    deterministic: dict[str, jax.ShapeDtypeStruct]
    is_enumerable: bool  # whether each discrete latent site has finitely many values
    data: Sites = field(default_factory=dict)
    compiled: dict[Any, Callable[..., Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, user: UserModel) -> Joint:
        """The model's joint density. Arguments in float32 are taken to float64."""
        arguments = {name: from_numpyro.in_double(x) for name, x in user.arguments.items()}
        user = UserModel(user.model, arguments)
        groups: list[dict[str, Any]] = []
        unbounded: list[str] = []

        def placeholder(site: dict[str, Any]) -> jax.Array | None:
            if site["type"] != "sample" or site["value"] is not None:
                return None
            shape = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
            return jnp.zeros(shape, _dtype(site))

        def read(seed: jax.Array) -> None:
            trace = user.trace(placeholder, seed)
            unbounded[:] = [
                name
                for name, site in latent_sites(trace).items()
                if _dtype(site) is int and not site["fn"].has_enumerate_support
            ]
            made = {name: site for name, site in trace.items() if site["type"] == "deterministic"}
            groups[:] = [
                {
                    n: jax.ShapeDtypeStruct(jnp.shape(s["value"]), _dtype(s))
                    for n, s in sites.items()
                }
                for sites in (latent_sites(trace), observed_sites(trace), made)
            ]

        result_shapes(read, ANY_SEED)
        latents, observables, deterministic = groups
        if not latents:
            raise ValueError("The model has no latent site, so there is nothing to claim.")
        return cls(user, latents, observables, deterministic, not unbounded)

    @property
    def size(self) -> int:
        """The count of numbers in the latent and observed sites."""
        return sum(math.prod(site.shape) for site in (self.latents | self.observables).values())

    @property
    def has_discrete_sites(self) -> bool:
        return any(site.dtype == int for site in self.latents.values())

    def observing(self, names: Collection[str]) -> Joint:
        """The model with these latent sites taken as its data."""
        latents = {name: site for name, site in self.latents.items() if name not in names}
        observables = self.observables | {name: self.latents[name] for name in names}
        return replace(self, latents=latents, observables=observables, compiled={})

    def given(self, data: Sites) -> Joint:
        """The model with other observations."""
        return replace(self, data=data)

    def log_density(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """log p at each point along the first axis. A site with one row is held at that value."""
        total = self._evaluated(values)[0]
        return np.where(np.isnan(total), -np.inf, total)

    def derivatives(self, state: Sites) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and Hessian of log p, in the entries of all latent sites in their order."""
        if "derivatives" not in self.compiled:

            def both(row: list[jax.Array], data: Sites) -> tuple[jax.Array, jax.Array]:
                flat, unravel = ravel_pytree(row)

                def log_p(flat: jax.Array) -> jax.Array:
                    return self._terms(dict(zip(self.latents, unravel(flat), strict=True)), data)[0]

                gradient, hessian_times = jax.linearize(jax.grad(log_p), flat)
                return gradient, jax.vmap(hessian_times)(jnp.eye(len(flat)))

            rows = [np.zeros((1, *site.shape)) for site in self.latents.values()]
            self.compiled["derivatives"] = compiled_by_row(both, rows, self.data, side_by_side=True)
        row = [np.asarray(state[name])[None] for name in self.latents]
        gradient, hessian = self.compiled["derivatives"](row, self.data)
        return gradient[0], hessian[0]

    def simulate(self, rng: np.random.Generator, *, new_data: bool = False) -> Sites:
        """A draw of the latent sites from the prior, with the data or with `new_data`.

        A vague prior gives `Member.test_points`, and an improper one a value of about unit size.
        """
        if ("simulator", new_data) in self.compiled:
            drawn = self.compiled["simulator", new_data](seeds(rng, 1), self.data)
            return {name: x[0] for name, x in drawn.items()}
        state: Sites = {}

        def value_of(site: dict[str, Any]) -> np.ndarray | None:
            name = site["name"]
            if name in self.latents or (new_data and name in self.observables):
                state[name] = _drawn(_as_wide_as_its_value(site), rng)
            elif name in self.observables:
                state[name] = self.data.get(name, np.asarray(site["value"]))
            return state.get(name)

        try:
            run_with(self.user, value_of)
        except ControlFlowError:
            self.compiled["simulator", new_data] = self._compiled_simulator(new_data)
            return self.simulate(rng, new_data=new_data)
        return state

    def repaired(self, state: Sites, rng: np.random.Generator) -> Sites | None:
        """A state of positive density, or None if none is found.

        An entry is swapped for a draw from the prior if that leaves fewer terms of log p at −∞.
        """
        state = {name: np.array(state[name]) for name in self.latents}
        for _ in range(REPAIRS):
            proposal = self.simulate(rng)
            for name, value in state.items():
                held = {other: x[None] for other, x in state.items()}
                (total,), (faults,) = self._evaluated(held)
                if np.isfinite(total):
                    return state
                if not self._evaluated(held | {name: proposal[name][None]})[1][0]:
                    return state | {name: proposal[name]}
                entries = rng.permutation(value.size)[:MANY_ROWS]
                rows = np.tile(value.ravel(), (len(entries), 1))
                rows[np.arange(len(entries)), entries] = proposal[name].ravel()[entries]
                _, left = self._evaluated(held | {name: rows.reshape(-1, *value.shape)})
                better = entries[left < faults]
                value.flat[better] = proposal[name].flat[better]
        return None

    def _evaluated(self, values: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """log p, and the number of its terms that are not finite."""
        count = max(len(values[name]) for name in self.latents)
        is_long = count > MANY_ROWS and self.size * MANY_ROWS < MOST_NUMBERS
        length = MANY_ROWS if is_long else FEW_ROWS
        parts = []
        for start in range(0, count, length):
            index = np.arange(start, start + length)
            rows = {
                name: np.take(values[name], index, axis=0, mode="clip").astype(site.dtype)
                for name, site in self.latents.items()
            }
            if length not in self.compiled:
                self.compiled[length] = compiled_by_row(
                    self._terms, rows, self.data, side_by_side=True, optimised=is_long
                )
            parts.append(self.compiled[length](rows, self.data))
        totals, faults = zip(*parts, strict=True)
        return np.concatenate(totals)[:count], np.concatenate(faults)[:count]

    def _terms(self, state: dict[str, Any], data: Sites) -> tuple[jax.Array, jax.Array]:
        values = state | data
        trace = self.user.trace(lambda site: values.get(site["name"]))
        terms = [_log_terms(site) for site in trace.values() if site["type"] == "sample"]
        total = sum((each.sum() for each in terms), jnp.zeros(()))
        faults = sum(((~jnp.isfinite(each)).sum() for each in terms), jnp.zeros((), int))
        return total, faults

    def _compiled_simulator(self, new_data: bool) -> Callable[..., Any]:
        def simulate(seed: jax.Array, data: Sites) -> dict[str, Any]:
            def value_of(site: dict[str, Any]) -> Any:
                if site["name"] in self.observables and new_data:
                    return _as_wide_as_its_value(site).sample(numpyro.prng_key())
                if isinstance(site.get("fn"), dist.ImproperUniform):
                    return init_to_uniform(site)
                return data.get(site["name"])

            trace: Trace = self.user.trace(value_of, seed)
            return {name: trace[name]["value"] for name in self.latents | self.observables}

        return compiled_by_row(simulate, ANY_SEED[None], self.data)


def _dtype(site: dict[str, Any]) -> type:
    return int if site["type"] == "sample" and site["fn"].support.is_discrete else float


def _as_wide_as_its_value(site: dict[str, Any]) -> dist.Distribution:
    """A site's distribution, expanded over observations that it is only broadcast against."""
    distribution = site["fn"]
    if not site["is_observed"]:
        return distribution
    shape = np.broadcast_shapes(distribution.shape(), jnp.shape(site["value"]))
    return distribution.expand(shape[: len(shape) - distribution.event_dim])


def _drawn(distribution: Any, rng: np.random.Generator) -> np.ndarray:
    try:
        return from_numpyro.member_of(distribution).test_points(rng, 1)[0, ...]
    except ValueError as error:  # NumPy cannot draw a count of 10¹⁹, nor anything from NaN
        raise OverflowError(f"The model could not be simulated: {error}") from error
    except NotImplementedError:  # it is improper
        transform = dist.biject_to(distribution.support)
        return np.array(transform(rng.normal(size=transform.inverse_shape(distribution.shape()))))


def _log_terms(site: dict[str, Any]) -> jax.Array:
    """A site's terms of log p, which are −∞ outside its support."""
    distribution = site["fn"]
    value = site["value"]
    if type(distribution) is dist.MultivariateNormal and distribution.scale_tril.dtype != float:
        name = from_numpyro.given_matrix(distribution)  # factorise it again, in float64
        matrix = jnp.asarray(getattr(distribution, name), float)
        distribution = dist.MultivariateNormal(distribution.loc, **{name: matrix})
    with numpyro.validation_enabled(True):  # of the value alone, and so minding masks
        terms = distribution.log_prob(value)
    if not site["is_observed"]:
        terms = jnp.where(distribution.support(value), terms, -jnp.inf)
    if isinstance(distribution, dist.ExpandedDistribution):
        distribution = distribution.base_dist
    if isinstance(distribution, dist.BernoulliProbs) and site["is_observed"]:
        # NumPyro keeps a probability away from 0 and 1, but an indicator means what it says.
        terms = jnp.where(distribution.probs == 1.0 - value, -jnp.inf, terms)
    return terms if site["scale"] is None else site["scale"] * terms
