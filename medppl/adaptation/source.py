"""All that adaptation asks of a classifier. Rows are raw, as its schema reads them."""

from typing import NamedTuple, Protocol

import numpy as np

from medppl.features.kernels import Rows
from medppl.likelihoods.base import ScoreMoments
from medppl.likelihoods.choice import likelihood_for
from medppl.likelihoods.hinge import Hinge
from medppl.stream.state import HeldOutRows, State
from medppl.terms.strays import find_strays


class RowMap(Protocol):
    def __call__(self, rows: Rows) -> Rows: ...


class Source(NamedTuple):
    """A fitted classifier, as a map from raw rows to features and log odds."""

    state: State

    @property
    def categories(self) -> list[int]:
        """The columns that hold codes of levels."""
        return list(self.state.schema.categories)

    @property
    def dense_width(self) -> int:
        """The number of features that a row takes room for."""
        return 0 if self.state.features.is_sparse else self.state.features.rank

    def column_name(self, column: int) -> str:
        return self.state.schema.label(column)

    def held_out_rows(self) -> HeldOutRows:
        """The kept labelled rows, with the log odds that they have without their own labels."""
        return self.state.reference()

    def far_cells(self, rows: np.ndarray, columns: np.ndarray) -> dict[int, tuple[float, ...]]:
        """The values in these columns that a wide gap parts from the rest."""
        return find_strays(rows, columns)

    def features(self, rows: Rows) -> Rows:
        """φ(x), which ends in a 1 for the intercept."""
        return self.state.features(rows)

    def mean_log_odds(self, rows: Rows) -> np.ndarray:
        return self.state.mean_log_odds(self.state.mean_scores(rows))

    def mean_weights(self) -> np.ndarray:
        """The W for which φ(x) W is the mean log odds."""
        weights = self.state.posterior.mean.T
        at_zero = self.state.mean_log_odds(np.zeros_like(weights[:1]))
        slopes = self.state.mean_log_odds(weights[:-1]) - at_zero
        return np.vstack([slopes, self.state.mean_log_odds(weights[-1:])])

    def log_odds(self, rows: Rows, rescaled: RowMap) -> tuple[ScoreMoments, Rows]:
        """The distribution of the log odds, and φ, once the terms' coordinates are `rescaled`."""
        coordinates = rescaled(self.state.features.terms(rows))
        features, missed = self.state.seen(rows, coordinates)
        scores = self.state.posterior.scores(features).widened(missed)
        return self.state.likelihood.log_odds(scores), features

    def probabilities(self, log_odds: ScoreMoments) -> tuple[np.ndarray, np.ndarray]:
        """The mean probabilities, and the factor by which uncertainty damps a change of log odds.

        The factor is the probit approximation's 1 / √(1 + πσ²/8) (MacKay, 1992).
        """
        likelihood = self.state.likelihood
        if isinstance(likelihood, Hinge) and likelihood.calibration:
            return likelihood.calibration.chances(log_odds.mean), np.ones(1)
        link = likelihood_for("logistic", 1.0, len(self.state.classes))
        variance = log_odds.contrasts()[1].mean(axis=1, keepdims=True)
        return link.probabilities(log_odds), (1 + np.pi / 8 * variance) ** -0.5
