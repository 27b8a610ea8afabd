"""What a user claims: independent distributions, or a sequence of conditional ones."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from medppl.derivations import from_numpyro, from_scipy
from medppl.derivations.joint import ControlFlowError, Joint, run_with
from medppl.derivations.members import Member
from medppl.inference.containers import Sites
from medppl.inference.nuts import seeds
from medppl.inference.staging import compiled_by_row
from medppl.inference.user_models import UserModel, latent_sites

MOST_PASSES = 4000  # of a claim that has to be run in Python once for each draw

type Choose = Callable[[str, Member], np.ndarray]
type Mend = Callable[[Member, Sites], Member]  # from a claim and the earlier sites, to the truth
type Mends = Mapping[str, Mend]


class Points(NamedTuple):
    """Values of the claimed sites, each site's log density given the earlier ones, and its members.

    `members` has an entry for each point, or one for all of them. A compiled guide has none.
    """

    values: Sites
    log_densities: Sites
    members: list[dict[str, Member]]

    @property
    def log_q(self) -> np.ndarray:
        return np.sum(list(self.log_densities.values()), axis=0)

    def member(self, name: str, point: int) -> Member:
        return self.members[point % len(self.members)][name]


@dataclass(frozen=True)
class Product:
    """A distribution for each site, none depending on another."""

    members: dict[str, Member]
    auxiliary: frozenset[str] = frozenset()

    def points(self, rng: np.random.Generator, count: int, given: Sites | None = None) -> Points:
        """`count` test points, or those `given`."""
        values = given or {name: q.test_points(rng, count) for name, q in self.members.items()}
        log_densities = {name: q.log_density(values[name]) for name, q in self.members.items()}
        return Points(values, log_densities, [self.members])

    def draws(self, rng: np.random.Generator, count: int) -> Sites:
        """Independent draws."""
        return {name: q.draw(rng, count) for name, q in self.members.items()}


@dataclass(frozen=True)
class Chain:
    """q(z₁) q(z₂ | z₁) …. `run(choose)` visits each site, and goes on with the value chosen.

    `auxiliary` gathers the sites that a guide samples on its way, and the model does not have.
    """

    run: Callable[[Choose], None]
    guide: UserModel | None = None
    auxiliary: set[str] = field(default_factory=set)

    def points(
        self,
        rng: np.random.Generator,
        count: int,
        given: Sites | None = None,
        mends: Mends | None = None,
    ) -> Points:
        """`count` test points, with the sites `given` held. `mends` put right those that follow."""
        rows = [{name: x[i] for name, x in (given or {}).items()} for i in range(count)]
        passes = [self._pass(Member.test_points, rng, row, mends or {}) for row in rows]
        values = {name: np.stack([row[name] for row in rows]) for name in passes[0]}
        log_densities = {
            name: np.concatenate(
                [each[name].log_density(x[i, None]) for i, each in enumerate(passes)]
            )
            for name, x in values.items()
        }
        return Points(values, log_densities, passes)

    def draws(self, rng: np.random.Generator, count: int) -> Sites:
        """Independent draws; at most MOST_PASSES, unless this is a guide that JAX can trace."""
        if self.guide is not None:
            try:
                return _compiled_draws(self.guide, rng, count)
            except jax.errors.JAXTypeError:  # it uses NumPy or `if` on a draw
                pass
        rows: list[Sites] = [{} for _ in range(min(count, MOST_PASSES))]
        for row in rows:
            self._pass(Member.draw, rng, row, {})
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    def _pass(
        self, draw: Callable[..., np.ndarray], rng: np.random.Generator, row: Sites, mends: Mends
    ) -> dict[str, Member]:
        """One run, which fills in the sites that `row` lacks."""
        members: dict[str, Member] = {}

        def choose(name: str, member: Member) -> np.ndarray:
            if name not in row:
                if name in mends:
                    member = mends[name](member, {earlier: row[earlier] for earlier in members})
                row[name] = draw(member, rng, 1)[0]
            members[name] = member
            return row[name]

        self.run(choose)
        if not members:
            raise ValueError("The guide samples no site. Call numpyro.sample for each one claimed.")
        return members


@dataclass(frozen=True)
class CompiledGuide:
    """A guide with NumPyro's `scan` or `cond`, whose sites cannot be visited one by one."""

    guide: UserModel
    auxiliary: frozenset[str] = frozenset()

    def points(self, rng: np.random.Generator, count: int, given: Sites | None = None) -> Points:
        """`count` draws, or the points `given`."""
        values = given or self.draws(rng, count)
        return Points(values, {"": Joint.of(self.guide).log_density(values)}, [])

    def draws(self, rng: np.random.Generator, count: int) -> Sites:
        """Independent draws."""
        return _compiled_draws(self.guide, rng, count)


