"""Type-II maximum a posteriori: the most probable scales, given their marginal likelihood."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np
from scipy.optimize import Bounds, minimize

from medppl import progress

LEAST_GAIN = 0.02  # in nats: a mode is found to a fifth of a posterior sd
REACH = 2.0  # how far one run of the optimiser may move a log scale, so that EP can resume
MAX_ROUNDS = 8
MAX_EVALUATIONS = 30  # in a round


class Hyperprior(NamedTuple):
    """A scale s ≥ `floor`, with log s ~ N(log `median`, `log_sd`²). A `log_sd` of 0 fixes it."""

    median: float
    log_sd: float
    floor: float = 0.0

    def log_density(self, log_scale: float) -> float:
        """Of log s, up to a constant, and without regard to the floor."""
        if self.log_sd == 0:
            return 0.0
        return float(-(((log_scale - np.log(self.median)) / self.log_sd) ** 2) / 2)


class Evaluation(Protocol):
    """A log marginal likelihood at some log scales, and its gradient in them.

    `information` is a rough diagonal of minus its Hessian, which preconditions the search.
    """

    @property
    def log_evidence(self) -> float: ...

    @property
    def gradient(self) -> np.ndarray: ...

    @property
    def information(self) -> np.ndarray: ...


class Mode[E](NamedTuple):
    """The best log scales, the evaluation there, and its log evidence plus the log hyperprior."""

    log_scales: np.ndarray
    evaluation: E
    height: float


class _Point[E](NamedTuple):
    """What the optimiser sees at a point, and the gain that a Newton step from it promises."""

    mode: Mode[E]
    value: float
    gradient: np.ndarray
    curvature: np.ndarray
    promise: float


class _Stop(Exception):
    """Ends a run from within a line search, whose further values would each cost an EP run."""


def maximise[E: Evaluation](
    evaluate: Callable[[np.ndarray], E],
    hyperpriors: Sequence[Hyperprior],
    starts: Sequence[np.ndarray] = (),
    least_gain: float = LEAST_GAIN,
    trusts_values: bool = True,
) -> Mode[E]:
    """The mode of evidence × hyperprior, by L-BFGS-B (Byrd, Lu, Nocedal and Zhu, 1995).

    The search begins at the best of the `starts`, or at the medians. It ends where a Newton step
    promises less than `least_gain` nats. Unless it `trusts_values`, the optimiser sees the integral
    of the gradient in their place: a line search fails if the two are approximated differently.
    """
    median, log_sd, floor = np.array(hyperpriors, dtype=float).reshape(-1, 3).T
    centre = np.log(median)
    is_free = log_sd > 0
    precision = np.where(is_free, log_sd, np.inf) ** -2.0
    lowest = np.where(is_free, np.log(floor + 1e-300), centre)
    highest = np.where(is_free, np.inf, centre)

    def visit(log_scales: np.ndarray, known: _Point[E] | None = None) -> _Point[E]:
        progress.tick("marginal likelihood")
        found = evaluate(log_scales)
        height = found.log_evidence - precision @ (log_scales - centre) ** 2 / 2
        gradient = is_free * found.gradient - precision * (log_scales - centre)
        value = height
        if known and not trusts_values:
            step = log_scales - known.mode.log_scales
            value = known.value + step @ (gradient + known.gradient) / 2
        curvature = np.where(is_free, found.information + precision, 1)
        step = np.clip(log_scales + gradient / curvature, lowest, highest) - log_scales
        promise = step @ (gradient - curvature * step / 2)
        return _Point(Mode(log_scales, found, height), value, gradient, curvature, promise)

    tried = (visit(np.clip(each, lowest, highest)) for each in starts or [centre])
    best = max(tried, key=attrgetter("value"))
    for _ in range(MAX_ROUNDS):
        if best.promise < least_gain:
            break
        first = best
        best = _climbed(visit, first, lowest, highest, least_gain)
        if best.value < first.value + least_gain:
            break
    if best.promise > max(10 * least_gain, 1):
        message = f"The search for the prior's scales ended about {best.promise:.1f} nats short."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return best.mode


def _climbed[E](
    visit: Callable[[np.ndarray, _Point[E]], _Point[E]],
    first: _Point[E],
    lowest: np.ndarray,
    highest: np.ndarray,
    least_gain: float,
) -> _Point[E]:
    """The best point of one run of the optimiser, within REACH of the first."""
    origin = first.mode.log_scales
    # In these units the optimiser's first step is Newton's, but changes no scale by more than e.
    unit = np.maximum(first.curvature, np.abs(first.gradient)) ** -0.5
    best = first

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        point = visit(origin + unit * x, best) if x.any() else first
        # Within a nat, EP's values cannot tell which of two points is the higher.
        has_arrived = point.promise < least_gain and point.value > best.value - 1
        if has_arrived or point.value > best.value:
            best = point
        if has_arrived or np.abs(best.mode.log_scales - origin).max() > 0.999 * REACH:
            raise _Stop
        return -point.value, -unit * point.gradient

    below = np.maximum(lowest - origin, -REACH)
    above = np.minimum(highest - origin, REACH)
    bounds = Bounds(below / unit, above / unit)
    options = {"maxfun": MAX_EVALUATIONS, "maxls": 3, "ftol": 0, "gtol": 0}
    with suppress(_Stop):
        minimize(objective, 0 * origin, method="L-BFGS-B", jac=True, bounds=bounds, options=options)
    return best
