"""Draws of every update of an MED stream, side by side along a `batch` dimension."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from medppl import checks
from medppl.inference.containers import InferenceData, Sites, to_arviz
from medppl.inference.nuts import Run
from medppl.inference.target import pooled_statistics
from medppl.med.posterior import MEDPosterior


def check_size(
    updates: Sequence[MEDPosterior], run: Run, names: Sequence[str], n_rows: int
) -> None:
    """Refuse a run whose draws of these sites, and of `n_rows` scores, would not fit."""
    sizes = {
        "theta": len(updates[-1].mean),
        "gamma": max(len(each.y) for each in updates),
        "b": 1,
        "lambda": 1,
    }
    entries = n_rows + sum(sizes.get(name, 0) for name in names)
    remedy = "Lower draws, leave gamma or theta out of var_names, or pass a slice of the stream."
    checks.fits("The stream's draws", (run.chains, run.draws, len(updates), entries), remedy)


def sample_stream(
    updates: Sequence[MEDPosterior],
    groups_of: Callable[[MEDPosterior, Run], dict[str, Sites]],
    run: Run,
    rng: np.random.Generator,
    coords: dict[str, Any],
) -> InferenceData:
    """ArviZ's groups for the whole stream, given those of one update. Batches count from 1.

    Each batch is drawn by itself, so one draw is not a path through the stream. γ is NaN past a
    batch's own labels. A kernel's θ is at its prior in the coordinates that later batches bring.
    """
    rank = len(updates[-1].mean)
    most_labels = max(len(each.y) for each in updates)
    quiet = replace(run, progress=False)
    stacked: dict[str, Sites] = {}
    statistics = []
    bar = tqdm(updates, "Updates", delay=3, leave=False, disable=not run.progress)
    for t, posterior in enumerate(bar):
        groups = groups_of(posterior, quiet)
        statistics.append(groups.pop("sample_stats"))
        for group, sites in groups.items():
            for name, draws in sites.items():
                if name == "theta":
                    later = rng.normal(size=(run.chains, run.draws, rank - draws.shape[-1]))
                    draws = np.concatenate([draws, later], axis=-1)
                elif name == "gamma":
                    widths = (0, 0), (0, 0), (0, most_labels - draws.shape[-1])
                    draws = np.pad(draws, widths, constant_values=np.nan)
                if name not in stacked.setdefault(group, {}):
                    shape = (run.chains, run.draws, len(updates), *draws.shape[2:])
                    stacked[group][name] = np.full(shape, np.nan)
                stacked[group][name][:, :, t] = draws

    dims = {
        "theta": ("batch", "basis" if updates[-1].basis else "feature"),
        "b": ("batch",),
        "gamma": ("batch", "labelled"),
        "lambda": ("batch",),
        "score": ("batch", "row"),
    }
    stacked["sample_stats"] = pooled_statistics(statistics)
    return to_arviz(stacked, dims, coords | {"batch": range(1, len(updates) + 1)})
