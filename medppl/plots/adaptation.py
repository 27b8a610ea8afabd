"""The figure of an adaptation."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import norm

from medppl.adaptation.adapted import AdaptedClassifier
from medppl.adaptation.reference import Reference
from medppl.estimators.pipelines import last_step
from medppl.plots.style import BLUE, GREY, ORANGE, axes, finish, score_column


def score_densities(adapted: Any, *, label: Any = None, ax: Axes | None = None) -> Axes:
    """The densities of the reference's scores and of the target's, before and after adaptation.

    The reference's classes are mixed at the balance that was matched, in the heaviest mode. With
    more than two classes, `label` picks whose score is shown.
    """
    if not isinstance(adapted := last_step(adapted)[0], AdaptedClassifier):
        raise ValueError("score_densities takes the result of medppl.adapt.")
    result, reference = adapted._result, Reference.of(adapted.state_)
    k = score_column(adapted.classes_, label)
    source, before, after = (each[:, k] for each in (reference.scores, result.before, result.after))
    h = reference.bandwidth[k]
    ends = np.array([np.quantile(each, [0.005, 0.995]) for each in (source, before, after)])
    grid = np.linspace(ends.min() - 3 * h, ends.max() + 3 * h, 250)

    def density(scores: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.average(norm.pdf(grid[:, None], scores, h), axis=1, weights=weights)

    ax, mixed = axes(ax), density(source, result.mix @ reference.members)
    ax.fill_between(grid, mixed, color=GREY, alpha=0.3, lw=0, label="reference")
    ax.plot(grid, density(before), "--", color=ORANGE, label="target, before")
    ax.plot(grid, density(after), color=BLUE, label="target, after")
    return finish(ax, "score (log odds)", "density")
