"""Log odds for a model without a likelihood: Platt scaling, fitted to held-out scores."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import expit, log_softmax, softmax

from medppl.likelihoods.base import ScoreMoments

WINDOW = 1_000
FIRST_WINDOW = 5_000
RENEWED = 0.1  # the share of new scores at which the map is fitted again
WILD = 3.0  # a score is drawn in to this many times the distance that nine in ten are within
# Prior sds, for scores of unit sd.
LOG_SLOPE_SD = 1.5
OFFSET_SD = 3.0


def logits(scores: np.ndarray) -> np.ndarray:
    """Scores with a last axis of one entry per class; with two classes the first has score 0."""
    return np.concatenate([np.zeros_like(scores), scores], -1) if scores.shape[-1] == 1 else scores


def probabilities_of(log_odds: np.ndarray) -> np.ndarray:
    """Each class's probability, along the last axis."""
    if log_odds.shape[-1] > 1:
        return softmax(log_odds, axis=-1)
    return expit(np.concatenate([-log_odds, log_odds], -1))


@dataclass(frozen=True, eq=False)
class Calibration:
    """log odds = slope · (scores · `mixing` + `offset`), and the latest held-out scores.

    Past two classes, `mixing` lets each class's log odds draw on the others' scores. A class that
    lies between two others has no good score against the rest, but theirs place it.

    n held-out scores cannot vouch for a chance below 1/n, however wild a new score is. So the share
    `doubt` of the probability is spread evenly over the classes.
    """

    slope: float
    mixing: np.ndarray
    offset: np.ndarray
    scores: np.ndarray
    codes: np.ndarray
    weights: np.ndarray
    n_unused: int = 0
    doubt: float = 0.0

    @classmethod
    def blank(cls, n_scores: int) -> Calibration:
        nothing = np.zeros((0, n_scores)), np.zeros(0, dtype=int), np.zeros(0)
        return cls(2.0, np.eye(n_scores), np.zeros(n_scores), *nothing)

    def decisions(self, scores: np.ndarray) -> np.ndarray:
        """The log odds in the units of the scores."""
        return scores @ self.mixing + self.offset

    def log_odds(self, scores: ScoreMoments) -> ScoreMoments:
        variance = scores.covariance @ (self.slope * self.mixing) ** 2
        return ScoreMoments(self.slope * self.decisions(scores.mean), variance)

    def chances(self, log_odds: np.ndarray) -> np.ndarray:
        """The probabilities for these log odds, with the doubt."""
        found = probabilities_of(log_odds)
        return (1 - self.doubt) * found + self.doubt / found.shape[-1]

    def rescaled(self, factor: float) -> Calibration:
        """The calibration for a model whose scores have grown by this factor."""
        return replace(
            self,
            slope=self.slope / factor,
            offset=self.offset * factor,
            scores=self.scores * factor,
        )

    def extended(self, scores: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> Calibration:
        """The calibration with a batch's held-out scores."""
        # The rows of a large batch may be sorted by class, so take them evenly.
        taken = np.linspace(0, len(codes) - 1, min(len(codes), FIRST_WINDOW)).astype(int)
        window = max(WINDOW, len(taken))
        scores = np.concatenate([self.scores, scores[taken]])[-window:]
        codes = np.concatenate([self.codes, codes[taken]])[-window:]
        weights = np.concatenate([self.weights, weights[taken]])[-window:]
        n_unused = self.n_unused + len(taken)
        if n_unused <= RENEWED * len(codes):
            return replace(self, scores=scores, codes=codes, weights=weights, n_unused=n_unused)
        slope, mixing, offset = _fitted(scores, codes, weights)
        return Calibration(slope, mixing, offset, scores, codes, weights, 0, 1 / (len(codes) + 1))


def _fitted(
    scores: np.ndarray, codes: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The slope, the mixing and the offset, found on winsorised and standardised scores."""
    centre = np.median(scores, axis=0)
    z = scores - centre
    limit = WILD * np.quantile(np.abs(z).max(axis=1), 0.9)
    if limit:
        z = z.clip(-limit, limit)
    centre += z.mean(axis=0)
    z -= z.mean(axis=0)
    unit = np.sqrt(np.mean(z**2))
    if unit < 1e-9:
        unit = 1.0
    slope, offset, pairs = _posterior_mode(z / unit, codes, weights)
    mixing = np.eye(len(offset)) + pairs / slope
    return slope / unit, mixing, offset * unit / slope - centre @ mixing


def _posterior_mode(
    z: np.ndarray, codes: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """(s, c, A) in the logistic regression with log odds s z + c + zA. Two classes have no A.

    The prior keeps s positive, and shrinks A to 0 by an sd that MacKay's fixed point learns. A
    ridge on all of sI + A, as a library has, fails with few labels: it can turn the scores round,
    and with many classes it throws them away.
    """
    size = z.shape[1]
    variances, axes = np.linalg.eigh(z.T @ z / len(z))
    whitener = axes / np.sqrt(variances + 1e-3) if size > 1 else np.zeros((1, 0))
    white = z @ whitener
    hits = np.arange(max(size, 2)) == codes[:, None]

    def log_chances(x: np.ndarray) -> np.ndarray:
        log_odds = np.exp(x[0]) * z + x[1 : 1 + size] + white @ x[1 + size :].reshape(-1, size)
        return log_softmax(logits(log_odds), axis=1)

    def loss(x: np.ndarray, precision: np.ndarray) -> tuple[float, np.ndarray]:
        found = log_chances(x)
        errors = (weights[:, None] * (np.exp(found) - hits))[:, -size:]
        gradient = np.r_[np.exp(x[0]) * np.vdot(errors, z), errors.sum(axis=0)]
        gradient = np.append(gradient, white.T @ errors) + precision * x
        return precision @ x**2 / 2 - weights @ found[hits], gradient

    x = np.zeros(1 + size + whitener.size)
    bounds = Bounds(-np.inf, np.r_[20, np.full(len(x) - 1, np.inf)])
    sd = 0.3
    for _ in range(5 if size > 1 else 1):
        precision = np.repeat([LOG_SLOPE_SD, OFFSET_SD, sd], [1, size, whitener.size]) ** -2.0
        x = minimize(loss, x, (precision,), "L-BFGS-B", jac=True, bounds=bounds, tol=1e-5).x
        chances = np.exp(log_chances(x))
        information = sd**2 * (weights @ (chances * (1 - chances)))
        effective_parameters = size * np.sum(information / (1 + information))
        before = sd
        sd = np.sqrt((np.sum(x[1 + size :] ** 2) + 1e-4) / (effective_parameters + 1e-2))
        if 0.8 < sd / before < 1.25:
            break
    return float(np.exp(x[0])), x[1 : 1 + size], whitener @ x[1 + size :].reshape(-1, size)
