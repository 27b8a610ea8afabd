"""The exact checks of one claim on one data set: which of them apply, and what they find."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from medppl import checks
from medppl.derivations import claims, corrections, density, laplace, mean_field
from medppl.derivations.claims import Claim, Points, Product
from medppl.derivations.density import HeldClaim, Verdict, row_of
from medppl.derivations.joint import Joint
from medppl.derivations.members import Member
from medppl.inference.containers import Sites
from medppl.inference.exact import POINTS

KINDS = ("exact", "mean-field", "laplace")
QUICK_PASSES = 4  # of a chain on one of many data sets; two points would almost surely do
PRIOR_DRAWS = 16


@dataclass(frozen=True)
class Judgement:
    """The `verdict` on the sites `tested`, and words for how they were."""

    verdict: Verdict
    tested: list[str]
    covered: str


@dataclass(frozen=True)
class Case:
    """A claim about a model. `names` are the model's sites that it speaks of.

    A case that `is_quick` is one of many, and so takes few points. `witness` is a state that its
    data were simulated from, and `rivals()` are the claims made of those data moved by rounding.
    """

    joint: Joint
    claim: Claim
    names: list[str]
    rng: np.random.Generator
    is_quick: bool = False
    witness: Sites | None = None
    rivals: Callable[[], Iterable[Claim]] = tuple

    @classmethod
    def of(
        cls, joint: Joint, stated: Any, arguments: Mapping[str, Any], rng: np.random.Generator
    ) -> Case:
        """The case for a user's claim, refused unless the model has each site in the same shape."""
        claim, point = claims.read(stated, arguments, rng)
        sites = joint.latents | joint.deterministic
        names = [name for name in point.values if name in sites or name not in claim.auxiliary]
        for name in names:
            checks.choice("Each claimed site", name, sites)
            shape = point.values[name].shape[1:]
            if shape != sites[name].shape:
                raise ValueError(
                    f"The site {name!r} has shape {sites[name].shape} in the model, but {shape} in "
                    "the claim."
                )
            is_discrete = point.values[name].dtype.kind != "f"
            if name in joint.latents and is_discrete != (sites[name].dtype == int):
                kinds = ("continuous", "discrete")
                raise ValueError(
                    f"The site {name!r} is {kinds[not is_discrete]} in the model, but "
                    f"{kinds[is_discrete]} in the claim."
                )
        return cls(joint, claim, names, rng)

    @property
    def is_complete(self) -> bool:
        """Whether the claim is of all latent sites and no others."""
        return set(self.names) == set(self.joint.latents)

    def judged(self, kind: str) -> Judgement:
        """The exact checks for one of KINDS."""
        if kind == "mean-field":
            return self._as_mean_field()
        if kind == "laplace":
            return self._as_laplace()
        if isinstance(self.claim, Product):
            return self._as_marginals(self.claim)
        if not self.is_complete:
            return Judgement(Verdict([]), [], "")
        covered = f"{', '.join(self.names)}, jointly, by the density test"
        return Judgement(self.density_verdict({}), self.names, covered)

    def density_verdict(self, held: Sites) -> Verdict:
        """The density test with the other sites `held`, and on failure what is wrong."""
        problem = HeldClaim(self.joint, self.claim, self.rng, held)
        points, verdict = self._tested(problem)
        verdict = self._allowing_rounding(verdict, problem, points)
        return corrections.diagnosed(problem, points, verdict) if verdict.failed else verdict

    def _tested(self, problem: HeldClaim) -> tuple[Points, Verdict]:
        is_slow = self.is_quick and not isinstance(self.claim, Product)
        points = self.claim.points(self.rng, QUICK_PASSES if is_slow else POINTS)
        return points, density.density_test(problem, points, self.witness, is_quick=self.is_quick)

    def _allowing_rounding(
        self, verdict: Verdict, problem: HeldClaim, points: Points | None = None
    ) -> Verdict:
        if verdict.passed:
            return verdict
        points = points or problem.claim.points(self.rng, POINTS)
        return verdict.allowing(density.rounding(problem, points, self.rivals()))

    def _as_marginals(self, claim: Product) -> Judgement:
        """A marginal is a conditional too, if the model ties it to nothing else."""
        tested = [name for name in self.names if name in self.joint.latents]
        held: Sites = {}
        verdict = Verdict([])
        if self.is_complete:
            _, verdict = self._tested(HeldClaim(self.joint, claim, self.rng))
        if not (verdict.rows and verdict.passed):
            tested, held = _independent(self.joint, {n: claim.members[n] for n in tested}, self.rng)
            alone = Product({name: claim.members[name] for name in tested})
            part = replace(self, claim=alone, names=tested, witness=None if held else self.witness)
            verdict = part.density_verdict(held) if tested else Verdict([])
        verdict = replace(verdict, constant=None) if held else verdict
        covered = f"{', '.join(tested)}, independent of all else in the model, by the density test"
        return Judgement(verdict, tested, covered)

    def _as_mean_field(self) -> Judgement:
        factors = self._factors("mean-field")
        problem = HeldClaim(self.joint, Product(factors), self.rng)
        verdict, efforts, hidden = mean_field.mean_field_test(problem, factors)
        verdict = self._allowing_rounding(verdict, problem)
        if verdict.failed:
            seed = int(self.rng.integers(2**32))
            verdict = mean_field.diagnosed(self.joint, factors, verdict, efforts, seed)
        covered = f"{', '.join(self.names)}, as mean-field factors, each given the others"
        if hidden > density.TOLERANCE:
            covered += f", by sampling that could have missed a gap of {hidden:.2g} nats"
        return Judgement(verdict, self.names, covered)

    def _as_laplace(self) -> Judgement:
        members = self._factors("laplace")
        verdict = laplace.laplace_test(self.joint, members)
        verdict = self._allowing_rounding(
            verdict, HeldClaim(self.joint, Product(members), self.rng)
        )
        if verdict.failed:
            verdict = laplace.diagnosed(self.joint, members, verdict)
        covered = f"{', '.join(self.names)}, as a Laplace approximation, by its mode and curvature"
        return Judgement(verdict, self.names, covered)

    def _factors(self, kind: str) -> dict[str, Member]:
        """The claim's distribution for each site, which an approximation gives apart."""
        if not self.is_complete:
            raise ValueError(
                f"kind={kind!r} needs a claim for each latent site and no other: "
                f"{', '.join(self.joint.latents)}."
            )
        passes = self.claim.points(self.rng, 2 * QUICK_PASSES).members
        is_fixed = all(
            np.array_equal(value, each[name].parameters[parameter], equal_nan=True)
            for each in passes[1:]
            for name, member in passes[0].items()
            for parameter, value in member.parameters.items()
        )
        if not passes or not is_fixed or set(passes[0]) != set(self.names):
            raise ValueError(
                f"kind={kind!r} needs a distribution for each site that depends on no other. Pass "
                "them in a dict."
            )
        return passes[0]


