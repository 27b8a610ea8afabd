"""What a stream has been given, as against what it has concluded."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from medppl.features.kernels import stack
from medppl.likelihoods.base import Likelihood
from medppl.likelihoods.choice import likelihood_for
from medppl.settings.choice import Choice, choose_prior
from medppl.settings.linear import Guess
from medppl.settings.options import Options
from medppl.settings.sample import Sample
from medppl.stream.memory import Memory
from medppl.tables.labels import positions
from medppl.tables.schema import Schema
from medppl.terms.building import build_terms
from medppl.terms.model import Terms
from medppl.terms.priors import WeightPrior, weight_prior

INTERCEPT_SD = 5.0  # in log odds, which allows for an outcome as rare as 1 in 20,000
GROWTH = 1.5  # scales and settings are looked at again when the rows have grown by this factor


class Inputs(NamedTuple):
    """`declared` says that the user named the classes, so that no other may join.

    `class_order` holds the labels in the order that the user declared, if there is one.
    """

    schema: Schema
    classes: np.ndarray
    declared: bool
    options: Options
    memory: Memory
    class_order: tuple[Any, ...] = ()

    @property
    def ordered_codes(self) -> list[int]:
        """The classes' codes as declared, or else as sorted. The first is the reference class."""
        declared = [code for code in positions(list(self.class_order), self.classes) if code >= 0]
        return list(dict.fromkeys([*declared, *range(len(self.classes))]))

    @property
    def likelihood(self) -> Likelihood:
        """Before any calibration."""
        return likelihood_for(self.options.margin, self.options.C, len(self.classes))

    def changes_since(self, before: Inputs) -> list[str]:
        """The names of the settings that differ, and "classes" if those or their order do."""
        changes = []
        if self.options != before.options:
            old = vars(before.options)
            changes = [name for name, value in vars(self.options).items() if value != old[name]]
        is_reordered = self.class_order != before.class_order and bool(self.options.priors)
        return changes + ["classes"] * (self.classes is not before.classes or is_reordered)

    @property
    def n_scores(self) -> int:
        return 1 if len(self.classes) == 2 else len(self.classes)

    @property
    def has_sampling_weights(self) -> bool:
        """Whole-number weights are counts. Any others, and class weights, are sampling weights."""
        weighs_classes = bool(self.options.class_weight) and self.options.rescales_class_weights
        return weighs_classes or not self.memory.has_counts

    def class_weights(self) -> np.ndarray:
        """A factor on each class's rows: scikit-learn's, and one that rescales sampling weights.

        Those then add up to their effective size (Σw)²/Σw² (Kish, 1965), whatever their units.
        """
        factors = self._given_class_weights()
        if not self.has_sampling_weights:
            return factors
        memory = self.memory
        squares = memory.counts if memory.has_counts else memory.squares
        return factors * (factors @ memory.counts) / (factors**2 @ squares + 1e-300)

    def _given_class_weights(self) -> np.ndarray:
        given = self.options.class_weight
        counts = self.memory.counts
        if isinstance(given, str):
            return counts.sum() / np.where(counts > 0, np.count_nonzero(counts) * counts, 1)
        factors = np.ones(len(counts))
        if not given:
            return factors
        places = np.array(positions(list(given), self.classes))
        is_class = places >= 0
        # A stream may still bring a class that is named, if all that it has brought are named too.
        if not is_class.all() and (self.declared or is_class.sum() < len(counts)):
            raise ValueError(f"class_weight names {list(given)[is_class.argmin()]!r}, not a class.")
        factors[places[is_class]] = np.array(list(given.values()))[is_class]
        return factors

    def terms(self, weights: np.ndarray) -> Terms:
        """The terms that suit the kept rows, the labelled of which have these weights."""
        memory = self.memory
        rows = memory.kept.rows
        if not memory.has_counts:
            weights = weights * memory.counts.sum() / memory.squares.sum()
        count = len(memory.keys)
        if count:
            share = (memory.n_rows - memory.n_labels) / count
            share *= len(weights) / memory.n_labels if memory.n_labels else 1
            rows = stack([rows, memory.unlabelled])
            weights = np.append(weights, np.full(count, share))
        return build_terms(self.schema, rows, weights, self.options.request)

    def weight_prior(self, terms: Terms) -> WeightPrior:
        """The terms' priors and the user's, which concern log odds against the reference class."""
        is_event = np.arange(len(self.classes)) != self.ordered_codes[0]
        contrast = np.diff(1.0 * is_event) if self.n_scores == 1 else 1.0 * is_event
        is_logistic = self.options.margin == "logistic"
        intercept_sd = (is_logistic and self.options.intercept_sd) or INTERCEPT_SD
        return weight_prior(terms, self.schema, self.options.priors, contrast, intercept_sd)

    def chosen(self, terms: Terms, sample: Sample, guess: Guess | None = None) -> Choice:
        """The features and the prior.

        A rule without a likelihood has no evidence of its own, and scales the logistic model's.
        """
        memory = self.memory
        options = self.options
        unlabelled = terms(memory.unlabelled[np.argsort(memory.keys)])
        given = self.weight_prior(terms)
        choice = choose_prior(terms, given, sample, unlabelled, memory.n_rows, options, guess)
        if options.margin == "logistic":
            return choice
        features, prior, _ = choice
        # A margin of 1 is about 2 in log odds, and C times the prior variance decides the mode.
        factor = 1.0 if options.prior_sd or options.priors else 1 / (2 * options.C**0.5)
        prior = prior.scaled(factor, options.intercept_sd or min(1.0, 3 * factor))
        if options.beta and prior.graph:
            prior = replace(prior, graph=prior.graph._replace(beta=options.beta))
        return Choice(replace(features, scales=factor * features.scales), prior, None)
