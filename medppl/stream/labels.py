"""The kept labels as one factor of the posterior."""

from typing import NamedTuple

import numpy as np

from medppl import checks
from medppl.ep.fit import EPFit, Labels, Start
from medppl.ep.posteriors import Posterior, fit_ep
from medppl.features.kernels import Rows
from medppl.features.map import FeatureMap
from medppl.settings.sample import Sample
from medppl.stream.forgetting import Learner
from medppl.stream.inputs import Inputs
from medppl.terms.model import Terms


class KeptLabels(NamedTuple):
    """The kept rows that have a weight, at `rows` in the memory, with equal ones merged.

    `place` is each one's place in the `sample`, whose labels are `labels`.
    """

    sample: Sample
    place: np.ndarray
    rows: np.ndarray
    labels: Labels

    @classmethod
    def of(cls, inputs: Inputs, terms: Terms, learner: Learner | None) -> KeptLabels:
        kept = inputs.memory.kept
        weights, tilt = weights_and_tilt(inputs, learner)
        rows = np.flatnonzero(weights)
        columns = terms(kept.rows if len(rows) == len(weights) else kept.rows[rows])
        sample, place = Sample.merged(columns, kept.codes[rows], weights[rows], len(inputs.classes))
        totals = np.zeros((len(sample), inputs.n_scores))
        if tilt.any():
            np.add.at(totals, place, tilt[rows])
        labels = Labels(inputs.likelihood, sample.codes, sample.weights, totals)
        return cls(sample, place, rows, labels)

    @property
    def examples(self) -> np.ndarray:
        """For each row of the sample, the place in the memory of one that equals it."""
        examples = np.empty(len(self.sample), dtype=int)
        examples[self.place] = self.rows
        return examples

    def features(self, features: FeatureMap) -> Rows:
        """Those of the sample's rows."""
        if not features.is_sparse:
            remedy = "Lower max_rank or memory_mb, or pass the rows to partial_fit in batches."
            checks.fits("The rows' features", (len(self.sample), features.rank), remedy)
        return features.of_encoded(self.sample.columns)

    def applied(
        self, prior: Posterior, features: FeatureMap, start: Start | None = None
    ) -> tuple[Posterior, EPFit | None]:
        """The prior times this factor, and what EP found if there is any label."""
        if len(self.rows) == 0:
            return prior, None
        return fit_ep(prior, self.features(features), self.labels, start)

    def by_kept_row(self, values: np.ndarray, others: np.ndarray) -> np.ndarray:
        """A copy of `others`, which has a row for each kept row, with the sample's `values` in."""
        found = others.copy()
        found[self.rows] = values[self.place]
        return found


def weights_and_tilt(inputs: Inputs, learner: Learner | None) -> tuple[np.ndarray, np.ndarray]:
    """Each kept row's weight and tilt, as far as the learner still holds them."""
    kept = inputs.memory.kept
    retained = learner.retention(kept, inputs.memory) if learner else np.ones(len(kept.codes))
    weights = kept.weights * retained * inputs.class_weights()[kept.codes]
    return weights, kept.tilt * retained[:, None]
