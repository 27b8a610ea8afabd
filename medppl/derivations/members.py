"""A claimed distribution for one site: a family, and values for its parameters."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from medppl.derivations.domains import POSITIVE_DEFINITE
from medppl.derivations.families import Family, Parameters, Shape

# A vague Gamma, Beta or Dirichlet puts nearly all of its draws within rounding of a bound, where
# they show nothing. The density test holds at any point, so points are drawn with concentrations of
# at least one of these. The first still reaches far towards the bound; the second fills the bulk.
LEAST_CONCENTRATIONS = (0.05, 0.5)
ROUNDING_MARGIN = 100  # how far a computation's error may exceed that of storing its result


@dataclass(frozen=True)
class Member:
    """Entries along `batch_shape` are independent. The last `joint_dims` axes are one claim."""

    family: Family
    parameters: Parameters
    batch_shape: Shape
    event_shape: Shape = ()
    joint_dims: int = 0

    @property
    def shape(self) -> Shape:
        return self.batch_shape + self.event_shape

    def changed(self, parameters: Parameters) -> Member:
        """The member with these parameters in place of its own."""
        arrays = {name: np.asarray(value) for name, value in parameters.items()}
        return replace(self, parameters={**self.parameters, **arrays})

    @cached_property
    def invalid(self) -> list[str]:
        """The parameters that lie outside their domains."""
        return [
            name
            for name, domain in self.family.domains.items()
            if not np.isfinite(domain.unconstrain(self.parameters[name])).all()
        ]

    @property
    def has_support(self) -> bool:
        """Whether the parameters that set its bounds leave any value between them."""
        bounds = self.family.bounds(self.usable.parameters)
        return bounds is None or bool(np.all(bounds[0] <= bounds[1]))

    @property
    def usable(self) -> Member:
        """The member, with a plain value such as 1 or I in place of each invalid parameter."""
        if not self.invalid:
            return self
        zeros = {name: np.zeros(self.parameters[name].shape) for name in self.invalid}
        return self.changed({n: self.family.domains[n].constrain(x) for n, x in zeros.items()})

    def log_densities(self, x: np.ndarray) -> np.ndarray:
        """Each entry's log density, with axes (point, *batch). It is NaN for an invalid member."""
        if self.invalid:
            return np.full((len(x), *self.batch_shape), np.nan)
        return self.family.log_density(x, self.parameters)

    def log_density(self, x: np.ndarray) -> np.ndarray:
        """The whole site's log density at each point."""
        return self.log_densities(x).reshape(len(x), -1).sum(axis=1)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Independent draws."""
        drawn = self.family.draw(rng, (count, *self.batch_shape), self.usable.parameters)
        return np.reshape(drawn, (count, *self.shape))

    def test_points(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draws, or for a vague member points that lie clear of its bounds."""
        usable = self.usable
        concentrations = {name: usable.parameters[name] for name in self.family.concentrations}
        if all(np.min(x) >= LEAST_CONCENTRATIONS[-1] for x in concentrations.values()):
            return self.draw(rng, count)
        far, near = (
            usable.changed({n: np.maximum(x, least) for n, x in concentrations.items()})
            for least in LEAST_CONCENTRATIONS
        )
        points = far.draw(rng, count)
        is_replaced = ~np.isfinite(usable.log_density(points)) | (rng.random(count) < 0.5)
        points[is_replaced] = near.draw(rng, count)[is_replaced]
        return points

    def varied_points(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Test points that differ even where a discrete member has nearly all its mass on one."""
        points = self.test_points(rng, count)
        bounds = self.family.bounds(self.usable.parameters)
        if not self.family.is_discrete or bounds is None:
            return points
        lower, upper = bounds
        moved = points + rng.integers(-2, 3, points.shape)
        anywhere = np.floor(lower + rng.random(points.shape) * (upper - lower + 1))
        return np.where(upper - lower < 32, anywhere, np.clip(moved, lower, upper)).astype(int)

    def rounding(self, x: np.ndarray, rng: np.random.Generator, is_single: bool) -> np.ndarray:
        """How the log density at x moves when the parameters move by a unit in their last place.

        With `is_single`, every parameter is taken to have passed through float32.
        """
        moved = {}
        for name, domain in self.family.domains.items():
            value = self.parameters[name]
            eps = np.finfo(np.float32 if is_single or was_single(value) else float).eps
            if name in self.invalid:
                is_singular = domain is POSITIVE_DEFINITE and _is_singular(value, float(eps))
                return np.full(len(x), np.inf if is_singular else 0.0)
            moved[name] = value * (1 - eps * rng.random(value.shape))
        change = self.family.log_density(x, self.changed(moved).parameters) - self.log_densities(x)
        return change.reshape(len(x), -1).sum(axis=1)

    def unconstrained(self) -> np.ndarray:
        """The fitted parameters, unconstrained, with a row for each entry of the batch."""
        entries = math.prod(self.batch_shape)
        columns = [np.zeros((entries, 0))]
        for name, domain in self.family.domains.items():
            value = np.broadcast_to(self.parameters[name], self.batch_shape + self._event(name))
            columns.append(domain.unconstrain(value).reshape(entries, -1))
        return np.hstack(columns)

    def constrained(self, free: np.ndarray) -> Member:
        """The inverse of `unconstrained`."""
        parameters = {}
        for name, domain in self.family.domains.items():
            own, free = np.hsplit(free, [math.prod(self._event(name))])
            parameters[name] = domain.constrain(own.reshape(self.batch_shape + self._event(name)))
        return self.changed(parameters)

    def real_columns(self) -> np.ndarray:
        """Which columns of `unconstrained` are parameters as they stand, and not logs or ratios."""
        sizes = [math.prod(self._event(name)) for name in self.family.domains]
        return np.repeat([domain.is_real for domain in self.family.domains.values()], sizes)

    def _event(self, name: str) -> Shape:
        value = self.parameters[name]
        return value.shape[value.ndim - self.family.domains[name].event_dim :]


def was_single(value: np.ndarray) -> bool:
    """Whether the numbers all fit float32, and are not so short that they would by chance."""
    mantissas, _ = np.frexp(value[np.isfinite(value)])
    fits_single = np.all(mantissas * 2**24 % 1 == 0)
    is_short = np.all(mantissas * 2**12 % 1 == 0)
    return bool(fits_single and not is_short)


def _is_singular(matrix: np.ndarray, eps: float) -> bool:
    """Whether rounding alone could have cost a matrix its positive definiteness."""
    if not np.isfinite(matrix).all():
        return False
    eigenvalues = np.linalg.eigvalsh((matrix + matrix.mT) / 2)
    return bool(np.all(eigenvalues[..., 0] > -ROUNDING_MARGIN * eps * eigenvalues[..., -1]))
