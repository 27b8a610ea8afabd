"""All that defines a `BayesianSVC` posterior. Nothing that EP found is among it."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.ep.posteriors import Diagonal, Posterior
from medppl.features.kernels import Rows
from medppl.hyperparameters import Hyperprior
from medppl.likelihoods.base import Likelihood
from medppl.settings.prior import FixedPrior, Prior
from medppl.stream.conditioned import Conditioned
from medppl.stream.labels import weights_and_tilt


class Hierarchy(NamedTuple):
    """The terms' scales that are averaged over, by their `numbers` among all scales.

    `index` is the position in `numbers` of each weight's scale, or −1. `chosen` has the values that
    the fit chose, at which the weights' prior sds are given.
    """

    numbers: np.ndarray
    hyperpriors: list[Hyperprior]
    chosen: np.ndarray
    index: np.ndarray

    @classmethod
    def of(cls, state: Conditioned) -> Hierarchy:
        hyperpriors = state.review.hyperpriors
        numbers = np.flatnonzero([each.log_sd for each in hyperpriors])
        index = np.full(state.features.rank + 1, -1)
        for position, number in enumerate(numbers):
            index[state.inputs.weight_prior(state.features.terms).scale == number] = position
        own = [hyperpriors[number] for number in numbers]
        return cls(numbers, own, state.features.scales[numbers], index)

    @property
    def log_medians(self) -> np.ndarray:
        return np.log([each.median for each in self.hyperpriors])

    @property
    def log_sds(self) -> np.ndarray:
        return np.array([each.log_sd for each in self.hyperpriors])

    def by_weight(self, values: np.ndarray) -> np.ndarray:
        """From a value for each scale, on the last axis, to one for each weight. The rest get 1."""
        return np.insert(values, len(self.numbers), 1.0, axis=-1)[..., self.index]


class Problem(NamedTuple):
    """The posterior of the weights W, whose rows give the scores f = Wφ, and of some scales.

    W has the prior N(`prior_mean`, `prior_sd`²), whose sds move with the `hierarchy`'s scales,
    times exp(−β fᵀLf) over the graph's rows. A `fixed` Gaussian takes the place of all that.
    Row i adds P(y_i | f_i)^w_i exp(t_iᵀf_i), for w = `weights` and t = `tilt`.
    """

    features: Rows
    codes: np.ndarray
    weights: np.ndarray
    tilt: np.ndarray
    names: np.ndarray
    likelihood: Likelihood
    prior_mean: np.ndarray
    prior_sd: np.ndarray
    hierarchy: Hierarchy
    graph_features: np.ndarray | None
    laplacian: sparse.csr_array | None
    beta: float
    fixed: Posterior | None

    @classmethod
    def of(cls, state: Conditioned) -> Problem:
        weights, tilt = weights_and_tilt(state.inputs, state.review.learner)
        rows = np.flatnonzero(weights)
        kept = state.inputs.memory.kept.taken(rows)
        mean, sd = _moments(state.prior)
        graph = state.prior.graph
        fixed = state.prior.posterior if isinstance(state.prior, FixedPrior) else None
        return cls(
            features=state.features(kept.rows),
            codes=kept.codes,
            weights=weights[rows],
            tilt=tilt[rows],
            names=kept.names,
            likelihood=state.inputs.likelihood,
            prior_mean=np.broadcast_to(mean, state.posterior.mean.shape),
            prior_sd=np.broadcast_to(sd, state.posterior.mean.shape),
            hierarchy=Hierarchy.of(state),
            graph_features=graph.features(state.features) if graph else None,
            laplacian=graph.laplacian if graph else None,
            beta=state.beta,
            fixed=None if isinstance(fixed, Diagonal) else fixed,  # its moments say it all
        )


def _moments(prior: Prior | FixedPrior) -> tuple[np.ndarray, np.ndarray]:
    """Each weight's mean and sd, before smoothing."""
    if isinstance(prior, FixedPrior):
        return prior.posterior.mean, np.sqrt(prior.posterior.variance)
    return prior.means, prior.sd
