"""The Bayesian SVM's posterior, by expectation propagation (EP).

Requiring y_i f(x_i) ≥ γ_i of every draw and integrating γ_i out leaves the likelihood
exp(−C max(0, 1 − y_i f(x_i))). EP stands a Gaussian site exp(ν_i f − ½τ_i f²) in for each.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.special import erfcx

from medppl.algebra.design import Design, with_ones
from medppl.algebra.gaussian import Gaussian
from medppl.algebra.linalg import frozen, squared_norms
from medppl.checks import ConvergenceError
from medppl.med.batch import Batch

TOLERANCE = 2e-3  # the largest mismatch of moments, in standard deviations of a row's score
MAX_SWEEPS = 500
DAMPING = 0.85
NEGLIGIBLE = 1e-5
WARM_START_ROWS = 2_000
GENTLE_C, SHARP = 10.0, 100.0  # the second is C times the prior sd of a score


@dataclass(frozen=True, eq=False, repr=False)
class EPPosterior:
    """A Gaussian over (θ, b), b last, after one batch. It is the next batch's prior.

    `previous`, `batch` and `y` record the last update. `held_out` is the mean score that each
    labelled row has without its own label, and `leverage` the share of its score that the label
    decides.
    """

    gaussian: Gaussian
    previous: "EPPosterior | None" = None
    batch: Batch | None = None
    y: np.ndarray = field(default_factory=lambda: np.zeros(0))
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0))
    leverage: np.ndarray = field(default_factory=lambda: np.zeros(0))
    C: float = 1.0
    beta: float = 0.0
    sweeps: int = 0

    @property
    def mean(self) -> np.ndarray:
        """The mean of θ."""
        return self.gaussian.mean[:-1]

    @property
    def covariance(self) -> np.ndarray:
        """The covariance of θ, with b integrated out."""
        return self.gaussian.covariance[:-1, :-1]

    @cached_property
    def precision(self) -> np.ndarray:
        """The inverse of `covariance`."""
        joint = self.gaussian.precision
        return frozen(joint[:-1, :-1] - np.outer(joint[-1, :-1], joint[-1, :-1]) / joint[-1, -1])

    @property
    def intercept(self) -> float:
        """The mean of b."""
        return float(self.gaussian.mean[-1])

    @property
    def intercept_sd(self) -> float:
        """The standard deviation of b."""
        return float(np.linalg.norm(self.gaussian.root[-1]))

    @property
    def support(self) -> np.ndarray:
        """Positions in the batch's X of the labelled rows whose mean score is inside the margin."""
        if self.batch is None:
            return np.zeros(0, dtype=int)
        margins = self.y * (self.batch.X_labelled @ self.mean + self.intercept)
        return np.flatnonzero(self.batch.labelled)[margins < 1]

    def score_variance(self, X: np.ndarray) -> np.ndarray:
        """Var(xᵀθ + b) for each row."""
        return self.gaussian.variance(with_ones(X))

    def leave_one_out(self) -> tuple[np.ndarray, float]:
        """`held_out`, and the effective number of constraints that the batch imposed."""
        return self.held_out, float(self.leverage.sum())

    def before_update(self) -> "EPPosterior":
        """The last update's prior."""
        assert self.previous is not None
        return self.previous

    def centred_on(self, mean: np.ndarray, intercept: float) -> "EPPosterior":
        """The same spread around another mean, without the record of the last update."""
        return EPPosterior(Gaussian(np.append(mean, intercept), self.gaussian.root))

    def __repr__(self) -> str:
        mean = np.array2string(self.mean, precision=3, threshold=6, suppress_small=True)
        return (
            f"EP posterior over {len(self.mean)} features\n"
            f"  mean of theta    {mean}\n"
            f"  intercept        {self.intercept:.4g} (sd {self.intercept_sd:.4g})\n"
            f"  last batch       {len(self.y)} labelled rows, {self.sweeps} sweeps\n"
            f"  C, beta          {self.C:.4g}, {self.beta:.4g}"
        )


