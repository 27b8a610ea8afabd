"""The priors of MED's margins γ. A margin's posterior is its prior tilted by exp(−αγ).

Each has a NumPyro twin of the same name in `medppl.models.margins`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from medppl import checks

if TYPE_CHECKING:
    from scipy.stats.distributions import rv_frozen


@dataclass(frozen=True)
class MarginPrior(ABC):
    """A prior of scale 1/C. The methods take one multiplier α ≥ 0 for each margin."""

    C: float
    name: ClassVar[str]

    @property
    def limit(self) -> float:
        """The α at which the tilted prior becomes improper."""
        return self.C

    @abstractmethod
    def posterior(self, alpha: np.ndarray) -> rv_frozen:
        """The tilted prior, as a SciPy distribution."""

    @abstractmethod
    def dual(self, alpha: np.ndarray) -> np.ndarray:
        """−log E₀[exp(−αγ)], the margin's term in MED's dual."""

    @abstractmethod
    def mean(self, alpha: np.ndarray | float) -> np.ndarray | float:
        """E[γ], which is the slope of `dual`."""

    @abstractmethod
    def variance(self, alpha: np.ndarray) -> np.ndarray:
        """Var(γ), which is how fast `mean` falls."""

    @abstractmethod
    def multiplier(self, shortfall: np.ndarray, softness: float = 0.0) -> np.ndarray:
        """The α at which mean(0) − mean(α) + softness · α = shortfall, for a shortfall ≥ 0."""


class ExponentialMargin(MarginPrior):
    """1 − γ ~ Exp(C), and after the tilt Exp(C − α)."""

    name = "exponential"

    def posterior(self, alpha: np.ndarray) -> rv_frozen:
        from scipy.stats import weibull_max  # slow to import, and no update needs it

        return weibull_max(1, loc=1, scale=1 / (self.C - alpha))  # the mirrored exponential

    def dual(self, alpha: np.ndarray) -> np.ndarray:
        return alpha + np.log1p(-alpha / self.C)

    def mean(self, alpha: np.ndarray | float) -> np.ndarray | float:
        return 1 - 1 / (self.C - alpha)

    def variance(self, alpha: np.ndarray) -> np.ndarray:
        return 1 / (self.C - alpha) ** 2

    def multiplier(self, shortfall: np.ndarray, softness: float = 0.0) -> np.ndarray:
        # The smaller root of a quadratic, in the form that does not cancel.
        z = shortfall + 1 / self.C
        offset = softness * self.C
        return (2 * self.C) * shortfall / (z + offset + np.sqrt((z - offset) ** 2 + 4 * softness))


class LaplaceMargin(MarginPrior):
    """γ ~ Laplace(1, 1/C). After the tilt its rate is C − α below 1, and C + α above."""

    name = "laplace"

    def posterior(self, alpha: np.ndarray) -> rv_frozen:
        from scipy.stats import laplace_asymmetric

        below = self.C - alpha
        above = self.C + alpha
        return laplace_asymmetric(np.sqrt(above / below), loc=1, scale=1 / np.sqrt(above * below))

    def dual(self, alpha: np.ndarray) -> np.ndarray:
        return alpha + np.log1p(-alpha / self.C) + np.log1p(alpha / self.C)

    def mean(self, alpha: np.ndarray | float) -> np.ndarray | float:
        return 1 - 2 * alpha / ((self.C - alpha) * (self.C + alpha))

    def variance(self, alpha: np.ndarray) -> np.ndarray:
        return 1 / (self.C - alpha) ** 2 + 1 / (self.C + alpha) ** 2

    def multiplier(self, shortfall: np.ndarray, softness: float = 0.0) -> np.ndarray:
        # The fall in the mean is the exponential's plus α/(C(C + α)). Holding that term's slope
        # gives a close start, from which three Newton steps reach the cubic's root to rounding.
        C = self.C
        alpha = ExponentialMargin(C).multiplier(shortfall, softness + 1 / (2 * C**2))
        for _ in range(3):
            fall = 2 * alpha / ((C - alpha) * (C + alpha)) + softness * alpha
            alpha -= (fall - shortfall) / (self.variance(alpha) + softness)
        return alpha


class GaussianMargin(MarginPrior):
    """γ ~ N(1, 1/C²). The tilt lowers its mean by α/C², which gives the squared hinge."""

    name = "gaussian"

    @property
    def limit(self) -> float:
        return np.inf

    def posterior(self, alpha: np.ndarray) -> rv_frozen:
        from scipy.stats import norm

        return norm(1 - alpha / self.C**2, 1 / self.C)

    def dual(self, alpha: np.ndarray) -> np.ndarray:
        return alpha - (alpha / self.C) ** 2 / 2

    def mean(self, alpha: np.ndarray | float) -> np.ndarray | float:
        return 1 - alpha / self.C**2

    def variance(self, alpha: np.ndarray) -> np.ndarray:
        return np.full(alpha.shape, self.C**-2.0)

    def multiplier(self, shortfall: np.ndarray, softness: float = 0.0) -> np.ndarray:
        return shortfall / (self.C**-2.0 + softness)


MARGINS: dict[str, type[MarginPrior]] = {
    kind.name: kind for kind in (ExponentialMargin, LaplaceMargin, GaussianMargin)
}


def margin_prior(margin: Any, C: Any) -> MarginPrior:
    """The prior for a user's `margin` and `C`, refused unless its mean margin is positive."""
    prior = MARGINS[checks.choice("margin", margin, MARGINS)](checks.number("C", C, above=0))
    if prior.mean(0.0) <= 0:
        raise ValueError(
            f"C must be greater than 1; got {C!r}. The prior mean margin is 1 − 1/C, so with "
            "C ≤ 1 a score of zero meets every constraint and nothing is learned. Try C=10."
        )
    return prior
