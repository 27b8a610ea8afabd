"""All that defines a `BayesianSVC` posterior. Nothing that EP found is among it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import sparse

from medppl.ep.posteriors import Diagonal
from medppl.features.kernels import Rows
from medppl.hyperparameters import Hyperprior
from medppl.inference.span import by_class, lower_root
from medppl.likelihoods.base import Likelihood, signs
from medppl.models import logistic_model, roughness_matrix, softmax_model, svm_model
from medppl.models.svm import Scales
from medppl.settings.prior import Prior
from medppl.stream.conditioned import Conditioned
from medppl.stream.labels import weights_and_tilt
from medppl.uncertainty.mixture import WeightDraws


class Hierarchy(NamedTuple):
    """The terms' scales that are averaged over, by their `numbers` among all scales.

    `scale_of` is the position in `numbers` of each weight's scale, or −1. `chosen` has the values
    that the fit chose, at which the weights' prior sds are given.
    """

    numbers: np.ndarray
    hyperpriors: list[Hyperprior]
    chosen: np.ndarray
    scale_of: np.ndarray

    @classmethod
    def of(cls, state: Conditioned) -> Hierarchy:
        hyperpriors = state.review.hyperpriors
        numbers = np.flatnonzero([each.log_sd for each in hyperpriors])
        scale_of = np.full(state.features.rank + 1, -1)
        for position, number in enumerate(numbers):
            scale_of[state.inputs.weight_prior(state.features.terms).scale == number] = position
        own = [hyperpriors[number] for number in numbers]
        return cls(numbers, own, state.features.scales[numbers], scale_of)

    @property
    def log_medians(self) -> np.ndarray:
        return np.log([each.median for each in self.hyperpriors])

    @property
    def log_sds(self) -> np.ndarray:
        return np.array([each.log_sd for each in self.hyperpriors])

    def by_weight(self, values: np.ndarray) -> np.ndarray:
        """From a value for each scale, on the last axis, to one for each weight. The rest get 1."""
        return np.insert(values, len(self.numbers), 1.0, axis=-1)[..., self.scale_of]


class Problem(NamedTuple):
    """The posterior of the weights W, whose rows give the `scores` f = Wφ, and of some scales.

    W has the prior N(`prior_mean`, `prior_sd`²), whose sds move with the `hierarchy`'s scales,
    times exp(−β fᵀLf) over the graph's rows. With a `fixed_root` S, its covariance is SSᵀ instead.
    Row i adds P(y_i | f_i)^w_i exp(t_iᵀf_i), for w = `weights` and t = `tilt`.
    """

    scores: list[int]
    features: Rows
    codes: np.ndarray
    weights: np.ndarray
    tilt: np.ndarray
    names: np.ndarray
    likelihood: Likelihood
    prior_mean: np.ndarray
    prior_sd: np.ndarray
    fixed_root: np.ndarray | None
    hierarchy: Hierarchy
    graph_features: np.ndarray | None
    laplacian: sparse.csr_array | None
    beta: float

    @classmethod
    def each(cls, state: Conditioned) -> list[Problem]:
        """The independent problems: one for all scores, or under the hinge one for each."""
        weights, tilt = weights_and_tilt(state.inputs, state.review.learner)
        rows = np.flatnonzero(weights)
        kept = state.inputs.memory.kept.taken(rows)
        features = state.features(kept.rows)
        likelihood = state.inputs.likelihood
        graph = state.prior.graph
        graph_features = graph.features(state.features) if graph else None
        every = list(range(likelihood.n_scores))
        problems = []
        for scores in [every] if likelihood.ties_scores else [[k] for k in every]:
            mean, sd, fixed_root = _prior(state, scores)
            problem = cls(
                scores=scores,
                features=features,
                codes=kept.codes,
                weights=weights[rows],
                tilt=tilt[np.ix_(rows, scores)],
                names=kept.names,
                likelihood=likelihood,
                prior_mean=mean,
                prior_sd=sd,
                fixed_root=fixed_root,
                hierarchy=Hierarchy.of(state),
                graph_features=graph_features,
                laplacian=graph.laplacian if graph else None,
                beta=state.beta,
            )
            problems.append(problem)
        return problems

    @property
    def prior_root(self) -> np.ndarray:
        """A root of one score's prior covariance, at the chosen scales and before smoothing."""
        return np.diag(self.prior_sd) if self.fixed_root is None else self.fixed_root

    @property
    def model(self) -> Callable[..., Any]:
        if not self.likelihood.is_likelihood:
            return svm_model
        return softmax_model if len(self.scores) > 1 else logistic_model

    def arguments(self, mapped: Callable[[Rows], Rows]) -> dict[str, Any]:
        """The `model`'s data, with the features `mapped` to other coordinates."""
        y = self.codes.copy()
        if not self.likelihood.is_likelihood:
            y = signs(y, self.likelihood.n_scores)[:, self.scores[0]]
        M = None
        if self.graph_features is not None:
            M = roughness_matrix(mapped(self.graph_features), self.laplacian)
        return {
            "X": mapped(self.features),
            "y": y,
            "C": self.likelihood.C,
            "M": M,
            "beta": self.beta,
            "weights": self.weights.copy(),
            "tilt": by_class(self.tilt.T).T if self.tilt.any() else None,
        }

    def independent_prior(self, columns: slice) -> dict[str, Any]:
        """The `model`'s "theta_prior" for these weights, and its "scales" if it samples any."""
        hierarchy = self.hierarchy
        mean = by_class(self.prior_mean[:, columns]).copy()
        sd = (self.prior_sd / hierarchy.by_weight(hierarchy.chosen))[columns]
        arguments: dict[str, Any] = {}
        with jax.enable_x64(True):  # or NumPyro would round to single precision
            arguments["theta_prior"] = dist.Normal(mean, sd).to_event()
            if hierarchy.hyperpriors:
                prior = dist.LogNormal(hierarchy.log_medians, hierarchy.log_sds).to_event()
                arguments["scales"] = Scales(prior, hierarchy.scale_of[columns])
        return jax.device_get(arguments)

    def priors(self) -> dict[str, Any]:
        """The `model`'s priors of θ and of b, which is the last weight."""
        mean = by_class(self.prior_mean).copy()
        if self.fixed_root is None:
            b_prior = dist.Normal(mean[..., -1], self.prior_sd[-1])
            return self.independent_prior(slice(-1)) | {"b_prior": b_prior}
        lower = lower_root(self.fixed_root)
        slope = np.linalg.solve(lower[:-1, :-1].T, lower[-1, :-1])
        b_prior = dist.Normal(mean[..., -1] - mean[..., :-1] @ slope, lower[-1, -1])
        with jax.enable_x64(True):
            prior = dist.MultivariateNormal(mean[..., :-1], scale_tril=lower[:-1, :-1])
        return {"theta_prior": jax.device_get(prior), "b_prior": b_prior, "b_slope": slope}

    def prior_draws(self, rng: np.random.Generator, count: int) -> WeightDraws:
        """Of the weights and the averaged scales, before smoothing."""
        hierarchy = self.hierarchy
        shape = (count, len(hierarchy.numbers))
        scales = rng.lognormal(hierarchy.log_medians, hierarchy.log_sds, shape)
        z = rng.normal(size=(count, *self.prior_mean.shape))
        if self.fixed_root is not None:
            return WeightDraws(self.prior_mean + z @ self.fixed_root.T, scales)
        sd = self.prior_sd * hierarchy.by_weight(scales / hierarchy.chosen)
        return WeightDraws(self.prior_mean + z * sd[:, None], scales)


def _prior(
    state: Conditioned, scores: list[int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """These scores' prior means, the sds that they share, and a root if the weights correlate."""
    prior = state.prior
    if isinstance(prior, Prior):
        means = np.broadcast_to(prior.means, state.posterior.mean.shape)
        # A file may hold a smoothed prior without the rows of its graph.
        root = prior.joint.root if prior.joint and not prior.graph else None
        return means[scores], prior.sd, root
    fixed = prior.posterior
    root = None if isinstance(fixed, Diagonal) else fixed.marginal(scores[0]).root
    return fixed.mean[scores], np.sqrt(fixed.variance[scores[0]]), root
