"""How often `BayesianSVC`'s 95% intervals hold a known truth. The columns are standard normal."""

import numpy as np
from common import header, row
from scipy.special import expit, ndtr

import medppl

TRUTHS = {
    "weak": lambda X: expit(X @ [0.2, 0.1, 0]),
    "strong": lambda X: expit(X @ [3, 2, 0]),
    "rare": lambda X: expit(X @ [0.7, 0.5, 0] - 3.5),
    "probit": lambda X: ndtr(X @ [0.7, 0.5, 0]),
    "curved": lambda X: expit(1.5 * np.sin(1.5 * X[:, 0]) + X[:, 1] ** 2 - 1),
}
SIZES = 200, 2000, 20_000
REPEATS = {"linear": (200, 200, 50), "rbf": (30, 8, 3)}


def cell(held):
    return f"{np.mean(held):.1%} ± {np.std(held, ddof=1) / np.sqrt(len(held)):.1%}"


def probability_held(kernel, truth, n, seed):
    rng = np.random.default_rng([seed, n])
    X, new = rng.normal(size=(n, 3)), rng.normal(size=(300, 3))
    clf = medppl.BayesianSVC(kernel).fit(X, rng.random(n) < truth(X), classes=[False, True])
    lower, upper = clf.predict_interval(new)
    return np.mean((lower[:, 1] < truth(new)) & (truth(new) < upper[:, 1]))


def weights_held(p, n, seed):
    """The true weights point anywhere, and have a typical length of 0.3, 1 or 3 by turns."""
    rng = np.random.default_rng([seed, n, p])
    X, w = rng.normal(size=(n, p)), rng.normal(size=p) * [0.3, 1, 3][seed % 3] / np.sqrt(p)
    table = medppl.BayesianSVC().fit(X, rng.random(n) < expit(X @ w)).summary()[:-1]
    return np.mean((table.lower < w) & (w < table.upper))


if __name__ == "__main__":
    header("The true probability", *(f"{n:,} rows" for n in SIZES))
    for kernel, repeats in REPEATS.items():
        for name, truth in TRUTHS.items():
            if kernel == "rbf" or name != "curved":
                held = (
                    [probability_held(kernel, truth, n, seed) for seed in range(count)]
                    for n, count in zip(SIZES, repeats, strict=True)
                )
                row(f"{name}, {kernel}", *map(cell, held))
    header("The true weights", "200 rows", "2,000 rows")
    for p, count in (1, 600), (3, 300), (10, 120), (50, 60):
        held = ([weights_held(p, n, seed) for seed in range(count)] for n in SIZES[:2])
        row(f"{p} column{'s' * (p > 1)}", *map(cell, held))
