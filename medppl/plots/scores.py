"""Predicted probabilities against what happened."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import beta

from medppl import checks
from medppl.estimators.pipelines import last_step
from medppl.plots.style import BLUE, GREY, axes, class_name, event_code, finish
from medppl.tables import labels


def calibration(
    clf: Any, X: Any, y: Any, *, bins: int = 10, label: Any = None, ax: Axes | None = None
) -> Axes:
    """Observed frequency against predicted probability, in equally full bins, with 95% intervals.

    It concerns the class `label`: by default `summary`'s event, or past two classes the predicted
    class. Use held-out rows. The axes end where the points do, so a rare outcome fills them.
    """
    clf, rows = last_step(clf, X)
    chances = clf.predict_proba(rows)
    codes = labels.encode(*labels.labels_of(X, len(chances), y, clf.unlabeled), clf.classes_)
    chances = chances[codes >= 0]
    codes = codes[codes >= 0]
    if len(codes) == 0:
        raise ValueError("No row of y has a label, so there is nothing to compare with.")
    if label is None and len(clf.classes_) > 2:
        called = chances.argmax(axis=1)
        what = "the predicted class"
    else:
        called = np.full(len(codes), event_code(clf.state_, label))
        what = class_name(clf.classes_[called[0]])

    predicted = chances[np.arange(len(codes)), called]
    groups = np.array_split(np.argsort(predicted), min(checks.count("bins", bins), len(codes)))
    centres = np.array([predicted[group].mean() for group in groups])
    hits = np.array([np.sum(codes[group] == called[group]) for group in groups])
    sizes = np.array([len(group) for group in groups])
    lower, upper = beta.interval(0.95, hits + 0.5, sizes - hits + 0.5)  # Jeffreys's interval
    lower[hits == 0] = 0
    upper[hits == sizes] = 1

    ax = axes(ax)
    ends = np.array([min(lower.min(), centres[0]), max(upper.max(), centres[-1])])
    ax.plot(ends, ends, "--", color=GREY, lw=1, label="perfect")
    ax.vlines(centres, lower, upper, color=BLUE, lw=1)
    ax.plot(centres, hits / sizes, "o-", color=BLUE, ms=4, label=type(clf).__name__)
    return finish(ax, f"probability of {what}", "observed frequency (95% interval)")
