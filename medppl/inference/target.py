"""What `sample` and `validate` are given, a posterior or a classifier, behind one interface."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from medppl import checks
from medppl.estimators.base import StreamingClassifier
from medppl.estimators.effects import ClassContrasts, captioned
from medppl.estimators.pipelines import last_step
from medppl.estimators.weights import Weights
from medppl.features.kernels import Rows
from medppl.inference import predictive
from medppl.inference.conditional import Conditional
from medppl.inference.containers import InferenceData, Sites, to_arviz
from medppl.inference.med_update import MEDUpdate
from medppl.inference.nuts import Run
from medppl.med.posterior import MEDPosterior
from medppl.stream.conditioned import Conditioned
from medppl.stream.sequential import Sequential
from medppl.stream.state import State

type Part = MEDUpdate | Conditional


class NewRows(NamedTuple):
    """Rows to score: as they were read, and as `features` with a last column of ones.

    `outside` is the variance of each score that lies outside a kernel's basis.
    """

    raw: Rows
    features: Rows
    outside: np.ndarray


@dataclass(frozen=True)
class SamplingTarget:
    """Independent parts, each with a NumPyro model, and their classifier, if any.

    There is a part for each class where classes are fitted against the rest, and else just one.
    """

    parts: Sequence[Part]
    classifier: StreamingClassifier | None = None

    @classmethod
    def of(cls, model: Any) -> SamplingTarget:
        match last_step(model)[0]:
            case MEDPosterior() as posterior:
                return cls([MEDUpdate.of(posterior)])
            case StreamingClassifier() as classifier:
                classifier = copy(classifier)  # the stream may go on
                return cls(_parts(classifier.state_), classifier)
            case Weights(state, k):
                parts = _parts(state)
                if len(parts) < len(state.posterior.mean):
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
        state = self._linear_state
        return state.features.terms.effects(state.schema).names if state else range(self.rank)

    @property
    def effects(self) -> sparse.csr_array:
        """The matrix that gives θ's entries as they are reported."""
        state = self._linear_state
        if state:
            return state.features.terms.effects(state.schema).matrix
        return sparse.eye_array(self.rank, format="csr")

    def check_size(self, run: Run, n_others: int) -> None:
        """Refuse a run whose draws of θ and of `n_others` quantities per score would not fit."""
        checks.fits(
            "The draws",
            (self.n_scores, run.chains, run.draws, self.rank + n_others),
            "Lower draws, leave gamma out of var_names, or ask for fewer rows.",
        )

    def new_rows(self, X: Any) -> NewRows:
        if self.classifier:
            state = self.classifier.state_
            raw = self.classifier._read(X)
            columns = state.features.terms(raw)
            features = state.features.of_encoded(columns)
            outside = state.detail(state.features.outside_basis(columns, features))
            return NewRows(raw, features, outside)
        first = self.parts[0]
        if isinstance(first, MEDUpdate):
            features, outside = first.posterior.features(X)
        else:
            features = checks.array("X", X, (None, self.rank))
            outside = np.zeros(len(features))
        return NewRows(features, np.insert(features, self.rank, 1, axis=1), outside)

    def scores(self, rows: NewRows, each: Sequence[Sites], rng: np.random.Generator) -> np.ndarray:
        """f(x) with the axes (chain, draw, row, score), for the draws of `each` part.

        Rows of a new level share that level's weight, which is drawn at each draw's own scale. What
        lies outside a basis is drawn independently for each row.
        """
        weights = [part.weights(sites) for part, sites in zip(self.parts, each, strict=True)]
        scores = predictive.scores(rows.features, np.concatenate(weights, axis=2))
        if rows.outside.any():
            scores += np.sqrt(rows.outside)[:, None] * rng.normal(size=scores.shape)
        if not self.classifier:
            return scores
        features = self.classifier.state_.features
        first = self.parts[0]
        scales = first.all_scales(each[0]) if isinstance(first, Conditional) else features.scales
        by_scale = np.moveaxis(scales, -1, 0)[..., None, None]
        for unseen, sd in features.terms.unseen(rows.raw, by_scale):
            levels, level_of_row = np.unique(unseen.keys, return_inverse=True)
            new = sd * rng.normal(size=(*scores.shape[:2], len(levels), self.n_scores))
            scores[:, :, unseen.rows] += unseen.loadings[:, None] * new[:, :, level_of_row]
        return scores

    def joined(self, each: Sequence[Sites]) -> Sites:
        """The parts' draws side by side, with θ and b as `summary` reports them."""
        sites = dict(each[0])
        if len(each) > 1:
            sites = {name: np.stack([part[name] for part in each], axis=2) for name in sites}
        weights = np.concatenate([sites["theta"], sites["b"][..., None]], axis=-1)
        contrasts = self._contrasts
        if contrasts:
            matrix = contrasts.matrix
            weights = matrix @ weights if self.n_scores > 1 else matrix.item() * weights
        state = self._linear_state
        if state:
            weights = state.features.terms.in_user_units(weights, state.schema)
        return sites | {"theta": weights[..., :-1], "b": weights[..., -1]}

    def to_arviz(self, groups: dict[str, Sites], **coords: Any) -> InferenceData:
        """The groups in ArviZ's container, with named dims and coords."""
        contrasts = self._contrasts
        by_class = ("class",) if self.n_scores > 1 else ()
        by_event = ("event",) if by_class and contrasts else by_class
        axis = "basis" if self._has_basis else "feature"
        dims = {
            "theta": (*by_event, axis),
            "b": by_event,
            "sd": ("term",),
            "lambda": by_class,
            "gamma": (*by_class, "labelled"),
            "y": ("labelled",),
            "score": ("row", *by_class),
            "probability": ("row", "class"),
        }
        coords[axis] = self.coordinate_names
        if isinstance(self.parts[0], Conditional):
            coords["term"] = self.parts[0].scaled_terms
        if self.classifier:
            coords["class"] = self.classifier.classes_
        if contrasts:
            coords["event"] = coords["class"][contrasts.events]

        others = {name: sites for name, sites in groups.items() if name != "log_prior"}
        idata = to_arviz(others, dims, coords)
        if "log_prior" in groups:  # it is summed over the classes
            own_dims = {"theta": (axis,), "sd": ("term",)}
            own = to_arviz({"log_prior": groups["log_prior"]}, own_dims, coords)
            idata["log_prior"] = own["log_prior"]
        for name in ("posterior", "prior"):
            if name in idata.children:
                idata[name].attrs |= self._references
        for name in ("observed_data", "posterior_predictive", "prior_predictive"):
            if name in idata.children and self.classifier:  # what y's codes stand for
                idata[name].attrs["classes"] = [str(each) for each in self.classifier.classes_]
        return idata

    @property
    def _contrasts(self) -> ClassContrasts | None:
        """Those of a `BayesianSVC`'s `summary`."""
        if self.classifier and isinstance(self.parts[0], Conditional):
            return ClassContrasts.of(self.classifier.state_)
        return None

    @property
    def _references(self) -> dict[str, Any]:
        """What θ and b are measured against, as text, which NetCDF can hold."""
        contrasts = self._contrasts
        if not contrasts or not self.classifier:
            return {}
        named = captioned(self.classifier.state_, np.zeros(0), [], contrasts).attrs
        references: dict[str, Any] = {"reference_class": str(named["reference_class"])}
        if self.n_scores == 1:
            references["event"] = str(named["event"])
        if named["reference_levels"] and not self._has_basis:
            references["reference_levels"] = named["reference_levels"]
        return references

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
        return Conditional.each(state)
    assert isinstance(state, Sequential)
    return [MEDUpdate.of(each) for each in state.posteriors]


def pooled_statistics(each: Sequence[Sites]) -> Sites:
    """The sampler's statistics for the parts' independent runs, taken as one run."""
    pools: dict[str, Any] = {"diverging": np.any, "tree_depth": np.max}
    pools |= {"acceptance_rate": np.mean, "step_size": np.mean}
    return {name: pools.get(name, np.sum)([s[name] for s in each], axis=0) for name in each[0]}
