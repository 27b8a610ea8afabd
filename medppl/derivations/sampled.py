"""A claim against draws from the posterior."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs
from scipy.special import logsumexp, ndtri

from medppl import checks
from medppl.derivations.claims import Claim, Product
from medppl.derivations.joint import Joint
from medppl.derivations.judging import Case
from medppl.inference import comparisons
from medppl.inference.comparisons import Gaps
from medppl.inference.containers import InferenceData, Sites, to_arviz
from medppl.inference.exact import POINTS
from medppl.inference.nuts import Run, key, seeds
from medppl.inference.report import CURVE_GRID, Check, Marginals
from medppl.inference.user_models import NoStartError

LEAST_ESS = 400
CURVE_PASSES = 400  # over which a chain's conditional densities are averaged
KL_DRAWS = 2048


@dataclass(frozen=True)
class Sampled:
    """The gaps between a claim and the posterior's draws, and the checks of their chains."""

    idata: InferenceData
    gaps: dict[str, Gaps]
    chains: list[Check]
    marginals: Marginals

    @classmethod
    def of(cls, case: Case, run: Run, options: dict[str, Any]) -> Sampled:
        """By NUTS, with Gibbs steps for any discrete sites."""
        joint = case.joint
        sites = joint.latents | joint.deterministic
        width = sum(math.prod(sites[name].shape) for name in case.names)
        count = run.chains * run.draws
        checks.fits("The draws", (8 * count, width), "Lower draws, or claim fewer sites.")
        options = {"target_accept_prob": 0.9} | options
        if joint.has_discrete_sites:
            idata, coordinates = _gibbs(joint, run, case.rng, options)
        else:
            idata, coordinates = joint.user.sample(run, case.rng, False, **options)
        claimed = case.claim.draws(case.rng, max(2 * count, POINTS))
        if not all(np.isfinite(claimed[name]).any() for name in case.names):
            raise ValueError("The claim's draws are not finite. Check its parameters.")
        sampled = {name: np.asarray(idata["posterior"][name]) for name in case.names}
        gaps, marginals = _compared(case, claimed, sampled)
        diverging = np.asarray(idata["sample_stats"]["diverging"])
        chains = comparisons.chain_checks(coordinates, diverging, LEAST_ESS)
        return cls(idata, gaps, chains, marginals)

    @property
    def has_mixed(self) -> bool:
        return all(row.passed for row in self.chains)

    def could_miss(self, names: list[str], tolerance: float | None) -> str:
        """The errors in these sites that would have passed about one time in twenty."""
        count = sum(len(each.labels) for each in self.gaps.values())
        sizes = []
        for moment in "mean", "spread":
            keys = [f"{name} {moment}" for name in names]
            own = [self.gaps[key] for key in keys if key in self.gaps]
            limits = [
                (comparisons.critical(each, comparisons.LEVEL, count) + 1.645) * each.errors.max()
                for each in own
            ]
            sizes.append((tolerance or 0) + max(limits, default=0))
        return f"an error of {sizes[0]:.2g} sds in a mean, or of {sizes[1]:.1%} in an sd"

    def distance(self) -> dict[str, float]:
        """The worst error in a mean, in the posterior's sds, and in an sd, as a share of it."""
        claimed = self.marginals.claimed
        assert claimed is not None
        sds = self.marginals.sampled.std(axis=0)
        shifts = (claimed.mean(axis=0) - self.marginals.sampled.mean(axis=0))[sds > 0] / sds[
            sds > 0
        ]
        stretches = claimed.std(axis=0)[sds > 0] / sds[sds > 0] - 1
        return {"mean": float(np.abs(shifts).max()), "sd": float(max(stretches, key=abs))}


def kl_divergence(case: Case) -> float:
    """KL(q ‖ p) = log Z − ELBO. Z is by importance sampling from q, which errs on the low side."""
    claim = Product(case.claim.points(case.rng, 1).members[0])
    points = claim.points(case.rng, KL_DRAWS, claim.draws(case.rng, KL_DRAWS))
    gaps = (case.joint.log_density(points.values) - points.log_q)[np.isfinite(points.log_q)]
    if not len(gaps) or not np.isfinite(gaps).all():
        return np.inf
    return float(logsumexp(gaps, b=1 / len(gaps)) - gaps.mean())


