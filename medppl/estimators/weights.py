"""`BayesianSVC.posterior_`: one score's part of the posterior."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from medppl.algebra.gaussian import Gaussian
from medppl.stream.state import State
from medppl.tables.labels import signs


@dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """The marginal posterior of θ and b for score `k`."""

    state: State
    k: int

    @property
    def mean(self) -> np.ndarray:
        """The mean of θ."""
        return self.state.posterior.mean[self.k, :-1]

    @property
    def covariance(self) -> np.ndarray:
        """The covariance of θ, with b integrated out."""
        return self.gaussian.covariance[:-1, :-1]

    @cached_property
    def precision(self) -> np.ndarray:
        """The inverse of `covariance`."""
        return np.linalg.inv(self.covariance)

    @property
    def intercept(self) -> float:
        """The mean of b."""
        return float(self.state.posterior.mean[self.k, -1])

    @property
    def intercept_sd(self) -> float:
        """The standard deviation of b."""
        features = self.state.features
        one = sparse.eye_array(1, features.rank + 1, k=features.rank, format="csr")
        scores = self.state.uncertainty.scores(one if features.is_sparse else one.toarray())
        return float(np.sqrt(scores.variance[0, self.k]))

    @property
    def support(self) -> np.ndarray:
        """The kept rows whose mean score is inside a margin of 1, by their index or position."""
        kept = self.state.inputs.memory.kept
        y = signs(kept.codes, len(self.state.classes))[self.k]
        return kept.names[y * self.state.mean_scores(kept.rows)[:, self.k] < 1]

    @cached_property
    def gaussian(self) -> Gaussian:
        """The joint Gaussian of (θ, b)."""
        return self.state.uncertainty.marginal(self.k)

    def __repr__(self) -> str:
        mean = np.array2string(self.mean, precision=3, threshold=6, suppress_small=True)
        return (
            f"EP posterior over {len(self.mean)} features\n"
            f"  mean of theta    {mean}\n"
            f"  intercept        {self.intercept:.4g}"
        )
