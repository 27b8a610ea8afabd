"""Everything that users call, beside the peer that they would pick. Ratios under 1 are losses.

Name sections to run only those. Each takes up to a minute: functions, linear, wide, streams,
kernels, smoothing, analysis.
"""

import copy
import io
import pickle
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import duration, header, hidden, ratio, row, timed, typical
from scipy import sparse
from scipy.sparse import csgraph
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.neighbors import kneighbors_graph
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, normalize, scale
from sklearn.semi_supervised import LabelSpreading
from sklearn.svm import LinearSVC
from tables import TunedSVC, loss

import medppl

CLASSIFIERS = medppl.MEDClassifier, medppl.BayesianSVC
COLUMNS = "Work (test log loss)", "`MEDClassifier`", "`BayesianSVC`", "Peer"


def dense(n, p, classes=2):
    """Training rows and 2,000 test rows, standardised for the peers' sake."""
    X, y = make_classification(
        n + 2000, p, n_informative=12, n_classes=classes, class_sep=1.5, random_state=n
    )
    X = scale(X)
    return X[:n], y[:n], X[n:], y[n:]


def text(n, words=50_000):
    """Documents of 60 Zipf-distributed words, a fifth of them from their class's own ranking."""
    rng = np.random.default_rng(n)
    y = rng.integers(2, size=n + 2000)
    ranks = rng.zipf(1.2, (n + 2000, 60))
    ranks[:, :12] += 7 * y[:, None]
    parts = (
        np.ones(ranks.size),
        (ranks.ravel() % words).astype("i4"),
        np.arange(0, ranks.size + 1, 60, "i4"),
    )
    X = sparse.csr_matrix(parts, (n + 2000, words))
    X.sum_duplicates()
    X = normalize(X.sign())
    return X[:n], y[:n], X[n:], y[n:]


def topics(n, classes, words=8000):
    """TF-IDF of documents of about 80 Zipf-distributed words. Each class reweights 30% of them."""
    rng = np.random.default_rng(n)
    y = rng.integers(classes, size=n + 2000)
    tilts = 0.9 * rng.normal(size=(classes, words)) * (rng.random((classes, words)) < 0.3)
    shares = normalize(np.exp(tilts) / np.arange(1, words + 1), "l1")
    counts = rng.multinomial(rng.geometric(1 / 80, len(y)) + 3, shares[y])
    X = TfidfTransformer().fit_transform(sparse.csr_matrix(counts))
    return X[:n], y[:n], X[n:], y[n:]


def noiseless(n, columns=50_000):
    """50 entries a row in columns that are all as likely, labelled by a hyperplane."""
    rng = np.random.default_rng(n)
    X = sparse.random(n + 2000, columns, 50 / columns, "csr", rng=rng)
    y = (X @ rng.normal(size=columns) > 0).astype(int)
    return X[:n], y[:n], X[n:], y[n:]


def frame(n):
    """Ten columns of numbers with gaps, a column of two levels and one of forty."""
    rng = np.random.default_rng(n)
    X, y, X_test, y_test = dense(n, 20)
    X = np.vstack([X, X_test])
    table = pd.DataFrame(X[:, :10]).add_prefix("x").mask(rng.random((len(X), 10)) < 0.03)
    table["sex"] = np.where(X[:, 10] > 0, "F", "M")
    table["site"] = [f"site {k}" for k in pd.qcut(X[:, 11], 40, labels=False)]
    return table[:n], y, table[n:], y_test


def linear_svc():
    return CalibratedClassifierCV(LinearSVC(), ensemble=False)


def gaussian_process():
    return GaussianProcessClassifier(10 * RBF(3.0))


def encoded_logistic():
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    columns = make_column_transformer((OneHotEncoder(), ["sex", "site"]), remainder=numbers)
    return make_pipeline(columns, LogisticRegression())


