"""The figure of an adaptation."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import norm

from medppl.adaptation.adapted import AdaptedClassifier
from medppl.estimators.pipelines import last_step
from medppl.plots.style import BLUE, GREY, ORANGE, axes, finish, score_column


def score_densities(adapted: Any, *, label: Any = None, ax: Axes | None = None) -> Axes:
    """The densities of the reference's scores and of the target's, before and after adaptation.

    The reference has the balance and the selection that were matched, in the heaviest mode. With
    more than two classes, `label` picks whose score is shown.
    """
    adapted = last_step(adapted)[0]
    if not isinstance(adapted, AdaptedClassifier):
        raise ValueError("score_densities takes the result of medppl.adapt.")
    reference, matched = adapted._matched_reference()
    k = score_column(adapted.classes_, label)
    source = reference.log_odds[:, k]
    before = adapted._result.before[:, k]
    after = adapted._result.after[:, k]
    h = reference.bandwidth[k]
    ends = np.array([np.quantile(each, [0.005, 0.995]) for each in (source, before, after)])
    grid = np.linspace(ends.min() - 3 * h, ends.max() + 3 * h, 250)

    def density(scores: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.average(norm.pdf(grid[:, None], scores, h), axis=1, weights=weights)

    ax = axes(ax)
    ax.fill_between(grid, density(source, matched), color=GREY, alpha=0.3, lw=0, label="reference")
    ax.plot(grid, density(before), "--", color=ORANGE, label="target, before")
    ax.plot(grid, density(after), color=BLUE, label="target, after")
    return finish(ax, "score (log odds)", "density")
