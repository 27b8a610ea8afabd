"""The terms of MED and the Bayesian SVM, for any NumPyro model. None broadcasts in silence."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array


def margin_factor(name: str, scores: Any, y: Any, alpha: Any, gamma: Any = 0.0) -> None:
    """exp(Σ α_i (y_i f_i − γ_i)), for f = `scores`. Leaving out γ integrates it away."""
    check_shapes(np.shape(y), scores=scores, alpha=alpha, gamma=gamma)
    factor(name, alpha * (signs(y) * scores - gamma))


def hinge_factor(name: str, scores: Any, y: Any, C: Any) -> None:
    """P(y_i f_i ≥ γ_i) = exp(−C max(0, 1 − y_i f_i)), for f = `scores` and 1 − γ_i ~ Exp(C)."""
    check_shapes(np.shape(y), scores=scores, C=C)
    factor(name, log_hinge(scores, signs(y), C))


def log_hinge(scores: Any, y: Any, C: Any) -> Array:
    """−C max(0, 1 − yf), for each row."""
    return -C * jnp.maximum(0, 1 - y * scores)


def smoothness_factor(name: str, theta: Array, M: Any, beta: Any, lam: Any = 0.0) -> None:
    """exp(−β (θᵀMθ − λ)), for M = XᵀLX, or None without a graph. Leaving out λ integrates it away.

    For any other scoring function, pass its scores as `theta` and L itself as M.
    """
    check_shapes((), beta=beta, lam=lam)
    if M is not None and (np.ndim(theta) != 1 or np.shape(M) != 2 * np.shape(theta)):
        raise ValueError(
            f"theta must have shape (p,) and M (p, p); got {np.shape(theta)} and {np.shape(M)}."
        )
    roughness = 0.0 if M is None else theta @ (M @ theta)
    factor(name, -beta * (roughness - lam))


def roughness_matrix(X: np.ndarray, laplacian: Any, centred: bool = False) -> np.ndarray:
    """M = XᵀLX. With `centred`, X is first less the mean of the rows that have a neighbour."""
    joined = laplacian.diagonal() != 0
    if centred and joined.any():
        X = X - X[joined].mean(axis=0)
    return X.T @ (laplacian @ X)


def factor(name: str, terms: Any) -> None:
    """`numpyro.factor`, refused inside a plate that would count the terms more than once."""
    unit = _CountedOnce(terms)
    numpyro.sample(name, unit, obs=jnp.empty(unit.shape()), infer={"is_auxiliary": True})


class _CountedOnce(dist.Unit):
    def expand(self, batch_shape: tuple[int, ...]) -> dist.Distribution:
        if math.prod(batch_shape) != math.prod(self.batch_shape):
            raise ValueError(
                f"A factor of shape {self.batch_shape} lies in plates of shape {batch_shape}, "
                "which would count it many times. Move it out of the plate."
            )
        return _CountedOnce(jnp.reshape(self.log_factor, batch_shape))


def check_shapes(shape: tuple[int, ...], **values: Any) -> None:
    """Refuse a value that is neither one number nor of this shape."""
    for name, value in values.items():
        if np.shape(value) not in ((), shape):
            wanted = f" or have the labels' shape, {shape}" if shape else ""
            raise ValueError(f"{name} must be one number{wanted}; got shape {np.shape(value)}.")


def signs(y: Any) -> Any:
    """Labels of ±1. Those that JAX is tracing cannot be refused, so a wrong one becomes NaN."""
    if isinstance(y, jax.core.Tracer):
        return jnp.where(jnp.abs(y) == 1, y, jnp.nan)
    labels = np.asarray(y, dtype=float)
    wrong = labels[np.abs(labels) != 1]
    if len(wrong):
        raise ValueError(
            f"Labels in y must be +1 or -1; got {wrong[0]:g}. Recode 0 and 1 as 2 * y - 1, and "
            "leave out unlabelled rows."
        )
    return labels
