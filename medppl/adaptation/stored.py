"""An adaptation as named arrays, which docs/saving.md describes.

The names on the left of each table are the format. Renaming a field changes only the right.
"""

import numpy as np

from medppl.adaptation.correction import Adaptation, Correction, DriftDraws, Rescaling
from medppl.adaptation.weights import WeightChange

type Arrays = dict[str, np.ndarray]

RESULT = {key: key for key in ("shares", "before", "after", "mix", "selection")}
MODE = {key: key for key in ("drift", "balance", "weight")}
RESCALING = {key: key for key in ("scale", "shift", "sentinels")}
PARTS = {
    "draws": (DriftDraws, {key: key for key in ("gain", "offset", "tilt", "balance")}),
    "change": (WeightChange, {k: k for k in ("used", "centre", "mean", "variance", "learned")}),
    "columns": (Rescaling, RESCALING),
    "coordinates": (Rescaling, RESCALING),
}


def to_arrays(result: Adaptation, name: str) -> Arrays:
    """Under names such as "results.0.modes.2.columns.scale", for the `name` "results.0"."""

    def written(record: tuple, fields: dict[str, str], name: str) -> Arrays:
        return {f"{name}.{key}": np.asarray(getattr(record, f)) for key, f in fields.items()}

    arrays = written(result, RESULT, name)
    for i, mode in enumerate(result.corrections):
        arrays |= written(mode, MODE, f"{name}.modes.{i}")
        for part, (_, fields) in PARTS.items():
            arrays |= written(getattr(mode, part), fields, f"{name}.modes.{i}.{part}")
    return arrays


def from_arrays(arrays: Arrays, name: str) -> Adaptation:
    """The inverse of `to_arrays`."""

    def read(fields: dict[str, str], name: str) -> Arrays:
        return {field: arrays[f"{name}.{key}"] for key, field in fields.items()}

    def mode(name: str) -> Correction:
        parts = {part: kind(**read(keys, f"{name}.{part}")) for part, (kind, keys) in PARTS.items()}
        return Correction(**{key: x.item() for key, x in read(MODE, name).items()}, **parts)

    count = sum(key.startswith(name) and key.endswith(".weight") for key in arrays)
    return Adaptation(tuple(mode(f"{name}.modes.{i}") for i in range(count)), **read(RESULT, name))
