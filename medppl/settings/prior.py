"""The prior of the weights, and the graph that smooths it."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.algebra.gaussian import Gaussian, add_precision
from medppl.ep.fit import Labels
from medppl.ep.posteriors import Posterior, independent_prior, widened_root
from medppl.features.kernels import Rows
from medppl.features.map import FeatureMap
from medppl.settings.options import Options
from medppl.settings.smoothing import (
    Smoothing,
    laplacian_of,
    roughness,
)


class Graph(NamedTuple):
    """The factor exp(−β fᵀLf) on the centred scores f of these encoded rows.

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
        return cls(
            smoothing.graph,
            columns,
            laplacian * max(n_rows / columns.shape[0], 1),
            smoothing.beta,
            rank,
        )


@dataclass(frozen=True, eq=False)
class Prior:
    """Each score's weights are independent N(mean, sd²), times the graph's factor if there is one.

    Score k's mean is `contrast[k]` times `mean`. `joint` is the product with the graph's factor.
    `amplitude` is the sd of the weights of a basis.
    """

    mean: np.ndarray
    sd: np.ndarray
    contrast: np.ndarray = field(default_factory=lambda: np.ones(1))
    amplitude: float = 1.0
    graph: Graph | None = None
    joint: Gaussian | None = None

    def gaussian(self, features: FeatureMap, labels: Labels, form: type | None = None) -> Posterior:
        if self.joint:
            return independent_prior(
                np.outer(self.contrast, self.joint.mean), self.joint.root, labels, form=form
            )
        mean = np.outer(self.contrast, self.mean)
        return independent_prior(mean, self.sd, labels, is_wide=features.is_sparse, form=form)

    def scaled(self, factor: float, intercept_sd: float) -> Prior:
        """The prior of `factor` times the score, before smoothing."""
        graph = self.graph and self.graph._replace(beta=self.graph.beta / factor**2)
        sd = np.append(factor * self.sd[:-1], intercept_sd)
        return Prior(factor * self.mean, sd, self.contrast, factor * self.amplitude, graph)

    def smoothed(self, features: FeatureMap) -> Prior:
        """With `joint` worked out: precision = prior + 2β · roughness."""
        if not self.graph:
            return self
        penalty = (
            2 * self.graph.beta * roughness(self.graph_features(features), self.graph.laplacian)
        )
        narrow = Gaussian(self.mean, add_precision(np.diag(self.sd), penalty))
        return replace(self, joint=narrow.shifted(-penalty @ self.mean))

    def graph_features(self, features: FeatureMap) -> np.ndarray:
        """The centred features of the graph's rows, with zeros for weights that it leaves alone."""
        assert self.graph
        found = features.of_encoded(self.graph.columns)
        found[:, self.graph.rank :] = 0
        return found - found.mean(axis=0)

    def detail(self, variance: np.ndarray) -> np.ndarray:
        """The prior variance of a part of the score that one row has alone, given the kernel's.

        Such a bump has a roughness of its square times L's diagonal.
        """
        bend = 2 * self.graph.beta * self.graph.laplacian.diagonal().mean() if self.graph else 0
        return self.amplitude**2 * variance / (1 + bend * self.amplitude**2 * variance)

    def widened(self, sds: np.ndarray) -> Prior:
        """With independent N(0, sd²) weights added before the intercept."""
        places = [-1] * len(sds)
        joint = self.joint and Gaussian(
            np.insert(self.joint.mean, places, 0), widened_root(self.joint.root, sds)
        )
        mean, sd = np.insert(self.mean, places, 0), np.insert(self.sd, places, sds)
        return replace(self, mean=mean, sd=sd, joint=joint)
