"""A classifier to a file, and a file of any version to what a classifier needs."""

from collections.abc import Callable
from numbers import Integral
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from medppl.storage import archive, format1, format2
from medppl.stream.state import State

VERSION = 2
# Each returns the plain data of the newest version.
READERS: dict[int, Callable[..., dict[str, Any]]] = {1: format1.upgraded, 2: dict}


class Saved(NamedTuple):
    """`classifier` is "bayesian" or "med". `adaptation` holds an adapted classifier's arrays."""

    classifier: str
    parameters: dict[str, Any]
    state: State
    adaptation: dict[str, np.ndarray] | None


def save(path: str | PathLike[str], clf: Any, extra: dict[str, np.ndarray] | None = None) -> None:
    """Write a fitted classifier, with the arrays that adapt it if there are any."""
    if "_saved_as" not in vars(type(clf)):
        raise ValueError(
            f"save cannot store {type(clf).__name__}, a subclass: the file holds no code, so "
            "medppl.load could not bring it back. Use pickle instead."
        )
    state, parameters = clf.state_, clf.get_params(deep=False)
    if not isinstance(parameters["random_state"], Integral | None):
        parameters["random_state"] = state.inputs.options.seed  # all that the generator gave
    manifest = {
        "version": VERSION,
        "classifier": clf._saved_as,
        "parameters": {name: format2.to_data(value) for name, value in parameters.items()},
        "model": format2.to_data(state),
        "adaptation": format2.to_data(extra),
    }
    archive.write(path, manifest)


def read(path: str | PathLike[str]) -> Saved:
    """What a file holds, refused if it is damaged, foreign or newer."""
    with open(path, "rb") as file:
        try:
            manifest = archive.read(file, VERSION)
            if manifest["version"] <= VERSION:
                data = READERS[manifest["version"]](manifest)
                return Saved(
                    data["classifier"],
                    {name: format2.from_data(each) for name, each in data["parameters"].items()},
                    format2.from_data(data["model"]),
                    format2.from_data(data.get("adaptation")),
                )
        except MemoryError, ImportError:
            raise
        except Exception as error:  # a damaged archive can fail in a dozen ways
            raise ValueError(f"{path} is damaged, or is not a medppl model: {error}") from error
    raise ValueError(
        f"{path} has format version {manifest['version']}, newer than the version {VERSION} that "
        "this medppl reads. Upgrade medppl."
    )
