"""The real data sets and how they are split. docs/benchmarks.md describes the files."""

import os
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

DATA = Path(os.environ.get("MEDPPL_DATA", "data"))


def tables():
    """Each split of the 28 small tables: its name, and (X, y, X_test, y_test)."""
    data = np.load(DATA / "tables.npz")
    for key in sorted({name.rpartition("/")[0] for name in data.files}):
        yield key, tuple(data[f"{key}/{part}"] for part in ("X", "y", "X_test", "y_test"))


def semi_supervised(name):
    """(X, the labels shown, the test rows, all labels) for each of the 12 official splits."""
    data = np.load(DATA / f"ssl_{name}.npz")
    X, y = data["X"].astype(float), data["y"].ravel().astype(float)
    for labelled, test in zip(data["labeled_100"], data["unlabeled_100"], strict=True):
        shown = np.full(len(y), np.nan)
        shown[labelled] = y[labelled]
        yield X, shown, test, y


def heart():
    """(source X, source y, target X, target y) with each hospital in turn as the target."""
    data = np.load(DATA / "heart_4sites.npz")
    X = data["X"].astype(float)
    cholesterol = list(data["feature_names"]).index("chol")
    X[X[:, cholesterol] == 0, cholesterol] = np.nan
    return _each_group(
        np.where(np.isnan(X), np.nanmedian(X, axis=0), X), data["y"] > 0, data["group"]
    )


def shoulder():
    """Each subject in turn as the target; even against odd exercises."""
    data = np.load(DATA / "shoulder_watch.npz")
    return _each_group(data["X"].astype(float), data["y"] % 2 == 1, data["group"])


def gas(pairs=((1, 2), (1, 3), (2, 4), (3, 5), (4, 5))):
    """Batch 1 as the source and each later batch as a target, for each pair of gases."""
    data = np.load(DATA / "gas_drift.npz")
    X, y, group = data["X"].astype(float), data["y"], data["group"]
    for pair in pairs:
        source = np.isin(y, pair) & (group == 1)
        for batch in (2, 3, 4):
            target = np.isin(y, pair) & (group == batch)
            yield X[source], y[source] == pair[1], X[target], y[target] == pair[1]


def isolet_speakers():
    """The training rows and letters; the test part's; and the speaker of each test row."""
    data = np.load(DATA / "isolet.npz")
    X, y, test = data["X"].astype(float), data["y"], data["is_test"]
    return X[~test], y[~test], X[test], y[test], data["speaker"][test]


def table_splits(split):
    """(name, X, y, X_test, y_test) for one split of each of the 28 tables."""
    return ((key[:-2], *parts) for key, parts in tables() if key.endswith(f"/{split}"))


def undrifted(y, sizes=(1, 10, 100, 2000), seed=0):
    """(kind of balance, size, rows): samples of up to that size, as far as the classes allow."""
    rng = np.random.default_rng([seed, len(y)])
    members = [np.flatnonzero(y == each) for each in np.unique(y)]
    counts = np.array([len(each) for each in members])
    for size in sizes:
        for kind, shares in {
            "the same": counts / len(y),
            "one class": rng.permutation(len(counts)) == 0,
            "random": rng.dirichlet(np.full(len(counts), 0.7)),
        }.items():
            wanted = rng.multinomial(int(np.clip(min(counts / (shares + 1e-9)), 1, size)), shares)
            taken = [rng.permutation(rows)[:n] for rows, n in zip(members, wanted, strict=True)]
            yield kind, size, np.concatenate(taken)


def raw_frames():
    """The five raw frames: each one's name, columns and outcome."""
    for name in ("flchain", "nwtco", "indo_rct", "contraception", "credit"):
        frame = pd.read_csv(DATA / f"{name}.csv")
        yield name, frame.iloc[:, :-1], frame.iloc[:, -1]


def subgroups(X, pairs=6, least=40, seed=0):
    """(number of columns, description, mask): two subgroups by each column, and some by two.

    Those are its two commonest levels, or the rows above its median and in its lowest quarter.
    """
    groups = []
    for name, cells in X.items():
        if pd.api.types.is_numeric_dtype(cells) and cells.nunique() > 2:
            groups.append((name, f"{name} high", cells > cells.median()))
            groups.append((name, f"{name} low", cells <= cells.quantile(0.25)))
        else:
            groups += [(name, f"{name} = {v}", cells == v) for v in cells.value_counts().index[:2]]
    yield from ((1, text, mask) for _, text, mask in groups if mask.sum() >= least)
    both = [(a, b) for a, b in combinations(groups, 2) if a[0] != b[0]]
    both = [(2, f"{a[1]}, {b[1]}", a[2] & b[2]) for a, b in both if sum(a[2] & b[2]) >= least]
    yield from (both[i] for i in np.random.default_rng(seed).permutation(len(both))[:pairs])


def unequal_spreads(n_classes, seed):
    """Training rows and labels of Gaussian classes, and targets of one class or a new mix."""
    rng = np.random.default_rng([n_classes, seed])
    means = rng.choice([1, 2]) * rng.normal(size=(n_classes, rng.choice([3, 8, 20])))
    sds = np.exp(rng.choice([0.5, 1.2]) * rng.normal(size=means.shape))

    def drawn(y):
        return means[y] + sds[y] * rng.normal(size=(len(y), means.shape[1])), y

    mixes = [*np.eye(n_classes)[:3], rng.dirichlet(np.full(n_classes, 0.5))]
    targets = [drawn(rng.choice(n_classes, 200, p=mix)) for mix in mixes]
    return *drawn(np.arange(500) % n_classes), targets


def _each_group(X, y, group):
    for target in (group == each for each in np.unique(group)):
        yield X[~target], y[~target], X[target], y[target]
