"""The posterior that is reported: Gaussians at several scales, with their skewness."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from medppl.algebra.gaussian import Gaussian
from medppl.ep.fit import EPFit
from medppl.ep.posteriors import FullCovariance, Grouped, Posterior
from medppl.features.kernels import Rows
from medppl.likelihoods.base import ScoreMoments
from medppl.uncertainty.groups import LevelShapes
from medppl.uncertainty.sandwich import sandwich_stretch
from medppl.uncertainty.scales import Node, ScaleDensity
from medppl.uncertainty.skewness import Skewness, skewed_quantile
from medppl.uncertainty.whitened import Whitened

NEWTON_STEPS = 6

# From the terms' scales to the variance of each row's score that no weight stands for.
type Missed = Callable[[np.ndarray], np.ndarray]


class Marginal(NamedTuple):
    """Of one quantity for each row. The `quantiles` have the axes (level, row)."""

    mean: np.ndarray
    sd: np.ndarray
    quantiles: np.ndarray


class WeightDraws(NamedTuple):
    """The weights (draw, score, weight), and the terms' scales (draw, scale) that go with them."""

    weights: np.ndarray
    scales: np.ndarray


@dataclass(frozen=True, eq=False)
class Mixture:
    """The `nodes`' Gaussians by their shares. `densities` has each averaged scale, by its number.

    The corrections have replaced the `whitened` deviations z by `stretch` · z. The `levels` of an
    eliminated block have corrections of their own.
    """

    nodes: Sequence[Node]
    densities: Mapping[int, ScaleDensity] = field(default_factory=dict)
    skewness: Skewness | None = None
    stretch: np.ndarray | None = None
    levels: LevelShapes | None = None

    def corrected(
        self, mode: Posterior, X: Rows, fit: EPFit, squares: np.ndarray | None = None
    ) -> Mixture:
        """With the skewness that EP's `fit` of rows X shows at the `mode`.

        Given each row's sum of squared sampling weights, it has the sandwich covariance too.
        """
        assert isinstance(mode, FullCovariance | Grouped)
        whitened = Whitened(mode)
        skewness = Skewness.of(whitened, X, fit)
        stretch = skewness.stretch() if skewness else None
        if squares is not None:
            sandwich = sandwich_stretch(whitened, X, fit, squares)
            stretch = sandwich if stretch is None else stretch @ sandwich
        levels = LevelShapes.of(mode, X, fit)
        nodes = []
        for node in self.nodes:
            posterior = node.posterior
            if stretch is not None:
                posterior = whitened.stretched(posterior, stretch)
            nodes.append(node._replace(posterior=levels.moved(posterior) if levels else posterior))
        return replace(self, nodes=nodes, skewness=skewness, stretch=stretch, levels=levels)

    @cached_property
    def shares(self) -> np.ndarray:
        return np.array([node.share for node in self.nodes])

    @cached_property
    def mean(self) -> np.ndarray:
        """E[W], of shape (scores, weights)."""
        return np.tensordot(self.shares, [node.posterior.mean for node in self.nodes], axes=1)

    def marginal(self, k: int) -> Gaussian:
        """The Gaussian with the mean and covariance of score k's weights."""
        parts = [node.posterior.marginal(k) for node in self.nodes]
        if len(parts) == 1:
            return parts[0]
        covariance = np.zeros(parts[0].root.shape)
        for share, part in zip(self.shares, parts, strict=True):
            deviation = part.mean - self.mean[k]
            covariance += share * (part.covariance + np.outer(deviation, deviation))
        return Gaussian(self.mean[k], np.linalg.cholesky(covariance))

    def scores(self, X: Rows, missed: Missed | None = None) -> ScoreMoments:
        """The mean and covariance of each row's scores."""
        parts = self._by_node(X, missed)
        if len(parts) == 1:
            return parts[0]
        mean = np.tensordot(self.shares, [part.mean for part in parts], axes=1)
        covariance = np.zeros(parts[0].covariance.shape)
        for share, part in zip(self.shares, parts, strict=True):
            deviation = part.mean - mean
            if covariance.ndim == 2:
                covariance += share * (part.covariance + deviation**2)
            else:
                covariance += share * (part.covariance + deviation[:, :, None] * deviation[:, None])
        return ScoreMoments(mean, covariance)

    def marginals(
        self, X: Rows, contrasts: np.ndarray, levels: list[float], missed: Missed | None = None
    ) -> list[Marginal]:
        """For each of the `contrasts`, that combination of each row's scores."""
        parts = self._by_node(X, missed)
        z = ndtri(levels)[:, None]
        found = []
        for contrast in contrasts:
            by_row = np.broadcast_to(contrast, parts[0].mean.shape)
            means = np.array([part.mean @ contrast for part in parts])
            variances = np.array([part.times(by_row) @ contrast for part in parts]).clip(0)
            mean = self.shares @ means
            sd = np.sqrt(self.shares @ (variances + (means - mean) ** 2))
            quantiles = mean + z * sd
            if len(parts) > 1:
                quantiles = self._solved(quantiles, z, means, np.sqrt(variances) + 1e-150)
            cumulant = contrast[0] ** 3 * self._level_cumulants(X)
            if self.skewness and self.stretch is not None:
                cumulant += self.skewness.of_scores(X, contrast, self.stretch)
            quantiles += sd * (skewed_quantile(z, cumulant / (sd**3 + 1e-300)) - z)
            found.append(Marginal(mean, sd, quantiles))
        return found

    def draws(self, rng: np.random.Generator, count: int) -> WeightDraws:
        """Independent draws."""
        chosen = rng.choice(len(self.nodes), count, p=self.shares)
        weights = np.empty((count, *self.mean.shape))
        scales = np.empty((count, len(self.nodes[0].scales)))
        for number in np.unique(chosen).tolist():
            node = self.nodes[number]
            own = np.flatnonzero(chosen == number)
            drawn = node.posterior.draws(rng, len(own))
            if self.levels:
                drawn[:, 0, self.levels.places] = self.levels.skewed(node.posterior, drawn)
            weights[own] = drawn
            scales[own] = node.scales
            for j, density in self.densities.items():
                lower, upper = node.strata[:, j]
                scales[own, j] = density.quantiles(rng.uniform(lower, upper, len(own)))
        if self.skewness and self.stretch is not None:
            means = np.array([node.posterior.mean for node in self.nodes])[chosen]
            weights = means + self.skewness.skewed(weights - means, self.stretch)
        return WeightDraws(weights, scales)

    def _level_cumulants(self, X: Rows) -> np.ndarray:
        """What the eliminated levels add to the third cumulant of each row's score."""
        if not self.levels:
            return np.zeros(X.shape[0])
        cumulants = self.shares @ [self.levels.cumulants(node.posterior) for node in self.nodes]
        return X[:, self.levels.places] ** 3 @ cumulants

    def _by_node(self, X: Rows, missed: Missed | None) -> list[ScoreMoments]:
        parts = []
        for node in self.nodes:
            scores = node.posterior.scores(X)
            parts.append(scores.widened(missed(node.scales)) if missed else scores)
        return parts

    def _solved(
        self, start: np.ndarray, z: np.ndarray, means: np.ndarray, sds: np.ndarray
    ) -> np.ndarray:
        """The x with Φ⁻¹(F(x)) = z, for the mixture's F, which on that scale is nearly a line."""
        own = means[:, None] + z * sds[:, None]
        x = start
        for _ in range(NEWTON_STEPS):
            standardised = (x - means[:, None]) / sds[:, None]
            cdf = np.tensordot(self.shares, ndtr(standardised), axes=1)
            density = np.tensordot(self.shares, np.exp(-(standardised**2) / 2) / sds[:, None], 1)
            reached = ndtri(cdf.clip(1e-15, 1 - 1e-15))
            step = (z - reached) * np.exp(-(reached**2) / 2) / (density + 1e-300)
            x = np.clip(x + step, own.min(axis=0), own.max(axis=0))
            if np.all(np.abs(z - reached) < 1e-3):
                break
        return x
