"""Adapting `BayesianSVC()` to shifted data, beside simple peers. Name parts to run only those."""

import copy
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
import protocols
from common import duration, header, row, timed
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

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


def fitted(X, y):
    return medppl.BayesianSVC(progress=False).fit(X, y)


def adapt(clf, X, method="posterior", y=None):
    return medppl.adapt(clf, X, method, y=y, progress=False)


def real_shifts():
    return {
        "heart, four hospitals": protocols.heart(),
        "shoulder, ten subjects": protocols.shoulder(),
        "gas sensor drift": protocols.gas(),
        "gas, the other five pairs": protocols.gas(((1, 4), (1, 5), (2, 3), (2, 5), (3, 4))),
    }


def by_em(chances, source):
    """EM on the class balance alone, with the class densities fixed."""
    balance = source
    for _ in range(200):
        weighted = chances * balance / source
        balance = np.mean(weighted / weighted.sum(axis=1, keepdims=True), axis=0)
    return weighted.argmax(axis=1)


def restandardised(X_new, X):
    return (X_new - X_new.mean(0)) / X_new.std(0).clip(1e-12) * X.std(0) + X.mean(0)


def accuracies(X, y, X_new, y_new):
    clf = fitted(X, y)
    adapted = [adapt(clf, X_new, method) for method in ("posterior", "descent", "boost")]
    em = by_em(clf.predict_proba(X_new), np.array([1 - y.mean(), y.mean()]))
    scores = [each.score(X_new, y_new) for each in (clf, *adapted)]
    return [*scores, clf.score(restandardised(X_new, X), y_new), np.mean(em == y_new)]


def log_loss(model, X, y):
    chances = model.predict_proba(X)[np.arange(len(y)), np.searchsorted(model.classes_, y)]
    return -np.log(chances.clip(1e-6)).mean()


def few(y, count, seed):
    """The labels of `count` random rows with the rest missing, and which rows those others are."""
    rest = np.random.default_rng(seed).permutation(len(y)) >= count
    return np.where(rest, np.nan, y), rest


def synthetic():
    header("Two Gaussians, 20 seeds", *METHODS, "Trained on the target")
    for name, change in SHIFTS.items():
        shifts = [two_gaussians(seed=seed, **change) for seed in range(20)]
        oracle = np.mean([fitted(*s[2:]).score(*s[2:]) for s in shifts])
        row(name, *np.mean([accuracies(*s) for s in shifts], axis=0), oracle)


def real():
    header("Real shifts, accuracy", *METHODS)
    for name, shifts in real_shifts().items():
        row(name, *np.mean([accuracies(*s) for s in shifts], axis=0))


def labels():
    header("Ten labels, log loss", "None", "No labels", "`partial_fit`", "`adapt` with labels")
    for name, shifts in real_shifts().items():
        losses = []
        for X, y, Z, z in shifts:
            clf = fitted(X, y * 1.0)
            unaided = adapt(clf, Z)
            for shown, rest in (few(z, 10, seed) for seed in range(5)):
                updated = copy.copy(clf).partial_fit(Z[~rest], shown[~rest])
                models = clf, unaided, updated, adapt(clf, Z, y=shown)
                losses.append([log_loss(each, Z[rest], z[rest]) for each in models])
        row(name, *np.mean(losses, axis=0))
    header("Offset −2, balance 0.9, 20 seeds", "Accuracy", "The worst seed")
    for count in (0, 5):
        found = []
        for seed in range(20):
            X, y, Z, z = two_gaussians(offset=-2, balance=0.9, seed=seed)
            shown, rest = few(z, count, seed)
            found.append(adapt(fitted(X, y), Z, y=shown).score(Z[rest], z[rest]))
        row(f"{count} labels", np.mean(found), min(found))


def harm():
    """Undrifted targets. A loss is beyond noise by what is left after two standard errors."""
    found = []
    for name, X, y, X_test, y_test in protocols.table_splits(split=1):
        clf = fitted(X, y)
        for kind, size, rows in protocols.undrifted(y_test):
            Z, z = X_test[rows], y_test[rows]
            adapted = adapt(clf, Z)
            change = 100.0 * (adapted.predict(Z) == z) - 100.0 * (clf.predict(Z) == z)
            noise = 2 * np.sqrt(np.sum(change**2)) / len(z)
            truth = np.mean(z[:, None] == clf.classes_, axis=0)
            mean, lower, upper = adapted.balance.to_numpy().T
            covered = np.mean((lower <= truth) & (truth <= upper))
            gain = log_loss(clf, Z, z) - log_loss(adapted, Z, z)
            found.append(
                {"table": name, "many": len(truth) > 2, "kind": kind, "size": size}
                | {"change": change.mean(), "loss": -min(change.mean() + noise, 0), "gain": gain}
                | {"covered": covered, "width": np.mean(upper - lower)}
                | {"error": np.abs(mean - truth).mean()}
            )
    table = pd.DataFrame(found)
    names = "Targets", "Accuracy, points", "Worst loss beyond noise", "Fall in log loss"
    header("No drift", *names, "Balance covered", "Interval's width", "Balance's error")
    groups = {f"balance: {kind}": part for kind, part in table.groupby("kind", sort=False)}
    groups |= {f"up to {size:,} rows": part for size, part in table.groupby("size")}
    for name, part in (groups | {"over two classes": table[table.many], "all": table}).items():
        points = f"{part.change.mean():+.1f}", f"{part.loss.max():.1f}"
        row(name, len(part), *points, *part[["gain", "covered", "width", "error"]].mean())


