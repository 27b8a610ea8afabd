"""Writes a file for each kind of model that format 3 added, and what each should give.

Run it with the release that writes the files: `python make_terms.py terms-v3`.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import medppl

GRADES = ["mild", "moderate", "grave"]  # not in sorted order
ADDITIVE = {"smooth": ["age"], "interactions": [("dose", "sex"), ("site", "marker")]}
# name: settings, number of classes, number of sites, whether the rows have sampling weights
MODELS = {
    "grouped": (ADDITIVE, 2, 60, False),
    "grouped-classes": ({"pooled": ["site"]}, 3, 60, False),
    "weighted": (ADDITIVE | {"class_weight": "balanced"}, 2, 8, True),
    "priors": ({"priors": {"dose[high]": (0.5, 0.3), "age": (0.02, 0.05)}}, 3, 8, False),
    "rbf": ({"kernel": "rbf", "max_rank": 15}, 2, 8, False),
}


def batch(name, seed, n):
    """The arguments of `partial_fit`. Past the seed 0 the last row is from a new site.

    Only `random` keeps its stream for good.
    """
    _, n_classes, n_sites, is_weighted = MODELS[name]
    uniform = np.random.default_rng(seed).random
    codes = np.arange(n) % n_classes
    doses = np.array(["low", "mid", "high"])[(3 * uniform(n)).astype(int)]
    X = pd.DataFrame(
        {
            "age": (40 + 15 * (uniform(n) + uniform(n)) + 6 * codes).round(1),
            "marker": uniform(n) + uniform(n) - 0.3 * codes,
            "stay": 10 * uniform(n),
            "sex": np.where(uniform(n) < 0.35 + 0.1 * codes, "M", "F"),
            "dose": pd.Categorical(doses, ["low", "mid", "high"]),
            "site": [f"s{k}" for k in (n_sites * uniform(n)).astype(int)],
        }
    )
    X.loc[::7, "marker"] = np.nan
    X.loc[3, "stay"] = 999
    if seed:
        X.loc[n - 1, "site"] = f"new {seed}"
    y = pd.Categorical.from_codes(codes, GRADES[:n_classes], ordered=True)
    weights = {"sample_weight": 0.5 + 2 * uniform(n)} if is_weighted else {}
    return {"X": X, "y": y} | weights


def fitted(name):
    clf = medppl.BayesianSVC(**MODELS[name][0]).fit(**batch(name, seed=0, n=300))
    return clf.partial_fit(**batch(name, seed=1, n=10))


def rows_to_predict(name):
    """With a far cell, a known gap, a first gap and a new level."""
    X = batch(name, seed=99, n=8)["X"]
    X.loc[1, "age"] = np.nan
    return X


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # of the far cell
    folder = Path(__file__).parent / sys.argv[1]
    folder.mkdir()
    expected = {}
    for name in MODELS:
        clf = fitted(name)
        clf.save(folder / f"{name}.medppl")
        expected[name] = {
            "probabilities": clf.predict_proba(rows_to_predict(name)).tolist(),
            "history": clf.history_.to_dict("list"),
        }
    (folder / "expected.json").write_text(json.dumps(expected))
