"""Time and memory as the rows and the stream grow. It needs Linux."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from common import duration, header, hidden, overlapping, peak_bytes, row, timed

import medppl

CASES = [(C, k) for C in (medppl.MEDClassifier, medppl.BayesianSVC) for k in ("linear", "rbf")]
UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9,) * 2)
from common import *
import medppl
X, y = overlapping(1_000_000, 50)
seconds, _ = timed(lambda: getattr(medppl, sys.argv[1])(sys.argv[2]).fit(X, hidden(y, 0.1)))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(f"{duration(seconds)}, {int(peak.split()[1]) / 1e6:.1f} GB", end="")
"""


def more_rows():
    header(
        "`fit`, 50 columns, a tenth labelled",
        "10,000 rows",
        "100,000 rows",
        "Growth in time",
        "In memory",
        "A million, capped at 4 GB",
    )
    for C, kernel in CASES:
        times, peaks = [], []
        for n in (10_000, 100_000):
            X, y = overlapping(n, 50)

            def fit(clf=C(kernel), X=X, shown=hidden(y, 0.1)):  # noqa: B008
                clf.fit(X, shown)

            peaks.append(peak_bytes(fit))
            times.append(timed(fit)[0])
        command = [sys.executable, "-c", UNDER_A_CAP, C.__name__, kernel]
        million = subprocess.check_output(command, text=True, cwd=Path(__file__).parent)
        growth = (f"{b / a:.1f}×" for a, b in (times, peaks))
        row(f"`{C.__name__}`, {kernel}", *map(duration, times), *growth, million)


def longer_streams():
    """`BayesianSVC` refits ever more seldom, so costs are averaged over a doubling of the rows."""
    header(
        "Batches of 100 × 10, a fifth labelled", "Batches 51–100", "501–1,000", "Least eigenvalue"
    )
    for C, kernel in CASES:
        clf = C(kernel, max_rank=500)
        batches = medppl.datasets.batches(*overlapping(100_000, 10), 100, labelled=0.2)
        times = [timed(lambda clf=clf, b=b: clf.partial_fit(*b))[0] for b in batches]
        least = np.linalg.eigvalsh(clf.posterior_.covariance)[0]
        means = np.mean(times[50:100]), np.mean(times[500:])
        row(f"`{C.__name__}`, {kernel}", *map(duration, means), f"{least:.1e}")


if __name__ == "__main__":
    more_rows()
    longer_streams()
