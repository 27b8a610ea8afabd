"""The readings of a target that adaptation weighs against one another.

Each is `drift_model` under one prior on the drift and one on the class balance.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from medppl.adaptation.movement import Movement
from medppl.adaptation.reference import Reference
from medppl.models.drift import SQUASH_SCALE
from medppl.tables import labels

SAME_BALANCE = 0.7  # prior probabilities
UNSEEN_DRIFT = 0.2  # of a drift that the features do not show; it falls as they move
RESCALED = 0.6  # of a change in every column, once they have moved by more than their spread
NARROW = 0.03  # the prior scale of an offset or a log gain that is all but absent


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """`view` is 0 for the target's own scores and 1 for those of its re-standardised columns.

    `centre` is taken off those scores. `starts` are (offset, gain, balance) to look for modes from.
    """

    drift: str
    balance: str
    probability: float
    view: int
    centre: np.ndarray
    arguments: dict[str, Any]
    starts: list[tuple[np.ndarray, np.ndarray, np.ndarray]]


class Problem:
    """The reference and the target's views, in units where each column's classes straddle zero."""

    def __init__(self, reference: Reference, views: list[np.ndarray], movement: Movement) -> None:
        self.reference, self.views, self.movement = reference, views, movement
        n_classes = len(reference.balance)
        own = labels.signs(reference.codes, n_classes).T > 0
        sides = [np.ma.array(reference.scores, mask=mask) for mask in (own, ~own)]
        (low, high), variances = (
            (s.mean(axis=0).data for s in sides),
            [s.var(axis=0).data for s in sides],
        )
        self.origin = (low + high) / 2
        self.unit = np.sqrt(np.mean(variances, axis=0) + (high - low) ** 2 / 4)
        self.class_sd = np.sqrt(np.mean(variances, axis=0)) / self.unit

        scores = (reference.scores - self.origin) / self.unit
        by_class = [scores[reference.codes == c] for c in range(n_classes)]
        self.class_means = np.array([each.mean(axis=0) for each in by_class])
        self.class_squares = np.array([np.mean(each**2, axis=0) for each in by_class])
        self.points = np.array([_quantiles(each, max(12, 128 // n_classes)) for each in by_class])

        n_target = len(views[0])
        squashed = np.tanh(self.points.reshape(-1, len(self.unit)) / SQUASH_SCALE)
        mixed = np.repeat(reference.balance, self.points.shape[1]) / self.points.shape[1]
        # Silverman's rule, halved where the features have not moved and fine detail can be trusted.
        width = np.tanh(1 / SQUASH_SCALE) * min(n_target, reference.size) ** -0.2
        self.bandwidth = np.full(len(self.unit), width if movement.size else width / 2)
        gaps = (squashed[:, None] - squashed) / self.bandwidth
        similarity = np.einsum("i,ijk,j->k", mixed, np.exp(-(gaps**2) / 4), mixed)  # J₀ / κ(0)
        own_distance = similarity / (np.sqrt(4 * np.pi) * self.bandwidth)
        self.weight = 1 / (2 * own_distance * (1 / n_target + 1 / reference.size))
        self.expected_misfit = float(np.sum(np.maximum((1 / similarity - 1) / 2, 0.5)))  # E[wJ]

    def hypotheses(self) -> Iterator[Hypothesis]:
        """Every pairing of a kind of drift with the same or a new class balance."""
        movement = self.movement
        moved = movement.size**2
        rescaled = RESCALED * moved**2 / (moved**2 + 1) if len(self.views) > 1 else 0.0
        unseen = (1 - rescaled) * UNSEEN_DRIFT / (1 + 10 * moved)
        offset = NARROW * self.class_sd + movement.score_shift / self.unit + 1e-3
        gain = NARROW + min(0.3 * movement.size, 0.6)
        drifts = [
            ("as the features moved" if moved else "none", 1 - rescaled - unseen, 0, offset, gain),
            ("any offset", unseen / 2, 0, 2.0, NARROW),
            ("any offset and gain", unseen / 2, 0, 2.0, 0.5),
            ("every column rescaled", rescaled, 1, 0.15, 0.3),
        ]
        source = self.reference.balance
        balances = [
            ("same", SAME_BALANCE, source * max(30 * len(source), 10 / source.min())),
            ("new", 1 - SAME_BALANCE, 0.5 + len(source) * source),
        ]
        for drift, chance, view, offset_scale, gain_sd in (each for each in drifts if each[1]):
            scores = (self.views[view] - self.origin) / self.unit
            centre = scores.mean(axis=0) if view else np.median(scores, axis=0)
            # Re-standardised scores have lost their mean, which the balance has to supply.
            anchors = self.class_means if view else np.tile(centre, (len(source), 1))
            target = _quantiles(scores - centre, 128 if len(source) <= 4 else 256)
            shared = {
                "target": target,
                "reference": self.points,
                "anchors": anchors,
                "offset_df": 3.0 if drift.startswith("any") else 30.0,
                "offset_scale": np.broadcast_to(offset_scale, centre.shape),
                "gain_sd": gain_sd,
                "bandwidth": self.bandwidth,
                "weight": self.weight,
            }
            for balance, share, concentration in balances:
                yield Hypothesis(
                    drift,
                    balance,
                    chance * share,
                    view,
                    self.origin + self.unit * centre,
                    shared | {"concentration": concentration},
                    list(self._starts(target, anchors, gain_sd, balance == "new")),
                )

    def _starts(
        self, target: np.ndarray, anchors: np.ndarray, gain_sd: float, new_balance: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """No drift; then the drift that matches two moments, for each class in the majority."""
        source, ones = self.reference.balance, np.ones(target.shape[1])
        yield 0 * ones, ones, source
        likely = np.argsort(np.sum((self.class_means - source @ anchors) ** 2, axis=1))[:3]
        for balance in [
            source,
            *(0.2 * source + 0.8 * np.eye(len(source))[likely])[: 3 * new_balance],
        ]:
            mean = balance @ self.class_means
            ratio = np.sqrt(balance @ self.class_squares - mean**2 + 1e-12) / (
                target.std(0) + 1e-12
            )
            gain = np.exp(np.clip(np.log(ratio), -4 * gain_sd, 4 * gain_sd))
            yield mean - balance @ anchors - gain * target.mean(axis=0), gain, balance


def _quantiles(scores: np.ndarray, count: int) -> np.ndarray:
    """The means of `count` equal slices of each sorted column. A wide kernel sees no change."""
    totals = np.cumsum(np.pad(np.sort(scores, axis=0), ((1, 0), (0, 0))), axis=0)
    edges, steps = np.linspace(0, len(scores), count + 1), np.arange(len(totals))
    sums = np.column_stack([np.diff(np.interp(edges, steps, column)) for column in totals.T])
    return sums * count / len(scores)
