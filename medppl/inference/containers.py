"""ArviZ's container for draws."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import from_dict

type InferenceData = xr.DataTree
type Sites = dict[str, np.ndarray]


def to_arviz(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    dims: Mapping[str, Sequence[str]],
    coords: Mapping[str, Any],
) -> InferenceData:
    """Groups of arrays whose axes are chain, draw and then the variable's `dims`.

    "observed_data" and "constant_data" have no chain or draw. An empty group is left out.
    """
    filled = {group: variables for group, variables in groups.items() if variables}
    return from_dict(
        filled,
        sample_dims=["chain", "draw"],
        dims={name: list(each) for name, each in dims.items()},
        coords={dim: _storable(labels) for dim, labels in coords.items()},
        attrs={group: {"inference_library": "medppl"} for group in filled},
        check_conventions=False,  # it warns of a run with more chains than draws
    )


def _storable(labels: Any) -> np.ndarray:
    """Labels that NetCDF can hold: objects, such as enums and tuples, become text."""
    labels = np.asarray(labels)
    return np.array([str(each) for each in labels]) if labels.dtype == object else labels
