"""Adapting `BayesianSVC()` to shifted data, beside simple peers."""

import numpy as np
import protocols
from common import duration, header, overlapping, row, timed

import medppl
from medppl.datasets import two_gaussians

METHODS = "None", "Posterior", "Descent", "Boost", "Re-standardised", "EM on the balance"
SHIFTS = {
    "balance 0.9": {"balance": 0.9},
    "offset 1": {"offset": 1},
    "offset 5": {"offset": 5},
    "offset (3, 0)": {"offset": (3, 0)},
    "gain 0.5": {"gain": 0.5},
    "gain 2": {"gain": 2},
    "offset 2, balance 0.9": {"offset": 2, "balance": 0.9},
    "offset −2, balance 0.9": {"offset": -2, "balance": 0.9},
    "offset (3, 1), gain 1.5, balance 0.2": {"offset": (3, 1), "gain": 1.5, "balance": 0.2},
} | {f"the paper's case {case}": {"case": case} for case in (1, 2, 3, 4)}


def by_em(chances, source):
    """EM on the class balance alone, with the class densities fixed."""
    balance = source
    for _ in range(200):
        weighted = chances * balance / source
        balance = np.mean(weighted / weighted.sum(axis=1, keepdims=True), axis=0)
    return weighted.argmax(axis=1)


def accuracies(X, y, X_new, y_new):
    clf = medppl.BayesianSVC().fit(X, y)
    adapted = [medppl.adapt(clf, X_new, method) for method in ("posterior", "descent", "boost")]
    standard = (X_new - X_new.mean(0)) / X_new.std(0).clip(1e-12) * X.std(0) + X.mean(0)
    em = by_em(clf.predict_proba(X_new), np.array([1 - y.mean(), y.mean()]))
    scores = [each.score(X_new, y_new) for each in (clf, *adapted)]
    return [*scores, clf.score(standard, y_new), np.mean(em == y_new)]


def harm(name, n_new, balance, seeds):
    """The change in accuracy where the features have not drifted, on 10 overlapping columns."""
    changes = []
    for seed in range(seeds):
        X, y = overlapping(1000 + 10 * n_new, 10, seed)
        clf, X, y = medppl.BayesianSVC().fit(X[:1000], y[:1000]), X[1000:], y[1000:]
        chances = np.where(y > 0, balance, 1 - balance)
        new = np.random.default_rng(seed).choice(len(y), n_new, False, chances / chances.sum())
        changes.append(medppl.adapt(clf, X[new]).score(X[new], y[new]) - clf.score(X[new], y[new]))
    row(name, seeds, f"{100 * np.mean(changes):+.1f} ± {100 * np.std(changes) / seeds**0.5:.1f}")


if __name__ == "__main__":
    header("12,198 source and 4,086 target rows", "Time", "Largest R-hat in the heaviest mode")
    for seed, call in enumerate(("first call", "later call")):
        X, y, X_new, _ = two_gaussians(4, 12198, 4086, offset=1, seed=seed)
        clf = medppl.BayesianSVC().fit(X, y)
        seconds, adapted = timed(lambda clf=clf, X_new=X_new: medppl.adapt(clf, X_new))
        row(call, duration(seconds), adapted.modes["r_hat"][0])

    header("Two Gaussians, 20 seeds", *METHODS, "Trained on the target")
    for name, change in SHIFTS.items():
        shifts = [two_gaussians(seed=seed, **change) for seed in range(20)]
        oracle = np.mean([medppl.BayesianSVC().fit(*s[2:]).score(*s[2:]) for s in shifts])
        row(name, *np.mean([accuracies(*s) for s in shifts], axis=0), oracle)

    header("Real shifts", *METHODS)
    others = (1, 4), (1, 5), (2, 3), (2, 5), (3, 4)
    for name, shifts in {
        "heart, four hospitals": protocols.heart(),
        "gas sensor drift": protocols.gas(),
        "gas, the other five pairs": protocols.gas(others),
        "shoulder, ten subjects": protocols.shoulder(),
    }.items():
        row(name, *np.mean([accuracies(*s) for s in shifts], axis=0))

    header("No drift", "Seeds", "Change in accuracy, points")
    harm("no shift", 500, 0.5, 20)
    harm("balance 0.9", 500, 0.9, 20)
    harm("a single class", 200, 1.0, 20)
    harm("20 rows", 20, 0.5, 100)
