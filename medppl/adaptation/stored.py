"""An adaptation as named arrays, which docs/adaptation.md describes.

The names on the left of each table are the format. Renaming a field changes only the right.
"""

import re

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


def upgraded(arrays: Arrays) -> Arrays:
    """The arrays of a format 2 file, which rescaled the terms' coordinates and never the columns."""
    renamed = {"corrections": "modes", "view": "coordinates", "move": "change"}
    found = {}
    for key, value in arrays.items():
        name = re.sub(r"\w+", lambda word: renamed.get(word[0], word[0]), key)
        owner, _, last = name.rpartition(".")
        if last == "names":
            drift, balance = value if value.size else ("", "")
            found[f"{owner}.drift"] = np.array(drift)
            found[f"{owner}.balance"] = np.array(balance)
            found[f"{owner}.coordinates.sentinels"] = np.zeros((0, 2))
            found |= {f"{owner}.columns.{k}": x for k, x in Rescaling()._asdict().items()}
        else:
            found[name] = value
        if last == "mix":
            found[f"{owner}.selection"] = np.ones(1)
    return found
