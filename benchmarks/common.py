"""Timing, memory and tables for the benchmarks."""

import time
import tracemalloc

import numpy as np


def timed(work):
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def typical(work, budget=1.0):
    """The median seconds over as many calls as fit in the budget, and the last result."""
    time.sleep(0.2)  # lets the other library's threads stop spinning
    times = []
    while sum(times) < budget and len(times) < 300:
        seconds, result = timed(work)
        times.append(seconds)
    return float(np.median(times)), result


def peak_bytes(work):
    """The most memory that a call holds at once, beyond what was there before."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def ratio(theirs, ours):
    value = theirs / ours
    return f"{value:,.0f}×" if value >= 10 else f"{value:.2g}×"


def header(*names):
    print(f"\n| {' | '.join(names)} |\n|{'---|' * len(names)}")


def row(*cells):
    print(
        f"| {' | '.join(f'{c:.3f}' if isinstance(c, float) else str(c) for c in cells)} |",
        flush=True,
    )


def overlapping(n, p, seed=0):
    """Two unit Gaussians whose means are 2 apart, so the best possible accuracy is 0.841."""
    rng = np.random.default_rng(seed)
    y = rng.choice([-1.0, 1.0], n)
    return rng.normal(size=(n, p)) + y[:, None] / np.sqrt(p), y


def hidden(y, share, seed=0):
    """The labels with all but about this share replaced by NaN."""
    return np.where(np.random.default_rng(seed).random(len(y)) < share, y, np.nan)
