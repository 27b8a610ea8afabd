"""A bounded sample of the labelled rows seen, which is the reference for adaptation."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from medppl.features.kernels import Rows, stack

MAX_ROWS = 2_000
MAX_ENTRIES = 2**23
LEAST_PER_CLASS = 20


@dataclass(frozen=True, eq=False)
class Reservoir:
    """Standardised rows and their classes: in each class, those with the smallest random keys.

    `optimism` is how far a row's own label has moved its score. Taking it off the current score
    gives a held-out score under the current model.
    """

    rows: Rows
    codes: np.ndarray
    keys: np.ndarray
    optimism: np.ndarray

    def sample(self, count: int) -> np.ndarray:
        """The positions of up to `count` rows, which are a random sample of the labelled rows."""
        return np.argsort(self.keys)[:count]

    def extended(self, new: "Reservoir", n_classes: int, retention: np.ndarray) -> "Reservoir":
        """The reservoir after a batch, which left the share `retention` of the old optimism."""
        most = MAX_ROWS if sparse.issparse(new.rows) else MAX_ENTRIES // new.rows.shape[1]
        per_class = max(min(most, MAX_ROWS) // n_classes, LEAST_PER_CLASS)
        codes, keys = np.append(self.codes, new.codes), np.append(self.keys, new.keys)
        keep = np.ones(len(codes), dtype=bool)
        for code in np.flatnonzero(np.bincount(codes) > per_class):
            members = np.flatnonzero(codes == code)
            keep[members[np.argpartition(keys[members], per_class)[per_class:]]] = False
        old, fresh = (np.flatnonzero(part) for part in np.split(keep, [len(self.codes)]))
        rows = stack([self.rows[old], new.rows[fresh]]) if len(fresh) else self.rows
        optimism = np.concatenate([self.optimism * retention, new.optimism])
        return Reservoir(rows, codes[keep], keys[keep], optimism[keep])
