"""A closed form against its model, from a validation report."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import norm

from medppl.inference.report import CURVE_GRID, Marginals, Report
from medppl.plots.style import BLUE, VERMILION, axes, finish, literal

SMALLEST_SHOWN = 1e-3
LARGEST_SHOWN = 1e12


def densities(report: Report, *, count: int = 6, label: Any = None, ax: Axes | None = None) -> Axes:
    """The claimed densities laid over NUTS's draws, for the `count` quantities that fit worst.

    Each is in units of its claimed sd, from its claimed centre. With more than two classes, `label`
    picks one; by default it is the one that fits worst.
    """
    options = list(report.marginals)
    if not options:
        raise ValueError("This report has no draws to plot. Validate again with mcmc=True.")
    if label is not None and options != [None]:
        if label not in options:
            raise ValueError(f"label must be one of {options}; got {label!r}.")
        options = [label]
    shown = max((report.marginals[each] for each in options), key=lambda m: _misfit(m).max())
    worst = np.argsort(-_misfit(shown))[:count]
    low, high = np.quantile(shown.sampled[:, worst], [0.002, 0.998], axis=0)
    edges = np.linspace(min(low.min(), -4), max(high.max(), 4), 61)

    def heights(draws: np.ndarray) -> np.ndarray:
        return np.histogram(draws, edges)[0] / (len(draws) * (edges[1] - edges[0]))

    ax = axes(ax)
    for row, j in enumerate(worst[::-1]):
        x = CURVE_GRID[(edges[0] <= CURVE_GRID) & (edges[-1] >= CURVE_GRID)]
        curve = norm.pdf(x)
        if shown.curves is not None:
            curve = np.interp(x, CURVE_GRID, shown.curves[:, j])
        if shown.claimed is not None and (shown.curves is None or np.isnan(curve).all()):
            x = (edges[1:] + edges[:-1]) / 2
            curve = heights(shown.claimed[:, j])
        bars = heights(shown.sampled[:, j])
        first = row == 0
        scale = 0.85 / max(bars.max(), curve[np.isfinite(curve)].max())
        shading: dict[str, Any] = {"fill": True, "color": BLUE, "alpha": 0.45}
        ax.stairs(row + scale * bars, edges, baseline=row, label="NUTS" * first, **shading)
        ax.plot(x, row + scale * curve, color="black", lw=1, label="closed form" * first)
    ax.set_yticks(np.arange(len(worst)), [literal(shown.names[j]) for j in worst[::-1]])
    return finish(
        ax, "distance from the claimed centre, in claimed sds", "quantity", loc="upper right"
    )


def _misfit(marginals: Marginals) -> np.ndarray:
    """How far each quantity's sampled quantiles lie from the claimed ones."""
    levels = np.array([0.025, 0.5, 0.975])
    claimed = norm.ppf(levels)[:, None]
    if marginals.claimed is not None:
        claimed = np.quantile(marginals.claimed, levels, axis=0)
    return np.linalg.norm(np.quantile(marginals.sampled, levels, axis=0) - claimed, axis=0)


def errors(report: Report, *, ax: Axes | None = None) -> Axes:
    """Each check's worst error as a multiple of its limit, over all classes or updates."""
    table = report.table[report.table["kind"].isin(["exact", "mcmc"])]
    ratios = (table["value"] / table["limit"]).fillna(np.inf).where(table["value"] != 0, 0)
    ratios = ratios.groupby("check", sort=False).max()[::-1]
    shown = ratios.clip(SMALLEST_SHOWN, LARGEST_SHOWN).to_numpy()
    rows = np.arange(len(ratios))

    ax = axes(ax)
    for chosen, name, marker, colour in (
        (shown <= 1, "within the limit", "o", BLUE),
        (shown > 1, "past the limit", "X", VERMILION),
    ):
        if chosen.any():
            ax.hlines(rows[chosen], SMALLEST_SHOWN, shown[chosen], color=colour, lw=1)
            ax.plot(shown[chosen], rows[chosen], marker, color=colour, ms=8, label=name)
    ax.axvline(1, color="black", ls="--", lw=1, label="limit")
    ax.set_xscale("log")
    ax.update_datalim([(SMALLEST_SHOWN, 0), (500, 0)])  # not set_xlim, so that panels can share it
    ax.autoscale_view()
    ax.set_yticks(rows, [literal(name) for name in ratios.index])
    return finish(ax, f"error / limit (floored at {SMALLEST_SHOWN})", "check", loc="lower right")
