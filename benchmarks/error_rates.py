"""How often 95% intervals hold the truth, and how often validation errs.

python benchmarks/error_rates.py [repeats]
"""

import sys
from collections import Counter

import numpy as np
import numpyro
import numpyro.distributions as dist
from common import header, hidden, overlapping, row
from scipy.special import expit, ndtr

import medppl

# Each truth's kernel, and the probability of a row with three standard normal columns.
TRUTHS = {
    "weak": ("linear", lambda X: expit(X @ [0.3, 0.2, 0])),
    "strong": ("linear", lambda X: expit(X @ [3, 2, 0])),
    "rare": ("linear", lambda X: expit(X @ [0.7, 0.5, 0] - 3)),
    "probit": ("linear", lambda X: ndtr(X @ [0.5, 0.3, 0])),
    "curved": ("rbf", lambda X: expit(1.5 * np.sin(1.5 * X[:, 0]) + X[:, 1] ** 2 / 2 - 0.5)),
}


def probabilities_held(kernel, truth, n, seed):
    """The share of 100 new rows whose interval holds their true probability."""
    rng = np.random.default_rng(seed)
    X, new = rng.normal(size=(n, 3)), rng.normal(size=(100, 3))
    clf = medppl.BayesianSVC(kernel, progress=False).fit(X, rng.random(n) < truth(X))
    lower, upper = (end[:, 1] for end in clf.predict_interval(new))
    return np.mean((lower < truth(new)) & (truth(new) < upper))


def weights_held(columns, n, seed):
    """The share of intervals that hold their true weight. The score's sd is about 1.5."""
    rng = np.random.default_rng(seed)
    X, w = rng.normal(size=(n, columns)), rng.normal(0, 1.5 / columns**0.5, columns)
    effects = medppl.BayesianSVC().fit(X, rng.random(n) < expit(X @ w)).summary()[:-1]
    return np.mean((effects["lower"] < w) & (w < effects["upper"]))


def share(held, repeats, *settings):
    shares = [held(*settings, seed) for seed in range(repeats)]
    return f"{np.mean(shares):.1%} ± {np.std(shares) / repeats**0.5:.1%}"


def random_update(seed):
    rng = np.random.default_rng(seed)
    p, sd = rng.integers(1, 17), rng.choice([np.inf, 1.0, 10.0])
    margin = str(rng.choice(["exponential", "laplace", "gaussian"]))
    posterior = medppl.prior(p, intercept_sd=sd)
    for batch in range(rng.integers(1, 4)):
        X, y = overlapping(rng.integers(10, 97), p, seed=[seed, batch])
        y = np.append([1, -1], hidden(y[2:], rng.uniform(0.1, 1), seed))
        C, beta = 10 ** rng.uniform(0.1, 3), rng.choice([0, 0.05, 1.0])
        X *= 10 ** rng.uniform(-1, 1, p)
        posterior = medppl.update(posterior, X, y, C=C, beta=beta, margin=margin)
    return posterior


def right_update(seed):
    return medppl.validate(random_update(seed), seed=seed, progress=False)


def wrong_update(seed):
    """The precision is 1% too large along one direction. Short chains can fail nothing."""
    posterior = random_update(seed)
    G, v = posterior.precision, np.random.default_rng(seed).normal(size=len(posterior.mean))
    wrong = G + 0.01 * np.outer(G @ v, G @ v) / (v @ G @ v)
    return medppl.validate(posterior, precision=wrong, draws=4, seed=seed, progress=False)


def normal(y):
    variance = numpyro.sample("variance", dist.InverseGamma(1.0, 1.0))
    mean = numpyro.sample("mean", dist.Normal(0, variance**0.5))
    numpyro.sample("y", dist.Normal(mean, variance**0.5), obs=y)


def right_marginals(seed):
    """Dependent sites with heavy tails, which only NUTS can check."""
    y = np.random.default_rng(seed).normal(size=8)
    a, b = 1 + 8 / 2, 1 + (y @ y - y.sum() ** 2 / 9) / 2
    mean = dist.StudentT(2 * a, y.sum() / 9, np.sqrt(b / a / 9))
    claim = {"variance": dist.InverseGamma(a, b), "mean": mean}
    return medppl.validate_model(normal, {"y": y}, claim, seed=seed, progress=False)


if __name__ == "__main__":
    repeats = int(sys.argv[1]) if sys.argv[1:] else 500
    sizes = (200, 2_000, 20_000)
    header("95% intervals that hold the truth", *(f"{n:,} rows" for n in sizes))
    for name, (kernel, truth) in TRUTHS.items():
        count = repeats if kernel == "linear" else max(repeats // 20, 2)
        row(
            f"Probability, {name}",
            *(share(probabilities_held, count, kernel, truth, n) for n in sizes),
        )
    for columns in (1, 10, 50):
        row(
            f"Weights, {columns} columns",
            *(share(weights_held, repeats, columns, n) for n in sizes),
        )

    statuses = ("passed", "inconclusive", "failed")
    header("Claims", *(status.capitalize() for status in statuses))
    for name, check in {
        "Right MED updates": right_update,
        "The same, 1% out along one direction": wrong_update,
        "Right marginals of a normal-inverse-gamma model": right_marginals,
    }.items():
        outcomes = Counter(check(seed).status for seed in range(repeats))
        row(name, *(outcomes[status] for status in statuses))
