"""Class probabilities from scores, through one slope fitted to held-out scores."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

WINDOW = 1_000


def logits(scores: np.ndarray) -> np.ndarray:
    """Scores with a last axis of one entry per class; with two classes the first has score 0."""
    return np.concatenate([np.zeros_like(scores), scores], -1) if scores.shape[-1] == 1 else scores


@dataclass(frozen=True, eq=False)
class Calibration:
    """The latest held-out scores with their classes, and the slope a in P = softmax(a · score).

    A slope without an intercept keeps the most probable class the one with the highest score.
    """

    scores: np.ndarray
    codes: np.ndarray
    slope: float = 2.0

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """The class probabilities, along the last axis."""
        if scores.shape[-1] > 1:
            return softmax(self.slope * scores, axis=-1)
        return expit(scores * np.array([-self.slope, self.slope]))

    def rescaled(self, factor: float) -> "Calibration":
        """The calibration for a model whose scores have grown by this factor."""
        return Calibration(self.scores * factor, self.codes, self.slope / factor)

    def extended(self, scores: np.ndarray, codes: np.ndarray) -> "Calibration":
        """The calibration with more held-out scores, of which the last WINDOW are kept."""
        if len(codes) == 0:
            return self
        scores = np.concatenate([self.scores, scores])[-WINDOW:]
        codes = np.concatenate([self.codes, codes])[-WINDOW:]
        return Calibration(scores, codes, _fitted_slope(scores, codes, self.slope))


def _fitted_slope(scores: np.ndarray, codes: np.ndarray, slope: float) -> float:
    """The mode of the slope under a Gamma(2, ½) prior, which keeps it positive and finite."""
    gaps = np.ascontiguousarray(
        (logits(scores) - logits(scores)[np.arange(len(codes)), codes, None]).T
    )
    low, high = 0.0, np.inf
    for _ in range(100):
        chances = softmax(slope * gaps, axis=0)
        expected = np.sum(chances * gaps, axis=0)
        gradient = 1 / slope - 0.5 - expected.sum()
        step = gradient / (1 / slope**2 + np.sum(chances * (gaps - expected) ** 2))
        if abs(step) < 1e-5 * slope:
            return float(slope + step)
        low, high = (slope, high) if gradient > 0 else (low, slope)
        slope = slope + step if low < slope + step < high else (low + high) / 2
    return float(slope)
