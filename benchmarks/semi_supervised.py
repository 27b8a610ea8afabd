"""`get_model(clf, X_new)` with 20 labels on the 13 binary tables, beside the supervised model."""

import sys
import warnings

import numpy as np
import protocols
from common import header, row
from numpyro.diagnostics import split_gelman_rubin

import medppl

DRAWS = int(sys.argv[2]) if len(sys.argv) > 2 else 10


def trial(Classifier, X, y, seed):
    """Accuracy of the supervised mean boundary, the change in it, and the largest R-hat."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(y))
    while np.bincount(y[order[:20]], minlength=2).min() < 2:
        order = rng.permutation(len(y))
    known = order[:20]
    rest = order[20:420]
    clf = Classifier(progress=False).fit(X[known], y[known])
    model, arguments = medppl.get_model(clf, X_new=X[rest])
    draws = medppl.sample_model(model, arguments, warmup=300, chains=2, progress=False)["posterior"]
    theta = draws["theta"].to_numpy()
    b = draws["b"].to_numpy()
    before = np.mean((clf.latent_mean_and_variance(X[rest])[0] > 0) == y[rest])
    after = np.mean((arguments["X_new"] @ theta.mean(axis=(0, 1)) + b.mean() > 0) == y[rest])
    return before, after - before, max(split_gelman_rubin(theta).max(), split_gelman_rubin(b))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Cells far beyond|Column .* has cells")
    for name in sys.argv[1:2] or ("BayesianSVC", "MEDClassifier"):
        header(f"`{name}`, {DRAWS} draws", "Supervised", "Change, points", "Largest R-hat")
        changes = []
        for table, X, y, X_test, y_test in protocols.table_splits(0):
            if table.startswith("binary/"):
                X = np.vstack([X, X_test]).astype(float)
                y = np.append(y, y_test)
                X = (X - X.mean(axis=0)) / X.std(axis=0).clip(1e-9)
                y = (y == y.max()) * 1
                found = np.array([trial(getattr(medppl, name), X, y, s) for s in range(DRAWS)])
                changes.append(100 * found[:, 1].mean())
                row(table[7:], found[:, 0].mean(), f"{changes[-1]:+.1f}", found[:, 2].max())
        row("mean", "", f"{np.mean(changes):+.1f}", "")
