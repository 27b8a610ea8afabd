"""Cross-validation for partly labelled data."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.model_selection import BaseCrossValidator, StratifiedKFold
from sklearn.utils import _safe_indexing
from sklearn.utils.multiclass import type_of_target

from medppl.tables.labels import read_labels, refuse_phantoms


class LabelledKFold(BaseCrossValidator):
    """Stratified folds of the labelled rows. Unlabelled rows are in every training set.

    `unlabeled` is as for the classifiers; the other arguments are `StratifiedKFold`'s.
    """

    def __init__(
        self,
        n_splits: int = 5,
        *,
        shuffle: bool = False,
        random_state: Any = None,
        unlabeled: Any = "auto",
    ) -> None:
        self.n_splits = n_splits
        self.shuffle = shuffle
        self.random_state = random_state
        self.unlabeled = unlabeled

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Any, Any]]:
        """Yield the positions of the training rows and of the test rows, fold by fold."""
        codes, found = read_labels(y, self.unlabeled)
        refuse_phantoms(found, np.array([]), self.unlabeled)
        labelled = np.flatnonzero(codes >= 0)
        if not _scorers_can_read(y, labelled, found):
            boolean = all(isinstance(label, bool | np.bool_) for label in found)
            remedy = "'boolean'" if boolean else "'string'"
            warnings.warn(
                f"scikit-learn's metrics cannot read labels held as objects, such as {found[0]!r}, "
                "so a named scorer such as 'roc_auc' would give NaN. The default scoring works; "
                f"for the others pass pandas.Series(y).astype({remedy}).",
                stacklevel=2,
            )
        folds = StratifiedKFold(self.n_splits, shuffle=self.shuffle, random_state=self.random_state)
        for _, test in folds.split(labelled, codes[labelled]):
            test_rows = labelled[test]
            yield np.delete(np.arange(len(codes)), test_rows), test_rows

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """The number of folds."""
        return self.n_splits


def _scorers_can_read(y: Any, labelled: np.ndarray, found: list[Any]) -> bool:
    """A scorer gets its rows of y straight from the caller, so no splitter can convert them."""
    if not found or all(type(label) is str for label in found):
        return True
    if not all(type(x) in (bool, int, float) or isinstance(x, np.generic) for x in found):
        return False
    return type_of_target(_safe_indexing(y, labelled)) != "unknown"
