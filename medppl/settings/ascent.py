"""The most probable settings h, which are logs of scales, under independent normal hyperpriors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MAX_STEPS = 25
ROUGH = 0.1  # EP's tolerance at each step


class Slope(NamedTuple):
    """The log evidence's gradient at h, and a rough guess at its curvature in each setting.

    A step that promises under `least_gain` nats is not worth taking.
    """

    gradient: np.ndarray
    curvature: np.ndarray
    least_gain: float


def ascend(
    evidence: Callable[[np.ndarray], Slope],
    centre: np.ndarray,
    sd: np.ndarray,
    lowest: np.ndarray | float = -np.inf,
    start: np.ndarray | None = None,
) -> np.ndarray:
    """The mode of evidence(h) · N(h; centre, sd²), which is the last h that `evidence` is given.

    A zero sd fixes a setting, and none falls below `lowest`.

    This is BFGS without a line search: each value costs an EP run, which the next one resumes, so
    values are too rough and too dear for one.
    """
    floor = np.minimum(lowest - centre, 0) / (sd + 1e-100)
    z = np.zeros(len(sd)) if start is None else (start - centre) / np.where(sd > 0, sd, np.inf)
    z = np.maximum(z, floor)
    steps: list[tuple[np.ndarray, np.ndarray]] = []
    before = None
    for _ in range(MAX_STEPS):
        found = evidence(h := centre + sd * z)
        gradient = sd * found.gradient - z
        gradient[(z <= floor) & (gradient < 0)] = 0
        if before and (pair := (z - before[0], before[1] - gradient))[0] @ pair[1] > 0:
            steps.append(pair)
        step = _newton_step(gradient, 1 + sd**2 * found.curvature, steps)
        if step @ gradient / 2 < found.least_gain:
            break
        # No scale changes by more than a factor e at once, where EP could not resume.
        before, z = (z, gradient), np.maximum(z + step / max(np.abs(sd * step).max(), 1), floor)
    return h


def _newton_step(
    gradient: np.ndarray, curvature: np.ndarray, steps: list[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """BFGS's inverse Hessian times the gradient, from pairs of steps and falls in the gradient."""
    if not steps:
        return gradient / curvature
    step, fall = steps[-1]
    along = step @ gradient / (step @ fall)
    rest = _newton_step(gradient - along * fall, curvature, steps[:-1])
    return rest + (along - fall @ rest / (step @ fall)) * step
