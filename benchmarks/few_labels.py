"""Unlabelled rows: Chapelle's sets, and real streams with about 15 labels a batch."""

import numpy as np
from common import header, row
from protocols import semi_supervised, tables
from sklearn.semi_supervised import LabelSpreading
from sklearn.svm import SVC

import medppl

CLASSIFIERS = medppl.BayesianSVC, medppl.MEDClassifier


def chapelle():
    def spreading(X, y):
        model = LabelSpreading("knn", n_neighbors=10, alpha=0.9, max_iter=1000)
        return 2 * model.fit(X, np.where(np.isnan(y), -1, y > 0)).transduction_ - 1

    runs = {f"`{C.__name__}`": lambda X, y, C=C: C("rbf").fit(X, y).predict(X) for C in CLASSIFIERS}
    runs["`SVC(C=10)`"] = lambda X, y: SVC(C=10).fit(X[y == y], y[y == y]).predict(X)
    runs["`LabelSpreading`, 10 neighbours"] = spreading
    sets = "g241c", "digit1", "usps"
    header("Error with 100 labels", *sets, "Mean")
    for name, run in runs.items():
        errors = [
            np.mean([run(X, shown)[test] != y[test] for X, shown, test, y in semi_supervised(each)])
            for each in sets
        ]
        row(name, *(f"{e:.1%}" for e in (*errors, np.mean(errors))))


def streams(kernels=("linear", "rbf")):
    """Each table's training rows in batches of 100 with 15 labels, scored on its test rows."""
    header('`beta="auto"` less `beta=0`, 28 streams', "Accuracy, points", "Worst", "Log loss")
    for Classifier in CLASSIFIERS:
        for kernel in kernels:
            changes = []
            for key, (X, y, X_test, y_test) in tables():
                if key.endswith("0"):
                    found = []
                    for beta in ("auto", 0):
                        clf = Classifier(kernel, beta=beta)
                        for batch in medppl.datasets.batches(X, y, 100, labelled=0.15):
                            clf.partial_fit(*batch, classes=np.unique(y))
                        chances = clf.predict_proba(X_test)[np.arange(len(y_test)), y_test]
                        found.append((100 * clf.score(X_test, y_test), -np.log(chances).mean()))
                    changes.append(np.subtract(*found))
            accuracy, loss = np.transpose(changes)
            cells = f"{accuracy.mean():+.2f}", f"{accuracy.min():+.1f}", f"{loss.mean():+.3f}"
            row(f'`{Classifier.__name__}("{kernel}")`', *cells)


if __name__ == "__main__":
    chapelle()
    streams()
