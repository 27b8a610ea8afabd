"""NumPyro's distributions as members of families.

A distribution built outside `jax.enable_x64` holds float32 factors and constants. So only the
arguments that it was given are read, and all else is worked out again from those in float64.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy import special, stats

from medppl.derivations import domains, families
from medppl.derivations.domains import POSITIVE, PROBABILITY, REAL, Domain
from medppl.derivations.families import Bounds, Family, Finite, Parameters, Shape, Univariate
from medppl.derivations.from_scipy import LOCATION_SCALE
from medppl.derivations.members import Member
from medppl.inference.nuts import key, seeds

SHAPE_RATE = {"concentration": POSITIVE, "rate": POSITIVE}
SCALE = {"scale": POSITIVE}
FAMILIES: dict[type, Family] = {
    dist.Normal: families.Normal("Normal", LOCATION_SCALE, stats.norm),
    dist.Laplace: Univariate("Laplace", LOCATION_SCALE, stats.laplace),
    dist.Cauchy: Univariate("Cauchy", LOCATION_SCALE, stats.cauchy),
    dist.StudentT: Univariate("StudentT", {"df": POSITIVE} | LOCATION_SCALE, stats.t),
    dist.HalfNormal: Univariate("HalfNormal", SCALE, stats.halfnorm),
    dist.HalfCauchy: Univariate("HalfCauchy", SCALE, stats.halfcauchy),
    dist.LogNormal: Univariate(
        "LogNormal",
        LOCATION_SCALE,
        stats.lognorm,
        lambda loc, scale: {"s": scale, "scale": np.exp(loc)},
    ),
    dist.Exponential: Univariate(
        "Exponential", {"rate": POSITIVE}, stats.expon, lambda rate: {"scale": 1 / rate}
    ),
    dist.Gamma: Univariate(
        "Gamma",
        SHAPE_RATE,
        stats.gamma,
        lambda concentration, rate: {"a": concentration, "scale": 1 / rate},
        concentrations=("concentration",),
    ),
    dist.InverseGamma: Univariate(
        "InverseGamma",
        SHAPE_RATE,
        stats.invgamma,
        lambda concentration, rate: {"a": concentration, "scale": rate},
        concentrations=("concentration",),
    ),
    dist.Beta: Univariate(
        "Beta",
        {"concentration1": POSITIVE, "concentration0": POSITIVE},
        stats.beta,
        lambda concentration1, concentration0: {"a": concentration1, "b": concentration0},
        concentrations=("concentration1", "concentration0"),
    ),
    dist.Uniform: Univariate(
        "Uniform",
        {},
        stats.uniform,
        lambda low, high: {"loc": low, "scale": high - low},
        ("low", "high"),
    ),
    dist.Pareto: Univariate(
        "Pareto",
        {"alpha": POSITIVE},
        stats.pareto,
        lambda alpha, scale: {"b": alpha, "scale": scale},
        ("scale", ""),
    ),
    dist.Poisson: Univariate(
        "Poisson", {"rate": POSITIVE}, stats.poisson, lambda rate: {"mu": rate}, is_discrete=True
    ),
    dist.BinomialProbs: Univariate(
        "Binomial",
        {"probs": PROBABILITY},
        stats.binom,
        lambda probs, total_count: {"n": total_count.astype(int), "p": probs},
        ("", "total_count"),
        is_discrete=True,
    ),
    dist.BinomialLogits: Univariate(
        "Binomial",
        {"logits": REAL},
        stats.binom,
        lambda logits, total_count: {"n": total_count.astype(int), "p": special.expit(logits)},
        ("", "total_count"),
        is_discrete=True,
    ),
    dist.BernoulliProbs: Finite("Bernoulli", {"probs": PROBABILITY}),
    dist.BernoulliLogits: Finite("Bernoulli", {"logits": domains.LOGIT}),
    dist.CategoricalProbs: Finite("Categorical", {"probs": domains.SIMPLEX}),
    dist.CategoricalLogits: Finite("Categorical", {"logits": domains.LOGITS}),
    dist.Dirichlet: families.Dirichlet(
        "Dirichlet", {"concentration": domains.POSITIVE_VECTOR}, concentrations=("concentration",)
    ),
}
MULTINOMIAL = families.Multinomial("Multinomial", {"probs": domains.SIMPLEX}, is_discrete=True)
TRUNCATED_NORMAL = Univariate(
    "TruncatedNormal", LOCATION_SCALE, stats.truncnorm, families.standardised, ("low", "high")
)
TRUNCATED = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)
MATRIX_FORMS = {
    "covariance_matrix": "covariance",
    "scale_matrix": "covariance",
    "precision_matrix": "precision",
    "rate_matrix": "precision",
    "scale_tril": "cholesky",
}
DOMAINS = [
    (constraints.real, REAL),
    (constraints.real_vector, domains.REAL_VECTOR),
    (constraints.real_matrix, domains.REAL_MATRIX),
    (constraints.positive, POSITIVE),
    (constraints.independent(constraints.positive, 1), domains.POSITIVE_VECTOR),
    (constraints.unit_interval, PROBABILITY),
    (constraints.simplex, domains.SIMPLEX),
    (constraints.lower_cholesky, domains.CHOLESKY),
    (constraints.positive_definite, domains.POSITIVE_DEFINITE),
]


def member_of(distribution: dist.Distribution) -> Member:
    """The member that a NumPyro distribution is."""
    base = distribution
    while type(base) in (dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution):
        base = base.base_dist  # type: ignore[attr-defined]
    shape = distribution.shape()
    family, parameters = _known(base) or _any_other(base, shape)
    is_whole = isinstance(family, _Rebuilt) and family.is_whole
    batch_dims = 0 if is_whole else len(shape) - base.event_dim
    return Member(
        family, parameters, shape[:batch_dims], shape[batch_dims:], distribution.event_dim
    )


def given_matrix(distribution: dist.Distribution) -> str:
    """The name of the matrix that a normal or a Wishart was given, which it stores first."""
    return next(name for name in vars(distribution) if name in MATRIX_FORMS)


def _known(base: Any) -> tuple[Family, Parameters] | None:
    """The family and parameters of a distribution that `families` has."""
    kind = type(base)
    family: Family
    if kind in FAMILIES:
        return FAMILIES[kind], _read(base, FAMILIES[kind], *kind.arg_constraints)
    if kind is dist.MultinomialProbs:
        return MULTINOMIAL, _read(base, MULTINOMIAL, "total_count", "probs")
    if kind in TRUNCATED and type(base.base_dist) is dist.Normal:
        bounds = {"low": getattr(base, "low", -np.inf), "high": getattr(base, "high", np.inf)}
        parameters = _read(base.base_dist, TRUNCATED_NORMAL, "loc", "scale")
        return TRUNCATED_NORMAL, parameters | {n: _trimmed(x, 0) for n, x in bounds.items()}
    if kind is dist.MultivariateNormal:
        name = given_matrix(base)
        own = {"loc": domains.REAL_VECTOR, name: _matrix_domain(name)}
        family = families.MultivariateNormal(kind.__name__, own, MATRIX_FORMS[name])
        parameters = _read(base, family, *own)
        return family, parameters | {"loc": parameters["loc"] + np.zeros(base.event_shape)}
    if kind in (dist.Wishart, dist.InverseWishart):
        name = given_matrix(base.base_dist)
        own = {"concentration": POSITIVE, name: _matrix_domain(name)}
        generator = stats.wishart if kind is dist.Wishart else stats.invwishart
        family = families.Multivariate(
            kind.__name__, own, generator, base.event_shape, _wishart_arguments, points_last=True
        )
        return family, _read(base.base_dist, family, *own)
    return None


def _matrix_domain(name: str) -> Domain:
    return domains.CHOLESKY if MATRIX_FORMS[name] == "cholesky" else domains.POSITIVE_DEFINITE


def _wishart_arguments(concentration: np.ndarray, **given: np.ndarray) -> dict[str, Any]:
    ((name, scale),) = given.items()
    if MATRIX_FORMS[name] == "cholesky":
        scale = scale @ scale.T
    elif MATRIX_FORMS[name] == "precision":
        scale = np.linalg.inv(scale)
    return {"df": float(concentration), "scale": (scale + scale.T) / 2}


def _read(base: Any, family: Family, *names: str) -> dict[str, np.ndarray]:
    return {n: _trimmed(getattr(base, n), family.domains.get(n, REAL).event_dim) for n in names}


def _trimmed(value: Any, event_dim: int) -> np.ndarray:
    """A float64 copy, without the leading axes of length 1 that NumPyro adds for broadcasting."""
    value = np.array(value, dtype=float)
    while value.ndim > event_dim and len(value) == 1:
        value = value[0, ...]
    return value


@dataclass(frozen=True)
class _Rebuilt(Family):
    """Any other distribution, which `build` makes from parameters for NumPyro to evaluate.

    If it `is_whole`, its parameters do not line up with its entries, and the site is one event.
    """

    build: Callable[[Parameters], dist.Distribution]
    is_whole: bool

    def log_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray:
        distribution = self.build(parameters)
        x = x.copy()  # JAX may keep what it is given
        terms = np.where(distribution.support(x), distribution.log_prob(x), -np.inf)  # type: ignore[misc]
        return terms.reshape(len(x), -1).sum(axis=1) if self.is_whole else terms

    def draw(self, rng: np.random.Generator, size: Shape, parameters: Parameters) -> np.ndarray:
        distribution = self.build(parameters)
        if not self.is_whole:
            distribution = distribution.expand(size[1:])
        return np.array(distribution.sample(key(seeds(rng, 1)[0]), size[:1]))

    def bounds(self, parameters: Parameters) -> Bounds | None:
        support: Any = self.build(parameters).support
        if support.event_dim:
            return None
        lower = getattr(support, "lower_bound", -np.inf)
        upper = getattr(support, "upper_bound", np.inf)
        return np.asarray(lower), np.asarray(upper)

    def marginal_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray | None:
        distribution: Any = self.build(parameters)
        if self.is_discrete or distribution.event_dim:
            return None
        return np.where(distribution.support(x), np.exp(distribution.log_prob(x)), 0)


def _any_other(base: Any, shape: Shape) -> tuple[Family, Parameters]:
    parameters: dict[str, np.ndarray] = {}
    found: dict[str, Domain] = {}
    build = _builder(base, "", parameters, found)
    is_whole = not parameters or any("." in name for name in parameters)
    if is_whole:
        found = {
            name: each._replace(event_dim=parameters[name].ndim) for name, each in found.items()
        }
    batch_shape = shape[: len(shape) - base.event_dim]
    family = _Rebuilt(
        type(base).__name__,
        found,
        (lambda values: build(values).expand(batch_shape)) if is_whole else build,
        is_whole,
        is_discrete=bool(base.support.is_discrete),
    )
    return family, parameters


def _builder(
    base: Any, prefix: str, parameters: dict[str, np.ndarray], found: dict[str, Domain]
) -> Callable[[Parameters], dist.Distribution]:
    """A function that makes `base` again from its constructor's arguments.

    Those that can be fitted go into `parameters` and `found`. A nested distribution's have dotted
    names.
    """
    signature = inspect.signature(type(base)).parameters
    names = [name for name in signature if name != "validate_args"]
    attributes = {name: name.replace("base_distribution", "base_dist") for name in names}
    # Alternatives, such as two forms of one matrix, default to None; which was given is unknown.
    is_ambiguous = sum(signature[name].default is None for name in names) > 1
    if is_ambiguous or not all(hasattr(base, each) for each in attributes.values()):
        widened = jax.tree.map(in_double, base) if _is_library(base) else base
        return lambda _: widened

    fixed = {}
    builders = {}
    fitted = []
    for name, attribute in attributes.items():
        value = getattr(base, attribute)
        constraint = base.arg_constraints.get(name)
        domain = next((each for known, each in DOMAINS if known == constraint), None)
        if isinstance(value, dist.Distribution):
            builders[name] = _builder(value, f"{prefix}{name}.", parameters, found)
        elif domain is not None and value is not None:
            parameters[prefix + name] = _trimmed(
                value, np.ndim(value) if prefix else domain.event_dim
            )
            found[prefix + name] = domain
            fitted.append(name)
        else:
            fixed[name] = in_double(value)

    def build(values: Parameters) -> dist.Distribution:
        nested = {name: builder(values) for name, builder in builders.items()}
        return type(base)(**fixed, **nested, **{name: values[prefix + name] for name in fitted})

    return build


def _is_library(distribution: dist.Distribution) -> bool:
    """Whether it is NumPyro's own. A user's class may hold more than its pytree lists."""
    return type(distribution).__module__.startswith("numpyro.")


def in_double(value: Any) -> Any:
    """An array of floats in float64, and anything else as it is."""
    if isinstance(value, jax.Array) and value.dtype == np.float32:
        return value.astype(float)
    if isinstance(value, np.ndarray | np.generic) and value.dtype == np.float32:
        return value.astype(float)
    return value
