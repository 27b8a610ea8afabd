"""How often validation errs.

python benchmarks/error_rates.py [repeats]

The last row compiles its model on every repeat, which takes a few seconds.
"""

import sys
from collections import Counter

import numpy as np
import numpyro
import numpyro.distributions as dist
from common import header, hidden, overlapping, row

import medppl


def random_update(seed):
    rng = np.random.default_rng(seed)
    p = rng.integers(1, 17)
    sd = rng.choice([np.inf, 1.0, 10.0])
    margin = str(rng.choice(["exponential", "laplace", "gaussian"]))
    posterior = medppl.prior(p, intercept_sd=sd)
    for batch in range(rng.integers(1, 4)):
        X, y = overlapping(rng.integers(10, 97), p, seed=[seed, batch])
        y = np.append([1, -1], hidden(y[2:], rng.uniform(0.1, 1), seed))
        C = 10 ** rng.uniform(0.1, 3)
        beta = rng.choice([0, 0.05, 1.0])
        X *= 10 ** rng.uniform(-1, 1, p)
        posterior = medppl.update(posterior, X, y, C=C, beta=beta, margin=margin)
    return posterior


def right_update(seed):
    return medppl.validate(random_update(seed), seed=seed, progress=False)


def wrong_update(seed):
    """The precision is 1% too large along one direction."""
    posterior = random_update(seed)
    G = posterior.precision
    v = np.random.default_rng(seed).normal(size=len(posterior.mean))
    wrong = G + 0.01 * np.outer(G @ v, G @ v) / (v @ G @ v)
    return medppl.validate(posterior, precision=wrong, mcmc=False, seed=seed)


def normal(y):
    variance = numpyro.sample("variance", dist.InverseGamma(1.0, 1.0))
    mean = numpyro.sample("mean", dist.Normal(0, variance**0.5))
    numpyro.sample("y", dist.Normal(mean, variance**0.5), obs=y)


def right_marginals(seed):
    """Dependent sites with heavy tails, which only NUTS can check."""
    y = np.random.default_rng(seed).normal(size=8)
    a = 1 + 8 / 2
    b = 1 + (y @ y - y.sum() ** 2 / 9) / 2
    mean = dist.StudentT(2 * a, y.sum() / 9, np.sqrt(b / a / 9))
    claim = {"variance": dist.InverseGamma(a, b), "mean": mean}
    return medppl.validate_model(normal, {"y": y}, claim, seed=seed, progress=False)


if __name__ == "__main__":
    repeats = int(sys.argv[1]) if sys.argv[1:] else 20
    statuses = ("passed", "inconclusive", "failed")
    header("Claims", *(status.capitalize() for status in statuses))
    for name, check in {
        "Right MED updates": right_update,
        "The same, 1% out along one direction": wrong_update,
        "Right marginals of a normal-inverse-gamma model": right_marginals,
    }.items():
        outcomes = Counter(check(seed).status for seed in range(repeats))
        row(name, *(outcomes[status] for status in statuses))
