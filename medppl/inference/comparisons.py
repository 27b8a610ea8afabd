"""A claim against NUTS's draws, with Monte Carlo errors from batch means.

The draws come standardised, with axes (chain, draw, quantity): each is N(0, 1) if the claim holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy.special import ndtri, stdtrit

from medppl.inference.report import Check

LEVEL = 0.001  # the nominal chance that a right claim fails, over all comparisons together
MAX_RHAT = 1.01
MAX_DIRECTIONS = 100
BATCHES_PER_CHAIN = 25
SLOWEST = 128  # the coordinates, by their batch means, among which the least ESS is sought
TAILS = (0.01, 0.05, 0.95, 0.99)


@dataclass(frozen=True)
class Gaps:
    """For some quantities: sampled less claimed values, with standard errors from `batches`."""

    labels: Sequence[str]
    gaps: np.ndarray
    errors: np.ndarray
    batches: int

    def __add__(self, other: Gaps) -> Gaps:
        gaps = np.append(self.gaps, other.gaps)
        errors = np.append(self.errors, other.errors)
        return Gaps([*self.labels, *other.labels], gaps, errors, self.batches)


def means(labels: Sequence[str], values: np.ndarray, claim_draws: float = np.inf) -> Gaps:
    """The means, which should be 0. A claim known only by `claim_draws` draws adds its error."""
    batches = _batches(values).mean(axis=1)
    variance = batches.var(axis=0, ddof=1) / len(batches) + values.var(axis=(0, 1)) / claim_draws
    return Gaps(labels, batches.mean(axis=0), np.sqrt(variance) + 1e-300, len(batches))


def spreads(labels: Sequence[str], values: np.ndarray, claim_draws: float = np.inf) -> Gaps:
    """The sds, less the 1 that they should be."""
    variance = means(labels, (values - values.mean(axis=(0, 1))) ** 2, claim_draws)
    sd = np.sqrt(variance.gaps) + 1e-100
    return Gaps(labels, sd - 1, variance.errors / (2 * sd), variance.batches)


def tails(labels: Sequence[str], values: np.ndarray, claim_draws: float = np.inf) -> Gaps:
    """The mass beyond the claim's quantiles q, as a normal quantile's error over 1 + |q|.

    That is the error that a mean and an sd would cause, were each out by this much.
    """
    found = []
    least = 1 / values[..., 0].size
    for level in TAILS:
        at = [f"{label}, {level:.0%} quantile" for label in labels]
        below = means(at, 1.0 * (values < ndtri(level)), claim_draws)
        reached = ndtri(below.gaps.clip(least, 1 - least))
        size = 1 + abs(ndtri(level))
        errors = np.maximum(below.errors, least) * np.sqrt(2 * np.pi) * np.exp(reached**2 / 2)
        found.append(Gaps(at, (reached - ndtri(level)) / size, errors / size, below.batches))
    return sum(found[1:], found[0])


def correlations(
    labels: Sequence[str], values: np.ndarray, claimed: np.ndarray | None = None
) -> Gaps:
    """Each pair's mean product, against 0 or against that of the `claimed` draws."""
    batches = _batches(values)
    i, j = np.triu_indices(len(labels), k=1)
    products = (batches.swapaxes(1, 2) @ batches)[:, i, j] / batches.shape[1]
    gaps = products.mean(axis=0)
    variance = products.var(axis=0, ddof=1) / len(products)
    if claimed is not None:
        gaps -= (claimed.T @ claimed)[i, j] / len(claimed)
        variance += ((claimed**2).T @ claimed**2)[i, j] / len(claimed) ** 2
    pairs = [f"{labels[a]} and {labels[b]}" for a, b in zip(i.tolist(), j.tolist(), strict=True)]
    return Gaps(pairs, gaps, np.sqrt(variance) + 1e-300, len(batches))


def directions(
    centred: np.ndarray, root: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> tuple[list[str], np.ndarray]:
    """Draws less their claimed mean, along directions that N(0, SSᵀ) makes independent N(0, 1).

    Up to MAX_DIRECTIONS dimensions these span everything. Beyond that they are random, and half
    are scores of `rows`, where the data acted.
    """
    axes = np.eye(len(root))
    if len(root) > MAX_DIRECTIONS:
        axes = rng.normal(size=(len(root), MAX_DIRECTIONS))
        some = rows[rng.permutation(len(rows))[: MAX_DIRECTIONS // 2]]
        axes[:, : len(some)] = (some @ root).T
        axes = np.linalg.qr(axes).Q
    labels = [f"direction {i}" for i in range(axes.shape[1])]
    return labels, centred @ np.linalg.solve(root.T, axes)


def critical(gaps: Gaps, level: float, count: int) -> float:
    """The standard errors at which a gap fails, with `level` shared among `count` comparisons."""
    return float(-stdtrit(gaps.batches - 1, level / (2 * count)))


def judged(found: dict[str, Gaps], level: float, tolerance: float | None = None) -> list[Check]:
    """Each family's worst gap: in standard errors, or against `tolerance` plus those errors."""
    rows = []
    count = sum(len(each.labels) for each in found.values())
    for name, each in found.items():
        gaps = np.abs(each.gaps)
        limits = (tolerance or 0) + critical(each, level, count) * each.errors
        worst = int(np.argmax(gaps / limits))
        scale, unit = (each.errors[worst], "MCSE") if tolerance is None else (1, "sd")
        gap = gaps[worst] / scale
        limit = limits[worst] / scale
        rows.append(Check(name, "mcmc", gap, limit, unit, gap <= limit, each.labels[worst]))
    return rows


def chain_checks(coordinates: np.ndarray, diverging: np.ndarray, least_ess: int) -> list[Check]:
    """Whether the chains, in the coordinates that NUTS moved in, are good enough to judge by."""
    with np.errstate(all="ignore"):  # a chain that never moved gives NaN, which does not pass
        rhat = np.max(split_gelman_rubin(coordinates))
        centred = coordinates - coordinates.mean(axis=(0, 1))
        blocks = _batches(centred).mean(axis=1)
        slowness = blocks.var(axis=0) / np.einsum("cdj,cdj->j", centred, centred)
        sizes = effective_sample_size(coordinates[..., np.argsort(slowness)[-SLOWEST:]])
    # NUTS can be so antithetic that the estimate overshoots and turns negative.
    ess = np.min(np.where(sizes < 0, diverging.size, sizes))
    return [
        Check("R-hat", "chains", rhat, MAX_RHAT, "", rhat <= MAX_RHAT),
        Check("ESS", "chains", ess, least_ess, "draws, at least", ess >= least_ess),
        Check("divergences", "chains", diverging.sum(), 0, "", not diverging.any()),
    ]


def _batches(values: np.ndarray) -> np.ndarray:
    """Consecutive draws in equal batches, with axes (batch, draw, quantity)."""
    chains, draws, width = values.shape
    each = min(BATCHES_PER_CHAIN, draws)
    return values[:, : draws // each * each].reshape(chains * each, draws // each, width)
