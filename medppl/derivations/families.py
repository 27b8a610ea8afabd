"""Families of distributions in NumPy and SciPy, under the parameter names that a claim gave them.

Compiling one of JAX's samplers takes longer than a whole check, so the usual families avoid it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import linalg, special, stats

from medppl.derivations.domains import Domain, cholesky

type Parameters = Mapping[str, np.ndarray]
type Bounds = tuple[Any, Any]
type Shape = tuple[int, ...]


@dataclass(frozen=True)
class Family:
    """`domains` has the parameters that leave the support as it is, and so can be fitted.

    `concentrations` names those that pile the mass against a bound as they near 0.
    """

    name: str
    domains: Mapping[str, Domain]
    concentrations: tuple[str, ...] = field(default=(), kw_only=True)
    is_discrete: bool = field(default=False, kw_only=True)

    def log_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray:
        """At values with axes (point, *batch, *event); the result has axes (point, *batch)."""
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, size: Shape, parameters: Parameters) -> np.ndarray:
        """Draws with axes (*size, *event), where `size` is (count, *batch)."""
        raise NotImplementedError

    def bounds(self, parameters: Parameters) -> Bounds | None:
        """The least and greatest value of each entry, where the support is such a box."""
        return None

    def bounded_by(
        self, lower: np.ndarray, upper: np.ndarray, parameters: Parameters
    ) -> Parameters:
        """The parameters that would move the support's bounds to these, if it has any."""
        return {}

    def stated(self, parameters: Parameters) -> Parameters:
        """The parameters as the claim wrote them."""
        return parameters

    def marginal_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray | None:
        """Each entry's own density at x, where there is a formula for it."""
        return None


@dataclass(frozen=True)
class Univariate(Family):
    """One of SciPy's `generator`s, whose arguments `convert` makes from the parameters.

    `limits` names the parameters that are the support's lower and upper bounds.
    """

    generator: Any
    convert: Callable[..., dict[str, Any]] = dict
    limits: tuple[str, str] = ("", "")

    def log_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray:
        function = self.generator.logpmf if self.is_discrete else self.generator.logpdf
        return function(x, **self.convert(**parameters))

    def draw(self, rng: np.random.Generator, size: Shape, parameters: Parameters) -> np.ndarray:
        return self.generator.rvs(size=size, random_state=rng, **self.convert(**parameters))

    def bounds(self, parameters: Parameters) -> Bounds:
        return self.generator.support(**self.convert(**parameters))

    def bounded_by(
        self, lower: np.ndarray, upper: np.ndarray, parameters: Parameters
    ) -> Parameters:
        return {name: x for name, x in zip(self.limits, (lower, upper), strict=True) if name}

    def marginal_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray | None:
        return None if self.is_discrete else np.exp(self.log_density(x, parameters))


class Normal(Univariate):
    """The commonest family, without the cost of SciPy's checks."""

    def log_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray:
        white = (x - parameters["loc"]) / parameters["scale"]
        return -(white**2) / 2 - np.log(np.sqrt(2 * np.pi) * parameters["scale"])

    def draw(self, rng: np.random.Generator, size: Shape, parameters: Parameters) -> np.ndarray:
        return rng.normal(parameters["loc"], parameters["scale"], size)


class LocationScale(Univariate):
    """A SciPy family as SciPy states it, whose `loc` and `scale` place its support."""

    def bounded_by(
        self, lower: np.ndarray, upper: np.ndarray, parameters: Parameters
    ) -> Parameters:
        if self.is_discrete:
            return super().bounded_by(lower, upper, parameters)
        start, end = self.bounds({**parameters, "loc": np.zeros(()), "scale": np.ones(())})
        if np.isfinite(start).all() and np.isfinite(end).all():
            scale = (upper - lower) / (end - start)
            return {"loc": lower - scale * start, "scale": scale}
        if np.all(start == 0):
            return {"loc": lower}
        if np.isfinite(start).all():
            return {"scale": (lower - parameters["loc"]) / start}
        return {}


def standardised(loc: Any, scale: Any, low: Any, high: Any) -> dict[str, Any]:
    """SciPy's arguments for a normal truncated to [low, high]."""
    return {"a": (low - loc) / scale, "b": (high - loc) / scale, "loc": loc, "scale": scale}


class StandardisedBounds(Univariate):
    """SciPy's truncated normal. It is fitted with its bounds held in the site's own units."""

    def stated(self, parameters: Parameters) -> Parameters:
        return standardised(**parameters)


@dataclass(frozen=True)
class Finite(Family):
    """A Bernoulli or categorical family. Its one parameter holds probabilities or logits."""

    is_discrete: bool = field(default=True, kw_only=True)

    def log_probabilities(self, parameters: Parameters) -> np.ndarray:
        """Of the values 0, 1, …, along the last axis."""
        ((name, domain),) = self.domains.items()
        value = parameters[name]
        if domain.event_dim:
            return special.log_softmax(value, axis=-1) if domain.is_real else np.log(value)
        if domain.is_real:
            return special.log_expit(np.stack([-value, value], axis=-1))
        return np.log(np.stack([1 - value, value], axis=-1))

    def proportional_to(self, log_weights: np.ndarray, parameters: Parameters) -> Parameters:
        """The parameter for these unnormalised log probabilities."""
        ((name, domain),) = self.domains.items()
        if not domain.event_dim:
            return {name: domain.constrain(log_weights[..., 1] - log_weights[..., 0])}
        logits = special.log_softmax(log_weights, axis=-1)
        if domain.is_real:  # logits have a free constant, so keep the claim's
            logits += special.logsumexp(parameters[name], axis=-1, keepdims=True)
        return {name: domain.constrain(logits)}

    def log_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray:
        table = self.log_probabilities(parameters)
        is_chosen = x[..., None] == np.arange(table.shape[-1])
        return np.where(is_chosen, table, -np.inf).max(axis=-1)

    def draw(self, rng: np.random.Generator, size: Shape, parameters: Parameters) -> np.ndarray:
        table = self.log_probabilities(parameters)
        return np.argmax(table + rng.gumbel(size=(*size, table.shape[-1])), axis=-1)

    def bounds(self, parameters: Parameters) -> Bounds:
        return 0, self.log_probabilities(parameters).shape[-1] - 1