def compare(work, ours, peer="", theirs=None, quality=lambda result: ""):
    """A row for a job that `ours(Classifier)` does with either classifier. Returns the results."""
    runs = [typical(lambda C=C: ours(C), 0.5) for C in CLASSIFIERS]
    other = typical(theirs, 0.5) if theirs else None
    cells = [
        f"{duration(s)}{f', {ratio(other[0], s)}' if other else ''}{quality(r)}" for s, r in runs
    ]
    row(work, *cells, f"{peer}: {duration(other[0])}{quality(other[1])}" if other else "")
    return dict(zip((*CLASSIFIERS, "peer"), [r for _, r in (*runs, other or (0, 0))], strict=True))


def fits(work, kernel, data, peer, make, share=1.0):
    X, y, X_test, y_test = data
    shown = hidden(y, share)
    return compare(
        f"`fit`, {kernel}, {work}",
        lambda C: C(kernel).fit(X, shown),
        peer,
        lambda: make().fit(X, np.nan_to_num(shown, nan=-1).astype(int)),
        lambda clf: f" ({loss(clf, X_test, y_test):.3f})",
    )


def predictions(name, models, tables, peer):
    for rows in tables:
        compare(
            f"`predict_proba`, {name}, {len(rows):,} × {rows.shape[1]}",
            lambda C, rows=rows: models[C].predict_proba(rows),
            peer,
            lambda rows=rows: models["peer"].predict_proba(rows),
        )


def stream(size, count, before):
    """Batches after a first one of `before` rows, which is untimed and alone names the classes."""
    X, y, X_test, y_test = dense(before + size * count, 20)
    first = before or size
    peer = SGDClassifier("log_loss", random_state=0)
    started = {C: C() for C in CLASSIFIERS} | {"peer": peer}
    for clf in started.values():
        clf.partial_fit(X[:first], y[:first], classes=[0, 1])

    def run(key):
        clf = copy.deepcopy(peer) if key == "peer" else copy.copy(started[key])
        for start in range(first, len(y), size):
            clf.partial_fit(X[start : start + size], y[start : start + size])
        return clf

    work = f"`partial_fit`, {count:,} batches of {size:,} × 20"
    compare(
        work + f", after {before:,} rows" * bool(before),
        run,
        "`SGDClassifier`",
        lambda: run("peer"),
        lambda clf: f" ({loss(clf, X_test, y_test):.3f})",
    )


def saving(name, models, peer):
    with tempfile.TemporaryDirectory() as folder:
        paths = {C: Path(folder, C.__name__) for C in CLASSIFIERS}
        theirs = Path(folder, "peer")
        compare(
            f"`save`, {name}",
            lambda C: models[C].save(paths[C]),
            f"{peer}, pickled",
            lambda: theirs.write_bytes(pickle.dumps(models["peer"])),
        )
        compare(
            f"`load`, {name}",
            lambda C: medppl.load(paths[C]),
            f"{peer}, pickled",
            lambda: pickle.loads(theirs.read_bytes()),
        )


def linear():
    header(*COLUMNS)
    peer = "calibrated `LinearSVC`", linear_svc
    small = dense(1000, 20)
    models = fits("1,000 × 20", "linear", small, *peer)
    fits("100,000 × 50", "linear", dense(100_000, 50), *peer)
    fits("5,000 × 30, 10 classes", "linear", dense(5000, 30, 10), *peer)
    fits("5,000 × 50, 26 classes", "linear", dense(5000, 50, 26), *peer)
    predictions("linear", models, (small[2][:1], np.resize(small[2], (10**6, 20))), peer[0])


def wide():
    header(*COLUMNS)
    peer = "calibrated `LinearSVC`", linear_svc
    for n in (1000, 10_000):
        fits(f"sparse {n:,} × 50,000", "linear", text(n), *peer)
    fits("sparse 10,000 × 50,000, noiseless", "linear", noiseless(10_000), *peer)
    fits("sparse 1,000 × 8,000, 20 classes", "linear", topics(1000, 20), *peer)


def streams():
    header(*COLUMNS)
    for size, count, before in [(1, 2000, 2000), (100, 100, 0), (100, 300, 10**5), (10_000, 10, 0)]:
        stream(size, count, before)


