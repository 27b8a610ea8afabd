"""Writes models whose priors or weights are now read otherwise, and the `summary` of each.

Run it with medppl 0.3.0: `python make_summaries.py summaries-v2`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import medppl

# name: settings, number of classes, whether the rows have fractional weights
MODELS = {
    "first-level": ({"priors": {"dose[low]": (1.0, 0.2)}}, 2, False),
    "later-level": ({"priors": {"dose[high]": (1.0, 0.2), "age": (0.0, 0.01)}}, 2, False),
    "all-levels": ({"priors": {"dose": (0.5, 0.3)}}, 2, False),
    "three-classes": ({"priors": {"dose[low]": (1.0, 0.2)}}, 3, False),
    "far-values": ({"priors": {"age[missing]": (0.0, 1.0), "age": (0.0, 0.1)}}, 2, False),
    "pooled": ({}, 2, False),
    "fractional": ({}, 2, True),
    "class-weights": ({"class_weight": {1: 8.0}}, 2, False),
    "both-weights": ({"class_weight": "balanced"}, 2, True),
}


def batch(name, seed, n=60):
    """The arguments of `partial_fit`. Only `random` keeps its stream for good."""
    _, n_classes, is_weighted = MODELS[name]
    uniform = np.random.default_rng(seed).random
    y = (n_classes * uniform(n) ** 2).astype(int)
    doses = np.array(["low", "mid", "high"])[np.minimum(3 * uniform(n) + y / 2, 2).astype(int)]
    X = pd.DataFrame(
        {
            "age": 40 + 20 * uniform(n) + 20 * uniform(n) + 8 * y,
            "sex": np.where(uniform(n) < 0.4 + 0.1 * y, "M", "F"),
            "dose": pd.Categorical(doses, ["low", "mid", "high"]),
            "site": [f"s{k}" for k in (7 * uniform(n) + y).astype(int)],
        }
    )
    if name == "far-values":
        X.loc[:2, "age"] = 999
    weights = {"sample_weight": 2 + 10 * uniform(n)} if is_weighted else {}
    return {"X": X, "y": y} | weights


if __name__ == "__main__":
    folder = Path(__file__).parent / sys.argv[1]
    folder.mkdir()
    expected = {}
    for name, (settings, _, _) in MODELS.items():
        clf = medppl.BayesianSVC(**settings).fit(**batch(name, seed=0))
        clf.save(folder / f"{name}.medppl")
        table = clf.summary()
        expected[name] = {
            "effects": table.index.tolist(),
            "mean": table["mean"].tolist(),
            "sd": table["sd"].tolist(),
        }
    (folder / "expected.json").write_text(json.dumps(expected))
