"""How often `contrast`'s 95% intervals hold a fixed truth in repeated trials, and its speed.

The truth is the true risk's contrast over each trial's own rows. The first argument, if there is
one, is the number of trials.
"""

import sys
import time

import numpy as np
import pandas as pd
from common import duration, header, row
from scipy.special import expit

import medppl

ARMS = ["placebo", "low", "high"]
PRODUCT = {"interactions": [("arm", "sex")]}
CLINICS = np.random.default_rng(0).normal(size=12) * 0.7

# Each design's rows, intercept, share of missing ages, and the model's terms.
DESIGNS = {
    "three arms, 150 rows": (150, -0.3, 0.0, PRODUCT),
    "three arms, 900 rows": (900, -0.3, 0.0, PRODUCT),
    "an outcome of 5%": (1500, -3.0, 0.0, PRODUCT),
    "a confounder, 30% missing": (900, -0.3, 0.3, PRODUCT),
    "12 clinics": (600, -0.3, 0.0, PRODUCT | {"pooled": ["clinic"]}),
    "a curve in age": (600, -0.3, 0.0, PRODUCT | {"smooth": ["age"]}),
}


def true_risk(X, intercept, terms):
    z = (X["age"] - 60) / 12
    score = intercept + (np.sin(1.5 * z) if "smooth" in terms else 0.8 * z)
    score -= 0.4 * (X["arm"] == "low") + (0.5 + 0.5 * (X["sex"] == "M")) * (X["arm"] == "high")
    if "pooled" in terms:
        score += CLINICS[X["clinic"]]
    return expit(score)


def trial(rng, n, intercept, missing, terms):
    """Where ages are missing, older patients get higher doses, so that age confounds."""
    z = rng.normal(size=n)
    dose = np.digitize(rng.logistic(size=n) + z * (missing > 0), [-0.7, 0.7])
    X = pd.DataFrame({"arm": pd.Categorical.from_codes(dose, ARMS), "age": 60 + 12 * z})
    X["sex"] = rng.choice(["F", "M"], n, p=[0.7, 0.3])
    if "pooled" in terms:
        X["clinic"] = rng.integers(len(CLINICS), size=n)
    return X, rng.random(n) < true_risk(X, intercept, terms)


def held(seed, n, intercept, missing, terms):
    """Whether the intervals hold high against placebo: in all, as a ratio, and in men."""
    rng = np.random.default_rng([seed, n])
    X, y = trial(rng, n, intercept, missing, terms)
    before, after = (true_risk(X.assign(arm=arm), intercept, terms) for arm in ARMS[::2])
    is_man = X["sex"] == "M"
    X["age"] = X["age"].mask(rng.random(n) < missing)
    clf = medppl.BayesianSVC(**terms).fit(X, y)
    questions = [
        (X, "difference", (after - before).mean()),
        (X, "ratio", after.mean() / before.mean()),
        (X[is_man], "difference", (after - before)[is_man].mean()),
    ]
    found = []
    for rows, scale, truth in questions:
        answer = medppl.contrast(clf, rows, "arm", ARMS[::2], scale=scale).iloc[0]
        found.append(answer["lower"] < truth < answer["upper"])
    return found


def seconds(model, X, y):
    """Of processor time, for the first call after a fit, and for the next."""
    clf = model.fit(X, y)
    times = [time.process_time()]
    for _ in range(2):
        medppl.contrast(clf, X, "arm", by="sex")
        times.append(time.process_time())
    return np.diff(times)


if __name__ == "__main__":
    n_trials = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    header("Three arms by sex, 10,000 rows", "first call", "next call")
    X, y = trial(np.random.default_rng(0), 10_000, -0.3, 0.0, PRODUCT)
    patients = X.assign(patient=X.index // 5)
    for name, model, rows, labels in [
        ("an interaction", medppl.BayesianSVC(**PRODUCT), X, y),
        ("and a curve", medppl.BayesianSVC(smooth=["age"], **PRODUCT), X, y),
        ("2,000 pooled patients", medppl.BayesianSVC(pooled=["patient"]), patients, y),
        ("three classes", medppl.BayesianSVC(), X, y * (1 + X.index % 2)),
        ("an RBF kernel", medppl.BayesianSVC("rbf"), X, y),
    ]:
        row(name, *map(duration, seconds(model, rows, labels)))

    if n_trials:
        header(f"Coverage in {n_trials} trials", "difference", "ratio", "difference in a subgroup")
        for name, design in DESIGNS.items():
            shares = np.mean([held(seed, *design) for seed in range(n_trials)], axis=0)
            row(name, *(f"{share:.1%}" for share in shares))
