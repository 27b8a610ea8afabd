"""The exact test of a closed form q against a model p: log p(z, data) − log q(z) is constant.

At draws from q, an error of ε sds in any direction of any dimension makes it vary by about ε.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from medppl.inference.containers import Sites
from medppl.inference.report import Check

POINTS = 64
TOLERANCE = 1e-3  # a seventh of what an error of 1% in one variance gives

# The statistics of the usual conjugate families, in which a slip leaves its trace.
TERMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "{}": lambda x: x,
    "log({})": np.log,
    "log(1 − {})": lambda x: np.log1p(-x),
    "1/{}": np.reciprocal,
    "{}²": np.square,
}
TOGETHER = [(0,), (1,), (2,), (3,), (4,), (0, 1), (1, 2), (1, 3), (0, 4)]

LogDensity = Callable[[Sites], np.ndarray]


class Outcome(NamedTuple):
    """The report's row, the constant if there is one, and a hint for each site that is wrong."""

    check: Check
    constant: float
    hints: dict[str, str]


@np.errstate(all="ignore")
def density_test(
    log_p: LogDensity, log_q: LogDensity, points: Sites, varied: Sequence[str], tolerance: float
) -> Outcome:
    """The test at POINTS `points`, in which the sites `varied` are drawn from q."""
    ratios = log_p(points) - log_q(points)
    check = Check.exact("density", _spread(ratios), tolerance, "nats")
    if check.passed:
        return Outcome(check, float(ratios.mean()), {})
    if not np.isfinite(ratios).all():
        hint = "The claim puts mass where the model has none, or its own density is not finite."
        return Outcome(check, np.nan, {"": hint})

    hints, held = {}, {name: np.repeat(x[:1], POINTS, axis=0) for name, x in points.items()}
    for site in varied:
        moved = held | {site: points[site]}
        claimed = log_q(moved)
        ratios = log_p(moved) - claimed
        if tolerance < _spread(ratios) < np.inf:
            hints[site] = _diagnosis(site, points[site].reshape(POINTS, -1), ratios, claimed)
    return Outcome(check._replace(where=", ".join(hints)), np.nan, hints)


def combination(target: np.ndarray, terms: Sequence[np.ndarray]) -> np.ndarray | None:
    """The one set of weights at which `terms` add up to `target`, or None."""
    columns = np.column_stack([term.ravel() for term in terms])
    norms = np.linalg.norm(columns, axis=0)
    if not np.all(np.isfinite(norms) & (norms > 0)) or len(columns) <= len(terms):
        return None
    weights, _, rank, _ = np.linalg.lstsq(columns / norms, target.ravel(), rcond=1e-9)
    left = np.linalg.norm(columns @ (weights / norms) - target.ravel())
    return weights / norms if rank == len(terms) and left <= 1e-4 * np.linalg.norm(target) else None


def _spread(ratios: np.ndarray) -> float:
    return float(ratios.std()) if np.isfinite(ratios).all() else np.inf


def _diagnosis(site: str, x: np.ndarray, ratios: np.ndarray, claimed: np.ndarray) -> str:
    """What the claim lacks, where the log ratio over draws x of one site has a simple form."""

    def fit(terms: Sequence[np.ndarray]) -> np.ndarray | None:
        return combination(ratios - ratios.mean(), [term - term.mean() for term in terms])

    if (found := fit([claimed])) is not None:
        return (
            f"In {site}, the claim's log density is {1 / (1 + found[0]):.4g} times the model's. "
            "For a Gaussian, that is a constant factor in the precision."
        )
    forms, name = list(TERMS), site if x.shape[1] == 1 else f"{site}[i]"
    for chosen in ([forms[i] for i in together] for together in TOGETHER):
        if (found := fit([TERMS[form](x).sum(axis=1) for form in chosen])) is not None:
            terms = (f"{c:+.4g} · {f.format(name)}" for c, f in zip(found, chosen, strict=True))
            return f"The claim's log density lacks {' '.join(terms)}."
    if x.shape[1] < POINTS - 8:
        if fit(list(x.T)) is not None:
            return f"In {site}, the error is linear: for a Gaussian, only the mean is wrong."
        if (found := fit(list(np.log(x.T)))) is not None:
            return f"The powers of {site} fall short by {np.array2string(found, precision=3)}."
    return f"The claim is wrong in {site}, given the other sites."