def _independent(
    joint: Joint, members: dict[str, Member], rng: np.random.Generator
) -> tuple[list[str], Sites]:
    """The claimed sites whose separate entries the model ties to nothing, and values for the rest.

    An entry is independent of all else if two states' total log p stays as it is when they swap it.
    """
    if len(joint.latents) == 1 and all(q.joint_dims == len(q.shape) for q in members.values()):
        return list(members), {}
    states = {name: q.varied_points(rng, PRIOR_DRAWS) for name, q in members.items()}
    unclaimed = [name for name in joint.latents if name not in members]
    drawn = [joint.simulate(rng) for _ in range(PRIOR_DRAWS if unclaimed else 0)]
    for name in unclaimed:
        states[name] = np.stack([each[name] for each in drawn])
        if states[name].dtype.kind == "f":  # a scale drawn from a wide prior would hide every tie
            half = states[name][::2].T
            half *= 10 ** rng.uniform(-8, 0, half.shape[-1])
    if np.isfinite(joint.log_density(states)).sum() < 2:
        for row in range(QUICK_PASSES):
            for name, value in (joint.repaired(row_of(states, row), rng) or {}).items():
                states[name][row] = value
    log_p = joint.log_density(states)
    finite = np.flatnonzero(np.isfinite(log_p))
    if not len(finite):
        return ([], {}) if unclaimed else (list(members), {})

    first, second = rng.choice(finite, (2, POINTS))
    a = {name: x[first] for name, x in states.items()}
    b = {name: x[second] for name, x in states.items()}
    rounding = 1e-9 + 1e-11 * (np.abs(log_p[first]) + np.abs(log_p[second]))

    def is_independent(name: str, joint_dims: int) -> bool:
        shape = a[name].shape
        is_swapped = rng.random(shape[: len(shape) - joint_dims] + (1,) * joint_dims) < 0.5
        total = joint.log_density(a | {name: np.where(is_swapped, b[name], a[name])})
        total += joint.log_density(b | {name: np.where(is_swapped, a[name], b[name])})
        return bool(np.all(np.abs(total - log_p[first] - log_p[second]) < rounding))

    tested = [name for name, member in members.items() if is_independent(name, member.joint_dims)]
    best = row_of(states, int(np.argmax(log_p)))
    return tested, {name: value for name, value in best.items() if name not in tested}
