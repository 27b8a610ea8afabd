"""The ingredients of the last update's density: its prior, its data and its multipliers.

The posterior's own mean and precision are not among them. That makes sampling a check on those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from medppl.ep.hinge import EPPosterior
from medppl.med.batch import Batch
from medppl.med.posterior import MEDPosterior
from medppl.models import med_model, svm_model

NOMINAL_INTERCEPT_SD = 1.0


@dataclass(frozen=True)
class Density:
    """θ ~ N(`mean`, SSᵀ) with S = `root`, the batch, and the model's remaining `arguments`."""

    model: Callable[..., Any]
    mean: np.ndarray
    root: np.ndarray
    batch: Batch
    smoothed: bool
    arguments: dict[str, Any]

    def model_arguments(self) -> dict[str, Any]:
        """All that `model` takes."""
        with jax.enable_x64(True):  # or NumPyro would round the mean to single precision
            prior = dist.MultivariateNormal(self.mean, scale_tril=lower_root(self.root))
        return self.arguments | {
            "X": self.batch.X_labelled,
            "M": self.batch.roughness if self.smoothed else None,
            "theta_prior": jax.device_get(prior),
        }


def density_of(posterior: MEDPosterior | EPPosterior) -> Density:
    """The density that the posterior claims to be, or for EP to approximate."""
    before, batch = posterior.previous, posterior.batch
    assert before is not None
    assert batch is not None
    arguments = {"y": posterior.y, "C": posterior.C, "beta": posterior.beta}
    smoothed = posterior.beta > 0 and batch.laplacian is not None
    if isinstance(posterior, MEDPosterior):
        # A flat b cannot be sampled. Its limit is centred on b̂, which the constraints then check.
        centre = posterior.intercept if np.isinf(before.intercept_sd) else before.intercept
        b_prior = dist.Normal(centre, sampled_intercept_sd(posterior))
        arguments |= {
            "alpha": posterior.alpha,
            "nu": posterior.nu,
            "margin": posterior.margin,
            "b_prior": b_prior,
        }
        return Density(med_model, before.mean, before.gaussian.root, batch, smoothed, arguments)
    lower = lower_root(before.gaussian.root)
    slope = np.linalg.solve(lower[:-1, :-1].T, lower[-1, :-1])
    b_prior = dist.Normal(float(before.intercept - slope @ before.mean), float(lower[-1, -1]))
    arguments |= {"b_prior": b_prior, "b_slope": slope}
    return Density(svm_model, before.mean, lower[:-1, :-1], batch, smoothed, arguments)


def sampled_intercept_sd(posterior: MEDPosterior) -> float:
    """σ, or a nominal width in place of a flat prior's."""
    return NOMINAL_INTERCEPT_SD if np.isinf(posterior.intercept_sd) else posterior.intercept_sd


def lower_root(root: np.ndarray) -> np.ndarray:
    """The Cholesky factor of SSᵀ, without forming that product and squaring its condition."""
    lower = np.transpose(np.linalg.qr(root.T, mode="r"))
    return lower * np.sign(lower.diagonal())
