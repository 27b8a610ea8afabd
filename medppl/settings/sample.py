"""The labelled rows as settings are judged on them: twins merged, and many rows thinned."""

from dataclasses import dataclass

import numpy as np

from medppl.ep.fit import Labels
from medppl.features.kernels import Rows
from medppl.likelihoods.choice import likelihood_for

JUDGED_CLASSES = 12


@dataclass(frozen=True, eq=False)
class Sample:
    """Distinct pairs of an encoded row and a class, with weights. Equal rows share a `group`."""

    columns: Rows
    codes: np.ndarray
    weights: np.ndarray
    group: np.ndarray
    n_classes: int

    @classmethod
    def merged(
        cls, columns: Rows, codes: np.ndarray, weights: np.ndarray, n_classes: int
    ) -> tuple[Sample, np.ndarray]:
        """The sample, and each given row's place in it.

        Its order depends on neither the rows' order nor the columns' units, so no result does.
        """
        direction = np.random.default_rng(0).normal(size=columns.shape[1])
        is_dense = isinstance(columns, np.ndarray)  # BLAS would round equal rows differently
        position = np.einsum("ij,j->i", columns, direction) if is_dense else columns @ direction
        group = np.unique(position, return_inverse=True)[1]
        pairs, place = np.unique(group * n_classes + codes, return_inverse=True)
        member = np.empty(len(pairs), dtype=int)
        member[place] = np.arange(len(place))
        totals = np.bincount(place, weights, len(pairs))
        return cls(columns[member], codes[member], totals, group[member], n_classes), place

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def n_scores(self) -> int:
        return self.labels.n_scores

    @property
    def labels(self) -> Labels:
        """The labels under the standard logistic likelihood."""
        return Labels(likelihood_for("logistic", 1.0, self.n_classes), self.codes, self.weights)

    def judged(self, most: int) -> Sample:
        """At most about `most` rows, of which a rare class keeps all of its own.

        Equal rows count once between them: a kernel would take each copy as proof of the others.
        A changed class balance moves only the intercept, as in a case-control study, and the
        softmax among the largest classes is the same with or without the others.
        """
        weights = self.weights / np.maximum(np.bincount(self.group, self.weights)[self.group], 1)
        counts = np.bincount(self.codes, minlength=self.n_classes)
        classes = np.sort(np.argsort(-counts, kind="stable")[:JUDGED_CLASSES])
        weights[~np.isin(self.codes, classes)] = 0
        for code, quota in zip(classes, fair_shares(counts[classes], most), strict=True):
            members = np.flatnonzero(self.codes == code)
            if quota < len(members):
                step = weights[members].sum() / quota
                hits = np.diff(np.floor(np.cumsum(weights[members]) / step + 0.5), prepend=0)
                weights[members] = np.minimum(hits * step, 1)
        kept = np.flatnonzero(weights)
        codes = np.searchsorted(classes, self.codes[kept])
        return Sample(self.columns[kept], codes, weights[kept], self.group[kept], len(classes))

    def repeated(self, most: int) -> Sample:
        """Up to `most` of the distinct rows that have two labels or more, each with all of them."""
        groups = np.flatnonzero(np.bincount(self.group, self.weights) >= 2)
        kept = np.flatnonzero(np.isin(self.group, groups[spread_out(len(groups))[:most]]))
        columns = self.columns[kept]
        return Sample(
            columns, self.codes[kept], self.weights[kept], self.group[kept], self.n_classes
        )


def fair_shares(counts: np.ndarray, total: int) -> np.ndarray:
    """The counts, capped at one level so that they add up to about `total`."""
    ordered = np.sort(counts)
    caps = (total - np.cumsum(ordered) + ordered) / np.arange(len(counts), 0, -1)
    over = ordered > caps
    return np.minimum(counts, max(int(caps[over][0]), 1)) if over.any() else counts


def spread_out(count: int) -> np.ndarray:
    """An order of 0, …, count − 1 in which every beginning is spread evenly over them all."""
    return np.argsort(np.arange(count) * ((np.sqrt(5) - 1) / 2) % 1)
