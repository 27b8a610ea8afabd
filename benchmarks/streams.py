"""Streams on default settings: Isolet, and drift that is simulated or real. Drift needs river."""

import numpy as np
from common import duration, header, row, timed
from protocols import DATA
from river import linear_model, optim
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import medppl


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

    models = [medppl.BayesianSVC("rbf"), medppl.MEDClassifier("rbf")]
    models.insert(1, medppl.BayesianSVC("rbf", margin="exponential"))
    runs = {f"`{model}`": lambda model=model: streamed(model, batches) for model in models}
    runs["calibrated `SVC(C=10)`, refitted each batch"] = refits
    header(
        f"Isolet, {'26 letters' if letters else 'A–M against N–Z'}", "Accuracy", "Log loss", "Time"
    )
    for name, run in runs.items():
        seconds, clf = timed(run)
        loss = log_loss(y_test, clf.predict_proba(X_test))
        row(name, clf.score(X_test, y_test), loss, duration(seconds))


def drifting(kind, seed):
    """80 batches of 50 rows with logistic labels, whose 10 weights have a length of 2.5."""
    rng = np.random.default_rng(seed)
    w = rng.normal(size=10)
    for batch in range(80):
        if kind == "gradual":
            w += rng.normal(0, 0.12, 10)
        elif kind == "abrupt" and batch % 20 == 0:
            w = rng.normal(size=10)
        w *= 2.5 / np.linalg.norm(w)
        X = rng.normal(size=(50, 10))
        yield X, (rng.random(50) < expit(X @ w)).astype(int)


def gas():
    """The six gases in time order, in batches of 50: the first feature of each of 16 sensors."""
    data = np.load(DATA / "gas_drift.npz")
    X = data["X"][:, ::8].astype(float)
    y = data["y"].astype(int) - 1
    X = (X - X[:250].mean(axis=0)) / X[:250].std(axis=0)
    return [(X[i : i + 50], y[i : i + 50]) for i in range(0, len(y), 50)]


class Windowed:
    """Logistic regression on the last few batches."""

    def __init__(self, size):
        self.size = size
        self.batches = []

    def partial_fit(self, X, y, classes):
        self.batches = [*self.batches, (X, y)][-self.size :]
        self.n_classes = len(classes)

    def predict_proba(self, X):
        rows, y = labelled(self.batches)
        found = np.zeros((len(X), self.n_classes))
        seen = np.unique(y)
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
        found[:, seen] = model.fit(rows, y).predict_proba(X) if len(seen) > 1 else 1
        return found


class River:
    """river's softmax regression, with one step of SGD for each row."""

    def __init__(self, rate):
        self.model = linear_model.SoftmaxRegression(optim.SGD(rate))

    def partial_fit(self, X, y, classes):
        self.classes = classes
        for x, label in zip(X, y, strict=True):
            self.model.learn_one(dict(enumerate(x)), label)

    def predict_proba(self, X):
        found = (self.model.predict_proba_one(dict(enumerate(x))) for x in X)
        return np.array([[each.get(k, 0) for k in self.classes] for each in found])


def forecast_loss(model, batches):
    """The log loss of each batch from the sixth, before it is learned from; floored at 1e-6."""
    losses = []
    classes = np.unique(np.concatenate([y for _, y in batches]))
    for number, (X, y) in enumerate(batches):
        if number >= 5:
            losses.extend(-np.log(model.predict_proba(X)[np.arange(len(y)), y].clip(1e-6)))
        model.partial_fit(X, y, classes=classes)
    return np.mean(losses)


def drift(seeds=10):
    kinds = "none", "gradual", "abrupt"
    streams = [[list(drifting(kind, seed)) for seed in range(seeds)] for kind in kinds]
    families = {
        '`BayesianSVC(forgetting="auto")`': [lambda: medppl.BayesianSVC(forgetting="auto")],
        "`BayesianSVC()`": [medppl.BayesianSVC],
        "`MEDClassifier()`": [medppl.MEDClassifier],
        "logistic regression, best window": [lambda n=n: Windowed(n) for n in (3, 8, 80)],
        "river's SGD, best rate": [lambda r=r: River(r) for r in (0.003, 0.01, 0.03)],
    }
    header("Forecast log loss", *(kind.capitalize() for kind in kinds), "Gas")
    for name, makers in families.items():
        found = [
            min(np.mean([forecast_loss(make(), each) for each in repeats]) for make in makers)
            for repeats in (*streams, [gas()])
        ]
        row(name, *found)


if __name__ == "__main__":
    isolet(letters=False)
    isolet(letters=True)
    drift()
