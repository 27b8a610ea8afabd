"""How often `validate` raises a false alarm, and how often `BayesianSVC`'s intervals cover."""

from collections import Counter

import numpy as np
from common import header, hidden, overlapping, row

import medppl


def random_update(seed):
    rng = np.random.default_rng(seed)
    p, sd = rng.integers(1, 33), rng.choice([np.inf, 1.0, 10.0])
    posterior = medppl.prior(p, intercept_sd=sd)
    for batch in range(rng.integers(1, 4)):
        X, y = overlapping(rng.integers(10, 200), p, seed=[seed, batch])
        y = np.append([1, -1], hidden(y[2:], rng.uniform(0.1, 1), seed))
        C, beta = 10 ** rng.uniform(0.1, 3), rng.choice([0, 0.05, 1.0])
        posterior = medppl.update(posterior, X * 10 ** rng.uniform(-1, 1, p), y, C=C, beta=beta)
    return posterior


def coverage(name, draw, columns, repeats=200, **settings):
    """The shares of 95% intervals that hold the score's average over repeats, and its limit.

    The limit is the fit to 200,000 rows, so that share counts the prior's bias as well as noise.
    """
    rows = draw(200, columns, repeats + 1)[0]
    limit = (
        medppl.BayesianSVC(**settings).fit(*draw(200_000, columns, repeats)).decision_function(rows)
    )
    fits = []
    for seed in range(repeats):
        clf = medppl.BayesianSVC(**settings)
        for X, y in medppl.datasets.batches(*draw(1000, columns, seed), 100, labelled=1.0):
            clf.partial_fit(X, y)
        fits.append(clf.latent_mean_and_variance(rows))
    means, variances = np.swapaxes(fits, 0, 1)
    shares = [
        np.mean(np.abs(means - truth) < 1.96 * np.sqrt(variances), axis=1)
        for truth in (means.mean(axis=0), limit)
    ]
    row(name, repeats, *(f"{s.mean():.1%} ± {s.std() / repeats**0.5:.1%}" for s in shares))


if __name__ == "__main__":
    header("95% intervals after 10 batches of 100", "Repeats", "Hold the average", "The limit")
    coverage("linear, 5 columns", overlapping, 5)
    coverage("linear, 20 columns", overlapping, 20)
    coverage("linear, 5 columns, `C=10`", overlapping, 5, C=10)
    coverage("RBF, 2 columns", overlapping, 2, repeats=100, kernel="rbf")
    coverage("RBF, 10 columns", overlapping, 10, repeats=40, kernel="rbf", max_rank=600)
    outcomes = Counter(medppl.validate(random_update(s), seed=s).status for s in range(500))
    print(f"\n500 random right updates: {dict(outcomes)}")