def kernels():
    header(*COLUMNS)
    tuned = "a tuned, calibrated `SVC`", TunedSVC
    process = "`GaussianProcessClassifier`", gaussian_process
    fits("500 × 20", "rbf", dense(500, 20), *tuned)
    medium = dense(1500, 20)
    models = fits("1,500 × 20", "rbf", medium, *tuned)
    fits("5,000 × 20", "rbf", dense(5000, 20), *tuned)
    fits("1,000 × 50, 26 classes", "rbf", dense(1000, 50, 26), *tuned)
    tables = medium[2][:1], np.resize(medium[2], (20_000, 20))
    predictions("RBF", models, tables, tuned[0])
    models = fits("500 × 20", "rbf", dense(500, 20), *process)  # the peer's cost grows as n³
    for rows in tables:
        compare(
            f"`latent_mean_and_variance`, RBF, {len(rows):,} × 20",
            lambda C, rows=rows: models[C].latent_mean_and_variance(rows),
            process[0],
            lambda rows=rows: models["peer"].latent_mean_and_variance(rows),
        )
    saving("RBF", models, process[0])


def smoothing():
    header(*COLUMNS)
    for n in (500, 5000):
        peer = "`LabelSpreading`", lambda: LabelSpreading("knn")
        fits(f"{n:,} × 20, a tenth labelled", "rbf", dense(n, 20), *peer, share=0.1)


def analysis():
    header(*COLUMNS)
    X, y, X_test, y_test = data = frame(10_000)
    peer = "an encoding pipeline and `LogisticRegression`", encoded_logistic
    models = fits("a raw frame of 10,000 × 12", "linear", data, *peer)
    predictions("a raw frame", models, (X_test[:1], X), "the same")
    saving("a raw frame", models, "the same")

    def rendered(name, *arguments):
        getattr(medppl.plots, name)(clf, *arguments).figure.savefig(io.BytesIO())
        plt.close("all")

    clf = models[medppl.BayesianSVC]
    fewer = medppl.BayesianSVC().fit(X.iloc[:, 1:], y)
    calls = {
        "`summary`": clf.summary,
        "`predict_interval`, 10,000 rows": lambda: clf.predict_interval(X),
        "`contrast`, 10,000 rows": lambda: medppl.contrast(clf, X, "sex"),
        "`compare`, two models": lambda: medppl.compare({"all": clf, "fewer": fewer}),
    }
    plots = {"effects": (), "risk": (X, "x0"), "boundary": (X, y), "calibration": (X_test, y_test)}
    for name, arguments in (plots | {"accuracy": (), "weights": ()}).items():
        calls[f"`plots.{name}`, rendered"] = lambda n=name, a=arguments: rendered(n, *a)
    header("`BayesianSVC` on that frame", "First call", "Repeat")
    for work, call in calls.items():
        row(work, *(duration(timed(call)[0]) for _ in range(2)))


def functions():
    header("Work", "medppl", "Peer", "Ratio")

    def pair(work, ours, peer, theirs):
        a, b = typical(ours, 0.5)[0], typical(theirs, 0.5)[0]
        row(work, duration(a), f"{peer}: {duration(b)}", ratio(b, a))

    def python(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True)

    for name in ("update", "BayesianSVC"):
        pair(
            f"import `{name}`",
            python(f"from medppl import {name}"),
            "`SVC`",
            python("from sklearn.svm import SVC"),
        )
    for n, p in [(100, 20), (5000, 50), (20_000, 50), (100_000, 3)]:
        X = np.random.default_rng(0).normal(size=(n, p))

        def theirs(X=X):
            graph = kneighbors_graph(X, 7, mode="distance")
            graph.data = np.exp(-(graph.data**2))
            return csgraph.laplacian(graph.maximum(graph.T), normed=True)

        pair(
            f"`knn_laplacian`, {n:,} × {p}",
            lambda X=X: medppl.knn_laplacian(X),
            "`kneighbors_graph`",
            theirs,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the peers' notices
    for section in (functions, linear, wide, streams, kernels, smoothing, analysis):
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            section()
