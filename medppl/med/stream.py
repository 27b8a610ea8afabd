"""A stream in closed form is a list of posteriors, oldest first."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from medppl.med.posterior import MEDPosterior


def checked_stream(stream: Sequence[Any]) -> Sequence[MEDPosterior]:
    """A user's list of the results of `update`, of which the first may be a prior."""
    if not stream or not all(isinstance(each, MEDPosterior) for each in stream):
        raise ValueError("A stream is a list of the results of medppl.update, oldest first.")
    if len({each.n_features for each in stream}) > 1:
        raise ValueError("The posteriors of a stream must all have the same number of features.")
    if len({each.basis is None for each in stream}) > 1:
        raise ValueError("The posteriors of a stream must all have a kernel, or none of them.")
    if any(each.batch is None for each in stream[1:]):
        raise ValueError("Only the first posterior of a stream may be a prior.")
    if stream[-1].batch is None:
        raise ValueError("This stream is a prior alone, with no update. Call medppl.update first.")
    if any(a.batch is b.batch and a is not b and (a.y != b.y).any() for a, b in pairwise(stream)):
        raise ValueError("These are the classes of one update, not a stream. Pass the classifier.")
    return stream


def updates_of(stream: Sequence[Any]) -> list[MEDPosterior]:
    """The stream less its prior, refused unless each entry of θ means one thing throughout."""
    updates = [each for each in checked_stream(stream) if each.batch]
    for earlier, later in pairwise(updates):
        if not earlier.basis or not later.basis:
            continue
        rank = earlier.basis.rank
        same_rows = np.array_equal(earlier.basis.landmarks, later.basis.landmarks[:rank])
        same_scale = np.array_equal(earlier.basis.whitener, later.basis.whitener[:rank, :rank])
        if not (same_rows and same_scale):
            raise ValueError(
                "With a kernel, each posterior of a stream must follow from the one before it, or "
                "their θs are in different bases. Pass them oldest first, or one at a time."
            )
    return updates
