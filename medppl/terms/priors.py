"""The prior of each weight: its term's, unless the user gave one by name."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from medppl.tables.schema import Schema
from medppl.terms.interactions import Interaction
from medppl.terms.levels import Factor, Flag, Pooled
from medppl.terms.model import FIXED, Terms


class WeightPrior(NamedTuple):
    """Each score's weights are N(`mean`, (`sd` · s)²), where s is the scale numbered `scale`.

    For FIXED, s is 1. The intercept comes last. Score k's mean is `contrast[k]` times `mean`.
    """

    mean: np.ndarray
    sd: np.ndarray
    scale: np.ndarray
    contrast: np.ndarray

    def sds(self, scales: np.ndarray) -> np.ndarray:
        """Each weight's prior sd at these scales."""
        return self.sd * np.append(scales, 1.0)[self.scale]


def weight_prior(
    terms: Terms,
    schema: Schema,
    given: Mapping[str, tuple[float, float]],
    contrast: np.ndarray,
    intercept_sd: float,
) -> WeightPrior:
    """With the `given` (mean, sd) of each named effect, in its column's own units.

    Those concern a log odds against the reference class. `contrast` has an entry for each score,
    and gives such a log odds the mean 1. Past two classes a log odds is the difference of two
    scores, so each takes half of the variance.
    """
    mean = np.zeros(len(terms) + 1)
    sd = np.append(terms.sd, intercept_sd)
    scale = np.append(terms.scale, FIXED)
    if given:
        coordinates = _named_coordinates(terms, schema)
        for name in given:
            if name not in coordinates:
                _refuse(name, list(coordinates))
        share = np.sqrt(0.5) if len(contrast) > 1 else 1.0
        # A column's name sets all of its levels, and a level's name then overrules it.
        for name in sorted(given, key=lambda name: -len(coordinates[name])):
            places = list(coordinates[name])
            units = np.array(list(coordinates[name].values()))
            mean[places] = given[name][0] / units
            sd[places] = share * given[name][1] / np.abs(units)
            scale[places] = FIXED
    return WeightPrior(mean, sd, scale, contrast)


def _named_coordinates(terms: Terms, schema: Schema) -> dict[str, dict[int, float]]:
    """For each name that can take a prior: its coordinates, and their effects' units."""
    found: dict[str, dict[int, float]] = {"intercept": {len(terms): 1.0}}
    for term, places in zip(terms.all, terms.own_places, strict=True):
        names, matrix = term.effects(schema)
        units = np.where(matrix.diagonal() != 0, matrix.diagonal(), 1.0)
        if len(names) == len(term) and matrix.count_nonzero() == np.count_nonzero(
            matrix.diagonal()
        ):
            for name, place, unit in zip(names, places.tolist(), units.tolist(), strict=True):
                found[name] = {place: unit}
            if len(term) and isinstance(term, Flag | Factor | Pooled | Interaction):
                found[term.name(schema)] = dict(zip(places.tolist(), units.tolist(), strict=True))
        elif isinstance(term, Factor):  # for the message alone: naming a level recodes its column
            found |= {name: {} for name in names}
    return found


def _refuse(name: str, known: list[str]) -> None:
    nearest = get_close_matches(name, known, 5, cutoff=0)
    raise ValueError(
        f"priors names {name!r}, which is no effect of this model that takes a prior. The nearest "
        f"are {nearest}. Each level is measured against the first, which has no effect of its own."
    )
