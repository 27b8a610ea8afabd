"""A `BayesianSVC` posterior: its NumPyro model on all kept rows, and EP against NUTS on it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import sparse

from medppl.algebra.gaussian import Gaussian
from medppl.ep.posteriors import Diagonal, Posterior
from medppl.features.kernels import Rows, stack
from medppl.inference import comparisons
from medppl.inference.containers import Sites
from medppl.inference.nuts import Draws, Run, Sampler, log_joint
from medppl.inference.problem import Problem
from medppl.inference.report import Findings, Marginals
from medppl.inference.span import Scaled, Span, for_jax, lower_root, padded_rows
from medppl.likelihoods.base import ScoreMoments
from medppl.models import logistic_model, roughness_matrix, softmax_model, svm_model

LEAST_ESS = 400
LEAST_PATH = 1.5  # in posterior sds; a quarter turn, π/2, gives an independent draw
LEAST_WARMUP = 50  # with less, the step size says nothing of the sampler
COMPARED_ROWS = 50


@dataclass(frozen=True)
class Conditional:
    """The posterior of the weights of `scores`: all of them, or under the hinge one class's.

    Weights have axes (score, feature), with the intercept last.
    """

    problem: Problem
    posterior: Posterior
    scores: slice

    sites: ClassVar = ("theta", "b")
    n_margins: ClassVar = 0
    has_flat_prior: ClassVar = False
    default_draws: ClassVar = 1000
    default_tolerance: ClassVar = 0.15

    @classmethod
    def each(cls, problem: Problem, posterior: Posterior) -> list[Conditional]:
        """The independent parts of a classifier's posterior."""
        if problem.likelihood.is_likelihood:
            return [cls(problem, posterior, slice(0, len(posterior.mean)))]
        return [cls(problem, posterior, slice(k, k + 1)) for k in range(len(posterior.mean))]

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of scores and of features, apart from the intercept."""
        return self.scores.stop - self.scores.start, self.posterior.mean.shape[1] - 1

    def model(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        """The model and its arguments. Nothing that EP found is among them."""
        problem, classes = self.problem, self._class_axis
        mean, sd = problem.prior_mean[-1], problem.prior_sd[-1]
        with jax.enable_x64(True):  # or NumPyro would round to single precision
            prior = dist.Normal(mean[:-1].copy(), sd[:-1].copy()).expand_by(classes).to_event()
            slope = np.zeros(len(sd) - 1)
            if problem.fixed:
                mean, lower = self._prior.mean, lower_root(self._prior.root)
                prior = dist.MultivariateNormal(mean[:-1].copy(), scale_tril=lower[:-1, :-1])
                slope, sd = np.linalg.solve(lower[:-1, :-1].T, lower[-1, :-1]), lower[-1]
            arguments = self._arguments(lambda X: X[:, :-1])
            arguments["X"] = for_jax(arguments["X"])
        b_prior = dist.Normal(float(mean[-1] - slope @ mean[:-1]), float(sd[-1]))
        priors = {"theta_prior": jax.device_get(prior), "b_prior": b_prior, "b_slope": slope}
        return self._function, arguments | priors

    def exact_draws(self, shape: tuple[int, ...], rng: np.random.Generator) -> Draws:
        """Independent draws from EP's Gaussian."""
        weights = self.posterior.draws(rng, math.prod(shape))[:, self.scores]
        return Draws(_sites(weights.reshape(*shape, *weights.shape[1:])))

    def prior(self) -> Conditional:
        """With the unsmoothed prior as the belief, so that its exact draws are the prior's."""
        problem, copies = self.problem, (len(self.posterior.mean), 1)
        plain = Diagonal(
            np.tile(problem.prior_mean[-1], copies), np.tile(problem.prior_sd[-1] ** 2, copies)
        )
        return replace(self, posterior=problem.fixed or plain)

    def nuts_draws(self, run: Run, rng: np.random.Generator) -> Draws:
        """NUTS on the model, with EP's Gaussian as a preconditioner and no more."""
        span, classes = self._span, self._class_axis
        # In the span's coordinates the intercept is one more weight, so the model's b idles at 0.
        arguments = padded_rows(self._arguments(span.rows)) | {
            "theta_prior": span.distribution(classes),
            "b_prior": dist.Normal(0.0, 1.0),
            "b_slope": np.zeros(span.size),
        }
        guess = self._claimed(span.readers)
        common = np.ones(span.size)
        if arguments["M"] is not None:
            common += 2 * self.problem.beta * arguments["M"].diagonal()
        sd = np.sqrt(np.where(np.arange(span.size) < span.rank, guess.contrasts()[1].T, 1))
        frame = {"centre": guess.mean.T, "sd": sd, "common_sd": common**-0.5}

        data, starts = {"arguments": arguments} | frame, rng.normal(size=(run.chains, sd.size))
        for sampler in self._samplers:
            z, stats = sampler.run(data, starts, run, rng)
            path = np.mean(stats["step_size"] * stats["n_steps"])
            if run.warmup < LEAST_WARMUP or (path > LEAST_PATH and not stats["diverging"].any()):
                break
        z = z.reshape(run.chains, run.draws, *sd.shape)
        weights = span.theta(_coordinates(z, frame), rng)
        return Draws(_sites(weights), stats, z[..., : span.rank].reshape(*z.shape[:2], -1))

    def weights(self, sites: Sites) -> np.ndarray:
        """The draws that give scores, with axes (chain, draw, score, feature)."""
        weights = np.concatenate([sites["theta"], sites["b"][..., None]], axis=-1)
        return weights.reshape(*weights.shape[:2], -1, weights.shape[-1])

    def reported(self, draws: Draws, wanted: Sequence[str], rng: np.random.Generator) -> Sites:
        """θ and b. Only contrasts between classes mean anything in a softmax, so it is centred."""
        return _sites(_centred(self.weights(draws.sites)))

    def findings(
        self,
        names: Sequence[str],
        run: Run,
        tolerance: float,
        level: float,
        rng: np.random.Generator,
    ) -> Findings:
        """EP's means and sds against NUTS's: of each weight, along axes, and of some scores."""
        if len(self.problem.codes) == 0:
            raise ValueError("The model keeps no labels to check it against. Fit it to some first.")
        draws, span, X = self.nuts_draws(run, rng), self._span, self.problem.features
        weights, names = _centred(self.weights(draws.sites)), [*names, "b"]
        some = np.sort(rng.permutation(X.shape[0])[:COMPARED_ROWS])
        axes = span.readers[: min(span.rank, comparisons.MAX_DIRECTIONS)]
        labels = [*names, *(f"direction {i}" for i in range(axes.shape[0]))]
        labels += [f"score of row {name}" for name in self.problem.names[some]]
        units = sparse.eye_array(len(names), format="csr")
        mean, variance = self._claimed(
            stack([units if sparse.issparse(X) else units.toarray(), axes, X[some]])
        ).contrasts()
        flat = weights.reshape(-1, len(names))
        values = np.hstack([flat, flat @ stack([axes, X[some]]).T])
        values = (values.reshape(*weights.shape[:3], -1) - mean.T) / np.sqrt(variance.T)
        if self._class_axis:
            labels = [f"{label}, class {k}" for k in range(self.shape[0]) for label in labels]
        values = values.reshape(*values.shape[:2], -1)

        found = {
            "gap in mean": comparisons.means(labels, values),
            "gap in sd": comparisons.spreads(labels, values),
        }
        rows = comparisons.judged(found, level, tolerance)
        rows += comparisons.chain_checks(draws.coordinates, draws.stats["diverging"], LEAST_ESS)
        return Findings(rows, [], draws, Marginals(labels, values.reshape(-1, len(labels))))

    @property
    def covered(self) -> str:
        """What `findings` covers."""
        start = "the posterior in its file" if self.problem.fixed else "the prior"
        return (
            f"EP's approximate posterior against NUTS, from {start} through all "
            f"{len(self.problem.codes):,} kept labels. The prior's settings are taken as given."
        )

    @property
    def _class_axis(self) -> tuple[int, ...]:
        return self.shape[:1] if self.shape[0] > 1 else ()

    @property
    def _function(self) -> Callable[..., Any]:
        if not self.problem.likelihood.is_likelihood:
            return svm_model
        return softmax_model if self._class_axis else logistic_model

    @property
    def _samplers(self) -> list[Sampler]:
        """The samplers to try, until one has no divergence and paths that cross the posterior."""
        potential = _Potential(self._function)
        quick: dict[Callable[..., Any], Sampler] = {
            # The target is nearly N(0, I), where a longer path can circle and miss its U-turn.
            logistic_model: Sampler(potential, 0.6, max_depth=3),
            softmax_model: Sampler(potential, 0.7),
            # At the hinge's kinks the energy error falls slowly, so short steps are dear.
            svm_model: Sampler(potential, 0.6),
        }
        return [quick[self._function], Sampler(potential, 0.9), Sampler(potential, 0.99)]

    def _arguments(self, rows: Callable[[Rows], Rows]) -> dict[str, Any]:
        """The model's data, with the features mapped by `rows`."""
        problem, y, M = self.problem, self.problem.codes.copy(), None
        if self._function is svm_model:
            y = np.where(y == (self.scores.start if len(self.posterior.mean) > 1 else 1), 1.0, -1.0)
        if problem.graph_features is not None:
            M = roughness_matrix(rows(problem.graph_features), problem.laplacian)
        tilt = problem.tilt[:, self.scores].reshape(len(y), *self._class_axis)
        return {
            "X": rows(problem.features),
            "y": y,
            "C": problem.likelihood.C,
            "M": M,
            "beta": problem.beta,
            "weights": problem.weights.copy(),
            "tilt": tilt if tilt.any() else None,
        }

    @cached_property
    def _prior(self) -> Gaussian:
        if self.problem.fixed:
            return self.problem.fixed.marginal(self.scores.start)
        return Gaussian(self.problem.prior_mean[-1], np.diag(self.problem.prior_sd[-1]))

    @cached_property
    def _span(self) -> Span | Scaled:
        """Coordinates in which the prior is white, and EP's Gaussian nearly diagonal."""
        problem = self.problem
        if sparse.issparse(problem.features):
            return Scaled(problem.prior_mean[-1], problem.prior_sd[-1])
        seen = [x for x in (problem.features, problem.graph_features) if x is not None]
        roots = [
            self.posterior.marginal(k).root for k in range(self.scores.start, self.scores.stop)
        ]
        return Span.of(self._prior, np.vstack(seen), roots)

    def _claimed(self, rows: Rows) -> ScoreMoments:
        """EP's distribution of these rows' scores."""
        mean, spread = self.posterior.scores(rows)
        return ScoreMoments(
            mean[:, self.scores], spread if self._class_axis else spread[:, self.scores]
        )


@dataclass(frozen=True)
class _Potential:
    model: Callable[..., Any]

    def __call__(self, z: jax.Array, data: dict[str, Any]) -> jax.Array:
        u = _coordinates(z.reshape(data["sd"].shape), data)
        theta = u[0] if len(u) == 1 else u
        sites = {"theta": theta, "b": np.zeros(theta.shape[:-1])}
        return -log_joint(self.model, data["arguments"], sites)


def _coordinates(z: Any, frame: dict[str, Any]) -> Any:
    """The weights at z, which is nearly N(0, I). A softmax's common level keeps its prior's sd."""
    if z.shape[-2] == 1:
        return frame["centre"] + frame["sd"] * z
    common = frame["common_sd"] * z.mean(axis=-2, keepdims=True)
    return frame["centre"] + _centred(frame["sd"] * z) + common


def _centred(weights: Any) -> Any:
    """Several scores' weights less their average; one score's as they are."""
    return weights - weights.mean(axis=-2, keepdims=True) if weights.shape[-2] > 1 else weights


def _sites(weights: np.ndarray) -> Sites:
    weights = weights if weights.shape[2] > 1 else weights[:, :, 0]
    return {"theta": weights[..., :-1], "b": weights[..., -1]}