def update_each(
    priors: list[EPPosterior], batch: Batch, signs: np.ndarray, C: float, beta: float
) -> list[EPPosterior]:
    """The posteriors after one batch, for several priors with a row of `signs` each."""
    rows = with_ones(batch.X_labelled)
    smoothed = batch.smooth([each.gaussian for each in priors], beta)
    designs = {id(joint.root): Design(rows, joint.root) for joint in smoothed}
    posteriors = []
    for before, joint, y in zip(priors, smoothed, signs, strict=True):
        design, offset = designs[id(joint.root)], rows @ joint.mean
        tau, nu, mean, variance, sweeps = _fit_sites(design, offset, y, C, TOLERANCE)
        after = Gaussian(joint.mean, design.posterior_root(tau)).shifted(nu @ rows)
        leverage = frozen(tau * variance / (1 + tau * variance))
        record = EPPosterior(before.gaussian), batch, frozen(y), frozen(offset + mean), leverage
        posteriors.append(EPPosterior(after, *record, C, beta, sweeps))
    return posteriors


def hinge_sites(
    margin: np.ndarray, variance: np.ndarray, C: float
) -> tuple[np.ndarray, np.ndarray]:
    """The sites that match the moments of N(u; m, v) exp(−C max(0, 1 − u)), m = `margin`.

    Returns τ, and the site's slope at m. The product is two normal tails that meet at u = 1. Their
    masses are in the ratio R(a) : R(−a − C√v), with a = (m − 1)/√v and R = Φ/φ.
    """
    sd = np.sqrt(variance)
    a = (margin - 1) / sd
    met, violated = (
        np.sqrt(np.pi / 2) * erfcx(-np.minimum(x, 30) / np.sqrt(2)) for x in (a, -a - C * sd)
    )
    total = met + violated
    slope = C * violated / total
    bend = np.maximum(C / (sd * total) - slope * (C * met / total), 0)
    shrink = np.maximum(1 - variance * bend, 1e-12)
    return bend / shrink, slope / shrink


def _fit_sites(
    design: Design, offset: np.ndarray, y: np.ndarray, C: float, tolerance: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]:
    """Damped parallel EP: τ, ν, the cavities' means and variances, and the sweeps taken."""

    def matched(mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tau, slope = hinge_sites(y * (offset + mean), variance + 1e-300, C)
        return tau, y * slope + tau * mean

    if C > GENTLE_C and C**2 * squared_norms(design.X[:8] @ design.root).sum() > 8 * SHARP**2:
        # A hinge far sharper than the prior sends parallel updates astray, so sharpen it by steps.
        tau, nu = (3 * each for each in _fit_sites(design, offset, y, C / 3, tolerance=0.2)[:2])
    else:
        tau, nu = matched(*_first_cavities(design, offset, y, C))
    damping, last_gap = DAMPING, np.inf
    for sweeps in range(1, MAX_SWEEPS + 1):
        try:
            mean, variance = design.cavities(tau, nu)
        except np.linalg.LinAlgError:
            break
        new_tau, new_nu = matched(mean, variance)
        spread = variance / (1 + tau * variance)
        fitted = mean + spread * (nu - tau * mean)
        pulls = (new_nu - nu) - (new_tau - tau) * fitted
        gaps = np.concatenate([pulls * np.sqrt(spread), (new_tau - tau) * spread / 2])
        # Small errors in many rows add up, so measure them together as well.
        gap = np.linalg.norm(gaps) / np.sqrt(min(len(y), len(design.root)) or 1)
        if max(gap, np.abs(gaps).max(initial=0) / 5) <= tolerance:
            return tau, nu, mean, variance, sweeps
        damping = max(damping / 2, 0.02) if gap > last_gap else min(damping * 1.2, DAMPING)
        last_gap = gap
        tau, nu = tau + damping * (new_tau - tau), nu + damping * (new_nu - nu)
        # Rows far from the margin add next to no precision, and at exactly zero they cost nothing.
        tau[tau * spread < NEGLIGIBLE * np.mean(tau * spread)] = 0
    raise ConvergenceError(
        f"Expectation propagation did not converge in {sweeps} sweeps. Lower C, which is too "
        "high for labels this noisy, or standardise the columns."
    )


def _first_cavities(
    design: Design, offset: np.ndarray, y: np.ndarray, C: float
) -> tuple[np.ndarray, np.ndarray]:
    """A guess at the cavities: the prior, or with many rows the fit to a fifth of them."""
    if design.is_wide:
        return np.zeros(len(y)), design.gram.diagonal()
    if len(y) <= max(WARM_START_ROWS, 20 * len(design.root)):
        return design.cavities(np.zeros(len(y)), np.zeros(len(y)))
    fewer = Design(design.X[::5].copy(), design.root)
    tau, nu = np.zeros((2, len(y)))
    tau[::5], nu[::5], *_ = _fit_sites(fewer, offset[::5], y[::5], C, tolerance=0.05)
    return design.cavities(tau, nu)
