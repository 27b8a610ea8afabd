"""How often `summary`'s 95% interval holds a fixed effect, in repeated studies on default settings.

python benchmarks/effects.py [repeats] [part of a design's name]
"""

import sys
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from common import header, row
from scipy.special import expit

import medppl


class Study(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray
    truth: float
    effect: object = "treated"
    settings: dict = {}  # noqa: RUF012
    weights: np.ndarray | None = None


def outcome(rng, log_odds):
    return np.asarray(log_odds) > rng.logistic(size=len(log_odds))


def covariates(rng, n, p):
    return pd.DataFrame(rng.normal(size=(n, p))).add_prefix("z")


def trial(rng, n, p, effect):
    X = covariates(rng, n, p).assign(treated=rng.integers(2, size=n))
    return Study(X, outcome(rng, effect * X.treated - 1), effect)


def confounded(rng, n, p, on_treatment, on_outcome):
    X = covariates(rng, n, p)
    X["treated"] = outcome(rng, on_treatment * X.z0)
    return Study(X, outcome(rng, on_outcome * X.z0), 0.0)


def many_real_effects(rng):
    X = covariates(rng, 300, 20)
    log_odds = X.to_numpy() @ np.resize([0.5, -0.3, 0.1, 0], 20)
    X["treated"] = rng.integers(2, size=300)
    return Study(X, outcome(rng, log_odds + 0.8 * X.treated - 0.4), 0.8)


def missing_confounder(rng, at_random):
    z = rng.normal(size=2000)
    treated = outcome(rng, 1.5 * z)
    chance = np.where(treated, 0.45, 0.15) if at_random else 0.3
    X = pd.DataFrame({"treated": treated, "z": np.where(rng.random(2000) < chance, np.nan, z)})
    return Study(X, outcome(rng, z - 1), 0.0)


def missing_stage(rng):
    stage = rng.integers(3, size=2000)
    treated = outcome(rng, 1.2 * (stage - 1))
    seen = pd.Series(np.array(["I", "II", "III"])[stage]).mask(rng.random(2000) < 0.3)
    return Study(pd.DataFrame({"treated": treated, "stage": seen}), outcome(rng, stage - 2), 0.0)


def missing_labels(rng):
    X = pd.DataFrame({"age": rng.normal(60, 10, 900), "treated": rng.random(900) < 0.5})
    y = 1.0 * outcome(rng, 0.02 * (X.age - 60) - 1.5 * X.treated + 0.5)
    y[300:] = np.nan
    return Study(X, y, 0.02, "age")


def rare_flag(rng):
    X = covariates(rng, 5000, 1).assign(treated=rng.random(5000) < 0.01)
    return Study(X, outcome(rng, X.z0 + X.treated - 3), 1.0)


def nearly_separated(rng):
    X = pd.DataFrame({"treated": np.arange(300) < 15})
    return Study(X, outcome(rng, 3.5 * X.treated - 1.4), 3.5)


def survey(rng):
    """Cases are sampled five times as often as others, and the weights say so."""
    X = covariates(rng, 12_000, 3)
    y = outcome(rng, X.z0 - 0.5 * X.z1 - 3)
    chance = np.where(y, 0.5, 0.1) * rng.uniform(0.5, 1.5, len(y))
    taken = rng.random(len(y)) < chance
    return Study(X[taken], y[taken], 1.0, "z0", weights=1 / chance[taken])


def balanced(rng):
    X = covariates(rng, 3000, 4)
    y = outcome(rng, X.z0 - 0.5 * X.z1 - 4.2)
    return Study(X, y, 1.0, "z0", {"class_weight": "balanced"})


def sentinel(rng):
    age = rng.normal(60, 10, 1000)
    X = pd.DataFrame({"age": np.where(rng.random(1000) < 0.05, 999, age)})
    return Study(X, outcome(rng, 0.08 * (age - 60) - 1), 0.08, "age")


def three_arms(rng):
    arms = ["placebo", "low", "high"]
    X = covariates(rng, 450, 3).assign(arm=pd.Categorical(np.repeat(arms, 150), arms))
    return Study(X, outcome(rng, 0.5 * X.z0 - 0.7 * (X.arm == "high")), -0.7, "arm[high]")


def three_classes(rng):
    X = covariates(rng, 600, 3).assign(treated=rng.integers(2, size=600))
    scores = np.column_stack([0 * X.z0, 0.5 * X.z0, 1.4 * X.treated - 0.7])
    return Study(X, np.argmax(scores + rng.gumbel(size=scores.shape), axis=1), 1.4, (2, "treated"))


def groups(rng, n_groups, size, sd, effect):
    group = np.repeat(np.arange(n_groups), size)
    X = pd.DataFrame({"treated": group % 2, "clinic": pd.Categorical(group)})
    log_odds = sd * rng.normal(size=n_groups)[group] + effect * X.treated - 0.5
    return Study(X, outcome(rng, log_odds), effect)


def varying_effect(rng):
    site = np.repeat(np.arange(20), 60)
    X = pd.DataFrame({"treated": rng.integers(2, size=1200), "site": pd.Categorical(site)})
    effects = rng.normal(-0.6, 0.5, 20)[site]
    y = outcome(rng, rng.normal(0, 0.5, 20)[site] + effects * (X.treated - 0.5))
    return Study(X, y, -0.6, settings={"interactions": [("site", "treated")]})


def interaction(rng):
    X = pd.DataFrame({"treated": rng.random(600) < 0.5, "sex": rng.choice(["F", "M"], 600)})
    y = outcome(rng, X.treated * (-1 + 1.2 * (X.sex == "M")) + 0.2)
    return Study(X, y, 1.2, "treated:sex[M]", {"interactions": [("treated", "sex")]})


def curved_confounder(rng):
    X = covariates(rng, 1000, 1)
    X["treated"] = outcome(rng, X.z0**2 - 1)
    return Study(X, outcome(rng, 0.7 * X.z0**2 - 1), 0.0, settings={"smooth": ["z0"]})


DESIGNS = {
    "A strong effect among 20 null columns, 400 rows": partial(trial, n=400, p=20, effect=-2.5),
    "The same with 10 labels a column": partial(trial, n=210, p=20, effect=-2.5),
    "A moderate effect among 20 null columns": partial(trial, n=400, p=20, effect=-0.7),
    "A strong effect among 3 null columns, 60 rows": partial(trial, n=60, p=3, effect=2.0),
    "One strong confounder among 30 columns, 500 rows": partial(
        confounded, n=500, p=30, on_treatment=2.25, on_outcome=1.5
    ),
    "One confounder among 10 columns, 110 rows": partial(
        confounded, n=110, p=10, on_treatment=1.5, on_outcome=1.0
    ),
    "Twenty columns with real effects, 300 rows": many_real_effects,
    "A confounder missing completely at random": partial(missing_confounder, at_random=False),
    "A confounder missing more among the treated": partial(missing_confounder, at_random=True),
    "A confounder of three levels, 30% missing": missing_stage,
    "Two thirds of the labels missing": missing_labels,
    "A flag that 1% carry": rare_flag,
    "An exposure that nearly always has the event": nearly_separated,
    "Survey weights that depend on the outcome": survey,
    'class_weight="balanced"': balanced,
    "An age of 999 in 5% of rows": sentinel,
    "Three arms": three_arms,
    "Three classes": three_classes,
    "Six clinics, three to an arm": partial(groups, n_groups=6, size=80, sd=0.7, effect=0.0),
    "Twenty clinics": partial(groups, n_groups=20, size=40, sd=0.7, effect=-0.6),
    "200 patients of 5 visits": partial(groups, n_groups=200, size=5, sd=2.0, effect=-1.0),
    "An effect that varies over 20 sites": varying_effect,
    "An interaction": interaction,
    "A curved confounder, with `smooth`": curved_confounder,
}
CURVES = {
    "A curve that is a line": lambda x: 0.8 * x,
    "A U-shaped curve": lambda x: 0.5 * x**2 - 1,
    "A curve that turns four times": lambda x: np.sin(2.5 * x),
}


def effect_interval(design, seed):
    """Whether the interval holds the truth, and the estimate's error in its own sds."""
    study = design(np.random.default_rng([seed, 1]))
    clf = medppl.BayesianSVC(progress=False, **study.settings)
    found = clf.fit(study.X, study.y, sample_weight=study.weights).summary().loc[study.effect]
    return found["lower"] < study.truth < found["upper"], (found["mean"] - study.truth) / found[
        "sd"
    ]


def curve_band(curve, seed):
    """The share of the curve's length that its band holds, and the mean error in half-widths."""
    rng = np.random.default_rng([seed, 2])
    x = rng.uniform(-2.5, 2.5, (1000, 1))
    clf = medppl.BayesianSVC(smooth=[0]).fit(x, outcome(rng, curve(x[:, 0])))
    grid = np.linspace(-2.5, 2.5, 50)[:, None]
    lower, upper = (each[:, 1] for each in clf.predict_interval(grid))
    truth = expit(curve(grid[:, 0]))
    mean, variance = clf.latent_mean_and_variance(grid)
    errors = (mean - curve(grid[:, 0])) / np.sqrt(variance)
    return np.mean((lower < truth) & (truth < upper)), errors.mean()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Cells far beyond")
    repeats = int(sys.argv[1]) if sys.argv[1:] else 400
    runs = {name: partial(effect_interval, each) for name, each in DESIGNS.items()}
    runs |= {name: partial(curve_band, each) for name, each in CURVES.items()}
    header(f"{repeats} studies", "Coverage", "Bias, in sds")
    for name, run in runs.items():
        if any(part in name for part in sys.argv[2:] or [""]):
            held, errors = np.transpose([run(seed) for seed in range(repeats)])
            coverage = f"{held.mean():.1%} ± {held.std() / np.sqrt(repeats):.1%}"
            row(name, coverage, f"{errors.mean():+.2f}")
