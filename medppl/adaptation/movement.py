"""What the features themselves say about drift, before any scores are matched."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from medppl.adaptation.reference import Reference
from medppl.estimators.columns import Scaler
from medppl.estimators.state import State
from medppl.features.kernels import Rows

SAMPLE_ROWS = 2_000
LEAST_ROWS_TO_STANDARDISE = 10


@dataclass(frozen=True)
class Movement:
    """How far the mean feature moved off the class means' span, which no new balance can cause.

    `size` is in units of the features' spread within a class. `score_shift` is how far each score
    would move if the features drifted that much, independently of one another. Both are zero
    unless the movement stands out from sampling noise.
    """

    size: float
    score_shift: np.ndarray


def measure_movement(
    state: State, reference: Reference, scaled: Rows, rng: np.random.Generator
) -> Movement:
    """The movement from the reservoir to the standardised target rows."""
    rows = state.reservoir.rows, scaled[rng.permutation(scaled.shape[0])[:SAMPLE_ROWS]]
    source, target = (state.features(each)[0] for each in rows)
    size, moved = _off_axis(reference, source, target, rng)
    if state.basis is not None and not sparse.issparse(scaled):
        # A kernel's features fade as rows move away, so their mean understates the movement.
        size = max(size, _off_axis(reference, *rows, rng)[0])
    return Movement(size, np.sqrt(moved**2 @ state.means**2))


def _off_axis(
    reference: Reference, source: np.ndarray, target: np.ndarray, rng: np.random.Generator
) -> tuple[float, np.ndarray]:
    """The size of the movement beyond noise, and that movement."""
    classes = range(len(reference.balance))
    means = np.array([source[reference.codes == c].mean(axis=0) for c in classes])
    axes = np.linalg.qr((means[1:] - means[0]).T).Q

    def off_axis(rows: np.ndarray) -> np.ndarray:
        return rows - (rows @ axes) @ axes.T

    moved = off_axis(target.mean(axis=0) - means[0])
    # Classes differ in spread, and the target may be all of the widest.
    within = off_axis(source - means[reference.codes])
    spreads = np.bincount(reference.codes, np.sum(within**2, axis=1)) / np.bincount(reference.codes)
    spread = spreads.max()
    some = within[rng.permutation(len(within))[:300]]
    unevenness = np.sqrt(2 * np.sum((some @ some.T) ** 2)) / (np.sum(some**2) + 1e-300)
    noise = spread * (1 / len(target) + 1 / np.bincount(reference.codes).min())
    excess = moved @ moved - noise * (1 + 3 * unevenness)
    if excess <= 0 or axes.shape[1] >= len(axes):
        return 0.0, 0 * moved
    size = np.sqrt(excess / (reference.balance @ spreads + 1e-12))
    return float(size), moved * np.sqrt(excess / (moved @ moved))


def restandardiser(state: State, reference: Reference, scaled: Rows) -> Scaler | None:
    """A scaler under which the target's columns have the training rows' means and sds."""
    if sparse.issparse(scaled) or len(scaled) < LEAST_ROWS_TO_STANDARDISE:
        return None
    weights, source = reference.weights(reference.balance), state.reservoir.rows
    mean = weights @ source
    sd, target_sd = np.sqrt(weights @ (source - mean) ** 2), scaled.std(axis=0)
    varies = (target_sd > 1e-6 * sd) & (sd > 0)
    ratio = np.divide(sd, target_sd, out=np.ones_like(sd), where=varies)
    unit = state.scaler.weight
    shift = np.divide(scaled.mean(axis=0) - mean / ratio, unit, out=0 * unit, where=unit > 0)
    return Scaler(state.scaler.centre + shift, unit * ratio)
