"""The closed form against MCMC, from a validation report."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import norm

from medppl.inference.report import Report
from medppl.plots.style import BLUE, VERMILION, axes, finish, literal, score_column

SMALLEST_SHOWN = 1e-3


def densities(report: Report, *, count: int = 6, label: Any = None, ax: Axes | None = None) -> Axes:
    """The claimed density of θ's entries laid over NUTS's draws, for the `count` that fit worst.

    Each is in units of its claimed sd, from its claimed mean. With more than two classes, `label`
    picks one.
    """
    classifier = report.subject.classifier
    k = score_column(classifier.classes_, label) if classifier else 0
    claim, draws = report.subject.posteriors[k], report.theta[k]
    sd = np.linalg.norm(claim.gaussian.root[: len(claim.mean)], axis=1)
    z = ((draws - claim.mean) / sd).reshape(-1, len(sd))
    worst = np.argsort(-np.hypot(z.mean(axis=0), z.std(axis=0) - 1))[:count]
    edges = np.linspace(min(z[:, worst].min(), -4), max(z[:, worst].max(), 4), 61)

    ax = axes(ax)
    for row, j in enumerate(worst[::-1]):
        heights, first = np.histogram(z[:, j], edges, density=True)[0], row == 0
        shading: dict[str, Any] = {"fill": True, "color": BLUE, "alpha": 0.45}
        ax.stairs(row + 2 * heights, edges, baseline=row, label="NUTS" * first, **shading)
        ax.plot(edges, row + 2 * norm.pdf(edges), color="black", lw=1, label="closed form" * first)
    names = report.subject.coordinate_names[worst[::-1]]
    ax.set_yticks(np.arange(len(worst)), [literal(name) for name in names])
    return finish(
        ax, "distance from the claimed mean, in claimed sds", "entry of θ", loc="upper left"
    )


def errors(report: Report, *, ax: Axes | None = None) -> Axes:
    """Each check's worst error as a multiple of its limit, over all classes."""
    table = report.table[report.table["kind"] != "chains"]
    ratios = (table["value"] / table["limit"]).groupby("check", sort=False).max()[::-1]
    shown, rows = ratios.clip(SMALLEST_SHOWN, 1e12).to_numpy(), np.arange(len(ratios))

    ax = axes(ax)
    for chosen, name, marker, colour in (
        (shown <= 1, "within the limit", "o", BLUE),
        (shown > 1, "past the limit", "X", VERMILION),
    ):
        if chosen.any():
            ax.hlines(rows[chosen], SMALLEST_SHOWN, shown[chosen], color=colour, lw=1)
            ax.plot(shown[chosen], rows[chosen], marker, color=colour, ms=8, label=name)
    ax.axvline(1, color="black", ls="--", lw=1, label="limit")
    ax.set(xscale="log", xlim=(SMALLEST_SHOWN / 2, max(2 * shown.max(), 500)))
    ax.set_yticks(rows, ratios.index)
    return finish(ax, f"error / limit (floored at {SMALLEST_SHOWN})", "check", loc="upper right")
