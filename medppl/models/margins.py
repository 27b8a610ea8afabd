"""The margin priors in NumPyro. Their twins in `medppl.med.margins` share nothing with them."""

from collections.abc import Callable
from typing import Any

import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from medppl import checks

ONE_MINUS = transforms.AffineTransform(1.0, -1.0, domain=constraints.positive)
MARGINS: dict[str, Callable[[Any], dist.Distribution]] = {
    "exponential": lambda C: dist.TransformedDistribution(dist.Exponential(C), ONE_MINUS),
    "laplace": lambda C: dist.Laplace(1.0, 1 / C),
    "gaussian": lambda C: dist.Normal(1.0, 1 / C),
}


def margin_prior(margin: str, C: Any) -> dist.Distribution:
    """γ's prior: "exponential" is 1 − γ ~ Exp(C); "laplace" and "gaussian" are 1 ± 1/C."""
    return MARGINS[checks.choice("margin", margin, MARGINS)](C)
