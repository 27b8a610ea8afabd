"""The solver for MED's margin multipliers α.

With θ = m + Sw, the dual in α is equivalent to

    min over w, b:  ½|w|² + (b − b₀)²/2σ² + Σ ℓ(y_i f(x_i)),
    ℓ(u) = max over α ≥ 0 of dual(α) − αu,

where dual(α) is the margin prior's term, such as α + log(1 − α/C).

The curvature of ℓ jumps from 0 to about C² at the margin, which stalls Newton's method when classes
are separable or C is large. So the maximum also carries −(α − a)²/2ρ, which caps it at ρ.
Moving the centre a to α and raising ρ removes that term's bias. This is the method of multipliers,
with a semismooth Newton method for each inner problem.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from medppl.algebra.linalg import add_diagonal, squared_norms
from medppl.algebra.wide import WideRows
from medppl.checks import ConvergenceError
from medppl.med.design import Design
from medppl.med.margins import MarginPrior

TOLERANCE = 1e-9  # in units of the score, whose margin is 1
MAX_ITER = 500
WARM_START_ROWS = 20_000


class MarginSolution(NamedTuple):
    """The minimising w and b, and the multipliers α."""

    w: np.ndarray
    intercept: float
    alpha: np.ndarray


@dataclass(frozen=True)
class _Loss:
    """ℓ with the proximal term −(α − a)²/2ρ, for a = `centre` and ρ = `penalty`."""

    prior: MarginPrior
    centre: np.ndarray
    penalty: float

    def __call__(self, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """α = −ℓ′(u) and ℓ″(u). Where α > 0, it solves E[γ] − (α − a)/ρ = u."""
        softness = 1 / self.penalty
        shortfall = np.maximum((self.prior.mean(0.0) - margins) + softness * self.centre, 0)
        alpha = self.prior.multiplier(shortfall, softness)
        return alpha, (shortfall > 0) / (self.prior.variance(alpha) + softness)


def _newton_step(
    design: Design, precision: float, curvature: np.ndarray, grad_w: np.ndarray, grad_b: float
) -> tuple[np.ndarray, float]:
    """−H⁻¹g, solved among the rows with curvature or among the columns, whichever are fewer."""
    active = np.flatnonzero(curvature)
    p = design.rank
    if len(active) == 0:
        return -grad_w, -grad_b / precision if precision else 0.0
    if design.is_sparse:
        wide = WideRows.with_intercept(design.X[active], precision)
        tau = curvature[active, None]
        descent = -wide.sd * np.append(grad_w, grad_b)[:, None]
        u = wide.solve(tau, descent, 0.1).solution
        step = (wide.sd * u)[:, 0]
        return step[:-1], step[-1]
    if len(active) <= p:
        rows = Design(design.X[active], design.root)
        gram = design.gram.take(active, 0).take(active, 1) if design.is_wide else rows.gram
        step = _solve_rows(gram, precision, curvature[active], rows.scores(grad_w), grad_b)
        return rows.transposed(step[:-1]) - grad_w, step[-1]
    system = np.empty((p + 1, p + 1))
    system[:p, :p] = add_diagonal(design.hessian(curvature), 1)
    system[p, :p] = system[:p, p] = design.transposed(curvature)
    system[p, p] = curvature.sum() + precision
    step = -np.linalg.solve(system, np.append(grad_w, grad_b))
    return step[:-1], step[-1]


def _solve_rows(
    gram: np.ndarray, precision: float, curvature: np.ndarray, scores: np.ndarray, total: float
) -> np.ndarray:
    """(c, b) with (gram + D⁻¹)c + b = `scores` and Σc − b/σ² = `total`; 1/σ² is `precision`."""
    system = np.ones((len(gram) + 1, len(gram) + 1))
    system[:-1, :-1] = gram
    system[-1, -1] = -precision
    add_diagonal(system[:-1, :-1], 1 / curvature)
    return np.linalg.solve(system, np.append(scores, total))


def solve_margins(
    design: Design,
    mean: np.ndarray,
    intercept: float,
    intercept_sd: float,
    y: np.ndarray,
    margin: MarginPrior,
    max_iter: int = MAX_ITER,
    tolerance: float = TOLERANCE,
) -> MarginSolution:
    """Solve the problem above for m = `mean`, b₀ = `intercept` and σ = `intercept_sd`."""
    prior_scores = design.X @ mean
    precision = intercept_sd**-2.0

    # If the prior meets every margin then α = 0, and a flat b stays as near to b₀ as it can.
    needed = y * margin.mean(0.0) - prior_scores
    lowest = needed[y > 0].max(initial=-np.inf)
    highest = needed[y < 0].min(initial=np.inf)
    b = intercept if precision else min(max(intercept, lowest), highest)
    if lowest <= b <= highest:
        return MarginSolution(np.zeros(len(mean)), float(b), np.zeros(len(y)))

    w = np.zeros(len(mean))
    b = intercept
    if len(y) > max(WARM_START_ROWS, 100 * len(w)) and np.ptp(y[::7]):
        # A seventh of the rows against a seventh of the prior precision is nearly the same problem.
        fewer = Design(design.X[::7].copy(), design.root * 7**0.5)
        w, b, _ = solve_margins(
            fewer, mean, b, intercept_sd * 7**0.5, y[::7], margin, max_iter, 1e-2
        )
        w = w * 7**0.5

    loss = _Loss(margin, np.zeros(len(y)), _first_penalty(design, margin.C))
    margins = y * (prior_scores + design.scores(w) + b)
    alpha, curvature = loss(margins)
    for _ in range(max_iter):
        signed = y * alpha
        grad_w = w - design.transposed(signed)
        grad_b = precision * (b - intercept) - signed.sum()
        try:
            step_w, step_b = _newton_step(design, precision, curvature, grad_w, grad_b)
        except np.linalg.LinAlgError:
            break
        change = y * (design.scores(step_w) + step_b)
        size = np.abs(change).max()
        linear = alpha - curvature * change
        length, alpha, curvature = _line_search(
            loss,
            margins,
            change,
            start=grad_w @ step_w + grad_b * step_b,
            slope=w @ step_w + precision * (b - intercept) * step_b,
            quadratic=step_w @ step_w + precision * step_b**2,
            search=size > tolerance,
        )
        w = w + length * step_w
        b = b + length * step_b
        margins = margins + length * change

        # The proximal term leaves each margin constraint out by exactly (α − a)/ρ.
        bias = np.abs(alpha - loss.centre).max() / loss.penalty
        stationary = size <= tolerance or (
            length == 1 and np.abs(alpha - linear).max() <= tolerance * alpha.max() / 10
        )
        if stationary and bias <= tolerance:
            # The step's own α gives w = AᵀYα to rounding, however large the columns.
            return MarginSolution(w, float(b), linear.clip(0))
        if stationary or size <= bias:
            loss = _Loss(margin, alpha, loss.penalty * 30)
            alpha, curvature = loss(margins)
    raise ConvergenceError(
        f"The margin solver did not converge (max_iter={max_iter}). Standardise the columns of X, "
        "lower C, or raise max_iter."
    )


def _first_penalty(design: Design, C: float) -> float:
    """ρ somewhat above the scale of α, which is 1/|a|² where the rows can be separated."""
    size = max(squared_norms(design.X[:50] @ design.root).mean(), 1e-3 / C)
    # Many rows seldom separate. But should very long ones do so, α would be lost in rounding.
    if len(design) <= 5 * design.rank or size > 1e5:
        return 100 / size
    return 1e12 if len(design) > 20 * design.rank and C <= 30 else 1000.0


def _line_search(
    loss: _Loss,
    margins: np.ndarray,
    change: np.ndarray,
    start: float,
    slope: float,
    quadratic: float,
    search: bool,
) -> tuple[float, np.ndarray, np.ndarray]:
    """The step length at which the objective's derivative has nearly vanished, and the loss there.

    That derivative is `start` at 0, and `slope + t·quadratic − αᵀchange` at length t.
    """
    low = 0.0
    high = np.inf
    length = 1.0
    for _ in range(60):
        taken = length
        alpha, curvature = loss(margins + length * change)
        derivative = slope + length * quadratic - alpha @ change
        if not search or abs(derivative) <= 0.1 * abs(start):
            break
        if derivative < 0:
            low = length
        else:
            high = length
        length -= derivative / (quadratic + curvature @ change**2 + 1e-300)
        if not low < length < min(high, 10 * taken):
            length = (low + high) / 2 if high < np.inf else 10 * taken
    return taken, alpha, curvature
