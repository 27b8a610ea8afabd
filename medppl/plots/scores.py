"""Figures of predicted probabilities and of score densities."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import beta, gaussian_kde, norm

from medppl import checks
from medppl.adaptation.adapted import AdaptedClassifier
from medppl.estimators.predictor import Predictor
from medppl.plots.style import BLUE, GREY, ORANGE, axes, finish, literal, score_column
from medppl.tables import labels


def calibration(clf: Predictor, X: Any, y: Any, *, bins: int = 10, ax: Axes | None = None) -> Axes:
    """Observed frequency against predicted probability, in equally full bins, with 95% intervals.

    With two classes it concerns the second; with more, the predicted class. Use held-out rows.
    """
    codes = labels.encode(*labels.read_labels(y, clf.unlabeled), clf.classes_)
    chances = clf.predict_proba(X)
    checks.same_length(len(chances), len(codes))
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

    ax = axes(ax)
    ax.plot([0, 1], [0, 1], "--", color=GREY, lw=1, label="perfect")
    ax.vlines(centre, *beta.interval(0.95, hits + 0.5, n - hits + 0.5), color=BLUE, lw=1)
    ax.plot(centre, hits / n, "o-", color=BLUE, ms=4, label=type(clf).__name__)
    what = f"class {literal(clf.classes_[1])}" if binary else "the predicted class"
    return finish(ax, f"probability of {what}", "observed frequency")


def score_densities(
    adapted: AdaptedClassifier, *, label: Any = None, ax: Axes | None = None
) -> Axes:
    """The densities of the reference's scores and of the target's, before and after adaptation.

    The reference's classes are mixed at the balance that was matched. With more than two classes,
    `label` picks whose score is shown.
    """
    if not isinstance(adapted, AdaptedClassifier):
        raise ValueError("score_densities takes the result of medppl.adapt.")
    match, k = adapted.match, score_column(adapted.classes_, label)
    reference, before, after = match.reference[:, k], match.before[:, k], match.after[:, k]
    smooth = gaussian_kde(
        reference, weights=(match.balance / np.bincount(match.codes))[match.codes]
    )
    h = np.sqrt(smooth.covariance[0, 0])
    ends = np.array([np.quantile(each, [0.002, 0.998]) for each in (reference, before, after)])
    grid = np.linspace(ends.min() - 3 * h, ends.max() + 3 * h, 250)

    def density(scores: np.ndarray) -> np.ndarray:
        return norm.pdf(grid[:, None], scores, h).mean(axis=1)

    ax = axes(ax)
    ax.fill_between(grid, smooth(grid), color=GREY, alpha=0.3, lw=0, label="reference")
    ax.plot(grid, density(before), "--", color=ORANGE, label="target, before")
    ax.plot(grid, density(after), color=BLUE, label="target, after")
    return finish(ax, "score", "density")
