"""Priors that the user gave by name, in the columns' own units."""

from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from medppl.features.encoding import MISSING, Encoding
from medppl.tables.schema import Schema


class Given(NamedTuple):
    """The prior mean and sd of each encoded coordinate and then the intercept. NaN is no sd."""

    mean: np.ndarray
    sd: np.ndarray


def given_priors(
    priors: dict[str, tuple[float, float]], schema: Schema, encoding: Encoding
) -> Given:
    """A column's name sets all of its levels, and a level's name then overrules it."""
    mean, sd = np.zeros(len(encoding) + 1), np.full(len(encoding) + 1, np.nan)
    if not priors:
        return Given(mean, sd)
    names = encoding.names(schema)
    places: dict[str, list[int]] = {}
    for j, column in schema.categories.items():  # a declared level may be still to come
        levels = column.levels + (column.declared or ())
        absent = (x for x in levels if column.code(x) != encoding.baseline.get(j))
        places |= {f"{schema.label(j)}[{level}]": [] for level in absent}
    for place in np.flatnonzero(encoding.level != MISSING).tolist():
        places.setdefault(schema.label(encoding.source[place]), []).append(place)
    places |= {name: [place] for place, name in enumerate([*names, "intercept"])}
    if unknown := [name for name in priors if name not in places]:
        near = get_close_matches(unknown[0], places, 5, cutoff=0)
        raise ValueError(
            f"priors names {unknown[0]!r}, which is no effect of this model. The nearest are "
            f"{near}. A column of two levels has one effect, the second against the first."
        )
    weight = np.append(np.where(encoding.weight > 0, encoding.weight, 1.0), 1.0)
    for name in sorted(priors, key=lambda name: name in names):
        mean[places[name]], sd[places[name]] = np.outer(priors[name], 1 / weight[places[name]])
    return Given(mean, sd)