type Claim = Product | Chain | CompiledGuide


def read(
    claim: Any, arguments: Mapping[str, Any], rng: np.random.Generator
) -> tuple[Claim, Points]:
    """The claim that a dict or a guide makes, and one point from it."""
    stated: Claim
    if isinstance(claim, Mapping) and claim:
        if any(map(_is_function, claim.values())):
            stated = _chain_of_functions(claim)
        else:
            stated = Product({name: member_of(name, each) for name, each in claim.items()})
        return stated, stated.points(rng, 1)
    if not _is_function(claim):
        raise ValueError(
            "A claim must be a guide function, or a dict of site names and SciPy or NumPyro "
            f"distributions; got {claim!r}."
        )
    guide = UserModel(claim, arguments if inspect.signature(claim).parameters else {})
    try:
        stated = _chain_of_guide(guide)
        return stated, stated.points(rng, 1)
    except ControlFlowError:
        stated = CompiledGuide(guide)
        return stated, stated.points(rng, 1)


def member_of(name: str, distribution: Any) -> Member:
    """The member that a SciPy or NumPyro distribution is."""
    if isinstance(distribution, dist.Distribution):
        return from_numpyro.member_of(distribution)
    member = from_scipy.member_of(distribution)
    if member is None:
        raise ValueError(
            f"The claim for {name!r} must be one of SciPy's frozen distributions, such as "
            f"stats.gamma(2, scale=3), or one of NumPyro's; got {type(distribution).__name__}."
        )
    return member


def _is_function(value: Any) -> bool:
    """Distributions can be called too, but are no functions."""
    return callable(value) and not hasattr(value, "log_prob") and not hasattr(value, "rvs")


def _chain_of_functions(claim: Mapping[str, Any]) -> Chain:
    fixed = {name: member_of(name, each) for name, each in claim.items() if not _is_function(each)}

    def run(choose: Choose) -> None:
        state: dict[str, Any] = {}
        for name, each in claim.items():
            member = fixed[name] if name in fixed else member_of(name, each(copied(state)))
            state[name] = choose(name, member)

    return Chain(run)


def _chain_of_guide(guide: UserModel) -> Chain:
    auxiliary = set()

    def run(choose: Choose) -> None:
        def value_of(site: dict[str, Any]) -> np.ndarray | None:
            if site["value"] is not None:
                return None
            if site["infer"].get("is_auxiliary"):
                auxiliary.add(site["name"])
            return choose(site["name"], from_numpyro.member_of(site["fn"]))

        run_with(guide, value_of)

    return Chain(run, guide, auxiliary)


def _compiled_draws(guide: UserModel, rng: np.random.Generator, count: int) -> Sites:
    def one(seed: jax.Array) -> dict[str, Any]:
        trace = guide.trace(lambda _: None, seed)
        return {name: site["value"] for name, site in latent_sites(trace).items()}

    chosen = seeds(rng, count)
    return compiled_by_row(one, chosen)(chosen)


def copied(state: Mapping[str, Any]) -> dict[str, Any]:
    """Values for a user's function, which may write to them. One number comes as a scalar."""
    return {name: np.array(value)[()] for name, value in state.items()}
