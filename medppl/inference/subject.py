"""What `sample` and `validate` are given, a posterior or a classifier, behind one interface."""

from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from medppl import checks
from medppl.ep.hinge import EPPosterior
from medppl.inference.containers import InferenceData, to_arviz
from medppl.med.posterior import MEDPosterior

if TYPE_CHECKING:
    from medppl.estimators.base import StreamingClassifier

Sites = dict[str, np.ndarray]


@dataclass(frozen=True)
class Subject:
    """One posterior per class, and the classifier that they belong to, if any."""

    posteriors: tuple[Any, ...]
    classifier: "StreamingClassifier | None" = None

    @classmethod
    def of(cls, model: Any) -> "Subject":
        if isinstance(model, MEDPosterior | EPPosterior):
            if model.batch is None:
                raise ValueError(
                    "This is a prior, with no update to sample or check. Call medppl.update first; "
                    "sample(posterior, prior=True) then draws from the prior too."
                )
            return cls((model,))
        from medppl.estimators.base import StreamingClassifier  # spares the closed forms its import

        if not isinstance(model, StreamingClassifier):
            raise ValueError(
                "Expected the result of medppl.update, an MEDClassifier or a BayesianSVC; got "
                f"{type(model).__name__}. For a Pipeline, pass its last step."
            )
        return cls(model.state_.posteriors, copy(model))  # a copy, since the stream may go on

    @property
    def is_med(self) -> bool:
        return isinstance(self.posteriors[0], MEDPosterior)

    @property
    def rank(self) -> int:
        return len(self.posteriors[0].mean)

    @property
    def coordinate_names(self) -> np.ndarray:
        """The names of θ's entries: the columns' where it weighs named columns, else numbers."""
        state = self.classifier.state_ if self.classifier else None
        if state is None or state.basis is not None or state.feature_names is None:
            return np.arange(self.rank)
        return state.feature_names.astype(str)

    def features(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The rows in θ's coordinates, and the variance of their scores that θ leaves out."""
        if self.classifier is None:
            rows = checks.array("X", X, (None, self.rank))
            return rows, np.zeros(len(rows))
        state = self.classifier.state_
        return state.features(state.scaler(self.classifier._read(X)))

    def joined(self, per_class: list[Sites]) -> Sites:
        """The classes' draws side by side, with θ and b in the user's units where there are any."""
        sites = {name: np.stack([each[name] for each in per_class], 2) for name in per_class[0]}
        if self.classifier and self.classifier.state_.basis is None:
            state = self.classifier.state_
            sites["theta"], sites["b"] = state.in_user_units(sites["theta"], sites["b"])
        return {name: x[:, :, 0] for name, x in sites.items()} if len(per_class) == 1 else sites

    def to_arviz(self, groups: dict[str, Sites], **coords: Any) -> InferenceData:
        """The groups in ArviZ's container, with named dims and coords."""
        each = ("class",) if len(self.posteriors) > 1 else ()
        has_basis = self.classifier and self.classifier.state_.basis is not None
        axis = "basis" if has_basis else "feature"
        dims = {
            "theta": (*each, axis),
            "b": each,
            "lambda": each,
            "gamma": (*each, "labelled"),
            "score": ("row", *each),
            "probability": ("row", "class"),
        }
        coords[axis] = self.coordinate_names
        if self.classifier:
            coords["class"] = self.classifier.classes_
        return to_arviz({name: sites for name, sites in groups.items() if sites}, dims, coords)


def pooled_statistics(per_class: list[Sites]) -> Sites:
    """The sampler's statistics for the classes' independent runs, taken as one run."""
    pools: dict[str, Any] = {"energy": np.sum, "n_steps": np.sum, "diverging": np.any}
    return {
        name: pools.get(name, np.mean)([each[name] for each in per_class], axis=0)
        for name in per_class[0]
    }
