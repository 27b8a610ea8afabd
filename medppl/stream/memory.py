"""The rows that a stream keeps, as they were read, so that any setting can be chosen again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.features.kernels import Rows, stack
from medppl.settings.smoothing import GRAPH_ROWS


class Arrivals(NamedTuple):
    """One batch: its rows, class codes with −1 for no label, weights, and the frame's index."""

    rows: Rows
    codes: np.ndarray
    weights: np.ndarray
    names: np.ndarray | None = None


class LabelledRows(NamedTuple):
    """Labelled rows in order of arrival.

    `batch` and `clock` count the batches and the labels up to the end of each row's batch. The
    last two have a column for each score: `tilt` stands for rows that were let go, and `optimism`
    is how far a row's own label moved its score.
    """

    rows: Rows
    codes: np.ndarray
    weights: np.ndarray
    names: np.ndarray
    batch: np.ndarray
    clock: np.ndarray
    tilt: np.ndarray
    optimism: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[LabelledRows]) -> LabelledRows:
        if len(parts) == 1:
            return parts[0]
        if len({each.names.dtype for each in parts}) > 1:
            parts = [each._replace(names=each.names.astype(object)) for each in parts]
        rows, *rest = zip(*parts, strict=True)
        return cls(stack(rows), *map(np.concatenate, rest))

    def taken(self, places: np.ndarray) -> LabelledRows:
        return LabelledRows(*(each[places] for each in self))

    @property
    def n_bytes(self) -> int:
        rows = 12 * self.rows.nnz if sparse.issparse(self.rows) else self.rows.nbytes
        return rows + sum(each.nbytes for each in self[1:])


@dataclass(frozen=True, eq=False)
class Memory:
    """The labelled rows, in `parts`, and the unlabelled ones with the smallest random `keys`.

    `counts` is each class's total weight so far, whether or not its rows are still kept.
    """

    parts: tuple[LabelledRows, ...]
    unlabelled: Rows
    keys: np.ndarray
    counts: np.ndarray
    n_rows: int = 0
    n_labels: int = 0
    n_batches: int = 0

    @classmethod
    def empty(cls, like: Rows, n_classes: int) -> Memory:
        return cls((), like[:0].copy(), np.zeros(0), np.zeros(n_classes))

    @cached_property
    def kept(self) -> LabelledRows:
        return LabelledRows.joined(self.parts)

    @property
    def n_bytes(self) -> int:
        """What the labelled rows take."""
        if sparse.issparse(self.unlabelled):
            return sum(each.n_bytes for each in self.parts)
        last = self.parts[-1]
        return sum(len(each.codes) for each in self.parts) * last.n_bytes // max(len(last.codes), 1)

    def extended(self, batch: Arrivals, seed: int) -> tuple[Memory, LabelledRows]:
        """The memory with one more batch, and that batch's labelled rows."""
        known, size = (batch.codes >= 0).nonzero()[0], len(self.counts)
        n, n_labels = len(known), self.n_labels + len(known)
        names = self.n_rows + known if batch.names is None else batch.names[known]
        number, clock = np.array([[self.n_batches + 1], [n_labels]]).repeat(n, axis=1)
        zeros = np.zeros((n, 1 if size == 2 else size))
        codes, weights = batch.codes[known], batch.weights[known]
        new = LabelledRows(batch.rows[known], codes, weights, names, number, clock, zeros, zeros)
        # Parts merge like the digits of a counter, so a batch seldom copies the older rows.
        parts = list(self.parts)
        while len(parts) > 8 and len(parts[-8].codes) <= sum(len(p.codes) for p in parts[-7:]):
            parts[-8:] = [LabelledRows.joined(parts[-8:])]

        unlabelled, keys = self.unlabelled, self.keys
        if n < len(batch.codes):
            rng = np.random.default_rng([seed, self.n_rows])
            keys = np.append(keys, rng.random(len(batch.codes) - n))
            best = np.sort(np.argsort(keys)[:GRAPH_ROWS])
            old, fresh = best[best < len(self.keys)], best[best >= len(self.keys)] - len(self.keys)
            if len(fresh):
                unlabelled = stack(
                    [unlabelled[old], batch.rows[np.flatnonzero(batch.codes < 0)[fresh]]]
                )
            keys = keys[best]
        counts = self.counts + np.bincount(codes, weights, size)
        totals = self.n_rows + len(batch.codes), n_labels, self.n_batches + 1
        return Memory((*parts, new), unlabelled, keys, counts, *totals), new

    def with_last_optimism(self, optimism: np.ndarray) -> Memory:
        return replace(self, parts=(*self.parts[:-1], self.parts[-1]._replace(optimism=optimism)))

    def keeping(self, kept: LabelledRows) -> Memory:
        return replace(self, parts=(kept,))

    def renumbered(self, places: np.ndarray, n_classes: int) -> Memory:
        """For more classes, among which the old ones have these places."""
        counts, zeros = np.zeros(n_classes), np.zeros((len(self.kept.codes), n_classes))
        counts[places] = self.counts
        kept = self.kept._replace(codes=places[self.kept.codes], tilt=zeros, optimism=zeros)
        return replace(self, parts=(kept,), counts=counts)
