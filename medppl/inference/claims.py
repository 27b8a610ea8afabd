"""`validate_model`: anyone's closed form against its NumPyro model."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import ndtri

from medppl import checks
from medppl.inference import comparisons, exact
from medppl.inference.containers import Sites
from medppl.inference.exact import POINTS, LogDensity
from medppl.inference.nuts import Run, seeds
from medppl.inference.report import Marginals, Report, table_of
from medppl.inference.staging import compiled_by_row, result_shapes
from medppl.inference.user_models import ANY_SEED, UserModel, latent_sites

LEAST_ESS = 400


def validate_model(
    model: Callable[..., Any],
    arguments: Mapping[str, Any],
    claim: Mapping[str, dist.Distribution] | Callable[..., Any],
    *,
    tolerance: float | None = None,
    draws: int = 4000,
    warmup: int = 500,
    chains: int = 4,
    seed: int | None = 0,
    progress: bool = True,
    **nuts_options: Any,
) -> Report:
    """Check a claimed posterior of `model(**arguments)`. See docs/validation.md.

    Every claimed quantity is compared with NUTS in mean, spread and tails. The exact density test
    is added for a guide that covers every latent site, and for those sites of a dict that the model
    makes independent of all else. The report's `covered` says which reading the claim got.

    Parameters
    ----------
    claim : a NumPyro distribution for each of some sites, read as its marginal; or a guide, which
        takes the model's arguments or none, and samples the sites jointly.
    tolerance : marks the claim as approximate. It then gets no density test, and its means may be
        out by this many sds and its sds by this share, beyond Monte Carlo error.
    draws, warmup, chains, nuts_options : as for `sample_model`.
    """
    run = Run(checks.count("draws", draws, least=4), warmup, chains, progress)
    if tolerance is not None:
        checks.number("tolerance", tolerance, least=0)
    rng, user = np.random.default_rng(seed), UserModel(model, arguments)
    stated = _Claim.of(claim, arguments)
    shapes, latents = _shapes(user)
    names = stated.checked_names(shapes)
    width = sum(int(np.prod(shapes[name])) for name in names)
    checks.fits("The draws", (8 * chains * draws, width), "Lower draws, or claim fewer sites.")
    claimed = stated.draws(rng, max(2 * chains * draws, POINTS))
    idata, coordinates = user.sample(run, rng, False, **{"target_accept_prob": 0.9} | nuts_options)
    sampled = {name: x.values for name, x in idata["posterior"].data_vars.items()}

    rows, log_evidence, tested, hints = [], None, list[str](), dict[str, str]()
    if tolerance is None and (stated.marginals or set(names) == set(latents)):
        tested, points, log_p = _testable(
            user, stated, claimed, {n: sampled[n] for n in latents}, rng
        )
    if tested:
        log_q = stated.log_density(points, tested)
        check, constant, hints = exact.density_test(log_p, log_q, points, tested, exact.TOLERANCE)
        rows.append(check)
        log_evidence = constant if check.passed and set(tested) == set(latents) else None

    found, marginals = _compared(stated, {n: claimed[n] for n in names}, sampled, rng)
    rows += comparisons.judged(found, comparisons.LEVEL, tolerance)
    rows += comparisons.chain_checks(
        coordinates, idata["sample_stats"]["diverging"].values, LEAST_ESS
    )
    covered = _covered(stated, names, tested, latents, tolerance)
    table = table_of({None: rows})
    return Report(table, covered, tuple(hints.values()), idata, {None: marginals}, log_evidence)


@dataclass(frozen=True)
class _Claim:
    """A guide, and the distributions that it was made from, if the claim was a dict."""

    guide: UserModel
    marginals: Mapping[str, dist.Distribution] = field(default_factory=dict)

    @classmethod
    def of(cls, claim: Any, arguments: Mapping[str, Any]) -> _Claim:
        if callable(claim) and not isinstance(claim, dist.Distribution):
            return cls(UserModel(claim, arguments if inspect.signature(claim).parameters else {}))
        given = claim.values() if isinstance(claim, Mapping) else []
        if not given or not all(isinstance(each, dist.Distribution) for each in given):
            raise ValueError(
                "claim must be a guide function, or a dict of site names and NumPyro distributions."
            )
        marginals = {name: jax.tree.map(_in_float64, each) for name, each in claim.items()}

        def guide() -> None:
            for name, each in marginals.items():
                numpyro.sample(name, each)

        return cls(UserModel(guide, {}), marginals)

    def checked_names(self, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
        """The claimed sites, refused unless the model has each in the same shape."""
        own, names = _shapes(self.guide)
        if not names:
            raise ValueError("The guide samples no site. Call numpyro.sample for each one claimed.")
        for name in names:
            checks.choice("Each claimed site", name, shapes)
            if own[name] != shapes[name]:
                raise ValueError(
                    f"The site {name!r} has shape {shapes[name]} in the model, but {own[name]} in "
                    "the claim."
                )
        return names

    def draws(self, rng: np.random.Generator, count: int) -> Sites:
        """Draws of every site, a guide's auxiliary ones included."""

        def one(seed: jax.Array) -> dict[str, Any]:
            trace = self.guide.trace(lambda _: None, seed)
            return {name: s["value"] for name, s in latent_sites(trace).items()}

        chosen = seeds(rng, count)
        drawn = compiled_by_row(one, chosen)(chosen)
        if not all(np.isfinite(x).all() for x in drawn.values()):
            raise ValueError("The claim's draws are not finite. Check its parameters.")
        return drawn

    def log_density(self, points: Sites, tested: list[str]) -> LogDensity:
        """log q of the sites `tested`; a guide is tested whole or not at all."""

        def of_marginals(values: dict[str, Any]) -> jax.Array:
            return jnp.array([jnp.sum(self.marginals[n].log_prob(values[n])) for n in tested]).sum()

        return compiled_by_row(of_marginals if self.marginals else _log_density(self.guide), points)


