"""The kept labels as one factor of the posterior."""

from typing import NamedTuple

import numpy as np

from medppl import checks
from medppl.ep.beliefs import Belief
from medppl.ep.info import Info, Labels, Start
from medppl.ep.margins import Hinge, Logistic, Margin
from medppl.ep.softmax import Softmax
from medppl.features.encoding import Encoding
from medppl.features.map import FeatureMap
from medppl.settings.sample import Sample
from medppl.stream.context import Context
from medppl.stream.forgetting import Learner


class Likelihood(NamedTuple):
    """The kept rows that have a weight, at `rows` in the memory, with their twins merged.

    `place` is each one's place in the `sample`, whose labels are `labels`.
    """

    sample: Sample
    place: np.ndarray
    rows: np.ndarray
    labels: Labels

    @classmethod
    def of(cls, context: Context, encoding: Encoding, learner: Learner | None) -> "Likelihood":
        kept, (weights, tilt) = context.memory.kept, weights_and_tilt(context, learner)
        rows = np.flatnonzero(weights)
        columns = encoding(kept.rows if len(rows) == len(weights) else kept.rows[rows])
        sample, place = Sample.merged(
            columns, kept.codes[rows], weights[rows], len(context.classes)
        )
        totals = np.zeros((len(sample), context.n_scores))
        if tilt.any():
            np.add.at(totals, place, tilt[rows])
        labels = Labels(margin_of(context), sample.codes, sample.weights, context.n_scores, totals)
        return cls(sample, place, rows, labels)

    def applied(
        self, prior: Belief, features: FeatureMap, start: Start | None = None
    ) -> tuple[Belief, Info | None]:
        """The prior times this factor, and what EP found if there is any label."""
        if len(self.rows) == 0:
            return prior, None
        if not features.is_sparse:
            remedy = "Lower max_rank or memory_mb, or pass the rows to partial_fit in batches."
            checks.fits("The rows' features", (len(self.sample), features.rank), remedy)
        return prior.condition(features.of_encoded(self.sample.columns), self.labels, start)

    def by_kept_row(self, values: np.ndarray, others: np.ndarray) -> np.ndarray:
        """A copy of `others`, which has a row for each kept row, with the sample's `values` in."""
        found = others.copy()
        found[self.rows] = values[self.place]
        return found


def margin_of(context: Context) -> Margin:
    if context.options.margin == "exponential":
        return Hinge(context.options.C)
    return (Logistic if context.n_scores == 1 else Softmax)(context.options.C)


def weights_and_tilt(context: Context, learner: Learner | None) -> tuple[np.ndarray, np.ndarray]:
    """Each kept row's weight and tilt, as far as the learner still holds them."""
    kept = context.memory.kept
    retained = learner.retention(kept, context.memory) if learner else np.ones(len(kept.codes))
    weights = kept.weights * retained * context.class_weights()[kept.codes]
    return weights, kept.tilt * retained[:, None]