@dataclass(frozen=True)
class MultivariateNormal(Family):
    """A multivariate normal. `form` is "covariance", "precision" or "cholesky"."""

    form: str

    def moments(self, parameters: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """The mean, and the lower Cholesky factor of the covariance."""
        mean, matrix = (parameters[name] for name in self.domains)
        if self.form == "cholesky":
            return mean, np.tril(matrix)
        if self.form == "covariance":
            return mean, cholesky(matrix)
        # Factorising the reversed precision gives P = UUᵀ, and so the lower factor U⁻ᵀ.
        upper = cholesky(matrix[..., ::-1, ::-1])[..., ::-1, ::-1]
        return mean, np.linalg.inv(upper).mT

    def with_moments(self, mean: np.ndarray, covariance: np.ndarray) -> Parameters:
        """The parameters for these moments."""
        matrix = covariance
        if self.form == "precision":
            matrix = np.linalg.inv(covariance)
        elif self.form == "cholesky":
            matrix = cholesky(covariance)
        return dict(zip(self.domains, (mean, matrix), strict=True))

    def whitened(self, x: np.ndarray, parameters: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """L⁻¹(x − mean), and the factor L."""
        mean, lower = self.moments(parameters)
        columns = np.moveaxis(x - mean, 0, -1)
        white = linalg.solve_triangular(lower, columns, lower=True, check_finite=False)
        return np.moveaxis(white, -1, 0), lower

    def log_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray:
        white, lower = self.whitened(x, parameters)
        log_volume = np.log(np.sqrt(2 * np.pi) * np.linalg.diagonal(lower)).sum(axis=-1)
        return -np.sum(white**2, axis=-1) / 2 - log_volume

    def draw(self, rng: np.random.Generator, size: Shape, parameters: Parameters) -> np.ndarray:
        mean, lower = self.moments(parameters)
        return mean + np.matvec(lower, rng.normal(size=(*size, lower.shape[-1])))

    def marginal_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray:
        mean, lower = self.moments(parameters)
        return stats.norm.pdf(x, mean, np.linalg.norm(lower, axis=-1))


class Dirichlet(Family):
    """Its one parameter is the vector of concentrations."""

    def log_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray:
        (alpha,) = parameters.values()
        terms = special.xlogy(alpha - 1, x) - special.gammaln(alpha)
        return terms.sum(axis=-1) + special.gammaln(alpha.sum(axis=-1))

    def draw(self, rng: np.random.Generator, size: Shape, parameters: Parameters) -> np.ndarray:
        (alpha,) = parameters.values()
        gammas = rng.gamma(alpha, size=(*size, alpha.shape[-1]))
        return gammas / gammas.sum(axis=-1, keepdims=True)

    def marginal_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray:
        (alpha,) = parameters.values()
        return stats.beta.pdf(x, alpha, alpha.sum(axis=-1, keepdims=True) - alpha)


class Multinomial(Family):
    """Its parameters are the number of trials, and then the probabilities."""

    def log_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray:
        trials, shares = parameters.values()
        terms = special.xlogy(x, shares) - special.gammaln(x + 1)
        return np.where(
            x.sum(axis=-1) == trials, terms.sum(-1) + special.gammaln(trials + 1), -np.inf
        )

    def draw(self, rng: np.random.Generator, size: Shape, parameters: Parameters) -> np.ndarray:
        trials, shares = parameters.values()
        return rng.multinomial(trials.astype(int), shares / shares.sum(-1, keepdims=True), size)


@dataclass(frozen=True)
class Multivariate(Family):
    """One of SciPy's multivariate `generator`s, which take one member of a batch at a time.

    `convert` makes its arguments. The Wisharts have `points_last` in their densities.
    """

    generator: Any
    event_shape: Shape
    convert: Callable[..., dict[str, Any]] = dict
    points_last: bool = False

    def log_density(self, x: np.ndarray, parameters: Parameters) -> np.ndarray:
        result = np.full(x.shape[: x.ndim - len(self.event_shape)], np.nan)
        for index in np.ndindex(result.shape[1:]):
            points = np.moveaxis(x[:, *index], 0, -1 if self.points_last else 0)
            try:
                arguments = self._arguments(parameters, result.shape[1:], index)
                result[:, *index] = self.generator.logpdf(points, **arguments)
            except ValueError:  # SciPy refuses values and parameters outside their domains
                continue
        return result

    def draw(self, rng: np.random.Generator, size: Shape, parameters: Parameters) -> np.ndarray:
        result = np.empty(size + self.event_shape)
        for index in np.ndindex(size[1:]):
            arguments = self._arguments(parameters, size[1:], index)
            drawn = self.generator.rvs(size=size[0], random_state=rng, **arguments)
            result[:, *index] = np.reshape(drawn, (-1, *self.event_shape))
        return result

    def _arguments(self, parameters: Parameters, batch: Shape, index: Shape) -> dict[str, Any]:
        entries = {}
        for name, value in parameters.items():
            event = value.shape[value.ndim - self.domains[name].event_dim :]
            entries[name] = np.broadcast_to(value, batch + event)[index]
        return self.convert(**entries)
