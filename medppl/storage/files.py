"""A classifier to a file, and a file of any version to what a classifier needs."""

from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from medppl.storage import archive, format1, format2, model, values
from medppl.storage.values import Data
from medppl.stream.state import State

if TYPE_CHECKING:
    from medppl.estimators.base import StreamingClassifier

VERSION = 3
UPGRADES = {1: format1.upgraded, 2: format2.upgraded}  # each gives the next version's plain data
READERS = {"bayesian": model.read_bayesian, "med": model.read_med}


class Saved(NamedTuple):
    """`classifier` is "bayesian" or "med". `adaptation` holds an adapted classifier's arrays."""

    classifier: str
    parameters: dict[str, Any]
    state: State
    adaptation: dict[str, np.ndarray] | None


def save(
    path: str | PathLike[str],
    clf: StreamingClassifier,
    adaptation: dict[str, np.ndarray] | None = None,
) -> None:
    """Write a fitted classifier, with the arrays that adapt it if there are any."""
    classifier = vars(type(clf)).get("_saved_as")
    if classifier is None:
        raise ValueError(
            f"save cannot store {type(clf).__name__}, a subclass: the file holds no code, so "
            "medppl.load could not bring it back. Use pickle instead."
        )
    state = clf.state_
    parameters = clf.get_params(deep=False)
    if not isinstance(parameters["random_state"], Integral | None):
        parameters["random_state"] = state.inputs.options.seed  # all that the generator gave
    manifest = {
        "version": VERSION,
        "classifier": classifier,
        "parameters": {name: values.write(value) for name, value in parameters.items()},
        "model": model.write_model(state),
        "adaptation": adaptation,
    }
    archive.write(path, manifest)


def read(path: str | PathLike[str]) -> Saved:
    """What a file holds, refused if it is damaged, foreign or newer."""
    with open(path, "rb") as file:
        try:
            manifest = archive.read(file, VERSION)
            if manifest["version"] <= VERSION:
                return _saved(upgraded(manifest))
        except MemoryError, ImportError:
            raise
        except Exception as error:  # a damaged archive can fail in a dozen ways
            raise ValueError(f"{path} is damaged, or is not a medppl model: {error}") from error
    raise ValueError(
        f"{path} has format version {manifest['version']}, newer than the version {VERSION} that "
        "this medppl reads. Upgrade medppl."
    )


def upgraded(manifest: Data) -> Data:
    """The manifest that the newest format has for the same model."""
    for version in range(manifest["version"], VERSION):
        manifest = UPGRADES[version](manifest)
    return manifest


def _saved(manifest: Data) -> Saved:
    classifier = manifest["classifier"]
    parameters = {name: values.read(value) for name, value in manifest["parameters"].items()}
    state = READERS[classifier](manifest["model"])
    return Saved(classifier, parameters, state, manifest["adaptation"])
