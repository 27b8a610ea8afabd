"""A gap takes its expectation given the other columns, and sets a flag.

What the expectation misses is then uncorrelated with the other columns, so it confounds none of
their effects, as it does when a gap takes the mean (Dagenais, 1973). Labels play no part.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from medppl.algebra.linalg import row_blocks, weighted_gram
from medppl.tables.schema import Schema
from medppl.terms.base import Derived, Effects, level_name

MOST_COORDINATES = 250  # each pattern of gaps costs the cube of its size
MAX_ITERATIONS = 50
TOLERANCE = 0.1  # EM's last change in a correlation, as a share of its sampling error


@dataclass(frozen=True, eq=False)
class GapFlags(Derived):
    """`unit` where a cell of one of the `columns` is missing, and else 0."""

    columns: np.ndarray
    unit: np.ndarray

    @property
    def source(self) -> np.ndarray:
        return self.columns

    def coordinates(self, X: np.ndarray, main: np.ndarray) -> np.ndarray:
        return np.isnan(X[:, self.columns]) * self.unit

    def effects(self, schema: Schema) -> Effects:
        names = [level_name(schema, column, np.nan) for column in self.columns.tolist()]
        return Effects.per_unit(names, self.unit)


@dataclass(frozen=True, eq=False)
class Imputation:
    """A Gaussian model of the main effects' coordinates. No `covariance` makes them independent."""

    mean: np.ndarray
    covariance: np.ndarray | None = None

    @classmethod
    def fitted(cls, main: np.ndarray, weights: np.ndarray) -> Imputation:
        """By EM (Dempster, Laird and Rubin, 1977), which is right for cells missing at random.

        An inverse Wishart prior adds 1 + p²/n uncorrelated rows to the n of p coordinates. That
        tames the regressions while n is near p, and biases none once n is well past it.
        """
        is_gap = np.isnan(main)
        is_incomplete = is_gap.any(axis=1)
        has_gaps = is_incomplete.any()
        total = weights.sum() + 1e-300
        present = weights @ ~is_gap + 1e-300 if has_gaps else total
        deviations = np.where(is_gap, 0, main) if has_gaps else main
        centre = weights @ deviations / present
        size = len(centre)
        if size > MOST_COORDINATES:
            return cls(centre)

        deviations = deviations - centre
        deviations[is_gap] = 0
        scatter = weighted_gram(deviations, weights)
        variance = np.where(scatter.diagonal() > 0, scatter.diagonal() / present, 1.0)
        prior_rows = 1 + size**2 / max(total, 1)
        prior_scatter = prior_rows * np.diag(variance)
        if not has_gaps:
            return cls(centre, (scatter + prior_scatter) / (total + prior_rows))

        complete_weights = weights * ~is_incomplete
        complete_sum = complete_weights @ deviations
        complete_scatter = weighted_gram(deviations, complete_weights)
        gaps = _Gaps(is_gap[is_incomplete])
        rows = deviations[is_incomplete]
        weights = weights[is_incomplete]
        model = cls(np.zeros(size), np.diag(variance))
        for _ in range(MAX_ITERATIONS):
            completed, unexplained = gaps.conditional(rows, model, weights)
            mean = (complete_sum + weights @ completed) / total
            scatter = complete_scatter + weighted_gram(completed, weights) + unexplained
            scatter -= total * np.outer(mean, mean)
            covariance = (scatter + prior_scatter) / (total + prior_rows)
            change = np.abs(covariance - model.covariance) / np.sqrt(np.outer(variance, variance))
            model = cls(mean, covariance)
            if change.max() * np.sqrt(total) < TOLERANCE:
                break
        return cls(centre + model.mean, model.covariance)

    @cached_property
    def precision(self) -> np.ndarray:
        assert self.covariance is not None
        sd = np.sqrt(self.covariance.diagonal())
        units = np.outer(sd, sd)
        return np.linalg.inv(self.covariance / units) / units

    def fill(self, main: np.ndarray) -> None:
        """Put each gap's conditional expectation in its place."""
        is_gap = np.isnan(main)
        if self.covariance is None:
            np.copyto(main, self.mean, where=is_gap)
            return
        rows = np.flatnonzero(is_gap.any(axis=1))
        main[rows] = _Gaps(is_gap[rows]).conditional(main[rows], self, np.zeros(len(rows)))[0]


class _Gaps:
    """Rows grouped by their number of gaps, and within that by pattern, to be solved in batches."""

    def __init__(self, is_gap: np.ndarray) -> None:
        self.is_gap = is_gap
        self.batches = []
        counts = is_gap.sum(axis=1)
        for count in np.unique(counts[counts > 0]).tolist():
            members = np.flatnonzero(counts == count)
            for block in row_blocks(len(members), count**2):
                rows = members[block]
                packed = np.packbits(is_gap[rows], axis=1)
                keys = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}")[:, 0]
                _, examples, pattern = np.unique(keys, return_index=True, return_inverse=True)
                places = np.nonzero(is_gap[rows[examples]])[1].reshape(-1, count)
                self.batches.append((rows, pattern, places))

    def conditional(
        self, X: np.ndarray, model: Imputation, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """X with its gaps' conditional means, and the weighted sum of their covariances.

        With precision Λ, the missing part m has the covariance Λ_mm⁻¹ given the observed part o,
        and the mean μ_m − Λ_mm⁻¹ Λ_mo (x_o − μ_o).
        """
        deviations = np.where(self.is_gap, 0, X - model.mean)
        gradient = deviations @ model.precision
        unexplained = np.zeros(model.precision.shape)
        for rows, pattern, places in self.batches:
            pairs = (places[:, :, None], places[:, None])
            covariances = np.linalg.inv(model.precision[pairs])
            cells = (rows[:, None], places[pattern])
            deviations[cells] = -np.matvec(covariances[pattern], gradient[cells])
            totals = np.bincount(pattern, weights[rows])
            np.add.at(unexplained, pairs, totals[:, None, None] * covariances)
        return np.where(self.is_gap, model.mean + deviations, X), unexplained
