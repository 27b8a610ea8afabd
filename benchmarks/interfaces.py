"""Everything that users call, beside the peer that they would pick. Ratios under 1 are losses."""

import io
import pickle
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from common import duration, header, hidden, ratio, row, timed, typical
from scipy import sparse
from scipy.sparse import csgraph
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import SGDClassifier
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize, scale
from sklearn.semi_supervised import LabelSpreading
from sklearn.svm import SVC, LinearSVC

import medppl

CLASSIFIERS = medppl.MEDClassifier, medppl.BayesianSVC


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
    y, ranks = rng.integers(2, size=n + 2000), rng.zipf(1.2, (n + 2000, 60))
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


def calibrated(model):
    return CalibratedClassifierCV(model, ensemble=False)


def compare(work, ours, peer="", theirs=None, quality=lambda result: ""):
    """A row for a job that `ours(Classifier)` does with either classifier. Returns the results."""
    runs = [typical(lambda C=C: ours(C), 0.5) for C in CLASSIFIERS]
    other = typical(theirs, 0.5) if theirs else None
    cells = [
        f"{duration(s)}{f', {ratio(other[0], s)}' if other else ''}{quality(r)}" for s, r in runs
    ]
    row(work, *cells, f"{peer}: {duration(other[0])}{quality(other[1])}" if other else "")
    return dict(zip((*CLASSIFIERS, "peer"), [r for _, r in (*runs, other or (0, 0))], strict=True))


def fits(work, kernel, data, peer, model, share=1.0):
    X, y, X_test, y_test = data
    shown = hidden(y, share)
    return compare(
        f"`fit`, {kernel}, {work}",
        lambda C: C(kernel).fit(X, shown),
        peer,
        lambda: clone(model).fit(X, np.nan_to_num(shown, nan=-1)),
        lambda clf: f" ({clf.score(X_test, y_test):.3f})",
    )


def predictions(name, models, X, peer):
    for rows in (X[:1], np.resize(X, (1_000_000, X.shape[1]))):
        compare(
            f"`predict_proba`, {name}, {len(rows):,} × {rows.shape[1]}",
            lambda C, rows=rows: models[C].predict_proba(rows),
            peer,
            lambda rows=rows: models["peer"].predict_proba(rows),
        )


def streams(size, count):
    X, y, X_test, y_test = dense(size * count, 20)

    def run(clf):
        for start in range(0, len(y), size):
            clf.partial_fit(X[start : start + size], y[start : start + size], classes=[0, 1])
        return clf

    compare(
        f"`partial_fit`, linear, {count} batches of {size:,} × 20",
        lambda C: run(C()),
        "`SGDClassifier`",
        lambda: run(SGDClassifier("log_loss", random_state=0)),
        lambda clf: f" ({clf.score(X_test, y_test):.3f})",
    )


