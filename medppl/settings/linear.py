"""A linear model's scales: one that most terms share, and one for each term that has its own."""

from typing import NamedTuple

import numpy as np

from medppl.ep.fit import Labels, Start
from medppl.features.kernels import Rows
from medppl.features.map import FeatureMap
from medppl.hyperparameters import Hyperprior
from medppl.settings.scales import LinearEvidence
from medppl.terms.model import SHARED, Terms
from medppl.terms.priors import WeightPrior

FLOOR = 0.8  # in log odds for each sd of a column, or for half the step between two levels
FEW_LABELS = 6  # for each coordinate; at this count the floor is halfway to its full height


class Guess(NamedTuple):
    """Where an earlier fit ended: its scales, and a start for today's labels."""

    scales: np.ndarray
    start: Start


def choose_scales(
    terms: Terms,
    columns: Rows,
    labels: Labels,
    given: WeightPrior,
    shared: float | None,
    guess: Guess | None,
) -> tuple[np.ndarray, Start | None]:
    """The most probable scales for rows with these coordinates, and where EP can resume.

    `shared` fixes the shared scale.
    """
    is_in_use = (columns != 0).sum(axis=0) > 0  # an unlabelled row's gap costs the labels nothing
    n_shared = int(np.count_nonzero(is_in_use & (given.scale[:-1] == SHARED)))
    first = _shared_hyperprior(terms, columns, n_shared, labels.weights.sum())
    if shared or not n_shared:
        first = Hyperprior(shared or first.median, log_sd=0)
    hyperpriors = [first, *own_hyperpriors(terms, given)]
    start = guess.start if guess else None
    if len(labels.codes) == 0 or not any(each.log_sd for each in hyperpriors):
        return np.array([each.median for each in hyperpriors]), start

    features = FeatureMap(terms, np.zeros(0))
    evidence = evidence_of(features, features.of_encoded(columns), labels, given, start)
    is_usable = guess and len(guess.scales) == len(hyperpriors)
    mode = evidence.maximised(hyperpriors, np.log(guess.scales) if guess and is_usable else None)
    return np.exp(mode.log_scales), evidence.start


def evidence_of(
    features: FeatureMap, X: Rows, labels: Labels, given: WeightPrior, start: Start | None
) -> LinearEvidence:
    """The marginal likelihood of the labels of rows with the features X."""
    mean = np.outer(given.contrast, given.mean)
    return LinearEvidence(X, labels, mean, given.sd, given.scale, features.groups, start)


def own_hyperpriors(terms: Terms, given: WeightPrior) -> list[Hyperprior]:
    """Those of the terms' own scales. One that the user's priors have left no weight is fixed."""
    hyperpriors = []
    for number, term in enumerate(terms.scaled, start=1):
        assert term.hyperprior
        is_used = number in given.scale
        hyperpriors.append(term.hyperprior if is_used else term.hyperprior._replace(log_sd=0))
    return hyperpriors


def _shared_hyperprior(terms: Terms, columns: Rows, n_shared: int, n_labels: float) -> Hyperprior:
    """A scale learned from many null columns would shrink a real effect away, so it has a floor.

    Labels that are few for their coordinates cannot correct a prior that is too wide, and there the
    floor gives way.
    """
    if terms.is_sparse and terms.is_plain:  # not standardised, so start from the rows' own length
        squared_length = np.sum(columns.data**2) / max(columns.shape[0], 1)
        return Hyperprior(median=2 / np.sqrt(squared_length or 1), log_sd=2.0)
    count = max(n_shared, 1)
    labels_each = max(n_labels, 1) / count
    median = 2 * count**-0.25 * np.sqrt(labels_each / (labels_each + 10))
    floor = FLOOR * labels_each**2 / (labels_each**2 + FEW_LABELS**2)
    return Hyperprior(max(median, floor), log_sd=1.0, floor=floor)
