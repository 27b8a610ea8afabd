"""The poster's Laplacian rule with a kernel: against the exact recursion, and against refitting.

Usage: python smoothed_stream.py [exact] [speed]
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from common import duration, header, ratio, row
from protocols import DATA
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

import medppl

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from recursion import kernel_recursion

ISOLET = medppl.datasets.isolet_stream(DATA / "isolet.npz")


def kernel_for(stream):
    return partial(rbf_kernel, gamma=2 / stream.batches[0][0].var(axis=0).sum())


def published(stream, beta):
    """A classifier that chooses nothing."""
    given = {"prior_sd": 1, "intercept_sd": 1, "standardize": False, "warmup_rows": 0}
    return medppl.MEDClassifier(kernel_for(stream), beta=beta, progress=False, **given)


def sequential(stream, beta):
    clf = published(stream, beta)
    for batch in stream.batches:
        clf.partial_fit(*batch)
    return clf.latent_mean_and_variance(stream.X_test)[0]


def so_far(stream):
    for count in range(1, len(stream.batches) + 1):
        yield [np.concatenate(each) for each in zip(*stream.batches[:count], strict=True)]


def batch_med(stream, beta):
    for X, y in so_far(stream):
        clf = published(stream, beta).fit(X, y)
    return clf.latent_mean_and_variance(stream.X_test)[0]


def laplacian_svm(stream, beta):
    """An SVM with the kernel K(I + 2βLK)⁻¹, refitted at each batch. K itself is found only once."""
    kernel = kernel_for(stream)
    gram = kernel(np.vstack([X for X, _ in stream.batches]))
    for X, y in so_far(stream):
        K = gram[: len(y), : len(y)]
        known = np.flatnonzero(~np.isnan(y))
        system = 2 * beta * medppl.knn_laplacian(X) @ K
        system[np.diag_indices(len(y))] += 1
        picks = np.zeros((len(y), len(known)))
        picks[known, np.arange(len(known))] = 1
        expansion = np.linalg.solve(system, picks)
        svm = SVC(C=10, kernel="precomputed").fit(K[known] @ expansion, y[known])
    return svm.decision_function(kernel(stream.X_test, X) @ expansion)


def accuracy(scores, stream):
    return float(np.mean(np.sign(scores) == stream.y_test))


def exact():
    header("Stream", "β", "`MEDClassifier`", "Exact recursion", "Correlation of scores")
    for name, stream in {"Sphere": medppl.datasets.sphere_stream(), "Isolet": ISOLET}.items():
        for beta in (0, 0.001, 0.1, 1):
            ours = sequential(stream, beta)
            truth, _ = kernel_recursion(kernel_for(stream), *stream[:2], beta, centred=True)
            correlation = f"{np.corrcoef(ours, truth)[0, 1]:.4f}"
            row(name, f"{beta:g}", accuracy(ours, stream), accuracy(truth, stream), correlation)


def speed(beta=0.1):
    header(f"Isolet, β = {beta}", "Accuracy", "CPU time", "Against the stream")
    runs = {
        "sequential MED": sequential,
        "Laplacian SVM, refitted each batch": laplacian_svm,
        "batch MED, refitted each batch": batch_med,
    }
    times = []
    for name, run in runs.items():
        start = time.process_time()
        scores = run(ISOLET, beta)
        times.append(time.process_time() - start)
        row(name, accuracy(scores, ISOLET), duration(times[-1]), ratio(times[-1], times[0]))


if __name__ == "__main__":
    for part in sys.argv[1:] or ("exact", "speed"):
        {"exact": exact, "speed": speed}[part]()
