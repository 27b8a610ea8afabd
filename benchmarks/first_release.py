"""Three jobs without an outside peer, against medppl 0.1.0. Pass the folder of its checkout.

Each job runs in a new process, so a first call pays for its imports and compilation.
"""

import json
import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from common import duration, header, hidden, ratio, row, timed
from interfaces import dense
from protocols import DATA, tables
from tables import loss

import medppl


def smoothing(name):
    """Five draws of the data, since one draw's log loss says little."""
    found = []
    for n in range(5000, 5005):
        X, y, X_test, y_test = dense(n, 20)
        seconds, clf = timed(partial(getattr(medppl, name)("rbf").fit, X, hidden(y, 0.1)))
        found.append((seconds, loss(clf, X_test, y_test)))
    return {f'`{name}`, `beta="auto"`, 5,000 rows, a tenth labelled': np.mean(found, 0).tolist()}


def validation(name):
    data, times = dict(tables()), []
    for table in ("phoneme", "ring", "tic-tac-toe", "twonorm"):
        clf = getattr(medppl, name)("rbf").fit(*data[f"binary/{table}/0"][:2])
        times.append(timed(partial(medppl.validate, clf, progress=False))[0])
    work = f"`validate`, `{name}`, 500 rows"
    return {
        f"{work}, first call": times[:1],
        f"{work}, the next three tables": [np.mean(times[1:])],
    }


def adaptation(name):
    batches, X_test, y_test = medppl.datasets.isolet_stream(DATA / "isolet.npz", letters=True)
    clf, found = getattr(medppl, name)("rbf"), {}
    for batch in batches:
        clf.partial_fit(*batch)
    for call in ("first call", "later call"):
        seconds, adapted = timed(partial(medppl.adapt, clf, X_test, progress=False))
        found[f"`adapt`, Isolet's 26 letters, {call}"] = (
            seconds,
            loss(adapted, X_test, y_test.astype(int) - 1),
        )
    return found


JOBS = [(job, name) for job in (smoothing, validation) for name in ("BayesianSVC", "MEDClassifier")]
JOBS.append((adaptation, "BayesianSVC"))


def measured(number, checkout):
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, __file__, "--job", str(number)]
    return json.loads(
        subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    )


def cell(seconds, log_loss=None):
    return duration(seconds) + ("" if log_loss is None else f" ({log_loss:.3f})")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "--job":
        job, name = JOBS[int(sys.argv[2])]
        print(json.dumps(job(name)))
    else:
        header("Work with an RBF kernel (test log loss)", "Now", "0.1.0", "Ratio")
        for number in range(len(JOBS)):
            now, then = (
                measured(number, c) for c in (Path(__file__).resolve().parents[1], sys.argv[1])
            )
            for work in now:
                row(work, cell(*now[work]), cell(*then[work]), ratio(then[work][0], now[work][0]))
