"""The prior of the weights: independent normals that a graph may smooth, or a fixed Gaussian."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from medppl.algebra.gaussian import Gaussian, add_precision
from medppl.ep.base import with_zeros
from medppl.ep.fit import Labels
from medppl.ep.posteriors import Posterior, independent_prior, widened_root
from medppl.features.kernels import Rows
from medppl.features.map import FeatureMap
from medppl.settings.options import Options
from medppl.settings.smoothing import Smoothing, laplacian_of, roughness


class Graph(NamedTuple):
    """The factor exp(−β fᵀLf) on the centred scores f of these rows' coordinates.

    It acts on the first `rank` weights, those that there were when it was chosen.
    """

    name: str
    columns: Rows
    laplacian: sparse.csr_array
    beta: float
    rank: int

    @classmethod
    def over(
        cls, columns: Rows, smoothing: Smoothing, n_rows: int, options: Options, rank: int
    ) -> Graph:
        """The graph of these rows, whose roughness stands for that of `n_rows` if they are more."""
        laplacian = laplacian_of(smoothing.graph, columns, options.n_neighbors)
        laplacian = laplacian * max(n_rows / columns.shape[0], 1)
        return cls(smoothing.graph, columns, laplacian, smoothing.beta, rank)

    def features(self, features: FeatureMap) -> np.ndarray:
        """The centred features of its rows, with zeros for the weights that it leaves alone."""
        found = features.of_encoded(self.columns)
        found[:, self.rank :] = 0
        return found - found.mean(axis=0)


@dataclass(frozen=True, eq=False)
class Prior:
    """Score k's weights are independent N(`contrast[k]` · mean, sd²), times the graph's factor.

    `joint` is that product, for a contrast of 1. `amplitude` is the sd of the weights of a basis.
    With `has_fixed_scales`, intervals take the terms' scales as given, and average over none.
    """

    mean: np.ndarray
    sd: np.ndarray
    contrast: np.ndarray = field(default_factory=lambda: np.ones(1))
    amplitude: float = 1.0
    graph: Graph | None = None
    joint: Gaussian | None = None
    has_fixed_scales: bool = False

    @property
    def means(self) -> np.ndarray:
        """A row for each score, before smoothing."""
        return np.outer(self.contrast, self.mean)

    def gaussian(
        self, features: FeatureMap, labels: Labels, form: type[Posterior] | None = None
    ) -> Posterior:
        """In the `form` that is given, or else the one that suits."""
        if self.joint:
            mean = np.outer(self.contrast, self.joint.mean)
            return independent_prior(mean, self.joint.root, labels, form=form)
        return independent_prior(
            self.means, self.sd, labels, features.groups, is_wide=features.is_sparse, form=form
        )

    def scaled(self, factor: float, intercept_sd: float) -> Prior:
        """The prior of `factor` times the score, before smoothing."""
        graph = self.graph and self.graph._replace(beta=self.graph.beta / factor**2)
        sd = np.append(factor * self.sd[:-1], intercept_sd)
        return Prior(factor * self.mean, sd, self.contrast, factor * self.amplitude, graph)

    def smoothed(self, features: FeatureMap) -> Prior:
        """With `joint` worked out: precision = prior + 2β · roughness."""
        if not self.graph:
            return self
        M = roughness(self.graph.features(features), self.graph.laplacian)
        penalty = 2 * self.graph.beta * M
        narrow = Gaussian(self.mean, add_precision(np.diag(self.sd), penalty))
        return replace(self, joint=narrow.shifted(-penalty @ self.mean))

    def detail(self, variance: np.ndarray) -> np.ndarray:
        """The prior variance of a part of the score that one row has alone, given the kernel's.

        Such a bump has a roughness of its square times L's diagonal.
        """
        variance = self.amplitude**2 * variance
        if not self.graph:
            return variance
        penalty = 2 * self.graph.beta * self.graph.laplacian.diagonal().mean()
        return variance / (1 + penalty * variance)

    def widened(self, sds: np.ndarray) -> Prior:
        """With independent N(0, sd²) weights added before the intercept."""
        joint = self.joint
        if joint:
            joint = Gaussian(with_zeros(joint.mean, len(sds)), widened_root(joint.root, sds))
        sd = np.concatenate([self.sd[:-1], sds, self.sd[-1:]])
        return replace(self, mean=with_zeros(self.mean, len(sds)), sd=sd, joint=joint)


@dataclass(frozen=True, eq=False)
class FixedPrior:
    """The posterior of rows that are gone. It cannot be chosen again, and nor can its features."""

    posterior: Posterior
    graph: ClassVar[None] = None
    amplitude: ClassVar[float] = 1.0

    def gaussian(
        self, features: FeatureMap, labels: Labels, form: type[Posterior] | None = None
    ) -> Posterior:
        return self.posterior

    def detail(self, variance: np.ndarray) -> np.ndarray:
        return variance

    def widened(self, sds: np.ndarray) -> FixedPrior:
        return FixedPrior(self.posterior.widened(sds))