def _in_float64(leaf: Any) -> Any:
    return np.array(leaf, dtype=float) if np.asarray(leaf).dtype.kind == "f" else leaf


def _testable(
    user: UserModel, claim: _Claim, claimed: Sites, sampled: Sites, rng: np.random.Generator
) -> tuple[list[str], Sites, LogDensity]:
    """The sites that the density test can judge, the points to judge them at, and log p."""
    chosen = rng.integers(next(iter(sampled.values())).shape[:2], size=(2, POINTS, 2))
    a, b = ({name: x[tuple(at.T)] for name, x in sampled.items()} for at in chosen)
    staged = compiled_by_row(_log_density(user), a)

    def log_p(points: Sites) -> np.ndarray:
        return staged({name: points[name] for name in sampled})

    def independent(name: str, whole: int) -> bool:
        """Whether two draws' total log p stays as it is when they swap some of a site's parts."""
        shape = a[name].shape
        swap = rng.random(shape[: len(shape) - whole] + (1,) * whole) < 0.5
        first, second = np.where(swap, b[name], a[name]), np.where(swap, a[name], b[name])
        change = log_p(a | {name: first}) + log_p(b | {name: second}) - log_p(a) - log_p(b)
        return bool(np.all(np.abs(change) < exact.TOLERANCE / 10))

    if not claim.marginals:
        return list(sampled), {name: x[:POINTS] for name, x in claimed.items()}, log_p
    tested = [n for n, q in claim.marginals.items() if n in sampled and independent(n, q.event_dim)]
    held = {name: np.repeat(x[:1], POINTS, axis=0) for name, x in a.items()}
    return tested, held | {name: claimed[name][:POINTS] for name in tested}, log_p


