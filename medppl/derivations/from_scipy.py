"""SciPy's frozen distributions as members of families."""

from typing import Any

import numpy as np
from scipy import stats

from medppl.derivations import domains, families
from medppl.derivations.domains import Domain
from medppl.derivations.members import Member

CONCENTRATIONS = {"gamma": ("a",), "invgamma": ("a",), "beta": ("a", "b"), "chi2": ("df",)}
LOCATION_SCALE = {"loc": domains.REAL, "scale": domains.POSITIVE}
WISHART = {"df": domains.POSITIVE, "scale": domains.POSITIVE_DEFINITE}
STUDENT = {"loc": domains.REAL_VECTOR, "shape": domains.POSITIVE_DEFINITE, "df": domains.POSITIVE}
MATRIX_NORMAL = {
    "mean": domains.REAL_MATRIX,
    "rowcov": domains.POSITIVE_DEFINITE,
    "colcov": domains.POSITIVE_DEFINITE,
}
MULTIVARIATE = {
    "wishart": WISHART,
    "invwishart": WISHART,
    "multivariate_t": STUDENT,
    "matrix_normal": MATRIX_NORMAL,
}

_found_domains: dict[tuple[Any, ...], dict[str, Domain]] = {}


def member_of(frozen: Any) -> Member | None:
    """The member that a frozen distribution is, or None if it is none that can be read."""
    if isinstance(getattr(frozen, "dist", None), stats.rv_continuous | stats.rv_discrete):
        return _univariate(frozen)
    if isinstance(frozen, stats.rv_discrete) and hasattr(frozen, "xk"):
        shares = np.bincount(frozen.xk.astype(int), frozen.pk)
        return Member(families.Finite("rv_discrete", {"pk": domains.SIMPLEX}), {"pk": shares}, ())

    name = type(frozen).__name__.removesuffix("_frozen")
    family: families.Family
    if name == "multivariate_normal":
        own = {"mean": domains.REAL_VECTOR, "cov": domains.POSITIVE_DEFINITE}
        family = families.MultivariateNormal(name, own, "covariance")
        return Member(family, _read(frozen, *own), (), (frozen.dim,), 1)
    if name == "dirichlet":
        own = {"alpha": domains.POSITIVE_VECTOR}
        family = families.Dirichlet(name, own, concentrations=("alpha",))
        return Member(family, _read(frozen, *own), (), frozen.alpha.shape, 1)
    if name == "multinomial":
        family = families.Multinomial(name, {"p": domains.SIMPLEX}, is_discrete=True)
        batch_shape = np.broadcast_shapes(frozen.n.shape, frozen.p.shape[:-1])
        return Member(family, _read(frozen, "n", "p"), batch_shape, frozen.p.shape[-1:], 1)
    if name in MULTIVARIATE:
        own = MULTIVARIATE[name]
        parameters = _read(frozen, *own)
        shape = next(value.shape for value in parameters.values() if value.ndim)
        generator = getattr(stats, name)
        family = families.Multivariate(name, own, generator, shape, points_last=own is WISHART)
        return Member(family, parameters, (), shape, len(shape))
    return None


def _read(frozen: Any, *names: str) -> dict[str, np.ndarray]:
    return {name: np.array(getattr(frozen, name), dtype=float) for name in names}


def _univariate(frozen: Any) -> Member:
    generator = frozen.dist
    name = generator.name
    is_discrete = isinstance(generator, stats.rv_discrete)
    shapes = (generator.shapes or "").replace(",", " ").split()
    defaults = {"loc": 0.0} if is_discrete else {"loc": 0.0, "scale": 1.0}
    given = dict(zip([*shapes, *defaults], frozen.args, strict=False)) | frozen.kwds
    values = {
        each: np.array((defaults | given)[each], dtype=float) for each in [*shapes, *defaults]
    }
    batch_shape = np.broadcast_shapes(*(value.shape for value in values.values()))

    family: families.Family
    if name == "bernoulli" and not values["loc"].any():
        family = families.Finite(name, {"p": domains.PROBABILITY})
        return Member(family, {"p": values["p"]}, batch_shape)
    if name == "norm":
        return Member(families.Normal(name, LOCATION_SCALE, generator), values, batch_shape)
    if name == "truncnorm":
        family = families.StandardisedBounds(
            name, LOCATION_SCALE, generator, families.standardised, ("low", "high")
        )
        values["low"] = values["loc"] + values["scale"] * values.pop("a")
        values["high"] = values["loc"] + values["scale"] * values.pop("b")
        return Member(family, values, batch_shape)
    family = families.LocationScale(
        name,
        _domains(generator, shapes),
        generator,
        limits=("", "n" if name in ("binom", "betabinom") else ""),
        concentrations=CONCENTRATIONS.get(name, ()),
        is_discrete=is_discrete,
    )
    return Member(family, values, batch_shape)


def _domains(generator: Any, shapes: list[str]) -> dict[str, Domain]:
    """The parameters that leave the support alone, found by trying values: SciPy lists none."""
    key = (type(generator), generator.a, generator.b)
    if key in _found_domains:
        return _found_domains[key]
    ones = dict.fromkeys(shapes, 1.0)
    bounds = generator.support(**ones)

    def allows(name: str, value: float) -> bool:
        return generator.support(**ones | {name: value}) == bounds

    found = {}
    for name in shapes:
        if allows(name, -0.5):
            found[name] = domains.REAL
        elif allows(name, 1.5):
            found[name] = domains.POSITIVE
        elif allows(name, 0.5):
            found[name] = domains.PROBABILITY
    if isinstance(generator, stats.rv_continuous):
        found |= {name: domain for name, domain in LOCATION_SCALE.items() if allows(name, 1.5)}
    _found_domains[key] = found
    return found
