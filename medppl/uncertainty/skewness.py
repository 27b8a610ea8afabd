"""What a Gaussian misses where classes nearly separate, or a group has few events.

There many labels skew the posterior the same way. In EP's whitened space, let a_i be the direction
of a margin and κ_i its skewness given its label; past two classes, a row has a margin over each
rival. To leading order in the κ_i (Opper, Paquet and Winther, 2013), the posterior has

    the third cumulant   T = Σ_i κ_i a_i ⊗ a_i ⊗ a_i,
    the covariance       I + ½ Σ_{i≠j} κ_i κ_j (a_iᵀa_j)² a_i a_jᵀ.

The second is the linear response of EP's mean to a tilt, with the sites free to respond.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from medppl.algebra.linalg import row_blocks
from medppl.ep.fit import EPFit
from medppl.ep.posteriors import FullCovariance
from medppl.features.kernels import Rows
from medppl.likelihoods.logistic import Logistic
from medppl.uncertainty.whitened import Whitened, symmetric_root

MOST_MARGINS = 1_000
NEGLIGIBLE = 0.05  # a skewness that moves the end of a 95% interval by 0.02 sd
MOST_SKEWNESS = 2.0  # the exponential's, which no log-concave density exceeds


@dataclass(frozen=True, eq=False)
class Skewness:
    """The most skewed margins: their `rows`, `directions` a, and `skewness` κ over all `copies`."""

    whitened: Whitened
    rows: np.ndarray
    directions: np.ndarray
    skewness: np.ndarray
    copies: np.ndarray

    @classmethod
    def of(cls, whitened: Whitened, X: Rows, fit: EPFit) -> Skewness | None:
        """For the logistic or softmax labels of rows X; None if no direction is skewed."""
        rows, contrasts, skewness, variance = _margins(fit)
        copies = fit.labels.weights[rows]
        top = np.argsort(-np.abs(copies * skewness))[:MOST_MARGINS]
        directions = whitened.directions(X[rows[top]], contrasts[top])
        variance = np.maximum(variance[top], np.vecdot(directions, directions)) + 1e-300
        directions /= np.sqrt(variance)[:, None]
        found = cls(whitened, rows[top], directions, copies[top] * skewness[top], copies[top])
        # The trace is |T|², which bounds every direction's squared skewness.
        return found if found._all_pairs.trace() > NEGLIGIBLE**2 else None

    def stretch(self) -> np.ndarray:
        """The root of the corrected covariance."""
        # A row is paired with its other copies, but not with itself: its site has seen to that.
        incidence = sparse.csr_array((np.ones(len(self.rows)), (self.rows, range(len(self.rows)))))
        i, j = (incidence.T @ incidence).nonzero()
        overlap = np.vecdot(self.directions[i], self.directions[j])
        own = self.skewness[i] * self.skewness[j] * overlap**2 / np.maximum(self.copies[i], 1)
        own_pairs = self.directions.T @ (sparse.csr_array((own, (i, j))) @ self.directions)
        covariance = np.eye(len(own_pairs)) + (self._all_pairs - own_pairs) / 2
        # The series diverges once its first term passes 1, so it says no more than that.
        return symmetric_root(covariance, least=1, most=2)

    def of_scores(self, X: Rows, contrast: np.ndarray, stretch: np.ndarray) -> np.ndarray:
        """The third cumulant of a contrast of each row's scores, once z has had its `stretch`."""
        directions = self._held_directions @ stretch.T
        cumulants = np.empty(X.shape[0])
        for block in row_blocks(X.shape[0], max(self.directions.shape)):
            rows = X[block]
            own = self.whitened.directions(rows, np.tile(contrast, (rows.shape[0], 1)))
            overlap = own @ directions.T
            cumulants[block] = (overlap * overlap * overlap) @ self.skewness
        return cumulants

    def skewed(self, deviations: np.ndarray, stretch: np.ndarray) -> np.ndarray:
        """Draws of the weights less their mean, with z + T(z, z)/6 less its mean in place of z."""
        if not isinstance(self.whitened.posterior, FullCovariance):
            return deviations
        root = self.whitened.root @ stretch
        z = np.linalg.solve(root, deviations.reshape(len(deviations), -1).T).T
        squares = (z @ self._held_directions.T) ** 2
        squares -= squares.mean(axis=0)
        change = (squares * self.skewness / 6) @ self._held_directions
        # The change adds variance of its own, which `stretch` has counted already.
        added = change.T @ change / len(z)
        z = (z + change) @ np.linalg.inv(symmetric_root(np.eye(len(root)) + added, 1, np.inf))
        return (z @ root.T).reshape(deviations.shape)

    @cached_property
    def _held_directions(self) -> np.ndarray:
        """The directions, shrunk along any axis where the size of T passes 1.

        T grows without bound as labels pile up on one side. But at most they cut the normal prior
        in half, and a half-normal's skewness is 1.
        """
        squared_sizes, axes = np.linalg.eigh(self._all_pairs)
        return self.directions @ (axes * np.maximum(squared_sizes, 1) ** (-1 / 6)) @ axes.T

    @cached_property
    def _all_pairs(self) -> np.ndarray:
        """Σ_{i,j} κ_i κ_j (a_iᵀa_j)² a_i a_jᵀ, through T or the pairs, whichever are fewer."""
        A = self.directions
        weighted = A * self.skewness[:, None]
        if A.shape[1] ** 2 < len(A):
            T = weighted.T @ (A[:, :, None] * A[:, None]).reshape(len(A), -1)
            return T @ T.T
        return weighted.T @ (np.square(A @ A.T) @ weighted)


