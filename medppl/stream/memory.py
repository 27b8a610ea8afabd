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

    `batch` and `clock` count the batches and the labels up to the end of each row's batch. `tilt`
    and `optimism` have a column for each score: the first makes up for rows that were let go, and
    the second is how far a row's own label moved its score. Since rows were let go, each
    `stands_for` so many of its like, and its weight has grown by that factor.
    """

    rows: Rows
    codes: np.ndarray
    weights: np.ndarray
    names: np.ndarray
    batch: np.ndarray
    clock: np.ndarray
    tilt: np.ndarray
    optimism: np.ndarray
    stands_for: np.ndarray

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

    `counts` and `squares` are each class's Σw and Σw² so far, whether or not its rows are still
    kept. `has_counts` says that every weight was a whole number.
    """

    parts: tuple[LabelledRows, ...]
    unlabelled: Rows
    keys: np.ndarray
    counts: np.ndarray
    squares: np.ndarray
    has_counts: bool = True
    n_rows: int = 0
    n_labels: int = 0
    n_batches: int = 0

    @classmethod
    def empty(cls, like: Rows, n_classes: int) -> Memory:
        return cls((), like[:0].copy(), np.zeros(0), np.zeros(n_classes), np.zeros(n_classes))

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
        known = np.flatnonzero(batch.codes >= 0)
        n_classes = len(self.counts)
        n_labels = self.n_labels + len(known)
        zeros = np.zeros((len(known), 1 if n_classes == 2 else n_classes))
        new = LabelledRows(
            rows=batch.rows[known],
            codes=batch.codes[known],
            weights=batch.weights[known],
            names=self.n_rows + known if batch.names is None else batch.names[known],
            batch=np.full(len(known), self.n_batches + 1),
            clock=np.full(len(known), n_labels),
            tilt=zeros,
            optimism=zeros,
            stands_for=np.ones(len(known)),
        )
        # Parts merge like the digits of a counter, so a batch seldom copies the older rows.
        parts = list(self.parts)
        while len(parts) > 8 and len(parts[-8].codes) <= sum(len(p.codes) for p in parts[-7:]):
            parts[-8:] = [LabelledRows.joined(parts[-8:])]
        unlabelled, keys = self._reservoir(batch, seed)
        memory = Memory(
            parts=(*parts, new),
            unlabelled=unlabelled,
            keys=keys,
            counts=self.counts + np.bincount(new.codes, new.weights, n_classes),
            squares=self.squares + np.bincount(new.codes, new.weights**2, n_classes),
            has_counts=self.has_counts and not (new.weights % 1).any(),
            n_rows=self.n_rows + len(batch.codes),
            n_labels=n_labels,
            n_batches=self.n_batches + 1,
        )
        return memory, new

    def _reservoir(self, batch: Arrivals, seed: int) -> tuple[Rows, np.ndarray]:
        """A uniform sample of all unlabelled rows so far: those with the smallest random keys."""
        arrivals = np.flatnonzero(batch.codes < 0)
        if len(arrivals) == 0:
            return self.unlabelled, self.keys
        rng = np.random.default_rng([seed, self.n_rows])
        keys = np.append(self.keys, rng.random(len(arrivals)))
        chosen = np.sort(np.argsort(keys)[:GRAPH_ROWS])
        is_new = chosen >= len(self.keys)
        if not is_new.any():
            return self.unlabelled, self.keys
        new = arrivals[chosen[is_new] - len(self.keys)]
        return stack([self.unlabelled[chosen[~is_new]], batch.rows[new]]), keys[chosen]

    def with_last_optimism(self, optimism: np.ndarray) -> Memory:
        return replace(self, parts=(*self.parts[:-1], self.parts[-1]._replace(optimism=optimism)))

    def keeping(self, kept: LabelledRows) -> Memory:
        return replace(self, parts=(kept,))

    def renumbered(self, places: np.ndarray, n_classes: int) -> Memory:
        """For more classes, among which the old ones have these places."""
        counts = np.bincount(places, self.counts, n_classes)
        squares = np.bincount(places, self.squares, n_classes)
        zeros = np.zeros((len(self.kept.codes), n_classes))
        kept = self.kept._replace(codes=places[self.kept.codes], tilt=zeros, optimism=zeros)
        return replace(self, parts=(kept,), counts=counts, squares=squares)