def subgroups():
    """Half of each raw frame trains. The targets are subgroups of the other half."""
    header("Log loss, after over before", "Columns", "Subgroups", "Mean", "Worst", "Worst of them")
    for name, X, y in protocols.raw_frames():
        train = np.random.default_rng(0).random(len(y)) < 0.5
        clf = fitted(X[train], y[train])
        ratios = {1: {}, 2: {}}
        for count, text, mask in protocols.subgroups(X[~train]):
            Z, z = X[~train][mask], y[~train][mask]
            ratios[count][text] = log_loss(adapt(clf, Z), Z, z) / log_loss(clf, Z, z)
        for count, found in ratios.items():
            worst = max(found, key=found.get)
            row(name, count, len(found), np.mean([*found.values()]), found[worst], worst)


def spreads():
    """Undrifted Gaussian classes of unequal spreads; targets of one class or a new mix."""
    header("Classes", "Targets", "Mean change in accuracy, points", "Worst")
    for n_classes in (2, 3, 7):
        changes = []
        for seed in range(8):
            X, y, targets = protocols.unequal_spreads(n_classes, seed)
            clf = fitted(X, y)
            changes += [100 * (adapt(clf, Z).score(Z, z) - clf.score(Z, z)) for Z, z in targets]
        row(n_classes, len(changes), f"{np.mean(changes):+.1f}", f"{min(changes):+.1f}")


def quantifiers():
    """The balance's mean absolute error beside QuaPy's, which needs `pip install quapy`."""
    from quapy.method import aggregative

    kinds = {name: getattr(aggregative, name) for name in ("PACC", "EMQ", "KDEyML")}
    errors = {}
    for name, X, y, X_test, y_test in protocols.table_splits(split=1):
        clf, scale = fitted(X, y), StandardScaler().fit(X).transform
        codes = np.searchsorted(clf.classes_, y)
        peers = [
            kind(LogisticRegression(max_iter=1000)).fit(scale(X), codes) for kind in kinds.values()
        ]
        for _, _, rows in protocols.undrifted(y_test, sizes=(500,)):
            truth = np.mean(y_test[rows, None] == clf.classes_, axis=0)
            ours = adapt(clf, X_test[rows]).balance["mean"].to_numpy()
            found = [ours, *(each.predict(scale(X_test[rows])) for each in peers)]
            errors.setdefault(name.split("/")[0], []).append(np.abs(found - truth).mean(axis=1))
    header("Balance's error", "`adapt`", *kinds)
    for name, each in (errors | {"all": np.concatenate(list(errors.values()))}).items():
        row(name, *np.mean(each, axis=0))


def speakers():
    X, y, X_test, y_test, speaker = protocols.isolet_speakers()
    clf, found = fitted(X, y), []
    header("26 classes", "Time", "Largest R-hat")
    for call in ("1,559 rows, first call", "1,559 rows, later call"):
        seconds, adapted = timed(lambda: adapt(clf, X_test))
        row(call, duration(seconds), adapted.modes["r_hat"].max())
    for Z, z in ((X_test[speaker == s], y_test[speaker == s]) for s in np.unique(speaker)):
        models = (clf, Z), (adapt(clf, Z), Z), (clf, restandardised(Z, X))
        found.append([(model.score(x, z), log_loss(model, x, z)) for model, x in models])
    header(f"Isolet's {len(found)} test speakers", "None", "Posterior", "Re-standardised")
    for name, values in zip(("accuracy", "log loss"), np.mean(found, axis=0).T, strict=True):
        row(name, *values)


def speed():
    header("12,198 source and 4,086 target rows", "Time", "Largest R-hat in the heaviest mode")
    for seed, call in enumerate(("first call", "later call")):
        X, y, X_new, _ = two_gaussians(4, 12198, 4086, offset=1, seed=seed)
        seconds, adapted = timed(partial(adapt, fitted(X, y), X_new))
        row(call, duration(seconds), adapted.modes["r_hat"][0])


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Cells far beyond|Column .* has cells")
    parts = speed, synthetic, real, labels, subgroups, spreads, harm, speakers
    for part in [globals()[name] for name in sys.argv[1:]] or parts:
        part()
