"""What a stream has been given, as against what it has concluded."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from medppl.features.encoding import Encoding
from medppl.features.kernels import stack
from medppl.settings.choice import Choice, choose_prior
from medppl.settings.options import Options
from medppl.settings.sample import Sample
from medppl.settings.scales import Guess
from medppl.stream.memory import Memory
from medppl.tables.labels import positions
from medppl.tables.schema import Schema

GROWTH = 1.5  # scales and settings are looked at again when the rows have grown by this factor


class Inputs(NamedTuple):
    """`declared` says that the user named the classes, so that no other may join."""

    schema: Schema
    classes: np.ndarray
    declared: bool
    options: Options
    memory: Memory

    @property
    def n_scores(self) -> int:
        return 1 if len(self.classes) == 2 else len(self.classes)

    def class_weights(self) -> np.ndarray:
        """A factor on each class's rows, as in scikit-learn."""
        given, counts = self.options.class_weight, self.memory.counts
        if isinstance(given, str):
            return counts.sum() / np.where(counts > 0, np.count_nonzero(counts) * counts, 1)
        factors = np.ones(len(counts))
        if given:
            places = positions(list(given), self.classes)
            if -1 in places and (self.declared or len(given) - places.count(-1) < len(counts)):
                raise ValueError(
                    f"class_weight names {list(given)[places.index(-1)]!r}, not a class."
                )
            factors[[p for p in places if p >= 0]] = [
                weight for p, weight in zip(places, given.values(), strict=True) if p >= 0
            ]
        return factors

    def encoding(self, weights: np.ndarray) -> Encoding:
        """The encoding that suits the kept rows, the labelled of which have these weights."""
        memory, options = self.memory, self.options
        rows = memory.kept.rows
        if count := len(memory.keys):
            share = (memory.n_rows - memory.n_labels) / count
            share *= len(weights) / memory.n_labels if memory.n_labels else 1
            rows, weights = stack([rows, memory.unlabelled]), np.append(weights, [share] * count)
        found = Encoding.fitted(self.schema, rows, weights, options.standardize, options.widest)
        # The intercept's prior concerns the score where every column is zero.
        return replace(found, centre=0 * found.centre) if "intercept" in options.priors else found

    def chosen(self, encoding: Encoding, sample: Sample, guess: Guess | None = None) -> Choice:
        """The features and the prior.

        A rule without a likelihood has no evidence of its own, and scales the logistic model's.
        """
        memory, options = self.memory, self.options
        unlabelled = encoding(memory.unlabelled[np.argsort(memory.keys)])
        if options.margin == "logistic":
            return choose_prior(
                self.schema, encoding, sample, unlabelled, memory.n_rows, options, guess
            )
        plain = replace(options, intercept_sd=None)
        features, prior, _ = choose_prior(
            self.schema, encoding, sample, unlabelled, memory.n_rows, plain, None
        )
        # A margin of 1 is about 2 in log odds, and C times the prior variance decides the mode.
        factor = 1.0 if options.prior_sd or options.priors else 1 / (2 * options.C**0.5)
        prior = prior.scaled(factor, options.intercept_sd or min(1.0, 3 * factor))
        if options.beta and prior.graph:
            prior = replace(prior, graph=prior.graph._replace(beta=options.beta))
        return Choice(replace(features, unseen_sd=factor * features.unseen_sd), prior, None)