def skewed_quantile(z: np.ndarray, skewness: np.ndarray) -> np.ndarray:
    """The standardised quantile for a normal one z, by Wilson and Hilferty's (1931) cube.

    To first order it is Cornish and Fisher's z + skewness · (z² − 1) / 6.
    """
    g = np.clip(skewness, -MOST_SKEWNESS, MOST_SKEWNESS) / 6
    centred = z - g
    return centred + g * centred**2 + g**2 * centred**3 / 3


def _margins(fit: EPFit) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each margin's row, its contrast between the scores, its skewness and its variance.

    Under a cavity N(m, v), a tilted density has the cumulants v + v² (log Z)″ and v³ (log Z)‴.
    """
    codes = fit.labels.codes
    n_scores = fit.labels.n_scores
    cavity = fit.cavity
    if n_scores == 1:
        rows = np.arange(len(codes))
        contrasts = (2.0 * codes - 1)[:, None]
        v = cavity.variance[:, 0]
        gradient = np.abs(fit.gradient[:, 0])
    else:
        rows, rivals = np.nonzero(np.arange(n_scores) != codes[:, None])
        own = codes[rows]
        contrasts = np.eye(n_scores)[own] - np.eye(n_scores)[rivals]
        v = cavity.variance[rows, own] + cavity.variance[rows, rivals]
        v = np.maximum(v - 2 * cavity.covariance[rows, own, rivals], 0)
        gradient = np.abs(fit.gradient[rows, rivals])

    pairwise = Logistic(fit.labels.likelihood.C)
    m = np.vecdot(contrasts, cavity.mean[rows])
    step = 0.2 * np.sqrt(v + pairwise.C**-2)
    _, slope_below, curvature_below = pairwise.averaged(m - step, v)
    _, slope_above, curvature_above = pairwise.averaged(m + step, v)
    curvature = (curvature_below + curvature_above) / 2
    third = (curvature_below - curvature_above) / (2 * step)
    variance_left = np.maximum(1 - v * curvature, 1e-3)
    skewness = (v / variance_left) ** 1.5 * third
    if n_scores > 1:  # a rival that a closer one shields pulls less than it would alone
        skewness *= np.minimum(2 * gradient / (slope_below + slope_above + 1e-300), 1)
    return rows, contrasts, skewness, v * variance_left
