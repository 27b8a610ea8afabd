"""ArviZ's container for draws. This is the one place where ArviZ 0.x and 1.x differ."""

import warnings
from collections.abc import Mapping
from importlib.metadata import version
from types import ModuleType
from typing import Any

import numpy as np
import xarray as xr

type InferenceData = Any  # arviz.InferenceData before ArviZ 1, and xarray.DataTree since
type Sites = dict[str, np.ndarray]
MOST_PLOTTED = 40  # ArviZ's default for plot.max_subplots


def import_arviz() -> ModuleType:
    """ArviZ, without the notice that 0.23 gives on import about the coming of 1.x."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        import arviz
    return arviz


def to_arviz(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    dims: Mapping[str, tuple[str, ...]],
    coords: Mapping[str, Any],
    aside: str = "",
) -> InferenceData:
    """Groups of arrays whose axes are chain, draw and then the variable's `dims`.

    "observed_data" has no chain or draw. ArviZ 1 refuses to plot a posterior of too many entries,
    so in one that large the variable `aside` becomes a coordinate, which is read in the same way.
    """
    datasets = {}
    for group, variables in groups.items():
        if not variables:
            continue
        first = () if group == "observed_data" else ("chain", "draw")
        labelled = {
            name: ((*first, *dims.get(name, _numbered(name, values.ndim - len(first)))), values)
            for name, values in variables.items()
        }
        dataset = xr.Dataset(labelled, attrs={"inference_library": "medppl"})
        datasets[group] = dataset.assign_coords(
            {dim: _storable(coords.get(str(dim), range(n))) for dim, n in dataset.sizes.items()}
        )
    if version("arviz").startswith("0."):
        return import_arviz().InferenceData(**datasets)
    entries = sum(x[0, 0].size for x in groups.get("posterior", {}).values())
    if aside in groups.get("posterior", ()) and entries > MOST_PLOTTED:
        datasets["posterior"] = datasets["posterior"].set_coords(aside)
    return xr.DataTree.from_dict(datasets)


def _storable(labels: Any) -> np.ndarray:
    """Labels that NetCDF can hold: objects, such as enums and tuples, become text."""
    labels = np.asarray(labels)
    return np.array([str(each) for each in labels]) if labels.dtype == object else labels


def _numbered(name: str, count: int) -> tuple[str, ...]:
    return tuple(f"{name}_dim_{axis}" for axis in range(count))
