"""The exact test of a closed form q against a model p: log p(z, data) − log q(z) is constant.

At draws from q, an error of ε sds in any direction of any dimension makes it vary by about ε.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from medppl.inference.containers import Sites
from medppl.inference.nuts import log_joint
from medppl.inference.report import Check
from medppl.inference.staging import UNOPTIMISED

POINTS = 64
TOLERANCE = 1e-3  # a seventh of what an error of 1% in one variance gives

type LogDensity = Callable[[Sites], np.ndarray]


class Outcome(NamedTuple):
    """The report's row, the constant if there is one, and a hint for each site that is wrong."""

    check: Check
    constant: float
    hints: dict[str, str]


def variation(ratios: np.ndarray) -> float:
    """The test's statistic: the sd of log p − log q, or ∞ if either is not finite somewhere."""
    return float(ratios.std()) if np.isfinite(ratios).all() else np.inf


@np.errstate(all="ignore")
def density_test(
    log_p: LogDensity, log_q: LogDensity, points: Sites, varied: Sequence[str], tolerance: float
) -> Outcome:
    """The test at POINTS `points`, in which the independent sites `varied` are drawn from q."""
    ratios = log_p(points) - log_q(points)
    check = Check.exact("density", variation(ratios), tolerance, "nats")
    if check.passed:
        return Outcome(check, float(ratios.mean()), {})
    if not np.isfinite(ratios).all():
        hint = "The claim puts mass where the model has none, or its own density is not finite."
        return Outcome(check, np.nan, {"": hint})

    hints = {}
    held = {name: np.repeat(x[:1], POINTS, axis=0) for name, x in points.items()}
    for site in varied:
        moved = held | {site: points[site]}
        if variation(log_p(moved) - log_q(moved)) > tolerance:
            hints[site] = f"The claim is wrong in {site}, given the other sites."
    return Outcome(check._replace(where=", ".join(hints)), np.nan, hints)


def own_log_density(model: Callable[..., Any], arguments: Mapping[str, Any]) -> LogDensity:
    """log p of one of this package's models, compiled once for all data of one shape.

    That is safe because they close over nothing.
    """
    words = {name: value for name, value in arguments.items() if isinstance(value, str)}
    data = {name: value for name, value in arguments.items() if name not in words}

    def log_p(points: Sites) -> np.ndarray:
        with jax.enable_x64(True):
            return np.asarray(_log_joints(model, tuple(words.items()), data, points))

    return log_p


@partial(jax.jit, static_argnums=(0, 1), compiler_options=UNOPTIMISED)
def _log_joints(
    model: Callable[..., Any],
    words: tuple[tuple[str, str], ...],
    data: dict[str, Any],
    points: Sites,
) -> jax.Array:
    return jax.vmap(partial(log_joint, model, data | dict(words)))(points)


def combination(target: np.ndarray, terms: Sequence[np.ndarray]) -> np.ndarray | None:
    """The one set of weights at which `terms` add up to `target`, or None."""
    columns = np.column_stack([term.ravel() for term in terms])
    norms = np.linalg.norm(columns, axis=0)
    if not np.all(np.isfinite(norms) & (norms > 0)) or len(columns) <= len(terms):
        return None
    weights, _, rank, _ = np.linalg.lstsq(columns / norms, target.ravel(), rcond=1e-9)
    left = np.linalg.norm(columns @ (weights / norms) - target.ravel())
    return weights / norms if rank == len(terms) and left <= 1e-4 * np.linalg.norm(target) else None
