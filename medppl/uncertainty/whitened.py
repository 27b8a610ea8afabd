"""EP's Gaussian in coordinates where it is N(0, I), for the corrections to it."""

from dataclasses import dataclass

import numpy as np

from medppl.ep.posteriors import FullCovariance, Grouped, Posterior
from medppl.features.kernels import Rows


@dataclass(frozen=True, eq=False)
class Whitened:
    """The coordinates z of all weights but an eliminated block's, which follow the others."""

    posterior: FullCovariance | Grouped

    @property
    def root(self) -> np.ndarray:
        """S, for which those weights are their mean plus Sz."""
        return _others(self.posterior).root

    def directions(self, X: Rows, contrasts: np.ndarray) -> np.ndarray:
        """For each row, the gradient in z of its scores' mean, combined by its contrast."""
        if isinstance(self.posterior, Grouped):
            gradients = np.einsum("ik,ikj->ij", contrasts, self.posterior.reduced(X))
        else:
            gradients = (contrasts[:, :, None] * X[:, None]).reshape(len(X), len(self.root))
        return gradients @ self.root

    def stretched(self, posterior: object, stretch: np.ndarray) -> Posterior:
        """A posterior of the same weights, with its deviations z replaced by `stretch` · z."""
        others = _others(posterior)
        root = self.root @ stretch
        if posterior is not self.posterior:
            root = root @ np.linalg.solve(self.root, others.root)
        others = FullCovariance(others.mean, root)
        return posterior.with_others(others) if isinstance(posterior, Grouped) else others


def symmetric_root(covariance: np.ndarray, least: float, most: float) -> np.ndarray:
    """The symmetric square root, with the eigenvalues held between two bounds."""
    values, axes = np.linalg.eigh(covariance)
    return (axes * np.sqrt(values.clip(least, most))) @ axes.T


def _others(posterior: object) -> FullCovariance:
    others = posterior.others if isinstance(posterior, Grouped) else posterior
    assert isinstance(others, FullCovariance)
    return others
