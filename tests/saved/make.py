"""Writes the saved models of one format version, and what each should give when it is opened.

Run it with the release that writes that version: `python make.py v1` with medppl 0.1.0.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import medppl

# name: settings, classes, form of the rows, batches, share of rows with a label
MODELS = {
    "linear": ({"beta": 0}, ["no", "yes"], "frame", 3, 1.0),
    "smoothed": ({"beta": 0.5}, [0, 1], "array", 3, 0.5),
    "rbf-classes": ({"kernel": "rbf"}, ["a", "b", "c"], "frame", 3, 0.7),
    "linear-classes": ({"standardize": False, "C": 3.0}, [1, 2, 5], "array", 3, 1.0),
    "poly": ({"kernel": "poly", "degree": 2}, [False, True], "array", 3, 1.0),
    "sparse": ({}, [-1, 1], "sparse", 3, 1.0),
    "smoothed-warm-up": (
        {"kernel": "rbf", "beta": 0.5, "warmup_rows": 200},
        [0, 1],
        "array",
        2,
        0.5,
    ),
    "warm-up": ({"warmup_rows": 200}, ["no", "yes"], "frame", 2, 0.7),
}


def batch(form, classes, share, seed, n=20):
    """Rows, and labels with None where they are hidden. Only `random` keeps its stream for good."""
    uniform = np.random.default_rng(seed).random
    codes = np.arange(n) % len(classes)
    width = 30 if form == "sparse" else 3
    X = uniform((n, width)) + uniform((n, width)) + (codes[:, None] == np.arange(width) % 3)
    y = [
        classes[code] if shown else None
        for code, shown in zip(codes, uniform(n) < share, strict=True)
    ]
    if form == "sparse":
        return sparse.csr_array(X * (X > 1.6)), y
    return pd.DataFrame(X * [1, 10, 100], columns=["a", "b", "c"]) if form == "frame" else X, y


if __name__ == "__main__":
    folder = Path(__file__).parent / sys.argv[1]
    expected = {}
    folder.mkdir()
    for kind in ("MEDClassifier", "BayesianSVC"):
        for name, (settings, classes, form, n_batches, share) in MODELS.items():
            clf = getattr(medppl, kind)(**{"max_rank": 12, "warmup_rows": 20} | settings)
            for seed in range(n_batches):
                clf.partial_fit(*batch(form, classes, share, seed), classes=classes)
            clf.save(folder / f"{kind}-{name}.medppl")
            X, _ = batch(form, classes, share, 99, n=4)
            mean, variance = clf.latent_mean_and_variance(X)
            expected[f"{kind}-{name}"] = {
                "mean": mean.tolist(),
                "variance": variance.tolist(),
                "probabilities": clf.predict_proba(X).tolist(),
                "history": clf.history_.to_dict("list"),
            }
    (folder / "expected.json").write_text(json.dumps(expected))
