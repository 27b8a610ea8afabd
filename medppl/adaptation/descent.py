"""The pdf-matching paper's two methods, which move all the weights (θ, b) to lower J.

`rows` are the target's features with a column of ones, and `weights` has a column for each score.
"""

import numpy as np

from medppl.adaptation.correction import Adaptation, Correction, DriftDraws
from medppl.adaptation.reference import ReferenceSample
from medppl.adaptation.weights import WeightChange
from medppl.features.kernels import Rows
from medppl.likelihoods.calibration import logits

MAX_STEPS = 100
LEAST_GAIN = 1e-3  # a step that lowers J by less than this share is the last
MAX_ROUNDS = 20
SUBSET_ROWS = 100
SETTLED = 0.005  # boosting stops when a round changes the class of fewer rows than this share


def match_weights(
    reference: ReferenceSample, target: Rows, method: str, rng: np.random.Generator
) -> list[Adaptation]:
    """The result of "descent"; or of "boost", the combined one and that of the last round."""
    trained = reference.source.mean_weights()
    rows = reference.source.features(target)
    zeros = np.zeros((1, 1, trained.shape[1]))

    def result(weights: np.ndarray) -> Adaptation:
        after = rows @ weights
        shares = np.eye(len(reference.balance))[logits(after).argmax(axis=1)].mean(axis=0)
        draws = DriftDraws(np.ones((1, 1)), zeros, zeros, shares[None, None])
        correction = Correction("", "", 1.0, draws, WeightChange.exactly((weights - trained).T))
        mix = reference.balance if method == "descent" else shares
        return Adaptation((correction,), shares[:, None], rows @ trained, after, mix)

    if method == "descent":
        return [result(descend(rows, trained, reference))]
    return [result(weights) for weights in boost(rows, trained, reference, rng)]


def descend(rows: Rows, weights: np.ndarray, reference: ReferenceSample) -> np.ndarray:
    """w ← w − η∇J (the paper's equation 8), with η found by backtracking.

    No step moves the scores by more than a bandwidth, so the descent stays in its basin. The
    gradient is taken with the rows centred, or an offset in them would turn θ before it moved b.
    """
    reference_weights = reference.balance @ reference.members
    centre = np.append(rows[:, :-1].mean(axis=0), 0)
    # What J would be by chance alone, at most. Going lower fits the noise in these rows.
    noise = np.sum(1 / reference.bandwidth) / np.sqrt(4 * np.pi)
    noise *= 1 / rows.shape[0] + 1 / reference.size(reference.balance)
    scores = rows @ weights
    value, gradient = reference.distance(scores, reference_weights)
    step = 1.0  # in bandwidths
    for _ in range(MAX_STEPS):
        if value < noise:
            break
        direction = np.outer(centre, gradient.sum(axis=0)) - rows.T @ gradient
        steepness = np.sum(direction**2)
        direction[-1] -= centre @ direction
        change = rows @ direction
        size = np.sqrt(np.mean((change / reference.bandwidth) ** 2))
        while size > 0 and step > 1e-4:
            rate = step / size
            new_value, gradient = reference.distance(scores + rate * change, reference_weights)
            if new_value <= value - rate * steepness / 4:  # Armijo's condition
                break
            step /= 2
        else:
            break
        weights = weights + rate * direction
        scores = scores + rate * change
        if value - new_value < LEAST_GAIN * value:
            break
        value = new_value
        step = min(2 * step, 1.0)
    return weights


def boost(
    rows: Rows, weights: np.ndarray, reference: ReferenceSample, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The paper's Algorithm 1, from trained `weights` (step 1): the combined and last weights."""
    pseudo_classes = logits(rows @ weights).argmax(axis=1)  # step 2
    boundaries = []
    for _ in range(MAX_ROUNDS):
        subset = _rebalanced(pseudo_classes, reference.balance, rng)  # step 3
        weights = descend(rows[subset], weights, reference)  # step 4
        boundaries.append(weights)
        previous = pseudo_classes
        pseudo_classes = logits(rows @ weights).argmax(axis=1)  # step 5
        if len(boundaries) >= 3 and np.mean(pseudo_classes != previous) < SETTLED:  # step 6
            break
    return np.mean(boundaries, axis=0), weights  # step 7


def _rebalanced(classes: np.ndarray, balance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A resample of at most SUBSET_ROWS rows, with the classes present in these proportions."""
    chances = balance[classes] / np.bincount(classes)[classes]
    return rng.choice(len(classes), min(len(classes), SUBSET_ROWS), p=chances / chances.sum())
