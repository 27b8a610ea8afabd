"""What `sample` and `validate` are given, a posterior or a classifier, behind one interface."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from medppl import checks
from medppl.estimators.base import StreamingClassifier
from medppl.estimators.pipelines import last_step
from medppl.estimators.weights import Weights
from medppl.features.kernels import Rows
from medppl.inference.conditional import Conditional
from medppl.inference.containers import InferenceData, Sites, to_arviz
from medppl.inference.med_update import MEDUpdate
from medppl.inference.nuts import Run
from medppl.inference.problem import Problem
from medppl.med.posterior import MEDPosterior
from medppl.stream.conditioned import Conditioned
from medppl.stream.sequential import Sequential
from medppl.stream.state import State

Part = MEDUpdate | Conditional


@dataclass(frozen=True)
class Target:
    """Independent parts, each with a NumPyro model, and their classifier, if any.

    There is a part for each class where classes are fitted against the rest, and else just one.
    """

    parts: Sequence[Part]
    classifier: StreamingClassifier | None = None

    @classmethod
    def of(cls, model: Any) -> Target:
        match last_step(model)[0]:
            case MEDPosterior() as posterior:
                return cls([MEDUpdate.of(posterior)])
            case StreamingClassifier() as classifier:
                classifier = copy(classifier)  # the stream may go on
                return cls(_parts(classifier.state_), classifier)
            case Weights(state, k):
                if len(parts := _parts(state)) < len(state.posterior.mean):
                    raise ValueError("The classes share one posterior. Pass the classifier itself.")
                return cls([parts[k]])
            case other:
                raise ValueError(
                    "Expected the result of medppl.update, an MEDClassifier, a BayesianSVC, or a "
                    f"Pipeline that ends in one; got {type(other).__name__}."
                )

    @property
    def n_scores(self) -> int:
        return len(self.parts) * self.parts[0].shape[0]

    @property
    def rank(self) -> int:
        return self.parts[0].shape[1]

    @property
    def coordinate_names(self) -> Sequence[Any]:
        """The names of θ's entries: those of the effects where it weighs columns, else numbers."""
        if state := self._linear_state:
            return state.features.terms.effects(state.schema).names
        return range(self.rank)

    def check_size(self, run: Run, n_others: int) -> None:
        """Refuse a run whose draws of θ and of `n_others` quantities per score would not fit."""
        checks.fits(
            "The draws",
            (self.n_scores, run.chains, run.draws, self.rank + n_others),
            "Lower draws, leave gamma out of var_names, or ask for fewer rows.",
        )

    def features(self, X: Any) -> tuple[Rows, np.ndarray]:
        """The rows' features with a last column of ones, and the score variance that they miss."""
        if self.classifier is None:
            first = self.parts[0]
            if isinstance(first, MEDUpdate):
                features, missed = first.posterior.features(X)
            else:
                features = checks.array("X", X, (None, self.rank))
                missed = np.zeros(len(features))
            return np.insert(features, self.rank, 1, axis=1), missed
        return self.classifier.state_.seen(self.classifier._read(X))

    def joined(self, each: Sequence[Sites]) -> Sites:
        """The parts' draws side by side, with θ and b in the user's units where there are any."""
        sites = dict(each[0])
        if len(each) > 1:
            sites = {name: np.stack([part[name] for part in each], axis=2) for name in sites}
        if state := self._linear_state:
            weights = np.concatenate([sites["theta"], sites["b"][..., None]], axis=-1)
            weights = state.features.terms.in_user_units(weights, state.schema)
            sites["theta"], sites["b"] = weights[..., :-1], weights[..., -1]
        return sites

    def to_arviz(self, groups: dict[str, Sites], **coords: Any) -> InferenceData:
        """The groups in ArviZ's container, with named dims and coords."""
        each = ("class",) if self.n_scores > 1 else ()
        axis = "basis" if self._has_basis else "feature"
        dims = {
            "theta": (*each, axis),
            "b": each,
            "lambda": each,
            "gamma": (*each, "labelled"),
            "y": ("labelled",),
            "score": ("row", *each),
            "probability": ("row", "class"),
        }
        coords[axis] = self.coordinate_names
        if self.classifier:
            coords["class"] = self.classifier.classes_
        return to_arviz(groups, dims, coords)

    @property
    def _has_basis(self) -> bool:
        if self.classifier:
            return not self._linear_state
        first = self.parts[0]
        return isinstance(first, MEDUpdate) and first.posterior.basis is not None

    @property
    def _linear_state(self) -> State | None:
        """The classifier's state, if θ weighs its columns."""
        state = self.classifier.state_ if self.classifier else None
        return state if state and state.features.basis is None else None


def _parts(state: State) -> Sequence[Part]:
    if isinstance(state, Conditioned):
        return Conditional.each(Problem.of(state), state.posterior)
    assert isinstance(state, Sequential)
    return [MEDUpdate.of(each) for each in state.posteriors]


def pooled_statistics(each: Sequence[Sites]) -> Sites:
    """The sampler's statistics for the parts' independent runs, taken as one run."""
    pools: dict[str, Any] = {"diverging": np.any, "tree_depth": np.max}
    pools |= {"acceptance_rate": np.mean, "step_size": np.mean}
    return {name: pools.get(name, np.sum)([s[name] for s in each], axis=0) for name in each[0]}