def _compared(
    claim: _Claim, claimed: Sites, sampled: Sites, rng: np.random.Generator
) -> tuple[dict[str, comparisons.Gaps], Marginals]:
    """Gaps between NUTS and the claim, on the scale of the claim's normal scores.

    That scale makes any right marginal N(0, 1), however skewed or heavy its tails.
    """
    sites = np.array([name for name, x in claimed.items() for _ in range(x[0].size)])
    labels = np.array(
        [f"{n}{list(i) or ''}" for n, x in claimed.items() for i in np.ndindex(x.shape[1:])]
    )
    own = np.hstack([x.reshape(len(x), -1) for x in claimed.values()])
    theirs = np.dstack([sampled[n].reshape(*sampled[n].shape[:2], -1) for n in claimed])
    ordered = np.sort(own, axis=0)

    def scores(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        ranks = [
            np.searchsorted(ordered[:, j], values[..., j], "left")
            + np.searchsorted(ordered[:, j], values[..., j], "right")
            for j in columns
        ]
        return ndtri((np.stack(ranks, axis=-1) + 1) / (2 * len(own) + 2))

    # An entry that both hold fixed, as in a Cholesky factor, has nothing to compare.
    free = (ordered[0] < ordered[-1]) | ~np.isclose(theirs, ordered[0]).all(axis=(0, 1))
    found = {}
    for name in claimed:
        if len(at := np.flatnonzero(free & (sites == name))):
            values = list(labels[at]), scores(theirs, at), len(own)
            found[f"{name} mean"] = comparisons.means(*values)
            found[f"{name} spread"] = comparisons.spreads(*values)
            found[f"{name} tails"] = comparisons.tails(*values)

    joint = {f"{n} correlations": sites == n for n, q in claim.marginals.items() if q.event_dim}
    for check, within in (joint if claim.marginals else {"correlations": free}).items():
        at = np.sort(rng.permutation(np.flatnonzero(within & free))[: comparisons.MAX_DIRECTIONS])
        if len(at) > 1:
            both = scores(theirs, at), scores(own, at)
            found[check] = comparisons.correlations(list(labels[at]), *both)

    low, centre, high = np.quantile(own[:, free], [0.1587, 0.5, 0.8413], axis=0)
    sd = np.where(high > low, (high - low) / 2, 1)
    shown = ((x.reshape(-1, len(free))[:, free] - centre) / sd for x in (theirs, own))
    return found, Marginals(list(labels[free]), *shown)


def _covered(
    claim: _Claim, names: list[str], tested: list[str], latents: list[str], tolerance: float | None
) -> str:
    """Which reading the claim got."""
    rest, unclaimed = ([n for n in a if n not in b] for a, b in ((names, tested), (latents, names)))
    parts = []
    if tested:
        reading = "independent of all else in the model" if claim.marginals else "jointly"
        parts += [f"{', '.join(tested)}, {reading}, by the density test and against NUTS."]
    if rest and tolerance is not None:
        parts += [f"{', '.join(rest)}, as an approximation within {tolerance:g}, against NUTS."]
    elif rest:
        reason = (
            "the model ties them to other quantities" if claim.marginals else "sites are left out"
        )
        parts += [f"{', '.join(rest)}, as marginals, against NUTS alone, since {reason}."]
    if unclaimed:
        parts += [f"Nothing is claimed of {', '.join(unclaimed)}."]
    return " ".join(parts)


def _shapes(user: UserModel) -> tuple[dict[str, tuple[int, ...]], list[str]]:
    names: list[str] = []

    def values(seed: jax.Array) -> dict[str, Any]:
        trace = user.trace(numpyro.infer.init_to_uniform, seed)
        names[:] = [n for n, s in latent_sites(trace).items() if not s["infer"].get("is_auxiliary")]
        made = [name for name, site in trace.items() if site["type"] == "deterministic"]
        return {name: trace[name]["value"] for name in names + made}

    return {name: x.shape for name, x in result_shapes(values, ANY_SEED).items()}, names


def _log_density(user: UserModel) -> Callable[[Any], jax.Array]:
    def log_density(values: Any) -> jax.Array:
        return numpyro.infer.util.log_density(user.model, (), dict(user.arguments), values)[0]

    return log_density
