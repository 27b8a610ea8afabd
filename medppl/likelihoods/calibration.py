"""Log odds for a model without a likelihood: an affine map, fitted to held-out scores."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

from medppl.likelihoods.binary import ScoreMoments

STOP = {"ftol": 1e-3, "maxfun": 150}  # for TNC, which unlike L-BFGS-B wakes no second BLAS
WINDOW, FIRST_WINDOW = 1_000, 5_000
RENEWED = 0.1  # the share of new scores at which the map is fitted again
WILD = 3.0  # a score is drawn in to this many times the distance that nine in ten are within
# Prior sds, for scores of unit spread: of the log slope, and of each class's offset.
SLOPE_SD, OFFSET_SD = 1.5, 3.0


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
        variance = scores.spread @ (self.slope * self.mixing) ** 2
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
        old, new = (self.scores, self.codes, self.weights), (scores, codes, weights)
        scores, codes, weights = (
            np.concatenate([a, b[taken]])[-max(WINDOW, len(taken)) :]
            for a, b in zip(old, new, strict=True)
        )
        if (n_unused := self.n_unused + len(taken)) <= RENEWED * len(codes):
            return replace(self, scores=scores, codes=codes, weights=weights, n_unused=n_unused)
        return Calibration(
            *_fitted(scores, codes, weights), scores, codes, weights, 0, 1 / (len(codes) + 1)
        )


def _fitted(
    scores: np.ndarray, codes: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The posterior mode of a logistic regression on the scores, with an extra term for each pair.

    The extra terms' prior sd is learned by MacKay's fixed point, and falls to 0 if none is needed.
    """
    size, centre = scores.shape[1], np.median(scores, axis=0)
    reach = WILD * np.quantile(np.abs(scores - centre).max(axis=1), 0.9)
    z = np.clip(scores - centre, -reach, reach) if reach else scores - centre
    centre, z = centre + z.mean(axis=0), z - z.mean(axis=0)
    if (unit := np.sqrt(np.mean(z**2))) < 1e-9:
        unit = 1.0
    z = z.T / unit
    spread, axes = np.linalg.eigh(z @ z.T / len(codes))
    whitener = axes / np.sqrt(spread + 1e-3) if size > 1 else np.zeros((1, 0))
    white = whitener.T @ z
    hits = (np.arange(size)[:, None] == codes if size > 1 else codes[None]) * weights

    def objective(x: np.ndarray, sd: float) -> tuple[float, np.ndarray]:
        slope, offset, extra = (
            np.exp(min(x[0], 20)),
            x[1 : 1 + size],
            x[1 + size :].reshape(size, -1),
        )
        log_odds = slope * z + offset[:, None] + extra @ white
        top = log_odds.max(axis=0) if size > 1 else log_odds[0].clip(0)
        odds = np.exp(log_odds - top)
        total = odds.sum(axis=0) + (np.exp(-top) if size == 1 else 0)
        error = odds * (weights / total) - hits
        pull = x / np.repeat([SLOPE_SD, OFFSET_SD, sd], [1, size, extra.size]) ** 2
        loss = weights @ (top + np.log(total)) - np.vdot(hits, log_odds) + x @ pull / 2
        slopes = [slope * np.vdot(error, z)], error.sum(axis=1), (error @ white.T).ravel()
        bends[:] = np.sum(odds / total * (1 - odds / total) * weights, axis=1)
        return loss, np.concatenate(slopes) + pull

    x, sd, bends = np.zeros(1 + size + whitener.size), 0.3, np.zeros(size)
    for _ in range(5 if size > 1 else 1):
        x = minimize(objective, x, (sd,), "TNC", True, options=STOP).x
        learned = size * np.sum(bends * sd**2 / (1 + bends * sd**2))
        sd, before = np.sqrt((np.sum(x[1 + size :] ** 2) + 1e-4) / (learned + 1e-2)), sd
        if 0.8 < sd / before < 1.25:
            break
    slope = float(np.exp(x[0]) / unit)
    mixing = np.eye(size) + whitener @ x[1 + size :].reshape(size, -1).T / np.exp(x[0])
    return slope, mixing, x[1 : 1 + size] / slope - centre @ mixing
