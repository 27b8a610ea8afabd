"""Accuracy on default settings, beside scikit-learn."""

import numpy as np
from common import duration, header, overlapping, row, timed
from protocols import DATA, semi_supervised
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import LabelSpreading
from sklearn.svm import SVC

import medppl

CLASSIFIERS = medppl.MEDClassifier, medppl.BayesianSVC


def labelled(batches):
    X, y = (np.concatenate(each) for each in zip(*batches, strict=True))
    return X[~np.isnan(y)], y[~np.isnan(y)]


def streamed(clf, batches):
    for X, y in batches:
        clf.partial_fit(X, y)
    return clf


def isolet(letters):
    batches, X_test, y_test = medppl.datasets.isolet_stream(DATA / "isolet.npz", letters=letters)

    def refits():
        calibrated = CalibratedClassifierCV(SVC(C=10), ensemble=False)
        return [calibrated.fit(*labelled(batches[: t + 1])) for t in range(2 * letters, 24)][-1]

    def sgd():
        clf = SGDClassifier(random_state=0)
        return [clf.partial_fit(*labelled([b]), classes=np.unique(y_test)) for b in batches][-1]

    scaled = make_pipeline(StandardScaler(), SVC(C=10))
    runs = {f"`{C.__name__}`": lambda C=C: streamed(C("rbf"), batches) for C in CLASSIFIERS}
    runs["calibrated `SVC(C=10)`, refitted each batch"] = refits
    runs["scaled `SVC(C=10)`, once on all labels"] = lambda: scaled.fit(*labelled(batches))
    runs["`SGDClassifier.partial_fit`"] = sgd
    header(
        f"Isolet, {'26 letters' if letters else 'A–M against N–Z'}", "Accuracy", "Log loss", "Time"
    )
    for name, run in runs.items():
        seconds, clf = timed(run)
        loss = log_loss(y_test, clf.predict_proba(X_test)) if hasattr(clf, "predict_proba") else ""
        row(name, f"{clf.score(X_test, y_test):.4f}", loss, duration(seconds))


def few_labels():
    def spreading(X, y):
        model = LabelSpreading("knn", n_neighbors=10, alpha=0.9, max_iter=1000)
        return 2 * model.fit(X, np.where(np.isnan(y), -1, y > 0)).transduction_ - 1

    runs = {f"`{C.__name__}`": lambda X, y, C=C: C("rbf").fit(X, y).predict(X) for C in CLASSIFIERS}
    runs["`SVC(C=10)`"] = lambda X, y: SVC(C=10).fit(*labelled([(X, y)])).predict(X)
    runs["`LabelSpreading`, 10 neighbours"] = spreading
    sets = "g241c", "digit1", "usps"
    header("Error with 100 labels", *sets, "Mean")
    for name, run in runs.items():
        errors = [
            np.mean([run(X, shown)[test] != y[test] for X, shown, test, y in semi_supervised(each)])
            for each in sets
        ]
        row(name, *(f"{e:.1%}" for e in (*errors, np.mean(errors))))


def noisy():
    X_test, y_test = overlapping(20_000, 20, seed=1000)
    runs = {
        f"`{C.__name__}`": lambda X, y, C=C: streamed(C(), medppl.datasets.batches(X, y, 100, 1.0))
        for C in CLASSIFIERS
    }
    runs["logistic regression on all rows"] = LogisticRegression().fit
    header("30 noisy batches, 20 seeds", "Accuracy", "Log loss", "Mean confidence")
    for name, run in runs.items():
        found = []
        for seed in range(20):
            clf = run(*overlapping(3000, 20, seed))
            chances = clf.predict_proba(X_test)
            found.append(
                (clf.score(X_test, y_test), log_loss(y_test, chances), chances.max(1).mean())
            )
        row(name, *np.mean(found, axis=0))


def validation_in_mid_stream():
    batches = medppl.datasets.isolet_stream(DATA / "isolet.npz").batches[:12]
    header("`validate` after 12 Isolet batches, RBF", "Result", "Time")
    for C in CLASSIFIERS:
        clf = streamed(C("rbf"), batches)
        seconds, report = timed(lambda clf=clf: medppl.validate(clf, progress=False))
        row(f"`{C.__name__}`", report.status, duration(seconds))


if __name__ == "__main__":
    isolet(letters=False)
    isolet(letters=True)
    few_labels()
    noisy()
    validation_in_mid_stream()
