"""Writes a file for each form of model that `make.py` lacks, and what each should give.

Run it with the release that writes the files: `python make_forms.py forms-v2` with medppl 0.3.0.
"""

import json
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

import medppl


class Recipe(NamedTuple):
    """How a model was made. `method` is `adapt`'s, if the file holds an adapted classifier."""

    classifier: str
    settings: dict
    form: str = "array"
    n_classes: int = 2
    n_batches: int = 3
    labelled: float = 1.0
    is_weighted: bool = False
    method: str | None = None

    @property
    def classes(self):
        return [f"class {k:02}" for k in range(self.n_classes)]


SVC = "BayesianSVC"
MED = "MEDClassifier"
PRIORS = {"age": (0.02, 0.05), "sex[M]": (0.0, 0.3), "site": (0.0, 0.4)}
RECIPES = {
    "typed": Recipe(SVC, {}, "typed"),
    "typed-classes": Recipe(SVC, {}, "typed", n_classes=3),
    "typed-smoothed": Recipe(SVC, {"beta": 0.2}, "typed", labelled=0.6),
    "typed-priors": Recipe(SVC, {"priors": PRIORS | {"intercept": (-1.0, 3.0)}}, "typed"),
    "typed-weights": Recipe(SVC, {"class_weight": "balanced"}, "typed", is_weighted=True),
    "typed-rbf": Recipe(SVC, {"kernel": "rbf", "max_rank": 15}, "typed"),
    "typed-rbf-priors": Recipe(
        SVC, {"kernel": "rbf", "max_rank": 15, "priors": {"age": (0.02, 0.05)}}, "typed"
    ),
    "typed-hinge": Recipe(SVC, {"margin": "exponential"}, "typed"),
    "typed-med": Recipe(MED, {"warmup_rows": 40}, "typed", labelled=0.8),
    "typed-med-rbf": Recipe(MED, {"kernel": "rbf", "max_rank": 15, "warmup_rows": 40}, "typed", 3),
    "diagonal-levels": Recipe(SVC, {"max_rank": 4}, "typed"),
    "diagonal-classes": Recipe(SVC, {"max_rank": 4, "beta": 0}, "sparse", n_classes=3),
    "by-class-hinge": Recipe(SVC, {"margin": "exponential"}, n_classes=3),
    "by-class-softmax": Recipe(SVC, {}, "wide", n_classes=34, n_batches=2),
    "linear-basis": Recipe(SVC, {"max_rank": 12}, "wide"),
    "learners": Recipe(SVC, {"forgetting": "auto"}, n_batches=4),
    "forgetting": Recipe(SVC, {"forgetting": 0.2}, "typed"),
    "thinned": Recipe(SVC, {"memory_mb": 0.008}, n_batches=6),
    "adapted-posterior": Recipe(SVC, {}, method="posterior"),
    "adapted-posterior-typed": Recipe(SVC, {}, "typed", n_classes=3, method="posterior"),
    "adapted-posterior-med": Recipe(MED, {"warmup_rows": 40}, method="posterior"),
    "adapted-descent": Recipe(SVC, {}, method="descent"),
    "adapted-descent-rbf": Recipe(SVC, {"kernel": "rbf", "max_rank": 15}, method="descent"),
    "adapted-boost": Recipe(SVC, {}, method="boost"),
    "adapted-boost-med": Recipe(MED, {"warmup_rows": 40}, n_classes=3, method="boost"),
}


def batch(recipe, seed, n=40, shift=0.0):
    """Rows, and all of their labels. Only `random` keeps its stream for good."""
    uniform = np.random.default_rng(seed).random
    codes = np.arange(n) % recipe.n_classes
    width = 30 if recipe.form in ("sparse", "wide") else 3
    period = min(max(recipe.n_classes, 3), width)
    signal = codes[:, None] % period == np.arange(width) % period
    X = uniform((n, width)) + uniform((n, width)) + signal + shift
    y = np.array(recipe.classes, dtype=object)[codes]
    if recipe.form == "sparse":
        return sparse.csr_array(X * (X > 1.6)), y
    if recipe.form == "typed":
        return _typed(X, codes, uniform), y
    return X, y


def _typed(X, codes, uniform):
    """Every kind of column, with gaps in most and the stray 999 among the ages."""
    n = len(X)
    sites = (codes + 5 * uniform(n)).astype(int)
    doses = np.array(["low", "mid", "high"])[(3 * uniform(n)).astype(int)]
    frame = pd.DataFrame(
        {
            "age": (40 + 15 * X[:, 0]).round(1),
            "marker": X[:, 1],
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta((100 * X[:, 2]).round(), "D"),
            "sex": np.where(uniform(n) < 0.35 + 0.2 * codes, "M", "F"),
            "smokes": uniform(n) < 0.3,
            "site": [f"s{k}" for k in sites],
            "dose": pd.Categorical(doses, ["low", "mid", "high", "unused"]),
        }
    )
    for name in ("marker", "sex", "site"):
        frame[name] = frame[name].mask(uniform(n) < 0.1)
    frame.loc[3, "age"] = 999
    return frame


def rows_to_predict(recipe):
    """A typed table's rows include the stray, known gaps, first gaps and new levels."""
    X, _ = batch(recipe, seed=99, n=12)
    if recipe.form == "typed":
        for row, name in enumerate(["marker", "sex", "site", "age", "dose"], start=4):
            X.loc[row, name] = None
        X.loc[9, "site"] = "new"
        X.loc[10, "dose"] = "unused"
        X.loc[11, "sex"] = "X"
    return X


def learn(clf, recipe, seed):
    """One more batch, as the recipe gives them."""
    X, y = batch(recipe, seed)
    uniform = np.random.default_rng([seed, 1]).random
    y[uniform(len(y)) >= recipe.labelled] = None
    weights = {"sample_weight": 0.5 + 2 * uniform(len(y))} if recipe.is_weighted else {}
    return clf.partial_fit(X, y, classes=recipe.classes, **weights)


def _write(recipe, path):
    """Saves the model, and returns what it gives."""
    clf = getattr(medppl, recipe.classifier)(**recipe.settings)
    for seed in range(recipe.n_batches):
        learn(clf, recipe, seed)
    expected = {"history": clf.history_.to_dict("list")}
    if recipe.method:
        X_new, _ = batch(recipe, seed=70, n=60, shift=np.array([0.5, 0.0, 0.0]))
        clf = medppl.adapt(clf, X_new, recipe.method, draws=24, warmup=100, chains=2)
        expected["balance"] = clf.balance["mean"].tolist()
    clf.save(path)
    expected["probabilities"] = clf.predict_proba(rows_to_predict(recipe)).tolist()
    expected["accuracy"] = clf.score(*batch(recipe, seed=51, n=400))
    return expected


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # of the stray, and of such short chains
    folder = Path(__file__).parent / sys.argv[1]
    folder.mkdir()
    expected = {name: _write(each, folder / f"{name}.medppl") for name, each in RECIPES.items()}
    (folder / "expected.json").write_text(json.dumps(expected))
