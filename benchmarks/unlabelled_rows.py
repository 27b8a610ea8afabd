"""What adding unlabelled rows does to accuracy, against fitting the labelled ones alone.

Each of the 28 tables has 20, 40 and 75 of its training rows labelled, at random, so many times.
Usage: python unlabelled_rows.py [repeats] [classifier kernel]
"""

import sys

import numpy as np
from common import header, row
from protocols import table_splits

import medppl

MODELS = ("MEDClassifier", "linear"), ("MEDClassifier", "rbf"), ("BayesianSVC", "rbf")


def change(clf, X, y, X_test, y_test, n_labels, rng):
    """In points of test accuracy."""
    known = rng.permutation(len(y)) < n_labels
    alone = clf.fit(X[known], y[known], np.unique(y)).score(X_test, y_test)
    together = clf.fit(X, np.where(known, y, np.nan), np.unique(y)).score(X_test, y_test)
    return 100 * (together - alone)


if __name__ == "__main__":
    sizes = (20, 40, 75) * (int(sys.argv[1]) if sys.argv[1:] else 2)
    header("Change in accuracy, points", "Mean", "The worst tables, with standard errors")
    for name, kernel in [sys.argv[2:]] if sys.argv[2:] else MODELS:
        clf = getattr(medppl, name)(kernel, progress=False)
        rng = np.random.default_rng(0)
        found = {
            table.partition("/")[2]: np.array([change(clf, *data, size, rng) for size in sizes])
            for table, *data in table_splits(0)
        }
        worst = [
            f"{table} {each.mean():+.1f} ± {each.std(ddof=1) / np.sqrt(len(each)):.1f}"
            for table, each in sorted(found.items(), key=lambda item: item[1].mean())[:3]
        ]
        row(f'`{name}("{kernel}")`', f"{np.mean([*found.values()]):+.2f}", ", ".join(worst))
