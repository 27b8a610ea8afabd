"""Closed-form moments against MCMC's, with Monte Carlo errors from batch means."""

from dataclasses import dataclass

import numpy as np

from medppl.algebra.design import with_ones
from medppl.ep.hinge import EPPosterior
from medppl.inference.draws import Draws
from medppl.med.posterior import MEDPosterior

MAX_DIRECTIONS = 100
BATCHES_PER_CHAIN = 25


@dataclass(frozen=True)
class Comparison:
    """For a family of quantities: sampled less claimed values, and their Monte Carlo errors."""

    check: str
    labels: list[str]
    gaps: np.ndarray
    errors: np.ndarray


def compare_med(
    claim: MEDPosterior, draws: Draws, names: np.ndarray, rng: np.random.Generator
) -> list[Comparison]:
    """The means of θ, b, γ and λ, and θ's covariance."""
    assert claim.batch is not None
    sites, rows = draws.sites, draws.margin_rows
    labels, values = _standardised(sites["theta"], claim, claim.batch.X, names, rng)
    directions = _batches(values[..., len(names) :])
    i, j = np.triu_indices(directions.shape[-1], k=1)
    products = (directions.swapaxes(1, 2) @ directions)[:, i, j] / directions.shape[1]
    pairs = [f"directions {a} and {b}" for a, b in zip(i, j, strict=True)]
    second_moments = np.hstack([_batches(values**2).mean(axis=1) - 1, products])
    found = [
        _of_draws("theta mean", labels, values),
        _of_batch_means("theta covariance", labels + pairs, second_moments),
        _of_draws("b mean", ["b"], sites["b"][..., None] - claim.intercept),
        _of_draws(
            "gamma mean", [f"gamma[{r}]" for r in rows], sites["gamma"] - claim.gamma_mean[rows]
        ),
        _of_draws("lambda mean", ["lambda"], sites["lambda"][..., None] - claim.lambda_mean),
    ]
    return [each for each in found if each.labels]


def compare_ep(
    claim: EPPosterior, draws: Draws, names: np.ndarray, rng: np.random.Generator
) -> list[Comparison]:
    """The means of (θ, b) in units of EP's sds, and the sds relative to EP's."""
    assert claim.batch is not None
    joint = np.concatenate([draws.sites["theta"], draws.sites["b"][..., None]], axis=-1)
    labels, values = _standardised(joint, claim, with_ones(claim.batch.X_labelled), names, rng)
    variance = _of_draws("sd", labels, (values - values.mean(axis=(0, 1))) ** 2)
    sd = np.sqrt(variance.gaps) + 1e-300
    return [
        _of_draws("mean", labels, values),
        Comparison("sd", labels, sd - 1, variance.errors / (2 * sd)),
    ]


def n_batches(chains: int, draws: int) -> int:
    """How many batch means stand behind each Monte Carlo error."""
    return chains * min(BATCHES_PER_CHAIN, draws)


def _standardised(
    values: np.ndarray,
    claim: MEDPosterior | EPPosterior,
    rows: np.ndarray,
    names: np.ndarray,
    rng: np.random.Generator,
) -> tuple[list[str], np.ndarray]:
    """What is N(0, 1) if the claim holds: each coordinate, then uncorrelated directions.

    Up to MAX_DIRECTIONS dimensions the directions span everything. Beyond that they are random,
    and half lie among the batch's rows, where the update acted.
    """
    root, p = claim.gaussian.root, values.shape[-1]
    axes = np.eye(p)
    if p > MAX_DIRECTIONS:
        axes = rng.normal(size=(p, MAX_DIRECTIONS))
        some = rows[rng.permutation(len(rows))[: MAX_DIRECTIONS // 2]]
        axes[:, : len(some)] = (some @ root).T
        axes = np.linalg.qr(axes).Q
    centred = values - claim.gaussian.mean
    parts = centred / np.linalg.norm(root, axis=1), centred @ np.linalg.solve(root.T, axes)
    labels = [*(f"theta[{name}]" for name in names), "b"][:p]
    return labels + [f"direction {i}" for i in range(axes.shape[1])], np.concatenate(parts, -1)


def _batches(values: np.ndarray) -> np.ndarray:
    """Consecutive draws in equal batches, with axes (batch, draw, quantity)."""
    chains, draws, width = values.shape
    count = n_batches(chains, draws)
    length = chains * draws // count
    return values[:, : length * count // chains].reshape(count, length, width)


def _of_draws(check: str, labels: list[str], gaps: np.ndarray) -> Comparison:
    return _of_batch_means(check, labels, _batches(gaps).mean(axis=1))


def _of_batch_means(check: str, labels: list[str], means: np.ndarray) -> Comparison:
    errors = means.std(axis=0, ddof=1) / np.sqrt(len(means))
    return Comparison(check, labels, means.mean(axis=0), errors + 1e-300)