def estimators():
    linear, svc = (
        ("calibrated `LinearSVC`", calibrated(LinearSVC())),
        ("calibrated `SVC`", calibrated(SVC(C=10))),
    )
    small = dense(1000, 20)
    lines = fits("1,000 × 20", "linear", small, *linear)
    fits("100,000 × 50", "linear", dense(100_000, 50), *linear)
    fits("5,000 × 50, 26 classes", "linear", dense(5000, 50, 26), *linear)
    fits("sparse 1,000 × 50,000", "linear", text(1000), *linear)
    fits("sparse 10,000 × 50,000", "linear", text(10_000), *linear)
    fits("200 × 20", "rbf", dense(200, 20), *svc)
    curves = fits("1,000 × 20", "rbf", small, *svc)
    fits("20,000 × 50", "rbf", dense(20_000, 50), *svc)
    fits("1,000 × 50, 26 classes", "rbf", dense(1000, 50, 26), *svc)
    gp = fits(
        "1,000 × 20",
        "rbf",
        small,
        "`GaussianProcessClassifier`",
        GaussianProcessClassifier(10 * RBF(3.0), optimizer=None),
    )["peer"]
    for n in (500, 5000):
        fits(
            f"{n:,} × 20, a tenth labelled",
            "rbf",
            dense(n, 20),
            "`LabelSpreading`",
            LabelSpreading("knn"),
            0.1,
        )
    for size, count in [(1, 500), (100, 100), (10_000, 10)]:
        streams(size, count)
    predictions("linear", lines, small[2], linear[0])
    predictions("RBF", curves, small[2], svc[0])
    for rows in (small[2][:1], np.resize(small[2], (20_000, 20))):
        compare(
            f"`latent_mean_and_variance`, RBF, {len(rows):,} × 20",
            lambda C, rows=rows: curves[C].latent_mean_and_variance(rows),
            "`GaussianProcessClassifier`",
            lambda rows=rows: gp.latent_mean_and_variance(rows),
        )
    with tempfile.TemporaryDirectory() as folder:
        paths = {C: Path(folder, C.__name__) for C in (*CLASSIFIERS, GaussianProcessClassifier)}
        theirs, peer = paths[type(gp)], "a pickled Gaussian process"
        compare(
            "`save`, RBF",
            lambda C: curves[C].save(paths[C]),
            peer,
            lambda: theirs.write_bytes(pickle.dumps(gp)),
        )
        compare(
            "`load`, RBF",
            lambda C: medppl.load(paths[C]),
            peer,
            lambda: pickle.loads(theirs.read_bytes()),
        )
    return lines, curves, small


def without_peers(lines, curves, small):
    header("No peer: first call / repeat", "`MEDClassifier`", "`BayesianSVC`")

    def twice(work, call):
        row(
            work,
            *(
                " / ".join(duration(timed(lambda C=C: call(C))[0]) for _ in "12")
                for C in CLASSIFIERS
            ),
        )

    X, y, X_new, y_new = small
    letters = dense(2000, 50, 26)
    many = {C: C().fit(*letters[:2]) for C in CLASSIFIERS}
    latest = {C: C("rbf").fit(X[:900], y[:900]).partial_fit(X[900:], y[900:]) for C in CLASSIFIERS}
    for name, models in [("linear, 1,000 × 20", lines), ("RBF, a batch of 100", latest)]:
        twice(f"`sample`, {name}", lambda C, m=models: medppl.sample(m[C], progress=False))
        twice(f"`validate`, {name}", lambda C, m=models: medppl.validate(m[C], progress=False))
    for method in ("posterior", "descent", "boost"):
        for name, models, rows in [
            ("linear", lines, X_new),
            ("RBF", curves, X_new),
            ("26 classes", many, letters[2]),
        ]:
            twice(
                f"`adapt`, {method}, {name}, 2,000 rows",
                lambda C, m=models, r=rows + 0.3, how=method: medppl.adapt(
                    m[C], r, how, progress=False
                ),
            )
    reports = {C: medppl.validate(lines[C], progress=False) for C in CLASSIFIERS}
    adapted = {C: medppl.adapt(lines[C], X_new) for C in CLASSIFIERS}
    for name, models, arguments in [
        ("boundary", curves, (X, y)),
        ("densities", reports, ()),
        ("errors", reports, ()),
        ("accuracy", lines, ()),
        ("weights", lines, ()),
        ("calibration", lines, (X_new, y_new)),
        ("score_densities", adapted, ()),
    ]:

        def render(C, name=name, models=models, arguments=arguments):
            getattr(medppl.plots, name)(models[C], *arguments).figure.savefig(io.BytesIO())
            plt.close("all")

        twice(f"`plots.{name}`, rendered", render)


def functions():
    header("Work", "medppl", "Peer", "Ratio")

    def pair(work, ours, peer, theirs):
        a, b = typical(ours)[0], typical(theirs)[0]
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
    for n, p in [(100, 20), (5000, 50), (50_000, 50), (100_000, 3)]:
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
    functions()
    header("Work (test accuracy)", "`MEDClassifier`", "`BayesianSVC`", "Peer")
    without_peers(*estimators())
