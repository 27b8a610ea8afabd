"""`fit`, `compare` and `sample` against Bambi; and how often `validate` passes.

    python benchmarks/inference.py [bambi] [effects] [passes]

"bambi" needs `pip install bambi nutpie`.
"""

import logging
import sys
import warnings

import numpy as np
import pandas as pd
from common import duration, header, ratio, row, timed, typical
from protocols import DATA
from sklearn.datasets import load_iris

import medppl

FRAMES = ("flchain", "nwtco", "indo_rct", "contraception", "credit")


def frame(name):
    table = pd.read_csv(DATA / f"{name}.csv")
    return table.iloc[:, :-1], table.iloc[:, -1]


def tables():
    data = np.load(DATA / "tables.npz")
    names = sorted({key.rsplit("/", 2)[0] for key in data})
    return {name: (data[f"{name}/0/X"], data[f"{name}/0/y"]) for name in names}


def bambi():
    """The same logistic regression of flchain, each on its default settings and a later call."""
    import arviz as az
    import bambi as bmb

    logging.disable(logging.INFO)
    X, y = frame("flchain")
    filled = X.rename(columns={"lambda": "lam"}).assign(gap=X["creatinine"].isna() * 1)
    filled["creatinine"] = filled["creatinine"].fillna(filled["creatinine"].mean())
    formula = f"died ~ {' + '.join(filled)}"

    def theirs():
        model = bmb.Model(formula, filled.assign(died=y), family="bernoulli")
        return model, model.fit(inference_method="nutpie", chains=4, progressbar=False)

    def their_loo():
        model.compute_log_likelihood(peer)
        return az.loo(peer)

    def least_ess(idata, method):
        sizes = az.ess(idata["posterior"], method=method)
        return min(float(sizes[name].min()) for name in sizes.data_vars)

    theirs()
    fitting, (model, peer) = timed(theirs)
    scoring = timed(their_loo)[0]
    ours, clf = typical(lambda: medppl.BayesianSVC().fit(X, y))
    both = typical(lambda: medppl.compare({"": medppl.BayesianSVC().fit(X, y)}))[0]
    header("flchain", "medppl", "Bambi with nutpie", "Ratio")
    row("`fit`", duration(ours), duration(fitting), ratio(fitting, ours))
    total = fitting + scoring
    row("`fit` and leave-one-out", duration(both), duration(total), ratio(total, both))
    medppl.sample(clf, progress=False)
    sampling, idata = timed(lambda: medppl.sample(clf, seed=1, progress=False))
    for method in ("bulk", "tail"):
        rates = least_ess(idata, method) / sampling, least_ess(peer, method) / fitting
        row(f"`sample`, least {method} ESS a second", *(f"{r:,.0f}" for r in rates), ratio(*rates))


def effects():
    """The worst gaps between `summary` and NUTS, and between `compare` and ArviZ's PSIS."""
    import arviz as az

    header("Frame", "Effects", "Gap in mean (sds)", "Gap in sd", "Gap in elpd")
    for name in FRAMES:
        clf = medppl.BayesianSVC().fit(*frame(name))
        draws = medppl.sample(clf, draws=10_000, progress=False)["posterior"]
        names = [*draws["feature"].values, "intercept"]
        columns = [draws["theta"], draws["b"]]
        if "sd" in draws:
            names += [f"sd({term})" for term in draws["term"].values]
            columns.append(draws["sd"])
        summary = clf.summary().loc[names]
        values = np.dstack(columns).reshape(-1, len(summary))
        mean = np.max(np.abs(values.mean(axis=0) - summary["mean"]) / summary["sd"])
        sd = np.max(np.abs(summary["sd"] / values.std(axis=0) - 1))
        loo = az.loo(medppl.sample(clf, log_likelihood=True, progress=False))
        gap = abs(loo.elpd - medppl.compare({name: clf})["elpd"].item())
        row(name, len(summary), f"{mean:.3f}", f"{sd:.1%}", f"{gap:.2f}")


def passes():
    """Default fits to the first split of the 28 tables, and to all of iris."""
    header("Kernel", "Tables that pass", "Iris", "The others: gaps in mean, sd and ends")
    for kernel in ("linear", "rbf"):
        reports = {}
        for name, data in (tables() | {"all": load_iris(return_X_y=True)}).items():
            report = medppl.validate(medppl.BayesianSVC(kernel).fit(*data), progress=False)
            reports[name] = report.status, *report.table["value"][:3]
        iris = reports.pop("all")[0]
        others = [
            f"{name.split('/')[1]} {mean:.2f}, {sd:.2f}, {end:.2f}"
            for name, (status, mean, sd, end) in reports.items()
            if status != "passed"
        ]
        row(kernel, f"{len(reports) - len(others)} of {len(reports)}", iris, "; ".join(others))


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)  # the peers' own
    parts = {each.__name__: each for each in (bambi, effects, passes)}
    for name in sys.argv[1:] or parts:
        parts[name]()