def _gibbs(
    joint: Joint, run: Run, rng: np.random.Generator, options: dict[str, Any]
) -> tuple[InferenceData, np.ndarray]:
    """NumPyro's NUTS within Gibbs, which enumerates each discrete entry in turn."""
    if not joint.is_enumerable:
        raise NoStartError("NUTS cannot move a discrete site that has infinitely many values.")
    kernel = DiscreteHMCGibbs(NUTS(joint.user.model, **options))
    mcmc = MCMC(
        kernel,
        num_warmup=run.warmup,
        num_samples=run.draws,
        num_chains=run.chains,
        chain_method="sequential",
        progress_bar=False,
    )
    mcmc.run(key(seeds(rng, 1)[0]), extra_fields=["hmc_state.diverging"], **joint.user.arguments)
    draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    diverging = np.asarray(mcmc.get_extra_fields(group_by_chain=True)["hmc_state.diverging"])
    coordinates = np.dstack([draws[n].reshape(run.chains, run.draws, -1) for n in joint.latents])
    idata = to_arviz({"posterior": draws, "sample_stats": {"diverging": diverging}}, {}, {})
    has_moved = np.ptp(coordinates, axis=(0, 1)) > 0
    return idata, coordinates[..., has_moved | ~has_moved.any()].astype(float)


def _compared(case: Case, claimed: Sites, sampled: Sites) -> tuple[dict[str, Gaps], Marginals]:
    """Gaps between the posterior's draws and the claim's, on the scale of its normal scores.

    That scale makes any right marginal N(0, 1), however skewed or heavy its tails. Ties, as among
    a discrete site's values, are broken at random.
    """
    rng = case.rng
    shapes = {name: x.shape[2:] for name, x in sampled.items()}
    sites = np.array([name for name, shape in shapes.items() for _ in np.ndindex(shape)])
    labels = np.array(
        [f"{n}{list(i) or ''}" for n, shape in shapes.items() for i in np.ndindex(shape)]
    )
    own = np.hstack([claimed[name].reshape(len(claimed[name]), -1) for name in sampled])
    theirs = np.dstack([x.reshape(*x.shape[:2], -1) for x in sampled.values()])
    ordered = np.sort(own, axis=0)

    def scores(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        ranks = [
            rng.integers(
                np.searchsorted(ordered[:, j], values[..., j], "left"),
                np.searchsorted(ordered[:, j], values[..., j], "right"),
                endpoint=True,
            )
            for j in columns
        ]
        return ndtri((np.stack(ranks, axis=-1) + 0.5) / (len(own) + 1))

    # An entry that both hold fixed, as in a Cholesky factor, has nothing to compare.
    is_free = (ordered[0] < ordered[-1]) | ~np.isclose(theirs, ordered[0]).all(axis=(0, 1))
    found = {}
    for name in sampled:
        columns = np.flatnonzero(is_free & (sites == name))
        if len(columns):
            values = list(labels[columns]), scores(theirs, columns), len(own)
            found[f"{name} mean"] = comparisons.means(*values)
            found[f"{name} spread"] = comparisons.spreads(*values)
            found[f"{name} tails"] = comparisons.tails(*values)

    groups = {"correlations": is_free}
    if isinstance(case.claim, Product):
        members = case.claim.members
        groups = {f"{n} correlations": sites == n for n in sampled if members[n].joint_dims}
    for check, is_within in groups.items():
        columns = rng.permutation(np.flatnonzero(is_within & is_free))
        columns = np.sort(columns[: comparisons.MAX_DIRECTIONS])
        if len(columns) > 1:
            both = scores(theirs, columns), scores(own, columns)
            found[check] = comparisons.correlations(list(labels[columns]), *both)

    low, centre, high = np.quantile(own, [0.1587, 0.5, 0.8413], axis=0)
    sd = np.where(high > low, (high - low) / 2, 1)
    curves = sd * _curves(case.claim, shapes, centre + sd * CURVE_GRID[:, None], rng)
    shown = [((x.reshape(-1, len(sd)) - centre) / sd)[:, is_free] for x in (theirs, own)]
    return found, Marginals(list(labels[is_free]), shown[0], shown[1], curves[:, is_free])


def _curves(
    claim: Claim, shapes: dict[str, tuple[int, ...]], grid: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each entry's claimed density on its column of `grid`, or NaN where there is no formula.

    A later site of a chain gets the average of its conditional densities.
    """
    count = max(POINTS // 4, min(CURVE_PASSES, 10**7 // grid.size))
    passes = claim.points(rng, 1 if isinstance(claim, Product) else count).members
    curves = np.full(grid.shape, np.nan)
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    for (name, shape), end in zip(shapes.items(), ends, strict=True):
        columns = slice(end - math.prod(shape), end)
        x = grid[:, columns].reshape(len(grid), *shape)
        members = [each[name].usable for each in passes]
        densities = [q.family.marginal_density(x, q.parameters) for q in members]
        if densities and densities[0] is not None:
            curves[:, columns] = np.mean(np.array(densities), axis=0).reshape(len(grid), -1)
    return curves
