"""One MED update: its NumPyro model, and draws from that or from the closed form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from medppl.algebra.gaussian import Gaussian
from medppl.inference import comparisons, med_checks
from medppl.inference.containers import Sites
from medppl.inference.exact import POINTS, TOLERANCE
from medppl.inference.med_checks import intercept_sd
from medppl.inference.nuts import Draws, Run, Sampler, log_joint
from medppl.inference.report import Findings, Marginals
from medppl.inference.span import Span, lower_root, padded
from medppl.med.batch import Batch
from medppl.med.posterior import MEDPosterior
from medppl.models import med_model, roughness_matrix

FEW_MARGINS = 96
MOST_MARGINS = 512
LEAST_ESS = 2000


@dataclass(frozen=True)
class MEDUpdate:
    """The `posterior` that `batch` made of `before`. NUTS is preconditioned by `guess`."""

    posterior: MEDPosterior
    before: MEDPosterior
    batch: Batch
    guess: Gaussian

    sites: ClassVar = ("theta", "b", "gamma", "lambda")
    default_draws: ClassVar = 4000
    default_tolerance: ClassVar = TOLERANCE

    @classmethod
    def of(cls, posterior: MEDPosterior) -> MEDUpdate:
        if posterior.previous is None or posterior.batch is None:
            raise ValueError(
                "This is a prior, with no update to sample or check. Call medppl.update first; "
                "sample(posterior, prior=True) then draws from the prior too."
            )
        return cls(posterior, posterior.previous, posterior.batch, posterior.gaussian)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of scores and of features."""
        return 1, len(self.posterior.mean)

    @property
    def n_margins(self) -> int:
        return len(self.posterior.y)

    @property
    def has_flat_prior(self) -> bool:
        return bool(np.isinf(self.before.intercept_sd))

    def model(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        """`med_model` and its arguments. The closed form's own μ, G and M are not among them."""
        mean = self.before.mean.copy()
        lower = lower_root(self.before.gaussian.root)
        with jax.enable_x64(True):  # or NumPyro would round the mean to single precision
            prior = dist.MultivariateNormal(mean, scale_tril=lower)
        return med_model, self._arguments(self.batch.X) | {"theta_prior": jax.device_get(prior)}

    def exact_draws(self, shape: tuple[int, ...], rng: np.random.Generator) -> Draws:
        """Independent draws of θ, b and λ from the closed form."""
        posterior = self.posterior
        root = self.posterior.gaussian.root
        theta = posterior.mean + rng.normal(size=(*shape, len(root))) @ root.T
        b = rng.normal(posterior.intercept, intercept_sd(posterior), shape)
        return Draws(
            {"theta": theta, "b": b, "lambda": rng.exponential(posterior.lambda_mean, shape)}
        )

    def prior(self) -> MEDUpdate:
        """The same batch with every multiplier at 0, so that its exact draws are the prior's."""
        return MEDUpdate.of(self.posterior.before_update())

    def nuts_draws(self, run: Run, rng: np.random.Generator) -> Draws:
        """NUTS on `med_model`, with the closed form as a preconditioner and no more.

        It moves θ within the span of the batch's rows, and up to MOST_MARGINS margins.
        """
        posterior = self.posterior
        batch = self.batch
        seen = batch.X[batch.labelled | (posterior.beta > 0)]
        span = Span.of(self.before.gaussian, seen, [self.guess.root])
        arguments = self._arguments(span.rows(batch.X)) | {"theta_prior": span.distribution()}
        X, y, alpha, margin = (arguments.pop(name) for name in ("X", "y", "alpha", "margin"))

        rows = np.sort(np.lexsort((rng.random(len(y)), alpha == 0))[:MOST_MARGINS])
        n = FEW_MARGINS if len(y) <= FEW_MARGINS else MOST_MARGINS
        arguments["X"] = padded(X[rows], n, span.size)
        arguments["alpha"] = padded(alpha[rows], n)
        arguments["y"] = padded(y[rows], n, fill=1)
        # The margin factor is linear, so the rows whose γ is left out add up to one term.
        alpha[rows] = 0
        sd = np.sqrt(self.guess.score_variance(span.readers[: span.rank]))
        data = {
            "arguments": arguments,
            "left_out": {"theta": (y * alpha) @ X, "b": y @ alpha},
            "theta": (span.readers @ self.guess.mean, padded(sd, span.size, fill=1)),
            "b": (posterior.intercept, intercept_sd(posterior)),
        }

        # The target is nearly N(0, I), where a longer path can circle and miss its U-turn.
        sampler = Sampler(_potential(margin), 0.7, max_depth=3)
        z, stats = sampler.run(data, rng.normal(size=(run.chains, span.size + 2 + n)), run, rng)
        with jax.enable_x64(True):
            sites = dict(jax.device_get(_sites(z, data, margin)[0]))
        sites["theta"] = span.theta(sites["theta"], rng)
        sites["gamma"] = sites["gamma"][..., : len(rows)]
        used = np.r_[: span.rank, span.size : span.size + 2 + len(rows)]
        return Draws(sites, stats, z[..., used], rows)

    def weights(self, sites: Sites) -> np.ndarray:
        """The draws that give scores, with axes (chain, draw, score, feature). b is at its mean."""
        return np.insert(sites["theta"], self.shape[1], self.posterior.intercept, -1)[:, :, None]

    def reported(self, draws: Draws, wanted: Sequence[str], rng: np.random.Generator) -> Sites:
        """The sites, with γ for every labelled row if it is wanted: the rest are independent."""
        sites = {name: x for name, x in draws.sites.items() if name != "gamma"}
        if "gamma" in wanted and self.n_margins:
            shape = sites["lambda"].shape
            alpha = self.posterior.alpha
            sites["gamma"] = np.empty((*shape, len(alpha)))
            rest = np.setdiff1d(np.arange(len(alpha)), draws.margin_rows)
            if len(rest):
                margins = self.posterior.margin_prior.posterior(alpha[rest])
                sites["gamma"][..., rest] = margins.rvs((*shape, len(rest)), rng)
            sites["gamma"][..., draws.margin_rows] = draws.sites.get("gamma", 0.0)
        return sites

    def findings(
        self,
        names: Sequence[str],
        run: Run | None,
        tolerance: float,
        level: float,
        rng: np.random.Generator,
    ) -> Findings:
        """The exact checks and, given a `run`, the moments against NUTS's."""
        claim = self.posterior
        points = self.reported(self.exact_draws((POINTS,), rng), self.sites, rng)
        rows, hints = med_checks.exact_checks(claim, self.model()[1], points, names, tolerance)
        if run is None:
            return Findings(rows, hints)
        draws = self.nuts_draws(run, rng)
        rows += comparisons.judged(med_checks.moment_gaps(claim, draws, names, rng), level)
        rows += comparisons.chain_checks(draws.coordinates, draws.stats["diverging"], LEAST_ESS)
        entries = (draws.sites["theta"] - claim.mean) / np.linalg.norm(claim.gaussian.root, axis=1)
        return Findings(rows, hints, draws, Marginals(names, np.concatenate(entries)))

    @property
    def covered(self) -> str:
        """What `findings` covers."""
        return (
            f"the last update alone, of {len(self.batch.X):,} rows with {self.n_margins:,} labels, "
            "exactly and against NUTS. Its prior, and so every earlier update, is taken as given."
        )

    def _arguments(self, X: np.ndarray) -> dict[str, Any]:
        """The data, the multipliers and the prior of b, with X as the batch's rows."""
        posterior = self.posterior
        before = self.before
        batch = self.batch
        # A flat b cannot be sampled. Its limit is centred on b̂, which the constraints then check.
        centre = posterior.intercept if self.has_flat_prior else before.intercept
        L = batch.laplacian if posterior.beta or posterior.beta_solved else None
        return {
            "X": X[batch.labelled],
            "y": posterior.y.copy(),
            "alpha": posterior.alpha.copy(),
            "C": posterior.C,
            "margin": posterior.margin,
            "M": None if L is None else roughness_matrix(X, L, batch.centred),
            "beta": posterior.beta,
            "nu": posterior.nu,
            "b_prior": dist.Normal(centre, intercept_sd(before)),
        }


@cache
def _potential(margin: str) -> Callable[[jax.Array, Any], jax.Array]:
    def potential(z: jax.Array, data: Any) -> jax.Array:
        sites, log_jacobian = _sites(z, data, margin)
        slopes = data["left_out"]
        left_out = slopes["theta"] @ sites["theta"] + slopes["b"] * sites["b"]
        model = log_joint(med_model, data["arguments"] | {"margin": margin}, sites)
        return -(model + left_out + log_jacobian)

    return potential


@partial(jax.jit, static_argnums=2)
def _sites(z: jax.Array, data: Any, margin: str) -> tuple[dict[str, jax.Array], jax.Array]:
    """The sites at z, which is N(0, I) if the closed form is right, and the log Jacobian."""
    mean, sds = data["theta"]
    centre, sd = data["b"]
    arguments = data["arguments"]
    theta, b, lam, gamma = jnp.split(z, np.cumsum([len(mean), 1, 1]), axis=-1)
    lam, lam_slope = _unit_exponential(lam[..., 0])
    gamma, gamma_slope = FROM_NORMAL[margin](gamma, arguments["C"], arguments["alpha"])
    sites = {
        "theta": mean + sds * theta,
        "b": centre + sd * b[..., 0],
        "lambda": lam / (arguments["nu"] - arguments["beta"]),
        "gamma": gamma,
    }
    return sites, lam_slope + gamma_slope.sum(axis=-1)


# Each of these carries z ~ N(0, 1) to a target, and gives the log of its slope up to a constant.


def _unit_exponential(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """−log Φ(−z) is Exp(1). The usual exp(z) has a tail of unbounded curvature."""
    unit = -jnp.log(jax.lax.erfc(z / np.sqrt(2)) / 2)
    return unit, unit - z**2 / 2


def _exponential(z: jax.Array, C: jax.Array, alpha: jax.Array) -> tuple[jax.Array, jax.Array]:
    unit, slope = _unit_exponential(z)
    return 1 - unit / (C - alpha), slope


def _laplace(z: jax.Array, C: jax.Array, alpha: jax.Array) -> tuple[jax.Array, jax.Array]:
    side = jnp.where(jax.lax.erfc(-z / np.sqrt(2)) < 1 + alpha / C, -1, 1)
    unit, slope = _unit_exponential(side * z)
    rate = C + side * alpha
    mass = (1 - side * alpha / C) / 2
    return 1 + side * (unit + jnp.log(mass)) / rate, slope - jnp.log(rate)


def _gaussian(z: jax.Array, C: jax.Array, alpha: jax.Array) -> tuple[jax.Array, jax.Array]:
    return 1 + (z - alpha / C) / C, jnp.zeros(z.shape)


FROM_NORMAL = {"exponential": _exponential, "laplace": _laplace, "gaussian": _gaussian}
