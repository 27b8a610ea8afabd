"""Predicted probabilities against what happened."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import beta

from medppl import checks
from medppl.estimators.pipelines import last_step
from medppl.plots.style import BLUE, GREY, axes, class_name, finish
from medppl.tables import labels


def calibration(clf: Any, X: Any, y: Any, *, bins: int = 10, ax: Axes | None = None) -> Axes:
    """Observed frequency against predicted probability, in equally full bins, with 95% intervals.

    With two classes it concerns the second; with more, the predicted class. Use held-out rows.
    The axes end where the points do, so a rare outcome fills them.
    """
    clf, rows = last_step(clf, X)
    chances = clf.predict_proba(rows)
    codes = labels.encode(*labels.labels_of(X, len(chances), y, clf.unlabeled), clf.classes_)
    chances, codes = chances[codes >= 0], codes[codes >= 0]
    if len(codes) == 0:
        raise ValueError("No row of y has a label, so there is nothing to compare with.")
    binary = len(clf.classes_) == 2
    called = np.ones_like(codes) if binary else chances.argmax(axis=1)
    predicted = chances[np.arange(len(codes)), called]
    groups = np.array_split(np.argsort(predicted), min(checks.count("bins", bins), len(codes)))
    centre, hits, n = np.array(
        [(predicted[g].mean(), np.sum(codes[g] == called[g]), len(g)) for g in groups]
    ).T

    ax, (lower, upper) = axes(ax), beta.interval(0.95, hits + 0.5, n - hits + 0.5)
    lower, upper = np.where(hits == 0, 0, lower), np.where(hits == n, 1, upper)
    ends = np.array([min(lower.min(), centre[0]), max(upper.max(), centre[-1])])
    ax.plot(ends, ends, "--", color=GREY, lw=1, label="perfect")
    ax.vlines(centre, lower, upper, color=BLUE, lw=1)
    ax.plot(centre, hits / n, "o-", color=BLUE, ms=4, label=type(clf).__name__)
    what = class_name(clf.classes_[1]) if binary else "the predicted class"
    return finish(ax, f"probability of {what}", "observed frequency (95% interval)")
